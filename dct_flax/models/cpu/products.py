"""A convolution as a matrix product whose rows are fetched through a table, with no patches.

Pixels are rows of channels. The table says which pixel each tap of each window meets, or -1 for
padding, so that one kernel serves any size, stride and padding, forwards and backwards.
"""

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
    listed_rows,
    read_float32,
    read_tile,
    write,
    write_tile,
)
from dct_flax.models.cpu.windows import Windows, window_tiles
from dct_flax.models.cpu.xla_calls import SCRATCH_BYTES, ZERO_BYTES, Kernel, divide_up, require
from input_pipeline.support.jit import kernel_part

_WEIGHT_BYTES_PER_TASK = 320 * 1024  # They stay in the L2 cache while the pixels stream by.
_MIN_TILES_PER_TASK, _MAX_TILES_PER_TASK = 8, 64
_MIN_TASKS = 16
_TAP_BYTES = 8 * (ROWS + 1)
_MAX_TAPS = (SCRATCH_BYTES - ZERO_BYTES - TILE_BYTES) // _TAP_BYTES


@kernel_part
def _list_taps(listing: int, sources: int, taps: int, x: int, pixel_bytes: int, zeros: int) -> int:
    """Lists each tap's ROWS addresses and its number, but no tap that meets only padding."""
    count = 0
    for tap in range(taps):
        pixels = pointer(sources + tap * ROWS * 4, np.int32)
        entry = pointer(listing + count * _TAP_BYTES, np.int64)
        highest = -1
        for row in range(ROWS):
            entry[row] = zeros if pixels[row] < 0 else x + pixels[row] * pixel_bytes
            highest = max(highest, pixels[row])
        entry[ROWS] = tap
        count += highest >= 0
    return count


@kernel_part
def _finish_tile(sums: int, targets: int, out: int, pixel_bytes: int, item_size: int) -> None:
    """Writes a tile's rows to their pixels, and prefetches those of the next tile."""
    pixels = pointer(targets, np.int32)
    for row in range(ROWS):
        if pixels[row] < 0:
            break
        place = pixels[row] * pixel_bytes
        prefetch_bytes(out + place + ROWS * pixel_bytes, LANES * item_size)
        write(out + place, read_float32(sums + row * VECTOR_BYTES), item_size)


@Kernel
def _multiply(
    task: int,
    scratch: int,
    x: int,
    packed: int,
    sources: int,
    targets: int,
    zeros: int,
    out: int,
    x_bytes: int,
    tiles: int,
    matrices: int,
    taps: int,
    words: int,
    panels: int,
    task_tiles: int,
    task_panels: int,
    item_size: int,
) -> None:
    """A task makes some panels of channels for a band of tiles."""
    band, group = divmod(task, divide_up(panels, task_panels))
    sums, listing = scratch + ZERO_BYTES, scratch + ZERO_BYTES + TILE_BYTES
    out_bytes = panels * LANES * item_size
    # With one tap, no pixel is in the cache yet. Each panel fetches a slice of the next tile's.
    slice_bytes = ROWS * x_bytes // task_panels if taps == 1 else 0
    for tile in range(band * task_tiles, min((band + 1) * task_tiles, tiles)):
        live = _list_taps(listing, sources + tile * taps * ROWS * 4, taps, x, x_bytes, zeros)
        matrix = tile * matrices // tiles
        ahead = pointer(listing, np.int64)[ROWS - 1] + x_bytes
        for panel in range(group * task_panels, min((group + 1) * task_panels, panels)):
            prefetch_bytes(ahead, slice_bytes)
            ahead += slice_bytes
            total = read_tile(scratch, 0)
            for entry in range(listing, listing + live * _TAP_BYTES, _TAP_BYTES):
                tap = pointer(entry, np.int64)[ROWS]
                weights = packed + ((panel * matrices + matrix) * taps + tap) * words * VECTOR_BYTES
                total = add_product(total, listed_rows(entry), 4, weights, words, item_size)
            write_tile(sums, total, VECTOR_BYTES)
            first, pixels = panel * LANES * item_size, targets + tile * ROWS * 4
            _finish_tile(sums, pixels, out + first, out_bytes, item_size)


def multiply(x: Array, packed: Array, windows: Windows, matrices: int = 1) -> Array:
    """Returns the convolution in the type of `x`.

    With several `matrices` in `packed`, each is for an equal run of the tiles.
    """
    require(min(windows.shape) > 0, "an empty array")
    sources, targets = window_tiles(windows)
    (panels, all_taps, words, _), taps = packed.shape, sources.shape[1]
    out = jax.ShapeDtypeStruct((*windows.shape, panels * LANES), x.dtype)
    require(all_taps == matrices * taps <= _MAX_TAPS, f"a kernel of {all_taps} taps")
    groups = divide_up(4 * packed.size // matrices, _WEIGHT_BYTES_PER_TASK)
    task_panels = divide_up(panels, groups)
    groups = divide_up(panels, task_panels)
    tiles = len(targets)
    enough_bands = min(divide_up(_MIN_TASKS, groups), divide_up(tiles, _MIN_TILES_PER_TASK))
    bands = max(divide_up(tiles, _MAX_TILES_PER_TASK), enough_bands)
    task_tiles = divide_up(tiles, bands)
    return _multiply(
        groups * divide_up(tiles, task_tiles),
        x=x,
        packed=packed,
        sources=sources,
        targets=targets,
        zeros=jnp.zeros(words, np.int32),
        out=out,
        x_bytes=x.shape[-1] * x.dtype.itemsize,
        tiles=tiles,
        matrices=matrices,
        taps=taps,
        words=words,
        panels=panels,
        task_tiles=task_tiles,
        task_panels=task_panels,
        item_size=x.dtype.itemsize,
    )[0]
