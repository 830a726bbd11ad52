"""The default model with the modern recipe. --config.recipe=modern gives it to any other config."""

from ml_collections import ConfigDict

from dct_flax.config import DEFAULT_CONFIG, load_config


def get_config() -> ConfigDict:
    return load_config(DEFAULT_CONFIG, {"recipe": "modern"})
