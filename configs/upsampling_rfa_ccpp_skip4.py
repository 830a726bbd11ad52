"""Upsampling-RFA with CCPP to 512 channels, skipping stages 1 to 4.

Paper: 10.76 GFLOPs, 15.8M parameters; it was not trained.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "upsampling_rfa_ccpp_skip4"
    return config
