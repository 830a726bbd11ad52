"""A depthwise convolution and its gradients, which XLA's own computes far more slowly.

A task is one image.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from dct_flax.models.cpu.pointers import pointer
from dct_flax.models.cpu.vectors import (
    LANES,
    VECTOR_BYTES,
    read,
    read_float32,
    write,
    write_float32,
)
from dct_flax.models.cpu.windows import Windows, window_sources
from dct_flax.models.cpu.xla_calls import Kernel
from dct_flax.models.layers import Padding


@Kernel
def _filter(
    task: int,
    scratch: int,
    x: int,
    kernel: int,
    sources: int,
    out: int,
    pixels: int,
    places: int,
    taps: int,
    panels: int,
    item_size: int,
) -> None:
    met, pixel_bytes = pointer(sources, np.int32), panels * LANES * item_size
    for place in range(places):
        for panel in range(panels):
            channel, total = panel * LANES * item_size, read_float32(scratch)
            for tap in range(taps):
                pixel = met[tap * places + place]
                if pixel >= 0:
                    value = read(x + (task * pixels + pixel) * pixel_bytes + channel, item_size)
                    total = total + value * read_float32(
                        kernel + (tap * panels + panel) * VECTOR_BYTES
                    )
            write(out + (task * places + place) * pixel_bytes + channel, total, item_size)


@Kernel
def _correlate(
    task: int,
    scratch: int,
    x: int,
    gradient: int,
    sources: int,
    out: int,
    pixels: int,
    places: int,
    taps: int,
    panels: int,
    item_size: int,
) -> None:
    """Writes one image's gradient of the kernel."""
    met, pixel_bytes = pointer(sources, np.int32), panels * LANES * item_size
    for panel in range(panels):
        channel = panel * LANES * item_size
        for tap in range(taps):
            total = read_float32(scratch)
            for place in range(places):
                pixel = met[tap * places + place]
                if pixel >= 0:
                    value = read(x + (task * pixels + pixel) * pixel_bytes + channel, item_size)
                    window = gradient + (task * places + place) * pixel_bytes + channel
                    total = total + value * read(window, item_size)
            write_float32(out + ((task * taps + tap) * panels + panel) * VECTOR_BYTES, total)


def _geometry(x: Array, windows: Windows) -> dict[str, Any]:
    """Returns the arguments that both kernels take."""
    images, height, width, channels = x.shape
    sources = window_sources(windows)
    taps, places = sources.shape
    sizes = {"pixels": height * width, "places": places, "taps": taps, "panels": channels // LANES}
    return sizes | {"tasks": images, "x": x, "sources": sources, "item_size": x.dtype.itemsize}


def _slide(x: Array, kernel: Array, windows: Windows) -> Array:
    out = jax.ShapeDtypeStruct((len(x), *windows.shape[1:], x.shape[-1]), x.dtype)
    return _filter(kernel=kernel, out=out, **_geometry(x, windows))[0]


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_depthwise(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """`kernel` is float32 [size, size, 1, channels], for a multiple of LANES channels."""
    return _slide(x, kernel, Windows(1, x.shape[1:3], kernel.shape[:2], stride, padding))


def _gradients(stride: int, padding: Padding, saved: Any, gradient: Array) -> tuple[Array, Array]:
    x, kernel = saved
    windows = Windows(1, x.shape[1:3], kernel.shape[:2], stride, padding)
    out = jax.ShapeDtypeStruct((len(x), *kernel.shape), np.float32)
    (by_image,) = _correlate(gradient=gradient, out=out, **_geometry(x, windows))
    return _slide(gradient, kernel[::-1, ::-1], windows.reversed()), by_image.sum(0)


convolve_depthwise.defvjp(
    lambda x, kernel, *rest: (convolve_depthwise(x, kernel, *rest), (x, kernel)), _gradients
)
