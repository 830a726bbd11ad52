"""LC-RFA with CCPP to 32 luma and 64 chroma channels.

Paper: 3.14 GFLOPs, 24.7M parameters, 616 FPS, 71.04 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_ccpp32"
    return config
