"""Huffman tables (Annex C), and the lookup that decodes two coefficients at once.

A step says what the next LOOKUP_BITS bits do to a block. It is built as one int64, and read as the
fields of STEP, since a load for each is quicker than shifts and masks.

The addend lets the last coefficient's low bits lie beyond the lookup. A run of sixteen zeros and
the end of the block are written as a coefficient of 0, so that no step needs a branch.
"""

import numpy as np
from numba import int64, uint64

from input_pipeline.jpeg.bits import count_ones, signed_value, top
from input_pipeline.jpeg.state import DC_LOOKUP_BITS, LOOKUP_BITS, SPEC_BYTES, Decoder
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.simd import lanes_below, lanes_equal, load, store

STEP = np.dtype(
    [
        ("used", np.uint8),  # How many bits it consumes.
        ("to_first", np.uint8),  # How far the first coefficient is from the previous one.
        ("to_last", np.uint8),
        ("advance", np.uint8),  # As far as the last, or 64 at the end of the block.
        ("first", np.int16),
        ("addend", np.int16),  # The last coefficient is this plus the consumed bits, as a number.
    ],
    align=True,
)
FIRST_AC_SLOT = 4
END_OF_BLOCK = 0x00
SIXTEEN_ZEROS = 0xF0
NO_STEP = 64 << 16  # Reaches past any block, which sends the decoder to `decode_symbol`.


@kernel_part
def decode_symbol(decoder: Decoder, slot: int, bits: int) -> tuple[int, int]:
    """Returns the next code's length and symbol. The length is 0 if there is no such code."""
    entry = int64(decoder.symbols[uint64(slot), top(bits, LOOKUP_BITS)])
    if entry:
        return entry & 0xFF, entry >> 8
    limits = load(decoder.code_limit, 16 * slot, 16)
    shorter = count_ones(lanes_equal(lanes_below(top(bits, 16), limits), 0))
    if shorter == 16:
        return 0, 0
    index = top(bits, shorter + 1) + decoder.code_to_index[uint64(slot), shorter]
    return shorter + 1, int64(decoder.built_specs[uint64(slot), uint64(16 + index)])


@kernel_part
def _build_symbols(decoder: Decoder, slot: int) -> bool:
    spec, symbols = decoder.specs[slot], decoder.symbols[slot]
    code = index = filled = 0
    for length in range(1, 17):
        count = spec[length - 1]
        if code + count > 1 << length:
            return False
        decoder.code_to_index[slot, length - 1] = index - code
        decoder.code_limit[slot, length - 1] = (code + count) << (16 - length)
        if length <= LOOKUP_BITS:
            for symbol in spec[16 + index : 16 + index + count]:
                symbols[filled : filled + (1 << (LOOKUP_BITS - length))] = symbol << 8 | length
                filled += 1 << (LOOKUP_BITS - length)
        index += count
        code = (code + count) << 1
    symbols[filled:] = 0
    return True


@kernel_part
def _last_of_step(entry: int, bits: int, skipped_bits: int, skipped_bands: int) -> int:
    """Returns a step that ends with the symbol in `entry`, or NO_STEP if that does not fit."""
    length, symbol = entry & 0xFF, entry >> 8
    size, code_end = symbol & 15, skipped_bits + length
    # A coefficient needs its sign bit in view. Runs of empty blocks are left to the slow path.
    fits = (length > 0) & (code_end + (size > 0) <= LOOKUP_BITS)
    fits &= (size > 0) | (symbol == END_OF_BLOCK) | (symbol == SIXTEEN_ZEROS)
    is_negative = (bits << code_end) >= 0
    addend = -(top(bits, code_end) << size) - is_negative * ((1 << size) - 1)
    reach = skipped_bands + (symbol >> 4) + 1
    advance = 64 if symbol == END_OF_BLOCK else reach
    return (code_end + size) | reach << 16 | advance << 24 | addend << 48 if fits else NO_STEP


@kernel_part
def _build_steps(decoder: Decoder, slot: int) -> None:
    symbols, steps = decoder.symbols[slot], decoder.steps[slot]
    index = 0
    while index < len(steps):
        bits = index << (64 - LOOKUP_BITS)
        entry = int64(symbols[index])
        length, size, reach = entry & 0xFF, entry >> 8 & 15, (entry >> 12) + 1
        used = length + size
        alone = _last_of_step(entry, bits, 0, 0)
        if alone == NO_STEP or used >= LOOKUP_BITS:
            steps[index] = alone | reach << 8
            index += 1
            continue
        first = reach << 8 | (signed_value(bits << length, size) & 0xFFFF) << 32
        can_pair = entry >> 8 != END_OF_BLOCK
        for rest in range(1 << (LOOKUP_BITS - used)):
            following = int64(symbols[uint64(rest << used)])
            pair = _last_of_step(following, bits | rest << (64 - LOOKUP_BITS), used, reach)
            steps[uint64(index + rest)] = first | (pair if can_pair & (pair != NO_STEP) else alone)
        index += 1 << (LOOKUP_BITS - used)


@kernel_part
def _build_dc_steps(decoder: Decoder, slot: int) -> None:
    """A DC difference is a step of one coefficient. Its short lookup leaves the cache to the AC."""
    for index in range(1 << DC_LOOKUP_BITS):
        bits = index << (64 - DC_LOOKUP_BITS)
        entry = int64(decoder.symbols[slot, top(bits, LOOKUP_BITS)])
        fits = entry & 0xFF < DC_LOOKUP_BITS and entry >> 8 <= 15
        decoder.steps[slot, index] = _last_of_step(entry, bits, 0, 0) if fits else NO_STEP


@kernel_routine
def prepare_table(decoder: Decoder, slot: int) -> bool:
    """Builds a slot's lookups, unless they are up to date. Returns whether the table is valid."""
    spec, built = decoder.specs[slot], decoder.built_specs[slot]
    if lanes_equal(load(spec, 0, 16), 0) == 0xFFFF:
        return False
    unchanged = True
    for at in range(0, SPEC_BYTES, 16):
        unchanged &= lanes_equal(load(spec, at, 16) - load(built, at, 16), 0) == 0xFFFF
    if unchanged:
        return True
    built[:] = 0
    if not _build_symbols(decoder, slot):
        return False
    if slot >= FIRST_AC_SLOT:
        _build_steps(decoder, slot)
    else:
        _build_dc_steps(decoder, slot)
    store(built, 0, load(spec, 0, SPEC_BYTES))
    return True
