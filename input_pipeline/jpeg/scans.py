"""Walking a file's scans, block by block, into the windows that the decoder keeps."""

from typing import Any

import numpy as np
from numba import int64, uint64

from input_pipeline.jpeg import status
from input_pipeline.jpeg.bits import peek, unstuff
from input_pipeline.jpeg.blocks import decode_progressive, decode_sequential
from input_pipeline.jpeg.endings import (
    could_end_at,
    has_zero_run,
    is_filler,
    is_padded_with_ones,
    zeros_are_flat_blocks,
)
from input_pipeline.jpeg.huffman import FIRST_AC_SLOT, prepare_table
from input_pipeline.jpeg.markers import (
    END_OF_FILE,
    RST0,
    SOS,
    next_segment,
    read_until_scan,
    sample_shape,
)
from input_pipeline.jpeg.state import NOT_SENT, Decoder
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.limits import MAX_SCANS
from input_pipeline.support.simd import lanes_equal, load, prefetch, store

# The output starts with a spare block, into which those outside the windows are decoded.
DISCARDED = 0
_FEW_STRAY_BYTES = 256  # So few decode to whole MCUs by chance too often to count as damage.


@kernel_part
def place_windows(decoder: Decoder) -> int:
    """Lays the components' windows end to end. Returns how many values the output needs.

    Blocks closer than 64 values overlap: each is written over the high bands of those before it.
    """
    size = DISCARDED + 64
    for component in range(decoder.components):
        decoder.offset[component] = size
        last_block_at = decoder.block_step[component] * (decoder.columns[component] - 1)
        decoder.row_step[component] = last_block_at + 64
        size += decoder.rows[component] * decoder.row_step[component]
    return size


@kernel_part
def _read_progression(decoder: Decoder, fields: np.ndarray, components: int) -> bool:
    """Reads which bands and bits a scan holds. Returns whether they are allowed (G.1.1.1)."""
    decoder.first_band, decoder.last_band, decoder.low_bit, decoder.refining = 0, 63, 0, False
    if not decoder.progressive:
        return True
    decoder.first_band, decoder.last_band = fields[0], fields[1]
    previous_bit, decoder.low_bit = fields[2] >> 4, fields[2] & 15
    decoder.refining = previous_bit != 0
    if decoder.low_bit > 13 or (decoder.refining and previous_bit != decoder.low_bit + 1):
        return False
    if decoder.first_band == 0:
        return decoder.last_band == 0
    return decoder.first_band <= decoder.last_band <= 63 and components == 1


@kernel_part
def _start_component(decoder: Decoder, component: int, slots: int) -> int:
    """Readies a component's tables for the scan, and notes what the scan will send."""
    sent = decoder.lowest_bit_sent[component]
    if sent[0] == NOT_SENT:
        table = load(decoder.table_slots, 64 * decoder.table_slot[component], 64)
        if lanes_equal(table, 0) == -1:
            return status.MISSING_TABLE
        store(decoder.tables, 64 * component, table)
    for band in range(decoder.first_band, decoder.last_band + 1):
        if sent[band] != (decoder.low_bit + 1 if decoder.refining else NOT_SENT):
            return status.MISSING_SCAN
        sent[band] = decoder.low_bit
    dc, ac = slots >> 4, slots & 15
    needs_dc = decoder.first_band == 0 and not decoder.refining
    if needs_dc and (dc > 3 or not prepare_table(decoder, dc)):
        return status.BAD_HUFFMAN_TABLE
    if decoder.last_band > 0 and (ac > 3 or not prepare_table(decoder, FIRST_AC_SLOT + ac)):
        return status.BAD_HUFFMAN_TABLE
    return status.OK


@kernel_part
def _add_to_mcu(decoder: Decoder, component: int, slots: int, is_interleaved: bool) -> None:
    """Appends a component's blocks to the scan's MCU (A.2)."""
    if is_interleaved:
        down, across = decoder.down[component], decoder.across[component]
        decoder.mcu_rows = -(-decoder.height // (8 * decoder.max_down))
        decoder.mcu_columns = -(-decoder.width // (8 * decoder.max_across))
    else:
        down = across = 1
        rows, columns = sample_shape(decoder, component)
        decoder.mcu_rows, decoder.mcu_columns = (rows + 7) >> 3, (columns + 7) >> 3
    decoder.mcu_down[component] = down
    for index in range(down * across):
        block = decoder.mcu_blocks + index
        decoder.block_component[block] = component
        decoder.dc_slot[block], decoder.ac_slot[block] = slots >> 4, FIRST_AC_SLOT + (slots & 15)
        decoder.block_row[block] = index // across - decoder.top[component]
        decoder.ends_mcu[block] = 0
        column, step = index % across - decoder.left[component], decoder.block_step[component]
        first, end = -(column // across), -((column - decoder.columns[component]) // across)
        decoder.first_kept[block], decoder.kept_count[block] = first, end - first
        decoder.column_at[block] = decoder.offset[component] + (column + first * across) * step
        decoder.mcu_step[block] = across * step
    decoder.mcu_blocks += down * across


@kernel_routine
def _read_scan_header(decoder: Decoder, payload: np.ndarray) -> int:
    count = int64(payload[0]) if len(payload) else 0
    if not 1 <= count <= decoder.components or len(payload) != 4 + 2 * count:
        return status.BAD_SEGMENT
    if not _read_progression(decoder, payload[1 + 2 * count :], count):
        return status.BAD_SEGMENT
    decoder.mcu_blocks = taken = 0
    for index in range(count):
        # Some encoders give every component the same id, so each is taken only once.
        component = 0
        while taken >> component & 1 or decoder.ids[component] != payload[1 + 2 * index]:
            component += 1
            if component == decoder.components:
                return status.BAD_SEGMENT
        taken |= 1 << component
        slots = int64(payload[2 + 2 * index])
        outcome = _start_component(decoder, component, slots)
        if outcome != status.OK:
            return outcome
        _add_to_mcu(decoder, component, slots, count > 1)
    decoder.ends_mcu[decoder.mcu_blocks - 1] = 1
    return status.OK


@kernel_part
def _prefetch_a_block(decoder: Decoder) -> None:
    for region in range(2):
        location = decoder.prefetch_next[region]
        if location < decoder.prefetch_end[region]:
            prefetch(location)
            prefetch(location + 64)
            decoder.prefetch_next[region] = location + 128


@kernel_routine
def _start_mcu_row(decoder: Decoder, mcu_row: int) -> None:
    for block in range(decoder.mcu_blocks):
        component = decoder.block_component[block]
        row = mcu_row * decoder.mcu_down[component] + decoder.block_row[block]
        is_kept = 0 <= row < decoder.rows[component]
        decoder.kept_in_row[block] = decoder.kept_count[block] if is_kept else 0
        decoder.first_at[block] = decoder.column_at[block] + row * decoder.row_step[component]


def _walk(decode_block: Any) -> Any:
    """Returns a kernel function that decodes MCUs with no restart between them."""

    @kernel_routine
    def decode_mcus(
        decoder: Decoder,
        stream: np.ndarray,
        position: int,
        carried: int,
        length: int,
        mcus: range,
        out: np.ndarray,
    ) -> int:
        mcu_row, mcu_column = divmod(mcus.start, decoder.mcu_columns)
        _start_mcu_row(decoder, mcu_row)
        index = 0
        # One flat loop: nested ones would each end in a branch that the processor mispredicts.
        for _ in range((mcus.stop - mcus.start) * decoder.mcu_blocks):
            block = uint64(index)
            kept = mcu_column - decoder.first_kept[block]
            at = decoder.first_at[block] + kept * decoder.mcu_step[block]
            at = at if uint64(kept) < uint64(decoder.kept_in_row[block]) else DISCARDED
            position, carried = decode_block(decoder, block, stream, position, carried, out, at)
            _prefetch_a_block(decoder)
            if position > 8 * length:
                break
            index = (index + 1) & (decoder.ends_mcu[block] - 1)
            mcu_column += decoder.ends_mcu[block]
            if mcu_column == decoder.mcu_columns:
                mcu_row, mcu_column = mcu_row + 1, 0
                _start_mcu_row(decoder, mcu_row)
        return position

    return decode_mcus


_walk_sequential, _walk_progressive = _walk(decode_sequential), _walk(decode_progressive)


@kernel_routine
def _decode_interval(
    decoder: Decoder, stream: np.ndarray, position: int, length: int, mcus: range, out: np.ndarray
) -> int:
    """Decodes the MCUs between two restarts. Returns the bit position at which it stopped."""
    decoder.predictor[:] = 0
    if decoder.progressive:
        return _walk_progressive(decoder, stream, position, 0, length, mcus, out)
    return _walk_sequential(decoder, stream, position, peek(stream, position), length, mcus, out)


@kernel_part
def _ends_properly(
    decoder: Decoder,
    stream: np.ndarray,
    length: int,
    position: int,
    has_marker: bool,
    out: np.ndarray,
) -> bool:
    """Tells what follows whole data, which is harmless, from a decoder that lost its way."""
    spare_bits = 8 * length - position
    if spare_bits < 32:
        return spare_bits >= 0
    if not could_end_at(stream, position, has_marker):
        return False
    has_zeros = has_zero_run(stream, position >> 3)
    if has_zeros and not zeros_are_flat_blocks(decoder):  # A lost sector.
        return False
    if decoder.progressive or not has_marker or is_filler(stream, length):
        return True
    if spare_bits <= 8 * _FEW_STRAY_BYTES and not has_zeros:
        return True
    # Codes fall back into step after damage, so the rest of a picture decodes to whole MCUs.
    past_the_end = decoder.mcu_rows * decoder.mcu_columns
    discarded = range(past_the_end, past_the_end + 1)
    while position <= 8 * length - 8:
        position = _decode_interval(decoder, stream, position, length, discarded, out)
    return position > 8 * length or not is_padded_with_ones(stream, position)


@kernel_part
def _decode_scan(decoder: Decoder, data: np.ndarray, stream: np.ndarray, out: np.ndarray) -> int:
    total = decoder.mcu_rows * decoder.mcu_columns
    interval = decoder.restart_interval or total
    for restarts, first in enumerate(range(0, total, interval)):
        if restarts:
            if decoder.cursor == len(data):
                return status.TRUNCATED
            if data[decoder.cursor + 1] != RST0 + (restarts - 1) % 8:
                return status.BAD_SCAN_DATA
            decoder.cursor += 2
        length, decoder.cursor = unstuff(data, decoder.cursor, stream)
        mcus = range(first, min(first + interval, total))
        end = _decode_interval(decoder, stream, 0, length, mcus, out)
        if not _ends_properly(decoder, stream, length, end, decoder.cursor < len(data), out):
            return status.TRUNCATED if decoder.cursor == len(data) else status.BAD_SCAN_DATA
    return status.OK


@kernel_part
def _is_complete(decoder: Decoder) -> bool:
    complete = True
    for component in range(decoder.components):
        complete &= lanes_equal(load(decoder.lowest_bit_sent, 64 * component, 64), 0) == -1
    return complete


@kernel_routine
def decode_scans(decoder: Decoder, data: np.ndarray, stream: np.ndarray, out: np.ndarray) -> int:
    """Fills `out` with the stored integers of each window, after `read_header`.

    `stream` is scratch of STREAM_PADDING bytes more than the file. Data outside the windows is
    decoded too: damage shifts the blocks after it, and often shows only when the bits run out.
    A progressive file needs whole components, since its refinements depend on every block.
    """
    size = place_windows(decoder)
    if decoder.progressive:
        out[:size] = 0
    for _ in range(MAX_SCANS):
        _marker, start, decoder.cursor = next_segment(data, decoder.cursor)
        outcome = _read_scan_header(decoder, data[start : decoder.cursor])
        if outcome == status.OK:
            outcome = _decode_scan(decoder, data, stream, out)
        if outcome != status.OK or _is_complete(decoder):
            return outcome
        outcome, marker = read_until_scan(decoder, data)
        if outcome != status.OK or marker == END_OF_FILE:
            return outcome or status.TRUNCATED
        if marker != SOS:
            # A progressive encoder may leave out detail, but no component.
            for component in range(decoder.components):
                if decoder.lowest_bit_sent[component, 0] == NOT_SENT:
                    return status.MISSING_SCAN
            return status.OK
    return status.TOO_MANY_SCANS
