"""Deconvolution-RFA: chroma upsampled by a learned transposed convolution.

Paper: 5.39 GFLOPs, 28.4M parameters, 268 FPS, 76.06 top-1 (the last two by Gueguen).
"""

from ml_collections import ConfigDict

from dct_flax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = "deconvolution_rfa"
    return config
