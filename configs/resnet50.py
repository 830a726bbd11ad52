"""ResNet-50 (v1) on RGB pixels, the baseline.

Paper: 3.86 GFLOPs, 25.6M parameters, 588 FPS, 73.46 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "resnet50"
    return config
