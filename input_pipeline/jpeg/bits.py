"""Reading the entropy-coded data. Its next bits are held at the top of an int64."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import Lowering, address, lanes_equal, load, splat, store

# Spare bytes after a stream. Overruns are checked once a block, which has at most 64 x 31 bits.
STREAM_PADDING = 512


@intrinsic
def _load_big_endian(_: Any, stream: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = address(context, builder, stream, values[0], values[1], 8)
        word = builder.load(builder.bitcast(pointer, ir.IntType(64).as_pointer()), align=1)
        return builder.bswap(word)

    return types.int64(stream, types.int64), emit


@intrinsic
def count_ones(_: Any, word: Any) -> Lowering:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@kernel_part
def peek(stream: np.ndarray, position: int) -> int:
    """Returns at least 57 bits from a bit position."""
    return _load_big_endian(stream, position >> 3) << (position & 7)


@kernel_part
def top(bits: int, count: int) -> int:
    """Returns the first `count` bits, from 1 to 63, as a number."""
    return int64(uint64(bits) >> uint64(-count & 63))


@kernel_part
def top_or_none(bits: int, count: int) -> int:
    """As `top`, for a count that may be 0."""
    return int64(uint64(bits) >> uint64(1) >> uint64(63 - count))


@kernel_part
def signed_value(bits: int, size: int) -> int:
    """Returns the number that `size` bits stand for. A leading 0 makes it negative (F.2.2.1)."""
    return top_or_none(bits, size) - (((1 << size) - 1) & (~bits >> 63))


@kernel_part
def unstuff(data: np.ndarray, cursor: int, stream: np.ndarray) -> tuple[int, int]:
    """Copies data up to the next marker, less the zero that follows each FF (B.1.1.5).

    Returns the bytes written and where the marker is, or the file's length if there is none.
    """
    length = 0
    while cursor < len(data):
        if cursor + 64 <= len(data):
            chunk = load(data, cursor, 64)
            store(stream, length, chunk)
            escapes = lanes_equal(chunk, 0xFF)
            if escapes == 0:
                cursor += 64
                length += 64
                continue
            cursor += trailing_zeros(escapes)
            length += trailing_zeros(escapes)
        byte = data[cursor]
        if byte == 0xFF:
            while cursor + 1 < len(data) and data[cursor + 1] == 0xFF:  # Fill bytes.
                cursor += 1
            if cursor + 1 < len(data) and data[cursor + 1] != 0:
                break
            cursor += 1
        stream[length] = byte
        cursor += 1
        length += 1
    store(stream, length, splat(np.uint8(0), 8))
    return length, min(cursor, len(data))
