"""AlexNet on crops compressed from 224 to 64 pixels a side by percentiles.

Paper: 29.4 top-1 on ImageNet, 94.3 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("alexnet")
    config.compression.method = "percentiles"
    return config
