"""Upsampling-RFA with CCPP to 128 channels, skipping stages 1 and 2.

Paper: 2.86 GFLOPs, 25.1M parameters, 771 FPS, 70.49 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_ccpp_skip2"
    return config
