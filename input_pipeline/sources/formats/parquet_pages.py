"""Locates single images in a Parquet column, so that they can be read in any order.

No library reads less than a row group, which under shuffling is a hundred images for each one that
is used, and the alternative is a second copy of the data on disk. But values are contiguous in the
column's pages, and Snappy compresses each 64 KiB of a page separately, so an image needs only the
blocks that it overlaps.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow

_BLOCK_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 14
_PROBE_BYTES = 16
_TRUE, _FALSE, _INTEGERS, _STRING, _STRUCT = 1, 2, (4, 5, 6), 8, 12  # Thrift's types.
Location = tuple[int, ...]  # The fields of a row of `shards.Index`, after the content id.


class _Page(NamedTuple):
    data: bytes  # Unpacked.
    offsets: list[int]  # In the file, of each block and of the page's end.
    is_packed: bool


def unpack(blocks: bytes | memoryview, unpacked_length: int) -> bytes:
    stream = _encode_varint(unpacked_length) + blocks
    return pyarrow.decompress(stream, unpacked_length, "snappy", asbytes=True)


class Locator:
    """Follows a column chunk's pages as Arrow yields the images in them."""

    def __init__(self, file: BinaryIO, chunk: range, is_snappy: bool) -> None:
        self._pages = _read_pages(file, chunk, is_snappy)
        self._page, self._cursor = _Page(b"", [], False), 0
        # A dictionary page holds a repeated image only once, and a null is nowhere.
        self._seen: dict[bytes, Location] = {hashlib.sha256().digest(): (0, 0)}

    def locate(self, image: bytes) -> Location | None:
        if (digest := hashlib.sha256(image).digest()) not in self._seen:
            value = len(image).to_bytes(4, "little") + image
            # Most values follow the previous one. A search costs as much as decompression.
            while not self._page.data.startswith(value, self._cursor):
                if (found := self._page.data.find(value[:_PROBE_BYTES], self._cursor + 1)) >= 0:
                    self._cursor = found
                elif following := next(self._pages, None):
                    self._page, self._cursor = following, 0
                else:
                    return None
            start, self._cursor = self._cursor + 4, self._cursor + len(value)
            self._seen[digest] = self._make_location(start, self._cursor)
        return self._seen[digest]

    def _make_location(self, start: int, end: int) -> Location:
        data, offsets, is_packed = self._page
        if not is_packed:
            return offsets[0] + start, end - start
        first, stop = start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)
        skipped = first * _BLOCK_BYTES
        unpacked = min(stop * _BLOCK_BYTES, len(data)) - skipped
        length = offsets[stop] - offsets[first]
        return offsets[first], length, unpacked, start - skipped, end - skipped


def _read_pages(file: BinaryIO, chunk: range, is_snappy: bool) -> Iterator[_Page]:
    """Yields pages until one is in a form that cannot be read in pieces."""
    offset = chunk.start
    while offset < chunk.stop:
        file.seek(offset)
        header = file.read(_MAX_HEADER_BYTES)
        try:
            fields, cursor = _read_struct(header, 0)
            # Numbered as in parquet.thrift. A version 2 page has its levels first, uncompressed.
            version_2 = fields.get(8, {})
            levels = version_2.get(5, 0) + version_2.get(6, 0)
            unpacked_length, length = fields[2] - levels, fields[3] - levels
            if not 0 <= length <= chunk.stop - offset:
                return
            file.seek(offset := offset + cursor + levels)
            data, starts = file.read(length), [0, length]
            if is_packed := is_snappy and length > 0 and version_2.get(7, True):
                starts = _find_block_starts(data)
                view = memoryview(data)
                data = b"".join(
                    unpack(view[start:end], min(_BLOCK_BYTES, unpacked_length - i * _BLOCK_BYTES))
                    for i, (start, end) in enumerate(itertools.pairwise(starts))
                )
        except (AttributeError, LookupError, OSError, TypeError, ValueError):
            return
        yield _Page(data, [offset + start for start in starts], is_packed)
        offset += length


def _find_block_starts(stream: bytes) -> list[int]:
    """Steps over Snappy's elements, as its format_description.txt lays them out."""
    (_, cursor), unpacked, starts = _read_varint(stream, 0), 0, []
    while cursor < len(stream):
        if unpacked % _BLOCK_BYTES == 0:
            starts.append(cursor)
        size, kind = divmod(stream[cursor], 4)
        cursor += 1
        if kind == 0:  # Literal bytes. A long run's length follows in one to four bytes.
            if size >= 60:
                end = cursor + size - 59
                size, cursor = int.from_bytes(stream[cursor:end], "little"), end
            unpacked, cursor = unpacked + size + 1, cursor + size + 1
        elif kind == 1:
            unpacked, cursor = unpacked + size % 8 + 4, cursor + 1
        else:
            unpacked, cursor = unpacked + size + 1, cursor + 2 * kind - 2
    return [*starts, cursor]


def _read_struct(data: bytes, cursor: int) -> tuple[dict[int, Any], int]:
    """Returns a struct in Thrift's compact protocol, without its strings, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while data[cursor]:
        step, kind = divmod(data[cursor], 16)
        number, cursor = number + step, cursor + 1
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind == _STRUCT:
            fields[number], cursor = _read_struct(data, cursor)
        elif kind in (*_INTEGERS, _STRING):
            value, cursor = _read_varint(data, cursor)
            fields[number] = value // 2  # The lowest bit is the sign.
            cursor += value if kind == _STRING else 0
        else:
            raise ValueError(f"a page header holds a field of type {kind}")
    return fields, cursor + 1


def _read_varint(data: bytes, cursor: int) -> tuple[int, int]:
    value = shift = 0
    while data[cursor] >= 128:
        value, shift, cursor = value | (data[cursor] - 128) << shift, shift + 7, cursor + 1
    return value | data[cursor] << shift, cursor + 1


def _encode_varint(value: int) -> bytes:
    return (
        bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _encode_varint(value // 128)
    )
