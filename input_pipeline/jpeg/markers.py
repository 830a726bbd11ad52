"""The marker segments around the compressed data (Annex B)."""

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from input_pipeline.jpeg import status
from input_pipeline.jpeg.huffman import FIRST_AC_SLOT
from input_pipeline.jpeg.orientation import exif_orientation, holds_at, xmp_orientation
from input_pipeline.jpeg.state import MAX_COMPONENTS, NOT_SENT, SPEC_BYTES, Decoder
from input_pipeline.support.jit import kernel_part, kernel_routine
from input_pipeline.support.limits import MAX_PIXELS, MAX_SCANS
from input_pipeline.support.simd import lanes_equal, load, store

SOF0, SOF2, DHT, JPG, DAC, SOF15 = 0xC0, 0xC2, 0xC4, 0xC8, 0xCC, 0xCF
RST0, SOI, EOI, SOS, DQT, DRI = 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP14, SOF_LS = 0xE0, 0xE1, 0xEE, 0xF7
END_OF_FILE = -1

_JFIF, _EXIF, _XMP, _ADOBE = (
    np.frombuffer(name, np.uint8)
    for name in (b"JFIF\0", b"Exif\0", b"http://ns.adobe.com/xap/1.0/\0", b"Adobe")
)


@kernel_part
def _word(data: np.ndarray, at: int) -> int:
    return int64(data[at]) << 8 | data[at + 1]


@kernel_routine
def next_segment(data: np.ndarray, cursor: int) -> tuple[int, int, int]:
    """Returns the next marker and its payload's bounds, passing over anything that is not one."""
    while cursor + 1 < len(data):
        if data[cursor] != 0xFF:
            if cursor + 64 > len(data):
                cursor += 1
            else:
                cursor += trailing_zeros(lanes_equal(load(data, cursor, 64), 0xFF))
            continue
        cursor += 1
        marker = int64(data[cursor])
        if marker == EOI:
            return EOI, cursor + 1, cursor + 1
        if SOF0 <= marker < 0xFF and not RST0 <= marker <= SOI:
            if cursor + 3 > len(data):
                break
            end = cursor + 1 + max(_word(data, cursor + 1), 2)
            if end > len(data):
                break
            return marker, cursor + 3, end
    return END_OF_FILE, len(data), len(data)


@kernel_part
def _read_quantisation_tables(decoder: Decoder, payload: np.ndarray) -> int:
    at = 0
    while at < len(payload):
        is_wide, slot = payload[at] >> 4 != 0, payload[at] & 15
        end = at + (129 if is_wide else 65)
        if slot > 3 or end > len(payload):
            return status.BAD_SEGMENT
        for band in range(64):
            step = _word(payload, at + 1 + 2 * band) if is_wide else payload[at + 1 + band]
            decoder.table_slots[slot, band] = step
        at = end
    return status.OK


@kernel_part
def _read_huffman_tables(decoder: Decoder, payload: np.ndarray) -> int:
    at = 0
    while at + 17 <= len(payload):
        is_ac, number = payload[at] >> 4, payload[at] & 15
        size = 16
        for count in payload[at + 1 : at + 17]:
            size += count
        if is_ac > 1 or number > 3 or size > SPEC_BYTES or at + 1 + size > len(payload):
            return status.BAD_HUFFMAN_TABLE
        spec = decoder.specs[is_ac * FIRST_AC_SLOT + number]
        spec[:] = 0
        for index, byte in enumerate(payload[at + 1 : at + 1 + size]):
            spec[uint64(index)] = byte
        at += 1 + size
    return status.OK


@kernel_part
def _read_frame(decoder: Decoder, marker: int, payload: np.ndarray) -> int:
    if decoder.components or len(payload) < 6:
        return status.BAD_SEGMENT
    decoder.height, decoder.width = _word(payload, 1), _word(payload, 3)
    count = payload[5]
    if not 1 <= count <= MAX_COMPONENTS or len(payload) != 6 + 3 * count:
        return status.BAD_SEGMENT
    if decoder.height * decoder.width > MAX_PIXELS:
        return status.TOO_MANY_PIXELS
    if marker == SOF_LS or marker & 3 == 3:
        return status.LOSSLESS
    if payload[0] != 8:
        return status.NOT_8_BITS if payload[0] == 12 else status.BAD_SEGMENT
    if marker > SOF2:
        return status.ARITHMETIC if marker & 8 else status.HIERARCHICAL
    if decoder.height == 0 or decoder.width == 0:
        return status.NO_HEIGHT if decoder.width else status.BAD_SEGMENT
    decoder.progressive = marker == SOF2
    decoder.max_across = decoder.max_down = 1
    for component in range(count):
        at = 6 + 3 * component
        across, down = int64(payload[at + 1] >> 4), int64(payload[at + 1] & 15)
        if not (1 <= across <= 4 and 1 <= down <= 4) or payload[at + 2] > 3:
            return status.BAD_SEGMENT
        decoder.ids[component] = payload[at]
        decoder.table_slot[component] = payload[at + 2]
        decoder.across[component], decoder.down[component] = across, down
        decoder.max_across = max(decoder.max_across, across)
        decoder.max_down = max(decoder.max_down, down)
    decoder.components = count
    return status.OK


@kernel_routine
def _read_segment(decoder: Decoder, marker: int, payload: np.ndarray) -> int:
    if marker == DQT:
        return _read_quantisation_tables(decoder, payload)
    if marker == DHT:
        return _read_huffman_tables(decoder, payload)
    if (marker <= SOF15 and marker != JPG and marker != DAC) or marker == SOF_LS:
        return _read_frame(decoder, marker, payload)
    if marker == DRI:
        if len(payload) != 2:
            return status.BAD_SEGMENT
        decoder.restart_interval = _word(payload, 0)
    elif len(payload) < 12:  # Too short for any of the segments below.
        pass
    elif marker == APP0 and holds_at(payload, 0, _JFIF):
        decoder.has_jfif = True
    elif marker == APP1 and decoder.orientation == 0:
        if holds_at(payload, 0, _EXIF):
            decoder.orientation = exif_orientation(payload[6:])
        elif holds_at(payload, 0, _XMP):
            decoder.xmp_orientation = xmp_orientation(payload)
    elif marker == APP14 and holds_at(payload, 0, _ADOBE):
        decoder.adobe_transform = payload[11]
    return status.OK


@kernel_routine
def read_until_scan(decoder: Decoder, data: np.ndarray) -> tuple[int, int]:
    """Reads segments, leaving the cursor before a scan or an end. Returns status and marker."""
    while True:
        marker, start, end = next_segment(data, decoder.cursor)
        if marker in (SOS, EOI, END_OF_FILE):
            return status.OK, marker
        outcome = _read_segment(decoder, marker, data[start:end])
        if outcome != status.OK:
            return outcome, marker
        decoder.cursor = end


@kernel_part
def _count_scans(data: np.ndarray, cursor: int) -> int:
    scans = 0
    while scans <= MAX_SCANS:
        marker, _, cursor = next_segment(data, cursor)
        if marker in (EOI, END_OF_FILE):
            break
        scans += marker == SOS
    return scans


@kernel_part
def sample_shape(decoder: Decoder, component: int) -> tuple[int, int]:
    """Returns a component's rows and columns of samples, without the encoder's padding (A.1.1)."""
    return (
        -(-decoder.height * decoder.down[component] // decoder.max_down),
        -(-decoder.width * decoder.across[component] // decoder.max_across),
    )


@kernel_part
def _is_gray_or_ycbcr(decoder: Decoder) -> bool:
    """No field gives the colour space, so this follows libjpeg's reading of the hints."""
    if decoder.components != 3:
        return decoder.components == 1
    if decoder.has_jfif or decoder.adobe_transform >= 0:
        return decoder.has_jfif != 0 or decoder.adobe_transform != 0
    return (decoder.ids[0], decoder.ids[1], decoder.ids[2]) != (ord("R"), ord("G"), ord("B"))


@kernel_routine
def read_header(decoder: Decoder, data: np.ndarray) -> int:
    """Reads a file up to its first scan, and sets each window to the whole component."""
    decoder.components = decoder.width = decoder.height = decoder.orientation = 0
    if len(data) < 2 or _word(data, 0) != 0xFF00 | SOI:
        return status.NOT_JPEG if len(data) else status.EMPTY
    decoder.cursor = 2
    decoder.has_jfif = decoder.restart_interval = 0
    decoder.adobe_transform, decoder.xmp_orientation = -1, 1
    decoder.table_slots[:] = 0
    decoder.lowest_bit_sent[:] = NOT_SENT
    # Video frames from cameras leave out their Huffman tables and rely on the standard ones.
    for at in range(0, decoder.specs.size, 64):
        store(decoder.specs, at, load(decoder.standard_specs, at, 64))
    outcome, marker = read_until_scan(decoder, data)
    decoder.orientation = decoder.orientation or decoder.xmp_orientation
    if outcome != status.OK:
        return outcome
    if marker != SOS or decoder.components == 0:
        return status.TRUNCATED if marker == END_OF_FILE else status.MISSING_SCAN
    if decoder.progressive and _count_scans(data, decoder.cursor) > MAX_SCANS:
        return status.TOO_MANY_SCANS
    decoder.is_gray_or_ycbcr = _is_gray_or_ycbcr(decoder)
    blocks = 0
    for component in range(decoder.components):
        rows, columns = sample_shape(decoder, component)
        decoder.top[component] = decoder.left[component] = 0
        decoder.block_step[component] = 64
        decoder.rows[component], decoder.columns[component] = (rows + 7) >> 3, (columns + 7) >> 3
        blocks += decoder.rows[component] * decoder.columns[component]
    # A block takes at least one bit, so a small file cannot make us allocate much.
    return status.TRUNCATED if blocks > 8 * len(data) else status.OK
