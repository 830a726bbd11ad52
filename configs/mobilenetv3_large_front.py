"""For `transfer`: MobileNetV3-Large from its 28x28 stage on, behind a front for coefficients."""

from ml_collections import ConfigDict

from dct_flax.config import load_config
from dct_flax.pretrained.hub import MOBILENET_TEACHER
from dct_flax.training.transfer.phases import with_transfer_defaults


def get_config() -> ConfigDict:
    config = with_transfer_defaults(load_config("mobilenetv3_large"))
    config.model = "mobilenetv3_large_front"
    config.transfer.teacher = MOBILENET_TEACHER
    return config
