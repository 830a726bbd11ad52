"""LC-RFA with CCPP to 32 luma and 64 chroma channels, skipping stages 1 and 2.

Paper: 2.91 GFLOPs, 24.4M parameters, 735 FPS, 70.04 top-1.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_ccpp32_skip2"
    return config
