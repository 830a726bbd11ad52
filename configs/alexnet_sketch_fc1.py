"""AlexNet with the input of its first dense layer sketched.

Paper: 0.59 of AlexNet's parameters (these layers give 0.75), 57.5 top-1 on ImageNet, 96.5 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "alexnet_sketch_fc1"
    return config
