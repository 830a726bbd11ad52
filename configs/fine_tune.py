"""Fine-tunes a model on a small data set. It is the default config once `init` is set.

The architecture and the preprocessing are those of `init`, so this file sets neither.
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.init = "dct_fast"
    config.probe = True
    config.dtype = "float32"
    config.loader = "threads"  # Importing TensorFlow would delay the first model.
    config.batch_size = 16
    config.num_epochs = 4.0
    config.min_steps = 80
    # Pretrained weights come at any scale, and SGD would need another rate for each.
    config.optimizer = "scaled_adamw"
    config.learning_rate = 0.0025
    config.schedule = "cosine"
    config.warmup = 0.1
    config.layer_decay = 0.8
    config.weight_averaging = 0.1
    config.augmentation.flip = False  # So few steps cannot learn which classes a flip changes.
    return config
