"""Our best ResNet to train from scratch. docs/results.md compares it with ResNet-50."""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "dct_resnet_best"
    return config
