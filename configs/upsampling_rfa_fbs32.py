"""Upsampling-RFA on the lowest 32 frequencies of each component.

Paper: 3.68 GFLOPs, 26.2M parameters, 616 FPS, 70.22 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_fbs32"
    return config
