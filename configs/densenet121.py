"""DenseNet-121 on uncompressed pixels, with AlexNet's recipe but less weight decay.

Paper: 68.7 top-1 on ImageNet, 94.9 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.model = "densenet121"
    config.weight_decay = 1e-4
    return config
