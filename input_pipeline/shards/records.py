"""Turns one source image into the record that a shard holds."""

import dataclasses
import math
import zlib
from typing import NamedTuple

import numpy as np
import simplejpeg

from input_pipeline.batches import make_batch
from input_pipeline.crop.pixels import image_size
from input_pipeline.crop.resize import read_resized, resized_size
from input_pipeline.errors import ImageError
from input_pipeline.loader import read_example
from input_pipeline.localized.compress import compress_blocks
from input_pipeline.localized.stored import pack_copies
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.shards.settings import keeps_originals
from input_pipeline.sources.copies import UNKNOWN, id_of_bytes
from input_pipeline.sources.source import Source
from input_pipeline.support.limits import MAX_CROP_SIDE

_SHIFT_STREAM = 9  # Keeps the shifts' random numbers apart from the augmentation's.


class Record(NamedTuple):
    data: bytes
    source_bytes: int
    source_checksum: int
    pixel_bytes: int  # Of the resized image, as 8-bit RGB.
    content_id: int  # Of the source image.
    cause: str | None = None  # Why there is no data.


def make_record(source: Source, index: int, held: Preprocessing, seed: int | None) -> Record:
    """Returns an example's record. With a seed, compressed copies are augmented for training."""
    original = b""
    try:
        original, _ = read_example(source, index)
        if held.compression:
            data, pixel_bytes = _compressed(original, held, seed, index)
        else:
            data, pixel_bytes = _resized(original, held)
    except ImageError as error:
        return Record(b"", len(original), zlib.crc32(original), 0, UNKNOWN, error.cause)
    return Record(data, len(original), zlib.crc32(original), pixel_bytes, id_of_bytes(original))


def _resized(original: bytes, held: Preprocessing) -> tuple[bytes, int]:
    pixels = read_resized(original, "", held)
    if keeps_originals(held) or max(pixels.shape) >= MAX_CROP_SIDE:  # Then it has lost its ends.
        return original, pixels.size
    subsampling = held.subsampling.replace(":", "")
    encoded = simplejpeg.encode_jpeg(
        pixels, held.jpeg_quality, colorsubsampling=subsampling, fastdct=False
    )
    return encoded, pixels.size


def _compressed(
    original: bytes, held: Preprocessing, seed: int | None, index: int
) -> tuple[bytes, int]:
    compression = held.compression
    assert compression
    height, width = (
        min(side, MAX_CROP_SIDE) for side in resized_size(held, *image_size(original, ""))
    )
    if seed is None:
        copies = make_batch([original], held, threads=1)["image"]
    else:
        whole = dataclasses.replace(held, compression=None, crop_size=(height, width))
        images = make_batch(
            [original] * compression.copies, whole, train=True, seed=seed, step=index, threads=1
        )["image"]
        random = np.random.default_rng([seed, index, _SHIFT_STREAM])
        shifted = [_shift_grid(image, compression.m, random) for image in images]
        copies = compress_blocks(
            shifted, compression.method, compression.m, compression.n, compression.seed
        )
    return pack_copies(copies, compression, augmented=seed is not None), height * width * 3


def _shift_grid(image: np.ndarray, m: int, random: np.random.Generator) -> np.ndarray:
    """Returns whole blocks that cover the image, moved by up to half a block along each axis.

    Later crops keep to the blocks, so this is the only chance to vary where their borders fall.
    """
    window = []
    for side in image.shape[:2]:
        covered = math.ceil(side / m) * m
        start = m + (side - covered + 1) // 2 + random.integers(m) - m // 2
        window.append(slice(start, start + covered))
    return np.pad(image, ((m, m), (m, m), (0, 0)), "edge")[tuple(window)]
