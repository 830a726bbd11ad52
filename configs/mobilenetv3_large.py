"""MobileNetV3-Large on pixels. As --model, it has timm's ra_in1k weights."""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "mobilenetv3_large"
    config.interpolation = "bicubic"
    return config
