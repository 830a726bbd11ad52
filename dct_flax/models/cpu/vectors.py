"""Vectors of channels in float32 or bfloat16, and the tile of sums that products are made in.

Products read 32-bit words. A word is one float32, or two bfloat16s whose products go to one sum.
An `item_size` of 4 or 2 says which of the two types an array holds.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils
from numba.extending import intrinsic

from dct_flax.models.cpu.features import HAS_AVX512, HAS_BFLOAT16
from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import Lowering, Vector, call_llvm, pick_lanes, repeat_scalar

# A tile of ROWS x LANES sums fills half of the vector registers.
ROWS, LANES = (8, 32) if HAS_AVX512 else (4, 16)
VECTOR_BYTES = 4 * LANES
TILE_BYTES = ROWS * VECTOR_BYTES

_FLOATS = Vector(types.float32, LANES)
_TILE, _ADDRESSES = types.UniTuple(_FLOATS, ROWS), types.UniTuple(int64, ROWS)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_FLOAT_LANES, _WORD_LANES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT32, LANES)
_HALF_LANES = ir.VectorType(ir.IntType(16), LANES)


class _Bfloat(ir.Type):
    """LLVM has this type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_LANES = ir.VectorType(_Bfloat(), 32)  # One AVX-512 register.


def _emitted(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *values)` into a kernel function of those values."""

    def decorate(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def lowering(*_: Any) -> Lowering:
            return signature, lambda _, builder, __, values: emit(builder, *values)

        return intrinsic(lowering)

    return decorate


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _round_to_bfloat16(builder: Any, floats: Any) -> Any:
    if HAS_BFLOAT16:
        return builder.bitcast(builder.fptrunc(floats, _BFLOAT_LANES), _HALF_LANES)
    bits = builder.bitcast(floats, _WORD_LANES)
    odd = builder.and_(builder.lshr(bits, _WORD_LANES(16)), _WORD_LANES(1))  # Ties go to even.
    rounded = builder.add(bits, builder.add(odd, _WORD_LANES(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, _WORD_LANES(16)), _HALF_LANES)


def _spaced(builder: Any, address: Any, step: Any) -> list[Any]:
    return [builder.add(address, builder.mul(step, _INT64(row))) for row in range(ROWS)]


@_emitted(_FLOATS(int64))
def read_float32(builder: Any, address: Any) -> Any:
    return _load(builder, address, _FLOAT_LANES)


write_float32 = _emitted(void(int64, _FLOATS))(_store)


@_emitted(_FLOATS(int64))
def _read_bfloat16(builder: Any, address: Any) -> Any:
    bits = builder.zext(_load(builder, address, _HALF_LANES), _WORD_LANES)
    return builder.bitcast(builder.shl(bits, _WORD_LANES(16)), _FLOAT_LANES)


@_emitted(void(int64, _FLOATS))
def _write_bfloat16(builder: Any, address: Any, floats: Any) -> None:
    _store(builder, address, _round_to_bfloat16(builder, floats))


@kernel_part
def read(address: int, item_size: int) -> Any:
    return read_float32(address) if item_size == 4 else _read_bfloat16(address)


@kernel_part
def write(address: int, floats: Any, item_size: int) -> None:
    if item_size == 4:
        write_float32(address, floats)
    else:
        _write_bfloat16(address, floats)


@_emitted(void(int64, _FLOATS, _FLOATS))
def write_pairs(builder: Any, address: Any, first: Any, second: Any) -> None:
    """Writes a vector of words, each the bfloat16 of a lane of `first` and that of `second`."""
    first, second = (_round_to_bfloat16(builder, floats) for floats in (first, second))
    order = [lane + LANES * half for lane in range(LANES) for half in (0, 1)]
    _store(builder, address, pick_lanes(builder, first, second, order))


@_emitted(_FLOATS(_FLOATS, _FLOATS))
def where_positive(builder: Any, condition: Any, floats: Any) -> Any:
    """Returns `floats`, but zero in each lane where `condition` is zero or less."""
    zero = _FLOAT_LANES(None)
    return builder.select(builder.fcmp_ordered("<=", condition, zero), zero, floats)


@_emitted(_FLOATS(_FLOATS, _FLOATS))
def larger(builder: Any, first: Any, second: Any) -> Any:
    """A NaN in either wins."""
    return call_llvm(builder, "maximum", first, second)


@_emitted(_TILE(int64, int64))
def read_tile(builder: Any, address: Any, row_bytes: Any) -> Any:
    rows = _spaced(builder, address, row_bytes)
    return cgutils.pack_array(builder, [_load(builder, at, _FLOAT_LANES) for at in rows])


@_emitted(void(int64, _TILE, int64))
def write_tile(builder: Any, address: Any, tile: Any, row_bytes: Any) -> None:
    for row, at in enumerate(_spaced(builder, address, row_bytes)):
        _store(builder, at, builder.extract_value(tile, row))


@_emitted(_ADDRESSES(int64))
def listed_rows(builder: Any, address: Any) -> Any:
    """Returns the ROWS addresses that are stored at an address."""
    return _load(builder, address, ir.ArrayType(_INT64, ROWS))


@_emitted(_ADDRESSES(int64))
def adjacent_rows(builder: Any, address: Any) -> Any:
    """Returns the addresses of ROWS consecutive words."""
    return cgutils.pack_array(builder, _spaced(builder, address, _INT64(4)))


def _add_float32_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    factors = (builder.bitcast(words, _FLOAT_LANES) for words in (left, right))
    return call_llvm(builder, "fmuladd", *factors, sums)


def _add_bfloat16_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    if not HAS_BFLOAT16:
        for widen, by in ((builder.shl, 16), (builder.and_, -(2**16))):
            halves = (widen(words, _WORD_LANES(by)) for words in (left, right))
            sums = _add_float32_products(builder, sums, *halves)
        return sums
    floats, pairs = ir.VectorType(ir.FloatType(), 16), _BFLOAT_LANES
    instruction = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(floats, [floats, pairs, pairs]),
        "llvm.x86.avx512bf16.dpbf16ps.512",
    )
    registers = []
    for lanes in (range(16), range(16, 32)):
        total, *factors = (
            pick_lanes(builder, whole, whole, lanes) for whole in (sums, right, left)
        )
        factors = [builder.bitcast(words, pairs) for words in factors]
        registers.append(builder.call(instruction, [total, *factors]))
    return pick_lanes(builder, registers[0], registers[1], range(LANES))


def _outer_product(add_products: Any) -> Any:
    """Returns a kernel function that adds, to each row of a tile, a word times a vector."""

    @_emitted(_TILE(_TILE, _ADDRESSES, int64, int64))
    def add_outer_product(builder: Any, tile: Any, rows: Any, offset: Any, vector: Any) -> Any:
        right, updated = _load(builder, vector, _WORD_LANES), []
        for row in range(ROWS):
            word = _load(builder, builder.add(builder.extract_value(rows, row), offset), _INT32)
            left = repeat_scalar(builder, word, LANES)
            updated.append(add_products(builder, builder.extract_value(tile, row), left, right))
        return cgutils.pack_array(builder, updated)

    return add_outer_product


_float32_step = _outer_product(_add_float32_products)
_bfloat16_step = _outer_product(_add_bfloat16_products)


@kernel_part
def add_product(tile: Any, rows: Any, step: int, panel: int, words: int, item_size: int) -> Any:
    """Returns tile + left @ right, which is where a network spends nearly all of its time.

    Row r of `left` is `words` words, `step` bytes apart from the address rows[r]. `right` is as
    many vectors of words, end to end from the address `panel`.
    """
    if item_size == 4:
        for word in range(words):
            tile = _float32_step(tile, rows, word * step, panel + word * VECTOR_BYTES)
    else:
        for word in range(words):
            tile = _bfloat16_step(tile, rows, word * step, panel + word * VECTOR_BYTES)
    return tile
