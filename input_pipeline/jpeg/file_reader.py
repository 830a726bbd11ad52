"""Fetching encoded images inside a kernel, without the GIL: from a file through libc, or memory.

A kernel never diagnoses a failed read. Python repeats it, and retries or names the cause.
"""

import ctypes
import os
from collections.abc import Sequence
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy as np
from numba import int64, types, uint64
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from input_pipeline.support.file_ranges import BLOCK_HEADER_SIZE, BLOCK_SIZE, WHOLE_FILE, FileRanges
from input_pipeline.support.files import OPEN_FLAGS
from input_pipeline.support.jit import kernel, kernel_part
from input_pipeline.support.simd import Lowering

_PATH_TYPES = (str, PosixPath)
PLAIN_TYPES = (*_PATH_TYPES, bytes)  # Those that `locate_images` locates.
_IN_MEMORY = -1
LOCATION = np.dtype(
    [
        ("address", np.int64),  # Of a NUL-terminated path, or of the image itself.
        ("offset", np.int64),  # In the file, or _IN_MEMORY.
        ("length", np.int64),  # Or WHOLE_FILE. With 0, Python must read the image.
        ("record_checksum", np.int64),  # As in FileRanges, or 0.
    ]
)

_int, _long = types.int32, types.int64
_open = types.ExternalFunction("open", _int(_long, _int))
_lseek = types.ExternalFunction("lseek", _long(_int, _long, _int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_memmove = types.ExternalFunction("memmove", _long(_long, _long, _long))
_close = types.ExternalFunction("close", _int(_int))


class Locations(NamedTuple):
    table: np.ndarray  # LOCATION [N]
    owner: object  # Keeps the memory at the table's addresses alive.


def locate_ranges(ranges: FileRanges) -> Locations:
    paths = ranges.paths.astype(f"S{ranges.paths.itemsize + 1}")  # The longest gets its NUL too.
    table = np.empty(len(paths), LOCATION)
    table["address"] = paths.ctypes.data + paths.itemsize * np.arange(len(paths))
    table["offset"], table["length"] = ranges.offsets, ranges.lengths * (paths != b"")
    table["record_checksum"] = ranges.record_checksums
    return Locations(table, paths)


def locate_images(images: Sequence[object]) -> Locations:
    """Locates paths and `bytes`, with no Python call for each. Python reads any other type."""
    table = np.zeros(len(images), LOCATION)
    texts = [str(image) if type(image) in _PATH_TYPES else "" for image in images]
    paths = np.frombuffer(os.fsencode("\0".join(["", *texts, ""])), np.uint8)
    (separators,) = (paths == 0).nonzero()
    if len(separators) == len(images) + 1:  # Or a path contains NUL, which Python reports.
        table["address"] = separators[:-1] + (paths.ctypes.data + 1)
        table["length"] = WHOLE_FILE * (separators[1:] - separators[:-1] > 1)
    if contents := [image for image in images if type(image) is bytes]:
        rows = np.array([type(image) is bytes for image in images])
        pointers = (ctypes.c_char_p * len(contents))(*contents)
        table["address"][rows], table["offset"][rows] = (
            np.frombuffer(pointers, np.int64),
            _IN_MEMORY,
        )
        table["length"][rows] = list(map(len, contents))
    return Locations(table, (paths, contents))


def locate_bytes(data: bytes) -> np.ndarray:
    """Returns a table of one location, which is valid while the caller holds `data`."""
    address = ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value
    return np.array([(address, _IN_MEMORY, len(data), 0)], LOCATION)


@intrinsic
def view_bytes(_: Any, address: Any, length: Any) -> Lowering:
    """Returns the memory at `address` in the type of `np.frombuffer(bytes, np.uint8)`."""
    array_type = types.Array(types.uint8, 1, "C", readonly=True)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, one = context.make_array(array_type)(context, builder), values[1].type(1)
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [values[1]], [one], one, meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.int64), emit


@kernel
def compute_checksum(data: np.ndarray) -> int:
    """Returns a hash from 1 to 2**31 of bytes. Shards store it, so it must never change."""
    state, tail_start = uint64(len(data)), len(data) // 8 * 8
    for word in data[:tail_start].view(np.uint64):
        state = _mix_word(state, word)
    for byte in data[tail_start:]:
        state = _mix_word(state, uint64(byte))
    return int64(_mix_word(state, uint64(0)) >> uint64(33)) + 1


@kernel_part
def _mix_word(state: int, word: int) -> int:
    return (state ^ state >> uint64(32) ^ word) * uint64(0x9E3779B97F4A7C15)


@kernel_part
def _remove_block_headers(address: int, offset: int, length: int) -> int:
    """Compacts the `length` bytes at `address`, read from `offset`. Returns their new length."""
    end = -offset % BLOCK_SIZE
    for boundary in range(end, length, BLOCK_SIZE):
        start = boundary + BLOCK_HEADER_SIZE
        count = max(min(boundary + BLOCK_SIZE, length) - start, 0)
        _memmove(address + end, address + start, count)
        end += count
    return min(end, length)


@kernel_part
def fetch_image(location: np.void, buffer: np.ndarray) -> tuple[int, int]:
    """Returns the image's address and length: 0 if it cannot be read in full into `buffer`."""
    address, offset, length = location["address"], location["offset"], location["length"]
    if offset != _IN_MEMORY:
        descriptor = _open(address, OPEN_FLAGS)
        address = int64(buffer.ctypes.data)
        if descriptor < 0:
            length = 0
        else:
            if length == WHOLE_FILE:
                length = _lseek(descriptor, 0, os.SEEK_END)
            fits = 0 < length <= len(buffer)
            if not fits or _pread(descriptor, address, length, offset) != length:
                length = 0
            _close(descriptor)
    if length and location["record_checksum"]:
        length = _remove_block_headers(address, offset, length)
        if compute_checksum(view_bytes(address, length)) != location["record_checksum"]:
            length = 0
    return address, length
