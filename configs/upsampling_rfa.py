"""Upsampling-RFA: all 64 frequencies, with chroma repeated onto the luma grid.

Paper: 5.40 GFLOPs, 28.4M parameters, 494 FPS, 72.33 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa"
    return config
