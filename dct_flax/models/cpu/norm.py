"""Batch norm in training, with the shortcut and ReLU that follow it: two passes each way."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dct_flax.models.cpu.vectors import (
    LANES,
    VECTOR_BYTES,
    read,
    read_float32,
    where_positive,
    write,
    write_float32,
)
from dct_flax.models.cpu.xla_calls import Kernel, divide_up
from dct_flax.models.layers import BATCH_NORM_EPSILON

_VALUES_PER_TASK = 128 * 1024


@Kernel
def _sum_channels(
    task: int,
    scratch: int,
    values: int,
    gate: int,
    x: int,
    centre: int,
    sums: int,
    pixels: int,
    task_pixels: int,
    panels: int,
    item_size: int,
) -> None:
    """Sums `values` (by default x - centre), and their products with x - centre.

    With a `gate`, only where that is positive.
    """
    plain = sums + 2 * task * panels * VECTOR_BYTES
    weighted = plain + panels * VECTOR_BYTES
    for panel in range(2 * panels):
        write_float32(plain + panel * VECTOR_BYTES, read_float32(scratch))
    for pixel in range(task * task_pixels, min((task + 1) * task_pixels, pixels)):
        for panel in range(panels):
            place, channel = (pixel * panels + panel) * LANES * item_size, panel * VECTOR_BYTES
            centred = read(x + place, item_size) - read_float32(centre + channel)
            value = read(values + place, item_size) if values else centred
            if gate:
                value = where_positive(read(gate + place, item_size), value)
            write_float32(plain + channel, read_float32(plain + channel) + value)
            write_float32(weighted + channel, read_float32(weighted + channel) + value * centred)


@Kernel
def _combine(
    task: int,
    scratch: int,
    first: int,
    gate: int,
    second: int,
    factors: int,
    out: int,
    gated: int,
    relu: int,
    pixels: int,
    task_pixels: int,
    panels: int,
    item_size: int,
) -> None:
    """Writes offset + a * first + b * second, where `factors` has each channel's offset, a and b.

    With a `gate`, `first` counts only where that is positive, and `gated` gets what is left of it.
    """
    offset, a, b = factors, factors + panels * VECTOR_BYTES, factors + 2 * panels * VECTOR_BYTES
    for pixel in range(task * task_pixels, min((task + 1) * task_pixels, pixels)):
        for panel in range(panels):
            place, channel = (pixel * panels + panel) * LANES * item_size, panel * VECTOR_BYTES
            value = read(first + place, item_size)
            if gate:
                value = where_positive(read(gate + place, item_size), value)
            if gated:
                write(gated + place, value, item_size)
            total = value * read_float32(a + channel) + read_float32(offset + channel)
            if second:
                total = total + read(second + place, item_size) * read_float32(b + channel)
            write(out + place, where_positive(total, total) if relu else total, item_size)


def _pixels(x: Array) -> int:
    return x.size // x.shape[-1]


def _division(x: Array) -> dict[str, int]:
    """Returns how the pixels of `x` are divided among tasks."""
    channels = x.shape[-1]
    pixels, task_pixels = _pixels(x), max(_VALUES_PER_TASK // channels, 64)
    return {
        "tasks": divide_up(pixels, task_pixels),
        "pixels": pixels,
        "task_pixels": task_pixels,
        "panels": channels // LANES,
        "item_size": x.dtype.itemsize,
    }


def _channel_sums(x: Array, centre: Array, values: Array | None, gate: Array | None) -> Array:
    division = _division(x)
    sums = jax.ShapeDtypeStruct((division["tasks"], 2, x.shape[-1]), np.float32)
    (parts,) = _sum_channels(values=values, gate=gate, x=x, centre=centre, sums=sums, **division)
    return parts.sum(0)


def _statistics(x: Array, axis_name: str | None) -> tuple[Array, Array]:
    # Around zero, the float32 sums of a channel with a large mean would lose its variance.
    centre = x.reshape(-1, x.shape[-1])[0].astype(jnp.float32)
    shift, mean_square = _channel_sums(x, centre, None, None) / _pixels(x)
    mean, variance = centre + shift, jnp.maximum(mean_square - shift**2, 0)
    if not axis_name:
        return mean, variance
    means, variances = lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return means.mean(0), variances.mean(0) + means.var(0)


def batch_norm(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, relu: bool, axis_name: str | None
) -> tuple[Array, Array, Array]:
    """Gives the output, and the batch's mean and variance, through which no gradient flows.

    `x` has a multiple of LANES channels, and `shortcut` has its shape and type.
    """
    if axis_name and lax.axis_size(axis_name) == 1:
        axis_name = None
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    combine = partial(_combine, out=like_x, gate=None, gated=None, relu=False, **_division(x))

    @jax.custom_gradient
    def normalize(x: Array, scale: Array, bias: Array, shortcut: Array | None) -> Any:
        mean, variance = _statistics(x, axis_name)
        inverse_deviation = lax.rsqrt(variance + BATCH_NORM_EPSILON)
        slope = scale * inverse_deviation
        factors = jnp.stack([bias - mean * slope, slope, jnp.ones_like(slope)])
        (y,) = combine(first=x, second=shortcut, factors=factors, relu=relu)

        def pull_back(gradients: tuple[Array, ...]) -> tuple[Array | None, ...]:
            gradient, gate = gradients[0], y if relu else None
            to_bias, weighted = _channel_sums(x, mean, gradient, gate)
            to_scale = weighted * inverse_deviation
            # Every value moves the batch's mean and variance, and through them all the outputs.
            means = jnp.stack([to_bias, to_scale]) / _pixels(x)
            of_mean, of_variance = lax.pmean(means, axis_name) if axis_name else means
            of_x = -slope * of_variance * inverse_deviation
            factors = jnp.stack([-slope * of_mean - of_x * mean, slope, of_x])
            gated = None if shortcut is None else like_x
            to_x, *rest = combine(first=gradient, gate=gate, second=x, factors=factors, gated=gated)
            return to_x, to_scale, to_bias, rest[0] if rest else None

        return (y, mean, variance), pull_back

    return normalize(x, scale, bias, shortcut)
