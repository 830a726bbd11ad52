"""Where encoded images lie on disk, in arrays that a kernel reads without the GIL."""

from typing import NamedTuple

import numpy as np

WHOLE_FILE = -1
# ArrayRecord's container, Riegeli, starts each block of a file with a header, even inside a record.
BLOCK_SIZE, BLOCK_HEADER_SIZE = 1 << 16, 24


class FileRanges(NamedTuple):
    """One byte range per image. A row with an empty path must be read through its source."""

    paths: np.ndarray  # np.bytes_ [N]: absolute, padded with NUL bytes.
    offsets: np.ndarray  # int64 [N]
    lengths: np.ndarray  # int64 [N], or WHOLE_FILE.
    # For records of an ArrayRecord file, `compute_checksum` of each without its block headers.
    record_checksums: np.ndarray | int = 0
