"""dct_resnet50 on a 160 crop, at half its multiply-adds."""

from ml_collections import ConfigDict

from dct_flax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("dct_resnet50")
    config.resize_size = 200  # A tighter crop than 7/8, since the weights expect larger objects.
    config.crop_size = 160
    return config
