"""The second pass for a DCT network: lines combined into blocks of coefficients."""

from typing import Any

import numpy as np
from numba import uint64

from input_pipeline.crop.resample.planes import (
    Plane,
    Planes,
    Scratch,
    fill_ring,
    lines_at,
    prepare_plane,
    scratch_for,
)
from input_pipeline.crop.resample.tiles import LANES, TILE, add_transposed_product
from input_pipeline.crop.resample.weights import COEFFICIENTS, is_whole_blocks, listed_read
from input_pipeline.dct import UNZIGZAG, ZIGZAG
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.simd import (
    convert,
    load,
    maximum,
    minimum,
    rint,
    shuffler,
    splat,
    store,
)

_ROW, _COLUMN = np.divmod(ZIGZAG, 8)
_left_block = shuffler(LANES * _ROW + _COLUMN)
_right_block = shuffler(LANES * _ROW + _COLUMN + 8)
_transpose = shuffler(UNZIGZAG[8 * _COLUMN + _ROW])


@kernel_part
def _put_bands(
    rounded: Any, settings: np.void, out: np.ndarray, at: int, spare: np.ndarray
) -> None:
    bands, count = settings["bands"], settings["band_count"]
    if count == 64:
        store(out, at, rounded)
        return
    store(spare, 0, rounded)
    if settings["bands_in_sixteens"]:
        for index in range(0, count, 16):
            store(out, at + index, load(spare, bands[uint64(index)], 16))
    else:
        for index in range(count):
            store(out, at + index, load(spare, bands[index], 1))


@kernel_part
def _rounded(block: Any, settings: np.void, component: int) -> Any:
    if settings["quantises"]:
        steps = load(settings["steps"], 64 * min(component, 1), 64)
        block = rint(block / steps) * steps
    return convert(minimum(maximum(block, -32768), 32767), np.int16)


@kernel_part
def _copy_plane(
    blocks: np.ndarray, plane: Plane, steps: Any, settings: np.void, out: np.ndarray, channel: int
) -> None:
    """Does what `_resample_plane` would when it takes whole blocks and quantises nothing."""
    top, left = int(plane.down.start) // 8, int(plane.across.start) // 8
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            at = plane.origin + (top + row) * plane.row_step + (left + column) * plane.block_step
            out_at = (row * out.shape[1] + column) * out.shape[2] + channel
            _put_bands(load(blocks, at, 64) * steps, settings, out, out_at, blocks)


@kernel_part
def _resample_plane(
    blocks: np.ndarray,
    plane: Plane,
    scratch: Scratch,
    floats: np.ndarray,
    settings: np.void,
    component: int,
    is_transposed: bool,
    out: np.ndarray,
) -> None:
    row_step, column_step = out.shape[1] * out.shape[2], out.shape[2]
    if is_transposed:
        row_step, column_step = column_step, row_step
    for y in range(0, plane.down.size, 8):
        first, end, weights_at = listed_read(floats, scratch.down, y)
        fill_ring(blocks, plane, scratch, first, end, floats)
        at = y // 8 * row_step + component // 2 * settings["band_count"]
        for x in range(0, plane.across.size, LANES):
            tile = splat(np.float32(0), TILE)
            for row in range(first, end):
                tile_at, line_at = weights_at + TILE * (row - first), lines_at(scratch, row) + x
                tile = add_transposed_product(tile, floats, tile_at, floats, line_at, scratch.width)
            left, right = _left_block(tile), _right_block(tile)
            if is_transposed:
                left, right = _transpose(left), _transpose(right)
            _put_bands(_rounded(left, settings, component), settings, out, at, blocks)
            if x + 8 < plane.across.size:
                right_at = at + column_step
                _put_bands(_rounded(right, settings, component), settings, out, right_at, blocks)
            at += 2 * column_step


@kernel_routine
def write_coefficients(
    blocks: np.ndarray,
    planes: Planes,
    count: int,
    given: int,
    floats: np.ndarray,
    settings: np.void,
    is_transposed: bool,
    y: np.ndarray,
    cbcr: np.ndarray,
) -> None:
    """Fills one image's outputs from `count` planes. The first block of `blocks` is scratch."""
    keeps_blocks = given == COEFFICIENTS and not (is_transposed or settings["quantises"])
    for component in range(count):
        plane, out = planes[component], cbcr if component else y
        if keeps_blocks and is_whole_blocks(plane.down) and is_whole_blocks(plane.across):
            steps = convert(load(floats, scratch_for(planes, component).steps, 64), np.int16)
            channel = component // 2 * settings["band_count"]
            _copy_plane(blocks, plane, steps, settings, out, channel)
        else:
            scratch = prepare_plane(planes, component, given, COEFFICIENTS, floats)
            _resample_plane(blocks, plane, scratch, floats, settings, component, is_transposed, out)
    if count == 1:
        for at in range(cbcr.size):
            store(cbcr, at, splat(np.int16(0), 1))
