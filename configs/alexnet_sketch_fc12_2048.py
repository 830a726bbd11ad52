"""AlexNet with 2048 nodes a hidden dense layer and the first two inputs sketched.

Paper: no row lists these layers, but they give the 0.28 of parameters that it prints for all three.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "alexnet_sketch_fc12_2048"
    return config
