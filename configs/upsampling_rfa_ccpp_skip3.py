"""Upsampling-RFA with CCPP to 256 channels, skipping stages 1 to 3.

Paper: 8.26 GFLOPs, 23.9M parameters; it was not trained.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_ccpp_skip3"
    return config
