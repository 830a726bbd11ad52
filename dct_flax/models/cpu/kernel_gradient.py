"""The gradient of a convolution's kernel: for each tap, inputs.T @ output gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dct_flax.models.cpu.pointers import pointer, prefetch_bytes
from dct_flax.models.cpu.vectors import (
    LANES,
    ROWS,
    TILE_BYTES,
    VECTOR_BYTES,
    add_product,
    adjacent_rows,
    read,
    read_float32,
    read_tile,
    write_float32,
    write_pairs,
    write_tile,
)
from dct_flax.models.cpu.windows import Windows, window_sources
from dct_flax.models.cpu.xla_calls import SCRATCH_BYTES, ZERO_BYTES, Kernel, divide_up
from input_pipeline.support.jit import kernel_part, kernel_routine

# A task makes a block of the gradient. It copies a chunk of pixels at a time into panels, of which
# two fit the L1 cache. All its panels and the block fit the L2 cache.
_BLOCK_CHANNELS = 256
_BLOCK_PANELS = _BLOCK_CHANNELS // LANES
_CHUNK_WORDS = 128
_PANEL_BYTES = _CHUNK_WORDS * VECTOR_BYTES + 64  # The extra line spreads them over the cache.

# The layout of the scratch space.
_X_PIXELS = ZERO_BYTES
_GRADIENT_PIXELS = _X_PIXELS + 2 * _CHUNK_WORDS * 8
_X_PANELS = _GRADIENT_PIXELS + 2 * _CHUNK_WORDS * 8
_GRADIENT_PANELS = _X_PANELS + _BLOCK_PANELS * _PANEL_BYTES
_BLOCK = _GRADIENT_PANELS + _BLOCK_PANELS * _PANEL_BYTES
assert _BLOCK + 4 * _BLOCK_CHANNELS**2 <= SCRATCH_BYTES and 4 * _BLOCK_CHANNELS <= ZERO_BYTES

_MIN_TASKS = 16
_MIN_PIXELS_PER_TASK = 1024


@kernel_routine
def _fill_panels(panels: int, count: int, pixels: int, words: int, item_size: int) -> None:
    """Copies the pixels whose addresses are listed. In bfloat16, two pixels make a word."""
    addresses = pointer(pixels, np.int64)
    for word in range(words):
        for panel in range(count):
            target = panels + panel * _PANEL_BYTES + word * VECTOR_BYTES
            if item_size == 4:
                write_float32(target, read_float32(addresses[word] + panel * VECTOR_BYTES))
            else:
                first, second = addresses[2 * word], addresses[2 * word + 1]
                offset = panel * LANES * 2
                write_pairs(target, read(first + offset, 2), read(second + offset, 2))


@kernel_part
def _block_side(block: int, channels: int) -> tuple[int, int]:
    """Returns a block's first channel and its number of panels. Blocks are about equal."""
    panels = channels // LANES
    blocks = divide_up(panels, _BLOCK_PANELS)
    first = block * panels // blocks
    return first * LANES, (block + 1) * panels // blocks - first


@Kernel
def _sum_products(
    task: int,
    scratch: int,
    x: int,
    gradient: int,
    sources: int,
    out: int,
    x_bytes: int,
    pixels: int,
    task_pixels: int,
    taps: int,
    inputs: int,
    outputs: int,
    item_size: int,
) -> None:
    task, output_block = divmod(task, divide_up(outputs, _BLOCK_CHANNELS))
    task, input_block = divmod(task, divide_up(inputs, _BLOCK_CHANNELS))
    part, tap = divmod(task, taps)
    first_input, input_panels = _block_side(input_block, inputs)
    first_output, output_panels = _block_side(output_block, outputs)
    corner = out + (((part * taps + tap) * inputs + first_input) * outputs + first_output) * 4
    x, gradient = x + first_input * item_size, gradient + first_output * item_size
    out_bytes, vector_bytes = outputs * item_size, LANES * item_size

    met = pointer(sources + tap * pixels * 4, np.int32)
    x_pixels = pointer(scratch + _X_PIXELS, np.int64)
    gradient_pixels = pointer(scratch + _GRADIENT_PIXELS, np.int64)
    pixel, end = part * task_pixels, min((part + 1) * task_pixels, pixels)
    per_word, is_first = 4 // item_size, True
    while pixel < end:
        count = 0
        while pixel < end and count < _CHUNK_WORDS * per_word:
            x_pixels[count] = x + met[pixel] * x_bytes
            gradient_pixels[count] = gradient + pixel * out_bytes
            count += met[pixel] >= 0
            pixel += 1
        if count % per_word:
            x_pixels[count] = gradient_pixels[count] = scratch
        words = divide_up(count, per_word)
        _fill_panels(scratch + _X_PANELS, input_panels, scratch + _X_PIXELS, words, item_size)
        _fill_panels(
            scratch + _GRADIENT_PANELS, output_panels, scratch + _GRADIENT_PIXELS, words, item_size
        )

        # Each tile fetches a slice of the next chunk's pixels.
        sums, ahead = scratch + _BLOCK, pixel
        quota = divide_up(_CHUNK_WORDS * per_word, input_panels * output_panels * LANES // ROWS)
        for left in range(input_panels):
            for right in range(output_panels):
                panel = scratch + _GRADIENT_PANELS + right * _PANEL_BYTES
                for lane in range(0, LANES, ROWS):
                    for coming in range(ahead, min(ahead + quota, end)):
                        prefetch_bytes(x + met[coming] * x_bytes, input_panels * vector_bytes)
                        prefetch_bytes(gradient + coming * out_bytes, output_panels * vector_bytes)
                    ahead += quota
                    rows = adjacent_rows(scratch + _X_PANELS + left * _PANEL_BYTES + 4 * lane)
                    total = read_tile(scratch if is_first else sums, VECTOR_BYTES)
                    total = add_product(total, rows, VECTOR_BYTES, panel, words, item_size)
                    if pixel < end:
                        write_tile(sums, total, VECTOR_BYTES)
                    else:
                        place = ((left * LANES + lane) * outputs + right * LANES) * 4
                        write_tile(corner + place, total, 4 * outputs)
                    sums += TILE_BYTES
        is_first = False


def _blocks(taps: int, inputs: int, outputs: int) -> int:
    return taps * divide_up(inputs, _BLOCK_CHANNELS) * divide_up(outputs, _BLOCK_CHANNELS)


def products_by_part(
    x: Array, gradient: Array, sources: Array, inputs: int, task_pixels: int
) -> Array:
    """Returns float32 [parts, taps, inputs, outputs], each part summed over `task_pixels`."""
    (taps, pixels), outputs = sources.shape, gradient.shape[-1]
    parts = divide_up(pixels, task_pixels)
    return _sum_products(
        parts * _blocks(taps, inputs, outputs),
        x=x,
        gradient=gradient,
        sources=sources,
        out=jax.ShapeDtypeStruct((parts, taps, inputs, outputs), np.float32),
        x_bytes=x.shape[-1] * x.dtype.itemsize,
        pixels=pixels,
        task_pixels=task_pixels,
        taps=taps,
        inputs=inputs,
        outputs=outputs,
        item_size=x.dtype.itemsize,
    )[0]


def kernel_gradient(x: Array, gradient: Array, windows: Windows, inputs: int) -> Array:
    """Returns float32 [taps, inputs, outputs], where a tap reads `inputs` values of `x`."""
    sources = window_sources(windows)
    taps, pixels = sources.shape
    parts = divide_up(_MIN_TASKS, _blocks(taps, inputs, gradient.shape[-1]))
    task_pixels = max(divide_up(pixels, parts), _MIN_PIXELS_PER_TASK)
    sums = products_by_part(x, gradient, sources, inputs, task_pixels)
    # XLA fuses additions into what follows. Its reductions spin while our tasks hold the threads.
    return functools.reduce(jnp.add, jnp.unstack(sums))
