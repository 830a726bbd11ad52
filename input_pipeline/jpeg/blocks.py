"""Decoding one block's part of a scan: sequential (Annex F) or progressive (Annex G).

Each function takes and returns a bit position in `stream`; CORRUPT lies past the end of any.
`block` is its place in the MCU, and `at` where it starts in `out`. `empty_run` counts the blocks
that an end-of-band code has declared to hold no new coefficient. `upcoming` has at least 16 bits
from the position: looking up with what is left of the last load keeps the next load off the chain
of dependent instructions.
"""

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from input_pipeline.jpeg.bits import count_ones, peek, signed_value, top, top_or_none
from input_pipeline.jpeg.huffman import NO_STEP, STEP, decode_symbol
from input_pipeline.jpeg.state import DC_LOOKUP_BITS, LOOKUP_BITS, Decoder
from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import lanes_equal, load, splat, store

CORRUPT = 1 << 62
# For each byte, the positions of its set bits.
_SET_BITS = np.argsort(
    1 - np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    kind="stable",
).astype(np.uint8)


@kernel_part
def _decode_dc(
    decoder: Decoder, block: int, stream: np.ndarray, position: int, upcoming: int
) -> tuple[int, int, int]:
    """Returns position, upcoming and the DC coefficient, of which the low 16 bits count."""
    slot, bits = decoder.dc_slot[block], peek(stream, position)
    step = decoder.steps[uint64(slot), top(upcoming, DC_LOOKUP_BITS)]
    if step != NO_STEP:
        used, difference = step & 0xFF, top(bits, step) + (step >> 48)
    else:
        length, size = decode_symbol(decoder, slot, bits)
        if length == 0 or size > 15:
            return CORRUPT, 0, 0
        used, difference = length + size, signed_value(bits << length, size)
    component = uint64(decoder.block_component[block])
    decoder.predictor[component] += difference
    return position + used, bits << (used & 63), decoder.predictor[component]


@kernel_part
def _decode_bands(
    decoder: Decoder,
    slot: int,
    stream: np.ndarray,
    position: int,
    upcoming: int,
    out: np.ndarray,
    at: int,
    first: int,
    last: int,
    low_bit: int,
) -> tuple[int, int, int]:
    """Fills AC bands `first` to `last`, zero so far. Returns position, upcoming and empty_run."""
    steps = decoder.steps[uint64(slot)].view(STEP)
    previous, end = at + first - 1, at + last
    while previous < end:
        step = steps[top(upcoming, LOOKUP_BITS)]
        bits, used, advance = peek(stream, position), int64(step.used), step.advance
        target = previous + step.to_last
        if target <= end:
            last_value = top(bits, used) + step.addend
            out[uint64(previous + step.to_first)] = step.first << low_bit
            out[uint64(target)] = last_value << low_bit
            previous += advance
            position += used
            upcoming = bits << (used & 63)
            continue
        length, symbol = decode_symbol(decoder, slot, bits)
        zeros, size = symbol >> 4, symbol & 15
        previous += zeros + 1
        if length == 0 or (size and previous > end):
            return CORRUPT, 0, 0
        if size:
            out[uint64(previous)] = signed_value(bits << length, size) << low_bit
        elif zeros < 15:
            empty_run = (1 << zeros) + top_or_none(bits << length, zeros) - 1
            return position + length + zeros, bits << (length + zeros), empty_run
        position += length + size
        upcoming = bits << (length + size)
    return position, upcoming, 0


@kernel_part
def decode_sequential(
    decoder: Decoder,
    block: int,
    stream: np.ndarray,
    position: int,
    upcoming: int,
    out: np.ndarray,
    at: int,
) -> tuple[int, int]:
    """Returns position and upcoming."""
    position, upcoming, dc = _decode_dc(decoder, block, stream, position, upcoming)
    if position == CORRUPT:
        return CORRUPT, 0
    store(out, at, splat(np.int16(0), 64))
    out[uint64(at)] = dc
    slot = decoder.ac_slot[block]
    position, upcoming, empty_run = _decode_bands(
        decoder, slot, stream, position, upcoming, out, at, 1, 63, 0
    )
    return CORRUPT if empty_run else position, upcoming


@kernel_part
def _list_set_bits(mask: int, positions: np.ndarray) -> int:
    count = 0
    for first in range(0, 64, 8):
        byte = mask >> first & 0xFF
        store(positions, count, load(_SET_BITS, 8 * byte, 8) + first)
        count += count_ones(byte)
    return count


@kernel_part
def _append_bits(collected: int, stream: np.ndarray, position: int, count: int) -> int:
    if count > 56:  # More than one load holds.
        collected = collected << 32 | top(peek(stream, position), 32)
        position += 32
        count -= 32
    return collected << count | top_or_none(peek(stream, position), count)


@kernel_part
def _refine_bands(
    decoder: Decoder,
    slot: int,
    stream: np.ndarray,
    position: int,
    empty_run: int,
    out: np.ndarray,
    at: int,
) -> tuple[int, int]:
    """Adds one bit to each AC band of the scan (G.1.2.3). Returns position and empty_run.

    Codes count only the bands that are still zero, and each other band on the way takes one
    correction bit. A list of the zero bands turns that walk into one lookup, and the correction
    bits are collected and applied at the end.
    """
    band, last, unit = decoder.first_band, decoder.last_band, 1 << decoder.low_bit
    in_scan = (-1 << band) & ~(-2 << last)
    nonzero = ~lanes_equal(load(out, at, 64), 0) & in_scan
    corrections = collected = 0
    if empty_run == 0:
        zero_count = _list_set_bits(~nonzero & in_scan, decoder.zero_bands)
        zeros_passed = 0
        while band <= last:
            bits = peek(stream, position)
            length, symbol = decode_symbol(decoder, slot, bits)
            zeros, size = symbol >> 4, symbol & 15
            if length == 0 or size > 1:
                return CORRUPT, 0
            if size == 0 and zeros < 15:
                empty_run = (1 << zeros) + top_or_none(bits << length, zeros)
                position += length + zeros
                break
            position += length + size
            zeros_passed += zeros + 1
            if zeros_passed > zero_count:
                if size:
                    return CORRUPT, 0
                break
            target = int64(decoder.zero_bands[uint64(zeros_passed - 1)])
            out[uint64(at + target)] = size * (unit if bits << length < 0 else -unit)
            passed = target - band - zeros
            corrections = _append_bits(corrections, stream, position, passed)
            position += passed
            collected += passed
            band = target + 1
    total = count_ones(nonzero)
    corrections = _append_bits(corrections, stream, position, total - collected)
    corrections = corrections << 1 << (63 - total)
    while corrections:
        index = uint64(at + trailing_zeros(nonzero))
        away_from_zero = unit * (int64(out[index]) >> 63 | 1)
        out[index] += away_from_zero & (corrections >> 63)
        corrections <<= 1
        nonzero &= nonzero - 1
    return position + total - collected, max(empty_run - 1, 0)


@kernel_part
def decode_progressive(
    decoder: Decoder,
    block: int,
    stream: np.ndarray,
    position: int,
    empty_run: int,
    out: np.ndarray,
    at: int,
) -> tuple[int, int]:
    """Returns position and empty_run."""
    first, last, low_bit = decoder.first_band, decoder.last_band, decoder.low_bit
    slot = decoder.ac_slot[block]
    upcoming = peek(stream, position)
    if first == 0 and decoder.refining:
        out[at] |= top(upcoming, 1) << low_bit
        return position + 1, 0
    if first == 0:
        position, _, dc = _decode_dc(decoder, block, stream, position, upcoming)
        out[at] = dc << low_bit
        return position, 0
    if decoder.refining:
        return _refine_bands(decoder, slot, stream, position, empty_run, out, at)
    if empty_run:
        return position, empty_run - 1
    position, _, empty_run = _decode_bands(
        decoder, slot, stream, position, upcoming, out, at, first, last, low_bit
    )
    return position, empty_run
