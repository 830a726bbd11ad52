"""Feeds mutated JPEGs to the reader and to the kernel that crops a batch, with bounds checks on.

python -m tests.input_pipeline.jpeg.fuzz CASES [SEED]
"""

import os

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import collections
import random
import sys
import tempfile

import numpy as np
import pytest
import simplejpeg

from input_pipeline import ImageError, read_batch, read_coefficients
from input_pipeline.crop.cropper import kernel_settings
from input_pipeline.crop.geometry import CROP, RANDOM_FIELDS
from input_pipeline.crop.resample.from_jpeg import crop_jpegs
from input_pipeline.jpeg import status
from input_pipeline.jpeg.bits import STREAM_PADDING
from input_pipeline.jpeg.file_reader import compute_checksum, locate_bytes, locate_ranges
from input_pipeline.jpeg.workspace import Workspace
from input_pipeline.preprocessing import Augmentation, Preprocessing
from input_pipeline.support.file_ranges import BLOCK_HEADER_SIZE, BLOCK_SIZE, WHOLE_FILE, FileRanges
from tests.pictures import encode, picture

STRONGEST = Augmentation(True, 0.01, 1, 1, 1, 0.6, min_aspect_ratio=0.01, max_aspect_ratio=100)
SETTINGS = [
    Preprocessing(resize_size=20, crop_size=(16, 16)),
    Preprocessing(resize_mode="none", crop_size=(16, 16), bands=(0, 5, 63), jpeg_quality=50),
    Preprocessing(crop_size=(3, 37), subsampling="4:2:2", augmentation=Augmentation(min_area=0.01)),
    Preprocessing(resize_size=1, resize_mode="square", crop_size=(1, 1), subsampling="4:4:4"),
    Preprocessing(resize_size=9, crop_size=(9, 9), interpolation="bicubic"),
    Preprocessing("rgb", crop_size=(5, 37), augmentation=Augmentation(min_area=0.01)),
    Preprocessing("rgb", resize_size=40, crop_size=(32, 32), interpolation="bicubic"),
    Preprocessing("rgb", resize_size=3, crop_size=(2, 3)),  # It keeps only the low bands.
    Preprocessing(crop_size=(19, 37), bands=tuple(range(2, 21)), augmentation=STRONGEST),
    Preprocessing("rgb", crop_size=(19, 37), augmentation=STRONGEST),
]
TELLING_BYTES = [0, 1, 2, 3, 4, 0x0F, 0x10, 0x11, 0x22, 0x3F, 0x40, 0x44, 0xC4, 0xD0, 0xDA, 0xFF]


def valid_files():
    image = picture(27, 41, noise=30)
    options = [{"subsampling": 0, "quality": 98}, {"restart_marker_blocks": 2}, {"orientation": 7}]
    files = [simplejpeg.encode_jpeg(np.asarray(image), colorsubsampling=s) for s in ("411", "440")]
    files.append(encode(image, xmp=b'<x tiff:Orientation="6"/>')[:-2] + bytes(range(255)) * 2)
    return files + [
        encode(image.convert(mode), progressive=progressive, optimize=True, **option)
        for mode in ("RGB", "L", "CMYK")
        for progressive in (False, True)
        for option in [*options, {"qtables": [[300] * 64]}]
    ]


def mutated(files, chance):
    data = bytearray(chance.choice(files))
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(len(data))
        if chance.random() < 0.5:  # Aim just after a marker.
            at = min(max(data.find(0xFF, at), 0) + chance.randrange(20), len(data) - 1)
        match chance.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << chance.randrange(8)
            case 2 | 3:
                data[at] = chance.choice(TELLING_BYTES)
            case 4:
                data[at : at + chance.randrange(9)] = chance.randbytes(chance.randrange(1, 9))
            case 5:
                del data[at + 1 : at + chance.choice([2, 16, len(data)])]
            case 6:
                data[at:at] = bytes([chance.choice([0, 0xFF])]) * chance.randrange(80)
            case 7:
                other = chance.choice(files)
                data[at:] = other[other.find(0xFF, chance.randrange(len(other) - 2)) :]
    return bytes(data)


def locate(data, file, chance):
    """Returns the location of `data` in memory, as all of `file`, or as a range or record of it."""
    if chance.random() < 0.8:
        return locate_bytes(data), data
    split_index = chance.randrange(len(data))
    offset, checksum = chance.choice([0, 7, BLOCK_SIZE - split_index]), 0
    if offset > 7:
        checksum = compute_checksum(np.frombuffer(data, np.uint8))
        data = data[:split_index] + bytes(BLOCK_HEADER_SIZE) + data[split_index:]
    os.pwrite(file.fileno(), data, offset)
    file.truncate(offset + len(data))
    columns = [os.fsencode(file.name)], [offset], [len(data) if offset else WHOLE_FILE], [checksum]
    return locate_ranges(FileRanges(*map(np.array, columns)))


def crop(data, file, work, chance, row_count=1):
    """Crops with buffers of just the size asked for, so that any overrun is caught."""
    preprocessing = chance.choice(SETTINGS) if row_count else SETTINGS[0]
    parameters = [chance.random() for _ in RANDOM_FIELDS]
    crops = np.array([((0,) * 4, *parameters, chance.getrandbits(1), chance.getrandbits(1))], CROP)
    layout = preprocessing.layout()
    outputs = [
        np.empty((row_count, *layout[key][0]), layout[key][1]) if key in layout else None
        for key in ("image", "y", "cbcr")
    ]
    job = kernel_settings(preprocessing, True, False), crops, *outputs
    locations, _owner = locate(data, file, chance)
    file_buffer = np.empty(max(len(data), locations["length"][0]), np.uint8)
    inputs = locations, np.zeros(1, np.int64), file_buffer, work.decoders
    code, value_count, float_count = status.NEEDS_MEMORY, 0, 0
    while code == status.NEEDS_MEMORY:
        scratch = (
            np.empty(len(data) + STREAM_PADDING, np.uint8),
            np.empty(value_count, np.int16),
            np.empty(float_count, np.float32),
        )
        cursor = np.zeros(1, np.int64)
        code, _, _, value_count, float_count = crop_jpegs(cursor, *inputs, *scratch, *job)
    return code


def main(file, cases, seed=0):
    files, chance, work = valid_files(), random.Random(seed), Workspace()
    with pytest.raises(IndexError):  # Or the checks are off.
        crop(files[0], file, work, chance, row_count=0)
    causes = collections.Counter()
    for _ in range(cases):
        data = mutated(files, chance)
        try:
            read_coefficients(data)
            cause = None
        except ImageError as error:
            cause = error.cause
        outcome = crop(data, file, work, chance)
        assert outcome == status.NEEDS_PIXELS or status.CAUSES.get(outcome) == cause, data.hex()
        if cause is None or chance.random() < 0.1:
            aligned = read_batch(
                [data], True, chance.getrandbits(32), crop_size=8, aligned=True, on_error="mask"
            )
            assert cause is None or not aligned["mask"][0], data.hex()
        causes[cause or "read"] += 1
    for cause, count in causes.most_common():
        print(count, cause)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as scratch_file:
        main(scratch_file, *map(int, sys.argv[1:]))
