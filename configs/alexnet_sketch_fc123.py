"""AlexNet with the inputs of all three dense layers sketched.

Paper: 0.55 of AlexNet's parameters, 57.8 top-1 on ImageNet, 96.0 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "alexnet_sketch_fc123"
    return config
