"""DenseNet-121 on crops compressed from 224 to 64 pixels a side by percentiles.

Paper: 47.9 top-1 on ImageNet, 93.8 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("densenet121")
    config.compression.method = "percentiles"
    return config
