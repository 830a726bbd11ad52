"""Measures the int8 calibration that ships with a pretrained model, and replaces the package's.

python -m dct_flax.inference.ship_calibration NAME FOLDER_OF_PHOTOS
"""

import sys

from safetensors.numpy import save

from dct_flax.inference.runners import calibrate_on
from dct_flax.pretrained.catalog import PRETRAINED
from dct_flax.pretrained.loading import open_model
from input_pipeline.sources.photos import open_photos

if __name__ == "__main__":
    _, name, folder = sys.argv
    calibration = calibrate_on(open_photos(folder).split("train"), open_model(name))
    PRETRAINED[name].calibration_file.write_bytes(save(calibration))
