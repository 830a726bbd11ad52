"""LC-RFA with CCPP to 16 luma and 32 chroma channels, skipping stages 1 and 2.

Paper: 2.90 GFLOPs, 24.4M parameters, 727 FPS, 69.14 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_ccpp16_skip2"
    return config
