"""Signs of whether a scan was whole, for when bytes are left after its last block.

JPEG gives a scan neither a length nor a checksum. Spare bytes may be padding or a phone's trailer.
They are also what is left when damage makes the decoder count its blocks too soon.
"""

import numpy as np

from input_pipeline.jpeg.bits import peek, top, top_or_none
from input_pipeline.jpeg.huffman import END_OF_BLOCK, decode_symbol
from input_pipeline.jpeg.state import Decoder
from input_pipeline.support.jit import kernel_part
from input_pipeline.support.simd import lanes_equal, load

_RUN = 32  # More zero bytes than any detail in a picture is written as.


@kernel_part
def is_padded_with_ones(stream: np.ndarray, position: int) -> bool:
    """Returns whether the rest of the byte is as an encoder should leave it (F.1.2.3)."""
    return top_or_none(~peek(stream, position), -position & 7) == 0


@kernel_part
def could_end_at(stream: np.ndarray, position: int, has_marker: bool) -> bool:
    """Returns whether the bits around a position look like the end of an encoder's data."""
    if top(peek(stream, position), 32) != 0:
        return is_padded_with_ones(stream, position)
    # Zeros follow. If the last blocks were made of them too, they stand in for missing data.
    if position >= 32 and top(peek(stream, position - 32), 32) == 0:
        return False
    return has_marker or position & 7 == 0 or stream[position >> 3] != 0


@kernel_part
def has_zero_run(stream: np.ndarray, length: int) -> bool:
    for at in range(0, length - _RUN + 1, _RUN):
        if lanes_equal(load(stream, at, _RUN), 0) == (1 << _RUN) - 1:
            return True
    return False


@kernel_part
def zeros_are_flat_blocks(decoder: Decoder) -> bool:
    """Returns whether the scan's codes could write a plain area of the picture as zeros."""
    if decoder.last_band == 0:
        return True
    return decode_symbol(decoder, decoder.ac_slot[0], 0)[1] == END_OF_BLOCK


@kernel_part
def is_filler(stream: np.ndarray, length: int) -> bool:
    """Returns whether the data, of four bytes or more, ends in one byte over and over."""
    return lanes_equal(load(stream, length - 4, 4), stream[length - 1]) == 0b1111
