"""AlexNet with the inputs of its first two dense layers sketched.

Paper: no row lists these layers, but they give the 0.59 of parameters that it prints for the first.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "alexnet_sketch_fc12"
    return config
