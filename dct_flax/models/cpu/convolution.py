"""A convolution of any shape and its gradients, from the kernels beside this file."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dct_flax.models.cpu import winograd
from dct_flax.models.cpu.kernel_gradient import kernel_gradient
from dct_flax.models.cpu.packing import pack, pack_reversed
from dct_flax.models.cpu.products import multiply
from dct_flax.models.cpu.vectors import LANES
from dct_flax.models.cpu.windows import Windows
from dct_flax.models.cpu.xla_calls import divide_up, require
from dct_flax.models.layers import Layers, Padding

# With so few channels, as in a photo, a whole row of the window is read as one tap.
_MAX_NARROW_CHANNELS = 4


def pad_channels(x: Array, multiple: int = LANES, axis: int = -1) -> Array:
    """Appends zeros, because the kernels work on whole vectors."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths) if widths[axis][1] else x


def _arrange_kernel(kernel: Array, multiple: int) -> Array:
    size, _, inputs, outputs = kernel.shape
    if inputs <= _MAX_NARROW_CHANNELS:
        kernel = kernel.reshape(size, 1, size * inputs, outputs)
    return pad_channels(pad_channels(kernel, multiple, axis=2))


def _arrange_input(
    x: Array, size: int, stride: int, padding: Padding, multiple: int
) -> tuple[Array, Windows]:
    images, height, width, channels = x.shape
    if channels > _MAX_NARROW_CHANNELS:
        windows = Windows(images, (height, width), (size, size), stride, padding)
        return pad_channels(x, multiple), windows
    # A tap runs on past its row of the window, where it meets the zeros that pad the kernel.
    overrun = -(size * channels) % multiple
    surplus = divide_up(overrun, channels)  # In pixels.
    before, after = padding[1]
    x = jnp.pad(x, ((0, 0), (0, 0), (before, after + surplus), (0, 0)))
    last_start = 1 - size - surplus  # From the right edge, so that the whole tap lies in the row.
    return x, Windows(images, x.shape[1:3], (size, 1), stride, (padding[0], (0, last_start)))


def _slide(x: Array, packed: Array, windows: Windows) -> Array:
    if winograd.pays_off(x, len(packed) * LANES, windows):
        return winograd.convolve(x, packed, windows)
    return multiply(x, packed, windows)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
@partial(jax.jit, static_argnums=(2, 3))
def convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """`kernel` is square and float32. The products and the result have the type of `x`."""
    require(kernel.shape[1:3] == (len(kernel), x.shape[-1]), "a kernel for other inputs")
    x, windows = _arrange_input(x, len(kernel), stride, padding, 2)
    packed = pack(_arrange_kernel(kernel, 2), x.dtype.itemsize)
    return _slide(x, packed, windows)[..., : kernel.shape[-1]]


@partial(jax.jit, static_argnums=(0, 1))
def _gradients(stride: int, padding: Padding, saved: Any, gradient: Array) -> tuple[Array, Array]:
    x, kernel = saved
    size, _, inputs, outputs = kernel.shape
    arranged, windows = _arrange_input(x, size, stride, padding, LANES)
    padded, padded_kernel = pad_channels(gradient), _arrange_kernel(kernel, LANES)

    if winograd.pays_off(arranged, padded.shape[-1], windows):
        to_kernel = winograd.kernel_gradient(arranged, padded, windows)
    else:
        to_kernel = kernel_gradient(arranged, padded, windows, padded_kernel.shape[2])
    tap_inputs = size // windows.size[1] * inputs
    to_kernel = to_kernel[:, :tap_inputs, :outputs].reshape(kernel.shape)
    if inputs <= _MAX_NARROW_CHANNELS:  # Training never asks for a photo's gradient.
        plain = partial(
            Layers(x.dtype.name).convolve, kernel=kernel, stride=stride, padding=padding
        )
        return jax.linear_transpose(plain, x)(gradient)[0], to_kernel
    to_x = _slide(padded, pack_reversed(padded_kernel, x.dtype.itemsize), windows.reversed())
    return to_x[..., :inputs], to_kernel


convolve.defvjp(lambda x, kernel, *rest: (convolve(x, kernel, *rest), (x, kernel)), _gradients)
