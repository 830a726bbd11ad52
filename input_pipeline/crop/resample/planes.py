"""The first pass, for either output: a component's rows of blocks, resampled to the crop's width.

Each row of blocks becomes 8 lines of floats. They are made when the second pass first needs them,
in a ring that stays in the cache.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from input_pipeline.crop.resample.tiles import LANES, TILE, multiplier, store_rows
from input_pipeline.crop.resample.weights import (
    COEFFICIENTS,
    Axis,
    blocks_read,
    build_filter,
    filter_size,
    list_reads,
    listed_read,
    most_blocks_read,
)
from input_pipeline.dct import UNZIGZAG
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.simd import convert, lanes_equal, load, splat, store

LOW_BANDS = 16  # All that is kept of a component that shrinks a lot.
STRIP = 32  # A line is a whole number of strips of this many floats.
_BLOCK = 64 + LANES  # Floats for a dequantised block, and for a note on it.
_PLACES = UNZIGZAG.reshape(8, 8)
_add_block = multiplier(_PLACES)
_add_low_bands = multiplier(np.where(_PLACES < LOW_BANDS, _PLACES, -1))


class Plane(NamedTuple):
    """One component's int16 blocks, zig-zag, and the crop's path through them."""

    origin: int  # Where its top left block would be. Only those that the axes read need exist.
    row_step: int
    block_step: int
    skips_high_bands: bool
    down: Axis
    across: Axis


Planes = tuple[Plane, Plane, Plane]


class Scratch(NamedTuple):
    """Where a plane's work lies in the scratch floats."""

    down: int  # The two filters, which planes with the same axes share.
    across: int
    steps: int  # Of quantisation.
    blocks: int  # One row of them, dequantised.
    held: int  # Which row of blocks each slot of the ring holds.
    lines: int
    end: int
    left: int  # The blocks that are read.
    columns: int
    top: int
    slot_mask: int
    width: int  # Of a line.


@kernel_part
def _has_new_axes(planes: Planes, index: int) -> bool:
    plane, previous = planes[index], planes[max(index - 1, 0)]
    return index == 0 or plane.down != previous.down or plane.across != previous.across


@kernel_routine
def scratch_for(planes: Planes, index: int) -> Scratch:
    down_at = across_at = end = 0
    for component in range(3):
        down, across = planes[component].down, planes[component].across
        if _has_new_axes(planes, component):
            down_at, across_at = end, end + filter_size(down)
            end = across_at + filter_size(across)
        top, rows = blocks_read(down, 0, down.size)
        left, columns = blocks_read(across, 0, across.size)
        slots = 1
        while slots < most_blocks_read(down, 8):
            slots *= 2
        width = -(-across.size // STRIP) * STRIP + LANES  # A power of two would crowd the cache.
        steps, blocks, held = end, end + 64, end + 64 + _BLOCK * columns
        lines = held + max(slots, LANES)
        end = lines + 8 * width * min(slots, rows)
        if component == index:
            break
    return Scratch(
        down_at, across_at, steps, blocks, held, lines, end, left, columns, top, slots - 1, width
    )


@kernel_routine
def prepare_plane(
    planes: Planes, index: int, given: int, wanted: int, floats: np.ndarray
) -> Scratch:
    """Builds a plane's filters, unless the plane before it had the same, and empties its ring."""
    plane, scratch = planes[index], scratch_for(planes, index)
    if _has_new_axes(planes, index):
        build_filter(plane.across, given, wanted, floats, scratch.across)
        list_reads(plane.across, 8, LANES, floats, scratch.across)
        build_filter(plane.down, given, wanted, floats, scratch.down)
        list_reads(plane.down, 8 if wanted == COEFFICIENTS else 1, 8, floats, scratch.down)
    for at in range(scratch.held, scratch.lines):
        floats[at] = -1
    return scratch


@kernel_part
def lines_at(scratch: Scratch, row: int) -> int:
    """Returns where the ring has the lines of a row of blocks."""
    return scratch.lines + 8 * scratch.width * ((row - scratch.top) & scratch.slot_mask)


@kernel_part
def _dequantise_row(
    blocks: np.ndarray, plane: Plane, scratch: Scratch, row: int, floats: np.ndarray
) -> None:
    """Notes too which blocks have only low bands, as most chroma has. They cost a quarter."""
    at = plane.origin + row * plane.row_step + scratch.left * plane.block_step
    for column in range(scratch.columns):
        to = scratch.blocks + _BLOCK * column
        is_low = plane.skips_high_bands or lanes_equal(load(blocks, at, 64), 0) >> LOW_BANDS == -1
        floats[uint64(to + 64)] = is_low
        if is_low:
            low = convert(load(blocks, at, LOW_BANDS), np.float32)
            store(floats, to, low * load(floats, scratch.steps, LOW_BANDS))
        else:
            whole = convert(load(blocks, at, 64), np.float32)
            store(floats, to, whole * load(floats, scratch.steps, 64))
        at += plane.block_step


@kernel_routine
def fill_ring(
    blocks: np.ndarray, plane: Plane, scratch: Scratch, first: int, end: int, floats: np.ndarray
) -> None:
    """Brings rows of blocks into the ring, unless they are there."""
    for row in range(first, end):
        held = uint64(scratch.held + ((row - scratch.top) & scratch.slot_mask))
        if floats[held] == row:
            continue
        floats[held] = row
        _dequantise_row(blocks, plane, scratch, row, floats)
        for x in range(0, plane.across.size, 8):
            left, right, weights_at = listed_read(floats, scratch.across, x)
            tile = splat(np.float32(0), 64)
            for column in range(left - scratch.left, right - scratch.left):
                at = scratch.blocks + _BLOCK * column
                if floats[uint64(at + 64)] > 0:
                    tile = _add_low_bands(tile, floats, at, floats, weights_at, LANES)
                else:
                    tile = _add_block(tile, floats, at, floats, weights_at, LANES)
                weights_at += TILE
            store_rows(floats, lines_at(scratch, row) + x, scratch.width, tile)
