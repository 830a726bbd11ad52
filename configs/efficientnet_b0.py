"""EfficientNet-B0 on pixels. As --model, it has timm's ra_in1k weights."""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "efficientnet_b0"
    config.interpolation = "bicubic"
    return config
