"""LC-RFA with CCPP to 16 luma and 32 chroma channels.

Paper: 3.13 GFLOPs, 24.7M parameters, 624 FPS, 69.84 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_ccpp16"
    return config
