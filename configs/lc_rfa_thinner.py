"""LC-RFA-Thinner: LC-RFA with narrower branches.

Paper: no cost or accuracy.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "lc_rfa_thinner"
    return config
