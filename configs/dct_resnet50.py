"""resnet50_rgb behind a fixed inverse DCT, so that the host never forms a pixel."""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "dct_resnet50"
    return config
