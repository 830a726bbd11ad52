"""Rearranges a convolution's kernel into the order in which products read it.

A packed kernel is int32 [panels, taps, words, LANES]. A panel makes LANES output channels.
"""

import jax
import numpy as np
from jax import Array

from dct_flax.models.cpu.pointers import pointer
from dct_flax.models.cpu.vectors import (
    LANES,
    VECTOR_BYTES,
    read_float32,
    write,
    write_float32,
    write_pairs,
)
from dct_flax.models.cpu.xla_calls import ZERO_BYTES, Kernel, divide_up

_ROWS_PER_TASK = 32


@Kernel
def _pack(
    task: int, scratch: int, matrix: int, packed: int, words: int, panels: int, item_size: int
) -> None:
    row_bytes = panels * VECTOR_BYTES
    rows = range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, words))
    for panel in range(panels):
        for word in rows:
            source = matrix + word * (4 // item_size) * row_bytes + panel * VECTOR_BYTES
            target = packed + (panel * words + word) * VECTOR_BYTES
            if item_size == 4:
                write_float32(target, read_float32(source))
            else:
                write_pairs(target, read_float32(source), read_float32(source + row_bytes))


@Kernel
def _pack_reversed(
    task: int,
    scratch: int,
    kernel: int,
    packed: int,
    taps: int,
    inputs: int,
    outputs: int,
    item_size: int,
) -> None:
    """A task transposes LANES input channels of one tap, a square at a time."""
    panel, tap = divmod(task, taps)
    rows = kernel + ((taps - 1 - tap) * inputs + panel * LANES) * outputs * 4
    square = scratch + ZERO_BYTES
    words = LANES * item_size // 4
    for column in range(outputs // LANES):
        for row in range(LANES):
            floats = read_float32(rows + row * outputs * 4 + column * VECTOR_BYTES)
            write(square + row * VECTOR_BYTES, floats, item_size)
        source = pointer(square, np.int32)
        target = pointer(packed + (task * outputs + column * LANES) * LANES * item_size, np.int32)
        for word in range(words):
            for row in range(LANES):
                target[word * LANES + row] = source[row * LANES + word]


def _packed_shape(taps: int, inputs: int, outputs: int, item_size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((outputs // LANES, taps, inputs * item_size // 4, LANES), np.int32)


def pack(kernel: Array, item_size: int) -> Array:
    """`kernel` is float32 [height, width, an even number of inputs, whole vectors of outputs]."""
    height, width, inputs, outputs = kernel.shape
    packed = _packed_shape(height * width, inputs, outputs, item_size)
    words = packed.shape[1] * packed.shape[2]
    tasks, panels = divide_up(words, _ROWS_PER_TASK), packed.shape[0]
    return _pack(
        tasks, matrix=kernel, packed=packed, words=words, panels=panels, item_size=item_size
    )[0]


def pack_reversed(kernel: Array, item_size: int) -> Array:
    """Packs the mirrored, transposed kernel that carries gradients from outputs to inputs."""
    height, width, inputs, outputs = kernel.shape
    taps = height * width
    return _pack_reversed(
        taps * inputs // LANES,
        kernel=kernel,
        packed=_packed_shape(taps, outputs, inputs, item_size),
        taps=taps,
        inputs=inputs,
        outputs=outputs,
        item_size=item_size,
    )[0]
