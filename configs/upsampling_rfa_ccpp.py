"""Upsampling-RFA with cross-channel parametric pooling (CCPP) from 192 channels to 64.

Paper: 3.20 GFLOPs, 25.6M parameters, 639 FPS, 69.73 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_ccpp"
    return config
