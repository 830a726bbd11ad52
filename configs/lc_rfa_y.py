"""LC-RFA on luma alone.

Paper: 5.14 GFLOPs, 27.6M parameters, 329 FPS, 73.25 top-1 (the last two by Deguerre).
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_y"
    return config
