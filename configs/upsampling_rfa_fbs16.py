"""Upsampling-RFA on the lowest 16 frequencies of each component.

Paper: 3.18 GFLOPs, 25.6M parameters, 645 FPS, 67.03 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_fbs16"
    return config
