"""LC-RFA: luma and chroma in separate branches, concatenated in stage 4.

Paper: 5.11 GFLOPs, 27.4M parameters, 510 FPS, 71.67 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa"
    return config
