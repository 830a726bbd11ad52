"""The sizes that an image passes through on its way to the network."""

import contextlib
import itertools
import math

from input_pipeline.crop.pixels import image_size
from input_pipeline.crop.resize import resized_size
from input_pipeline.errors import ImageError
from input_pipeline.localized.stored import is_stored
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.sources.source import Source

_SAMPLED_IMAGES = 9


def describe_sizes(source: Source, preprocessing: Preprocessing) -> str:
    """Returns the chain of sizes for a typical image, such as 3840x2160 -> 256x256 -> 64x64."""
    sizes = _sample_sizes(source)
    crop, compression = preprocessing.crop_size, preprocessing.compression
    chain, resized = [], False
    if sizes:
        typical = sorted(sizes, key=lambda size: size[0] * size[1])[len(sizes) // 2]
        chain = [typical, resized_size(preprocessing, *typical)]
        resized = chain[0] != chain[1]
    elif preprocessing.resize_mode == "square":  # Stored copies do not tell their source's size.
        chain, resized = [resized_size(preprocessing, *crop)], True
    if not (compression and resized):
        chain.append(crop)
    notes = ["a typical image"] if len(set(sizes)) > 1 else []
    if compression:
        m, n = compression.m, compression.n
        chain.append((crop[0] // m * n, crop[1] // m * n))
        notes.append(f"{compression.method} of {m}x{m} blocks to {n}x{n} in a {_text(crop)} crop")
    steps = " -> ".join(_text(size) for size, _ in itertools.groupby(chain))
    return f"Sizes: {steps} ({'; '.join(notes)})" if notes else f"Sizes: {steps}"


def _sample_sizes(source: Source) -> list[tuple[int, int]]:
    sizes = []
    for index in range(0, len(source), math.ceil(len(source) / _SAMPLED_IMAGES) or 1):
        with contextlib.suppress(ImageError, OSError):  # Whatever reads the images reports these.
            data, _ = source.get(index)
            if not is_stored(data):
                sizes.append(image_size(data, source.name(index)))
    return sizes


def _text(size: tuple[int, int]) -> str:
    return f"{size[1]}x{size[0]}"
