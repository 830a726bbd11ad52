"""Reads and writes ArrayRecord files, which hold `prepare`'s shards and some TFDS data sets."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.support.file_ranges import BLOCK_HEADER_SIZE, BLOCK_SIZE

# One record in each chunk, so that a read touches no other. JPEG files would not compress anyway.
WRITER_OPTIONS = "group_size:1,uncompressed,max_parallelism:1"
_CHUNK_HEADER_SIZE = 40
# Without these and a small buffer, each read fetches a megabyte or more around the record.
_READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_MAX_OPEN_FILES = os.sysconf("SC_OPEN_MAX") // 2  # Shards beyond these are reopened when read.


def import_array_record() -> Any:
    try:
        from array_record.python import array_record_module
    except ImportError:
        raise DataError(
            "Shards need array-record, which has no build for Python 3.15: use Python 3.14 and "
            "pip install array-record."
        ) from None
    return array_record_module


@functools.lru_cache(_MAX_OPEN_FILES)
def _open_reader(file: Path, _version: object) -> Any:
    reader_type = import_array_record().ArrayRecordReader
    return reader_type(str(file), _READER_OPTIONS, file_reader_buffer_size=4096)


def read_record(file: Path, index: int, version: object) -> bytes:
    """Reads from any thread. Callers with an equal `version` share the open file."""
    try:
        # Of ArrayRecord's three ways to read, only a range releases the GIL, leaves the reader
        # unchanged (so threads need no lock) and takes no longer in a larger file.
        return _open_reader(file, version).read(index, index + 1)[0]
    except (IndexError, RuntimeError) as error:
        _open_reader.cache_clear()  # The failure may be permanent, and the loader retries.
        raise OSError(
            f"{file} cannot be read at record {index}: {error}. If the file is damaged, delete it "
            "and run the command that wrote it again."
        ) from None


def locate_records(record_sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offset and length of each record in a file written with WRITER_OPTIONS.

    The library has no such function, and its reader takes the GIL for every record. A range
    includes the block headers that interrupt its record.
    """
    sizes = np.array(record_sizes, np.int64)
    varint_sizes = 1 + np.digitize(sizes, 128 ** np.arange(1, 5))
    # An empty chunk comes first. Each other has two bytes and the record's size before the record.
    ends = _CHUNK_HEADER_SIZE + np.cumsum(_CHUNK_HEADER_SIZE + 2 + varint_sizes + sizes)
    first, last = (
        offsets + BLOCK_HEADER_SIZE * (1 + offsets // (BLOCK_SIZE - BLOCK_HEADER_SIZE))
        for offsets in (ends - sizes, ends - 1)
    )
    return first, (last + 1 - first) * (sizes > 0)


def read_all(file: Path) -> Iterator[bytes]:
    reader = _open_reader.__wrapped__(file, None)
    yield from (reader.read(index, index + 1)[0] for index in range(reader.num_records()))
    reader.close()  # This raises if the file could not be opened.
