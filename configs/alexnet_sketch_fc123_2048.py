"""AlexNet with 2048 nodes a hidden dense layer and all three inputs sketched.

Paper: 0.28 of AlexNet's parameters (these layers give 0.26), 54.3 top-1 on ImageNet, 98.2 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "alexnet_sketch_fc123_2048"
    return config
