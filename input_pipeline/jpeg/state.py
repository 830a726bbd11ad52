"""The record in which the decoder keeps all that it knows about one file."""

from typing import Any

import numpy as np

MAX_COMPONENTS = 4
MAX_MCU_BLOCKS = MAX_COMPONENTS * 4 * 4
HUFFMAN_SLOTS = 8  # Four DC tables, then four AC tables.
SPEC_BYTES = 16 + 256  # A table as a file gives it: the codes of each length, then the symbols.
LOOKUP_BITS = 11
DC_LOOKUP_BITS = 8
NOT_SENT = 99

DECODER = np.dtype(
    [
        # Huffman tables. They outlive a file, since the next one often has the same.
        ("steps", np.int64, (HUFFMAN_SLOTS, 1 << LOOKUP_BITS)),
        ("symbols", np.uint16, (HUFFMAN_SLOTS, 1 << LOOKUP_BITS)),
        ("code_limit", np.int32, (HUFFMAN_SLOTS, 16)),  # Past each length's codes, as 16 bits.
        ("code_to_index", np.int64, (HUFFMAN_SLOTS, 16)),
        ("built_specs", np.uint8, (HUFFMAN_SLOTS, SPEC_BYTES)),
        ("specs", np.uint8, (HUFFMAN_SLOTS, SPEC_BYTES)),
        ("standard_specs", np.uint8, (HUFFMAN_SLOTS, SPEC_BYTES)),
        # Quantisation tables: the file's four slots, and each component's at its first scan.
        ("table_slots", np.uint16, (4, 64)),
        ("tables", np.uint16, (MAX_COMPONENTS, 64)),
        # The frame.
        ("width", np.int64),
        ("height", np.int64),
        ("orientation", np.int64),
        ("xmp_orientation", np.int64),  # It counts where EXIF gives none.
        ("components", np.int64),
        ("progressive", np.int64),
        ("has_jfif", np.int64),
        ("adobe_transform", np.int64),
        ("is_gray_or_ycbcr", np.int64),
        ("restart_interval", np.int64),
        ("max_across", np.int64),
        ("max_down", np.int64),
        ("cursor", np.int64),  # The next byte of the file to read.
        # Each component.
        ("ids", np.int64, MAX_COMPONENTS),
        ("across", np.int64, MAX_COMPONENTS),  # Sampling factors.
        ("down", np.int64, MAX_COMPONENTS),
        ("table_slot", np.int64, MAX_COMPONENTS),
        ("predictor", np.int64, MAX_COMPONENTS),
        ("lowest_bit_sent", np.uint8, (MAX_COMPONENTS, 64)),
        # The window of each component's blocks that is kept, and where it starts in the output.
        ("top", np.int64, MAX_COMPONENTS),
        ("left", np.int64, MAX_COMPONENTS),
        ("rows", np.int64, MAX_COMPONENTS),
        ("columns", np.int64, MAX_COMPONENTS),
        ("offset", np.int64, MAX_COMPONENTS),
        ("block_step", np.int64, MAX_COMPONENTS),  # Below 64, only so many bands are kept.
        ("row_step", np.int64, MAX_COMPONENTS),
        # Two address ranges that the caller writes next. Decoding leaves the memory bus idle.
        ("prefetch_next", np.int64, 2),
        ("prefetch_end", np.int64, 2),
        # The current scan.
        ("first_band", np.int64),
        ("last_band", np.int64),
        ("low_bit", np.int64),
        ("refining", np.int64),
        ("mcu_rows", np.int64),
        ("mcu_columns", np.int64),
        ("mcu_down", np.int64, MAX_COMPONENTS),
        # Each block of the scan's MCU (minimum coded unit).
        ("mcu_blocks", np.int64),
        ("block_component", np.int64, MAX_MCU_BLOCKS),
        ("dc_slot", np.int64, MAX_MCU_BLOCKS),
        ("ac_slot", np.int64, MAX_MCU_BLOCKS),
        ("block_row", np.int64, MAX_MCU_BLOCKS),  # In the window, for the first row of MCUs.
        ("ends_mcu", np.int64, MAX_MCU_BLOCKS),
        ("first_kept", np.int64, MAX_MCU_BLOCKS),  # The columns of MCUs in which it is kept.
        ("kept_count", np.int64, MAX_MCU_BLOCKS),
        ("column_at", np.int64, MAX_MCU_BLOCKS),  # Where the first goes in its row of the window.
        ("mcu_step", np.int64, MAX_MCU_BLOCKS),
        ("kept_in_row", np.int64, MAX_MCU_BLOCKS),  # The same for the current row of MCUs.
        ("first_at", np.int64, MAX_MCU_BLOCKS),
        ("zero_bands", np.uint8, 64 + 32),  # Scratch for refinement scans.
    ],
    align=True,
)

Decoder = Any  # One DECODER record, as a kernel sees it.
