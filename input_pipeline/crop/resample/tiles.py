"""The resampler's unit of work: a tile of 8 rows, held as one vector."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from input_pipeline.support.simd import Lowering, address, call_llvm, pick_lanes, repeat_scalar

LANES = 16
TILE = 8 * LANES


def _rows_of(builder: Any, tile: Any) -> list[Any]:
    width = tile.type.count // 8
    return [pick_lanes(builder, tile, tile, range(r * width, (r + 1) * width)) for r in range(8)]


def _row_pointers(context: Any, builder: Any, kind: Any, place: Any, row_type: Any) -> list[Any]:
    array, at, step = place
    starts = (builder.add(at, builder.mul(step, step.type(row))) for row in range(8))
    pointers = (address(context, builder, kind, array, start, row_type.count) for start in starts)
    return [builder.bitcast(pointer, row_type.as_pointer()) for pointer in pointers]


def multiplier(places: np.ndarray) -> Any:
    """Returns a kernel function for tile + A B, where B has its rows `b_step` apart.

    `places` says where each element of the 8 x 8 matrix A lies, or is -1 for one that is left out.
    """

    @intrinsic
    def multiply_add(
        _: Any, tile: Any, a: Any, a_at: Any, b: Any, b_at: Any, b_step: Any
    ) -> Lowering:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            sums, a_array, a_start, *b_place = values
            rows = _rows_of(builder, sums)
            for k, pointer in enumerate(_row_pointers(context, builder, b, b_place, rows[0].type)):
                b_row = builder.load(pointer, align=4)
                for r in np.flatnonzero(places[:, k] >= 0):
                    at = builder.add(a_start, a_start.type(int(places[r, k])))
                    factor = builder.load(address(context, builder, a, a_array, at, 1))
                    factors = repeat_scalar(builder, factor, b_row.type.count)
                    rows[r] = call_llvm(builder, "fmuladd", factors, b_row, rows[r])
            while len(rows) > 1:
                pairs = zip(rows[::2], rows[1::2], strict=True)
                rows = [pick_lanes(builder, x, y, range(2 * x.type.count)) for x, y in pairs]
            return rows[0]

        return tile(tile, a, types.int64, b, types.int64, types.int64), emit

    return multiply_add


@intrinsic
def store_rows(_: Any, array: Any, index: Any, step: Any, tile: Any) -> Lowering:
    """Stores a tile's rows `step` apart."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        rows = _rows_of(builder, values[3])
        pointers = _row_pointers(context, builder, array, values[:3], rows[0].type)
        for row, pointer in zip(rows, pointers, strict=True):
            builder.store(row, pointer, align=1)

    return types.void(array, types.int64, types.int64, tile), emit


# A as the left or right half of a tile in memory, and as the transpose of that.
_HALF_TILE = LANES * np.arange(8)[:, None] + np.arange(8)
add_product, add_transposed_product = multiplier(_HALF_TILE), multiplier(_HALF_TILE.T)
