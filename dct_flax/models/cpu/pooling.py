"""Max pooling and its gradient. A task is one image."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dct_flax.models.cpu.pointers import pointer
from dct_flax.models.cpu.vectors import LANES, larger, read, read_float32, where_positive, write
from dct_flax.models.cpu.windows import Windows, window_sources
from dct_flax.models.cpu.xla_calls import Kernel
from dct_flax.models.layers import Padding

_TAPS = 9


@Kernel
def _pool(
    task: int,
    scratch: int,
    x: int,
    sources: int,
    out: int,
    pixels: int,
    places: int,
    pixel_bytes: int,
    item_size: int,
) -> None:
    met, image = pointer(sources, np.int32), x + task * pixels * pixel_bytes
    for place in range(places):
        for channel in range(0, pixel_bytes, LANES * item_size):
            best = read_float32(scratch) - np.inf
            for tap in range(_TAPS):
                pixel = met[tap * places + place]
                if pixel >= 0:
                    best = larger(best, read(image + pixel * pixel_bytes + channel, item_size))
            write(out + (task * places + place) * pixel_bytes + channel, best, item_size)


@Kernel
def _unpool(
    task: int,
    scratch: int,
    x: int,
    pooled: int,
    gradient: int,
    sources: int,
    out: int,
    pixels: int,
    places: int,
    pixel_bytes: int,
    item_size: int,
) -> None:
    """Gives each window's gradient to the first tap that holds its maximum."""
    met, image = pointer(sources, np.int32), task * pixels * pixel_bytes
    for at in range(image, image + pixels * pixel_bytes, LANES * item_size):
        write(out + at, read_float32(scratch), item_size)
    for place in range(places):
        for channel in range(0, pixel_bytes, LANES * item_size):
            window = (task * places + place) * pixel_bytes + channel
            best, unclaimed = read(pooled + window, item_size), read(gradient + window, item_size)
            for tap in range(_TAPS):
                pixel = met[tap * places + place]
                if pixel >= 0:
                    at = image + pixel * pixel_bytes + channel
                    left = where_positive(best - read(x + at, item_size), unclaimed)
                    write(out + at, read(out + at, item_size) + (unclaimed - left), item_size)
                    unclaimed = left


def max_pool(x: Array, padding: Padding) -> Array:
    """3x3 with a stride of 2. `x` has a multiple of LANES channels."""
    images, height, width, channels = x.shape
    windows = Windows(1, (height, width), (3, 3), 2, padding)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    like_pooled = jax.ShapeDtypeStruct((images, *windows.shape[1:], channels), x.dtype)

    @jax.custom_gradient
    def pool(x: Array) -> Any:
        sources = window_sources(windows)
        both_take = {
            "tasks": images,
            "x": x,
            "sources": sources,
            "pixels": height * width,
            "places": sources.shape[1],
            "pixel_bytes": channels * x.dtype.itemsize,
            "item_size": x.dtype.itemsize,
        }
        (y,) = _pool(out=like_pooled, **both_take)
        return y, lambda gradient: _unpool(pooled=y, gradient=gradient, out=like_x, **both_take)[0]

    return pool(x)
