"""The matrices that resample one component along one axis.

A filter lies in the scratch floats. First comes a list of which blocks each few outputs read. Then,
for each group of LANES outputs and each block that it reads, a tile [input, output] of D R^T D^T.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from input_pipeline.crop.geometry import Span
from input_pipeline.crop.resample.tiles import LANES, TILE, add_product
from input_pipeline.dct import DCT
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.simd import lanes_equal, load, maximum, minimum, splat, store

# What a block holds.
SAMPLES, COEFFICIENTS = 0, 1
_DCT_TILE = np.pad(DCT, [(0, 0), (0, LANES - 8)]).astype(np.float32)
_DCT_OF_TWO_BLOCKS = np.kron(np.eye(2), DCT.T).astype(np.float32, order="C")
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)
_ENTRY = 3  # Floats in each entry of the list.


class Axis(NamedTuple):
    """Where each output sample comes from. Sample i of the component covers i to i + 1."""

    start: float
    step: float  # Negative in a mirror image.
    size: int  # Output samples. The last is repeated to fill its block.
    radius: float  # Of the filter's middle lobe.
    lobes: int  # To either side: 1 for the triangle, 2 for the cubic.
    spread: float  # Each sample is the mean of two filters, this far to either side of its centre.
    samples: int  # In the component, without the encoder's padding.


@kernel_routine
def component_axis(span: Span, is_chroma: bool, density: float, samples: int) -> Axis:
    """Returns the axis of a component that has `density` samples for each pixel."""
    subsampling = span.subsampling if is_chroma else 1
    step = (span.stop - span.start) / span.size * density * subsampling
    size = -(-span.size // subsampling)
    if subsampling == 2 and density == 1:  # As an encoder would: resize, then average pairs.
        return Axis(span.start, step, size, max(abs(step) / 2, 1.0), span.lobes, step / 4, samples)
    return Axis(span.start * density, step, size, max(abs(step), 1.0), span.lobes, 0.0, samples)


@kernel_part
def is_whole_blocks(axis: Axis) -> bool:
    """Returns whether the axis just takes blocks as they are."""
    is_aligned = axis.start % 8 == 0 and axis.size % 8 == 0 and axis.spread == 0
    return is_aligned and axis.step == 1 and axis.start + axis.size <= axis.samples


@kernel_part
def _reach(axis: Axis) -> float:
    return axis.lobes * axis.radius + abs(axis.spread)


@kernel_routine
def blocks_read(axis: Axis, first: int, count: int) -> tuple[int, int]:
    """Returns the first input block that some output samples read, and how many they read."""
    one_end = axis.start + (first + 0.5) * axis.step
    other_end = axis.start + (min(first + count, axis.size) - 0.5) * axis.step
    low = min(max(math.floor(min(one_end, other_end) - _reach(axis) + 0.5), 0), axis.samples - 1)
    high = min(max(math.ceil(max(one_end, other_end) + _reach(axis) - 1.5), low), axis.samples - 1)
    return low >> 3, (high >> 3) - (low >> 3) + 1


@kernel_part
def most_blocks_read(axis: Axis, count: int) -> int:
    """Returns a bound on the blocks that so many neighbouring outputs read."""
    return int(min((count - 1) * abs(axis.step) + 2 * _reach(axis), axis.samples)) // 8 + 3


@kernel_part
def group_count(axis: Axis) -> int:
    return -(-axis.size // LANES)


@kernel_part
def _group_at(axis: Axis, group: int) -> int:
    return _ENTRY * LANES * group_count(axis) + group * TILE * most_blocks_read(axis, LANES)


@kernel_part
def filter_size(axis: Axis) -> int:
    return _group_at(axis, group_count(axis))


@kernel_part
def _weights(axis: Axis, centres: Any, sample: int) -> Any:
    """Returns Pillow's bilinear or bicubic filter at a sample, for each of the centres."""
    offset = (centres - (sample + 0.5)) * (1 / axis.radius)
    distance = maximum(offset, 0 - offset)
    if axis.lobes == 1:
        return maximum(1 - distance, 0)
    # Keys' cubic with a = -1/2. Each piece is 0 at the end to which it is held.
    near, far = minimum(distance, 1), minimum(maximum(distance, 1), 2)
    return (1.5 * near - 2.5) * near * near + 1 - 0.5 * (far - 1) * (far - 2) * (far - 2)


@kernel_part
def _add_filters(axis: Axis, centres: Any, samples: int, out: np.ndarray, at: int) -> None:
    """Adds a normalised filter around each centre to the rows of some tiles, one a sample."""
    centres = minimum(maximum(centres, 0.5 - axis.radius / 2), samples - 0.5 + axis.radius / 2)
    total = splat(np.float32(0), LANES)
    for sample in range(samples):
        total += _weights(axis, centres, sample)
    scale = (0.5 if axis.spread else 1.0) / total
    for sample in range(samples):
        added = _weights(axis, centres, sample) * scale
        store(out, at + LANES * sample, load(out, at + LANES * sample, LANES) + added)


@kernel_routine
def build_filter(axis: Axis, given: int, wanted: int, floats: np.ndarray, start: int) -> None:
    """Writes a filter's tiles, from blocks that hold what is `given` to what is `wanted`."""
    zeros = splat(np.float32(0), TILE)
    for group in range(group_count(axis)):
        first_block, blocks = blocks_read(axis, group * LANES, LANES)
        group_at = start + _group_at(axis, group)
        for block in range(blocks):
            store(floats, group_at + TILE * block, zeros)
        # Positions count from the first block read, so that float32 is precise enough.
        first_centre = axis.start + (group * LANES + 0.5) * axis.step - 8 * first_block
        lanes = minimum(load(_LANE_NUMBERS, 0, LANES), axis.size - 1 - group * LANES)
        centres = lanes * axis.step + first_centre
        samples = min(8 * blocks, axis.samples - 8 * first_block)
        for side in range(2 if axis.spread else 1):
            _add_filters(axis, centres + (2 * side - 1) * axis.spread, samples, floats, group_at)
        for at in range(group_at, group_at + TILE * blocks, TILE):
            if given == COEFFICIENTS:
                store(floats, at, add_product(zeros, _DCT_TILE, 0, floats, at, LANES))
            if wanted == COEFFICIENTS:
                tile = zeros
                for half in range(2):
                    tile = add_product(
                        tile, floats, at + 8 * half, _DCT_OF_TWO_BLOCKS, TILE * half, LANES
                    )
                store(floats, at, tile)


@kernel_part
def _is_unweighted(floats: np.ndarray, tile_at: int, lanes: int) -> bool:
    zeros = lanes
    for row in range(8):
        zeros &= lanes_equal(load(floats, tile_at + LANES * row, LANES), 0)
    return zeros == lanes


@kernel_routine
def list_reads(axis: Axis, at_once: int, among: int, floats: np.ndarray, start: int) -> None:
    """Writes a filter's list, with an entry for each `at_once` outputs.

    Of the blocks that `among` outputs read together, an entry leaves out those with no weight.
    """
    for together in range(0, axis.size, among):
        group_first, _ = blocks_read(axis, together & -LANES, LANES)
        first, count = blocks_read(axis, together, among)
        tiles_at = _group_at(axis, together // LANES) - TILE * group_first
        for output in range(together, min(together + among, axis.size), at_once):
            low, high, lanes = first, first + count - 1, ((1 << at_once) - 1) << output % LANES
            while low < high and _is_unweighted(floats, start + tiles_at + TILE * low, lanes):
                low += 1
            while low < high and _is_unweighted(floats, start + tiles_at + TILE * high, lanes):
                high -= 1
            at = start + _ENTRY * output
            floats[at], floats[at + 1] = low, high + 1
            floats[at + 2] = tiles_at + TILE * low + output % LANES


@kernel_part
def listed_read(floats: np.ndarray, start: int, output: int) -> tuple[int, int, int]:
    """Returns the first block that an output reads, the end, and where its weights start."""
    at = start + _ENTRY * output
    return int(floats[uint64(at)]), int(floats[uint64(at + 1)]), start + int(floats[uint64(at + 2)])
