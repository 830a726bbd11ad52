"""AlexNet on uncompressed pixels, with the recipe of the localized compression paper.

Paper: 56.8 top-1 on ImageNet, 96.8 on GTSRB.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "alexnet"
    config.resize_mode = "square"
    config.num_epochs = 65.0
    config.learning_rate = 0.01
    config.decay_every = 20 / 65
    config.weight_decay = 5e-4
    return config
