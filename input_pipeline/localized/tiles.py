"""Moves blocks into and out of vector lanes, a block to a lane.

A block is too small to fill a vector, and its pixels lie far apart. So the kernels transpose 64
blocks into a tile, whose row k holds byte k of every one of them. Any method is then plain
arithmetic on rows, whatever m is.
"""

import functools
from typing import Any

import numpy as np

from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import fence, join, load, shuffler, store

TILE_BLOCKS = 64
GROUP_TILES = 2  # Filled together, so that a kernel has independent work to overlap.
GROUP_BLOCKS = GROUP_TILES * TILE_BLOCKS
RUN_BYTES = 16  # Read from each block at a time.

# One round of a 16x16 byte transposition in each quarter of 16 vectors. Every processor has this
# interleaving as one instruction, and four rounds complete the transposition.
_interleave = shuffler(np.arange(1024).reshape(2, 8, 4, 2, 8).transpose(1, 3, 2, 4, 0).ravel())


@kernel_part
def locate_blocks(starts: np.ndarray, first: int, grid: tuple, side: int, row_size: int) -> None:
    """Sets where each of a group's blocks begins. Spare lanes repeat the image's last block."""
    rows, columns, channels = grid
    row, column = divmod(first, columns)
    lane = 0
    while lane < GROUP_BLOCKS and row < rows:
        count = min(columns - column, GROUP_BLOCKS - lane)
        for block in range(count):
            starts[np.uint64(lane + block)] = (row * row_size + (column + block) * channels) * side
        lane, row, column = lane + count, row + 1, 0
    for spare in range(lane, GROUP_BLOCKS):
        starts[spare] = starts[lane - 1]


@kernel_part
def _one_run(pixels: np.ndarray, starts: np.ndarray, lane: int, offset: int) -> Any:
    return load(pixels, starts[lane] + offset, RUN_BYTES)


def _doubled(runs: Any, lanes_apart: int) -> Any:
    @kernel_part
    def both(pixels: np.ndarray, starts: np.ndarray, lane: int, offset: int) -> Any:
        second = runs(pixels, starts, lane + lanes_apart, offset)
        return join(runs(pixels, starts, lane, offset), second)

    return both


# A run from each of a tile's blocks, in the order that `_interleave` takes: 0, 16, 32, 48, 1, 17...
_all_runs = functools.reduce(_doubled, (16, 32, 1, 2, 4, 8), _one_run)


@kernel_part
def gather_blocks(
    pixels: np.ndarray, starts: np.ndarray, m: int, channels: int, row_size: int, tiles: np.ndarray
) -> None:
    """Fills the tiles' rows in the order of a block's [y, x, channel].

    A run may pass the end of a block's line. The next line overwrites that excess, and each tile
    has RUN_BYTES spare rows for the last one's.
    """
    line_bytes = m * channels
    for index in range(GROUP_TILES):
        tile, tile_starts = tiles[index], starts[index * TILE_BLOCKS :]
        for y in range(m):
            for x in range(0, line_bytes, RUN_BYTES):
                offset, row = y * row_size + x, y * line_bytes + x
                if tile_starts[TILE_BLOCKS - 1] + offset + RUN_BYTES <= pixels.size:
                    runs = _all_runs(pixels, tile_starts, 0, offset)
                    for _ in range(4):
                        runs = _interleave(fence(runs))
                    store(tile, row * TILE_BLOCKS, runs)
                else:  # The run would pass the end of the image.
                    for byte in range(min(RUN_BYTES, line_bytes - x)):
                        for lane in range(TILE_BLOCKS):
                            tile[row + byte, lane] = pixels[tile_starts[lane] + offset + byte]


@kernel_part
def scatter_results(results: np.ndarray, place: int, target: tuple) -> None:
    """Writes one value to each of a group's n x n blocks, at a place counted row by row."""
    out, starts, n, channel, channels, row_size = target
    offset = place // n * row_size + place % n * channels + channel
    for lane in range(GROUP_BLOCKS):
        out[np.uint64(starts[lane] + offset)] = results[lane]
