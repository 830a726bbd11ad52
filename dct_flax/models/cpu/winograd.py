"""A 3x3 convolution in a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Each 6x6 patch and each kernel is evaluated, as a polynomial, at 6x6 points. There the convolution
is 36 separate products over channels, from which a 4x4 patch of the output is interpolated.
Rounding errors grow about tenfold, which float32 can spare and bfloat16 cannot.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dct_flax.models.cpu.kernel_gradient import products_by_part
from dct_flax.models.cpu.pointers import pointer, prefetch_bytes
from dct_flax.models.cpu.products import multiply
from dct_flax.models.cpu.vectors import (
    LANES,
    ROWS,
    VECTOR_BYTES,
    add_product,
    adjacent_rows,
    read_float32,
    read_tile,
    write_float32,
    write_tile,
)
from dct_flax.models.cpu.windows import Windows, window_sources
from dct_flax.models.cpu.xla_calls import ZERO_BYTES, Kernel, divide_up
from input_pipeline.support.jit import kernel_part

_POINTS = (0, 1, -1, 0.5, -2)  # And infinity. These round less than 0, 1, -1, 2 and -2 do.
_IN, _OUT = 6, 4  # The sides of a patch.


def _evaluation(coefficients: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_FROM_KERNEL = _evaluation(3)
_FROM_PATCH = np.linalg.inv(_evaluation(_IN)).T
_TO_PATCH = _evaluation(_OUT).T

_SIDE = 8  # Of the squares in scratch space, and of a padded matrix: a whole number of tiles.
_LINE_BYTES = _SIDE * VECTOR_BYTES
_VECTORS_PER_TASK = 128


@kernel_part
def _multiply_lines(
    matrix: int, source: int, target: int, lines: int, sides: tuple[int, int], zeros: int
) -> None:
    """Multiplies each line of a square by the matrix, and writes it as a column of another."""
    side_in, side_out = sides
    for line in range(lines):
        for row in range(0, side_out, ROWS):
            rows, vectors = adjacent_rows(matrix + 4 * row), source + line * _LINE_BYTES
            tile = add_product(read_tile(zeros, 0), rows, 4 * _SIDE, vectors, side_in, 4)
            write_tile(target + row * _LINE_BYTES + line * VECTOR_BYTES, tile, _LINE_BYTES)


@Kernel
def _transform_patches(
    task: int,
    scratch: int,
    x: int,
    matrix: int,
    sources: int,
    targets: int,
    out: int,
    patches: int,
    task_patches: int,
    side_in: int,
    side_out: int,
    panels: int,
) -> None:
    square = scratch + ZERO_BYTES
    halfway = square + _SIDE * _LINE_BYTES
    pixel_bytes, sides = panels * VECTOR_BYTES, (side_in, side_out)
    for patch in range(task * task_patches, min((task + 1) * task_patches, patches)):
        reads = pointer(sources + 4 * patch * side_in * side_in, np.int32)
        writes = pointer(targets + 4 * patch * side_out * side_out, np.int32)
        has_next = patch + 1 < patches
        for channel in range(0, pixel_bytes, VECTOR_BYTES):
            for row in range(side_in):
                for column in range(side_in):
                    at = row * side_in + column
                    coming = reads[at + has_next * side_in * side_in]
                    prefetch_bytes(x + coming * pixel_bytes + channel, VECTOR_BYTES)
                    source = scratch if reads[at] < 0 else x + reads[at] * pixel_bytes + channel
                    place = row * _LINE_BYTES + column * VECTOR_BYTES
                    write_float32(square + place, read_float32(source))
            _multiply_lines(matrix, square, halfway, side_in, sides, scratch)
            _multiply_lines(matrix, halfway, square, side_out, sides, scratch)
            for row in range(side_out):
                for column in range(side_out):
                    at = row * side_out + column
                    coming = writes[at + has_next * side_out * side_out]
                    prefetch_bytes(out + coming * pixel_bytes + channel, VECTOR_BYTES)
                    if writes[at] >= 0:
                        place = row * _LINE_BYTES + column * VECTOR_BYTES
                        y = read_float32(square + place)
                        write_float32(out + writes[at] * pixel_bytes + channel, y)


def _transform(
    x: Array,
    matrix: np.ndarray,
    sources: Array,
    targets: Array,
    shape: tuple[int, ...],
) -> Array:
    """Returns an array of `shape` made of matrix @ patch @ matrix.T, for each patch of `x`.

    The tables are [patches, the pixels of one], in `x` and in the result. -1 is outside either.
    """
    side_out, side_in = matrix.shape
    panels = x.shape[-1] // LANES
    task_patches = divide_up(_VECTORS_PER_TASK, panels)
    return _transform_patches(
        divide_up(len(sources), task_patches),
        x=x,
        matrix=np.pad(matrix.T, ((0, 0), (0, _SIDE - side_out))).astype(np.float32),
        sources=sources,
        targets=targets,
        out=jax.ShapeDtypeStruct((*shape, x.shape[-1]), np.float32),
        patches=len(sources),
        task_patches=task_patches,
        side_in=side_in,
        side_out=side_out,
        panels=panels,
    )[0]


def _across(before: int, points: int, after: int) -> Array:
    """Returns the table of an array [before, points, after], whose patches lie along axis 1."""
    numbers = jnp.arange(before * points * after, dtype=jnp.int32).reshape(before, points, after)
    return numbers.swapaxes(1, 2).reshape(-1, points)


def _patches(windows: Windows, side: int) -> Array:
    """Returns the table of the input's patches or the output's, padded to whole tiles."""
    images, height, width = windows.shape
    margin = (side - _OUT) // 2
    padding = tuple((margin, margin + -length % _OUT) for length in (height, width))
    table = window_sources(Windows(images, (height, width), (side, side), _OUT, padding)).T
    return jnp.pad(table, ((0, -len(table) % ROWS), (0, 0)), constant_values=-1)


def _at_points(x: Array, matrix: np.ndarray, windows: Windows) -> Array:
    """Returns [points, patches, channels]."""
    sources = _patches(windows, matrix.shape[1])
    shape = _IN * _IN, len(sources)
    return _transform(x, matrix, sources, _across(1, *shape), shape)


def pays_off(x: Array, outputs: int, windows: Windows) -> bool:
    form = x.dtype, windows.size, windows.stride, windows.spacing, windows.padding
    if form != (np.float32, (3, 3), 1, 1, ((1, 1), (1, 1))) or x.shape[-1] % LANES:
        return False
    images, height, width = windows.shape
    patches = images * divide_up(height, _OUT) * divide_up(width, _OUT)
    # As measured, transforming a kernel costs about 48 more patches, and a patch 40 more channels.
    cost = _IN * _IN * (patches + 48) * (1 + 40 / min(x.shape[-1], outputs))
    return cost < 0.8 * 9 * math.prod(windows.shape)


def convolve(x: Array, packed: Array, windows: Windows) -> Array:
    """Does what `multiply` does, where `pays_off` says so."""
    panels, taps, inputs, _ = packed.shape
    points = _IN * _IN
    tables = _across(panels, taps, inputs), _across(panels, points, inputs)
    kernels = _transform(packed, _FROM_KERNEL, *tables, (panels, points, inputs))
    values = _at_points(x, _FROM_PATCH, windows)
    shape = values.shape[:2]
    pointwise = Windows(1, shape, (1, 1), 1, ((0, 0), (0, 0)))
    products = multiply(values, kernels, pointwise, matrices=points)
    targets = _patches(windows, _OUT)
    return _transform(products, _TO_PATCH, _across(1, *shape), targets, windows.shape)


def kernel_gradient(x: Array, gradient: Array, windows: Windows) -> Array:
    """Returns float32 [taps, inputs, outputs]."""
    values = _at_points(x, _FROM_PATCH, windows)
    gradients = _at_points(gradient, _TO_PATCH.T, windows)
    points, patches, inputs = values.shape
    in_order = jnp.arange(points * patches, dtype=jnp.int32)[None]
    products = products_by_part(values, gradients, in_order, inputs, task_pixels=patches)
    tables = _across(1, points, inputs), _across(1, 9, inputs)
    return _transform(products, _FROM_KERNEL.T, *tables, (9, inputs))
