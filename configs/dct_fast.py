"""mobilenetv3_large on a smaller crop. As --model, it runs in its fastest dtype."""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("mobilenetv3_large")
    config.resize_size = 238
    config.crop_size = 208
    return config
