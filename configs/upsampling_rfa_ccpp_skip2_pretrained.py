"""The recipe for `transfer` that makes the shipped model of this name."""

from ml_collections import ConfigDict

from dct_flax.config import base_config
from dct_flax.training.transfer.phases import with_transfer_defaults


def get_config() -> ConfigDict:
    config = with_transfer_defaults(base_config())
    config.model = "upsampling_rfa_ccpp_skip2_pretrained"
    return config
