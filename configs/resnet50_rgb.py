"""ResNet-50 on pixels, laid out as PyTorch's. As --model, it has timm's a1_in1k weights."""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "resnet50_rgb"
    return config
