"""Gives each image an id that its copies have too, from a few kilobytes of its file."""

import hashlib
import itertools
import os
import re
import resource
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from input_pipeline.sources.index_cache import MIN_FILES_TO_CACHE, map_cached, show_progress
from input_pipeline.support.threads import build_ahead

UNKNOWN = 0  # The id of what is empty or unreadable, and so a copy of nothing.

_SAMPLE_BYTES = 2048
_HEAD_BYTES = 4096
_CHUNK_BYTES = 1 << 20
# In these formats, a changed image changes the file's length or all that follows the change.
_COMPRESSED = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF|....ftyp", re.DOTALL)
_JPEG_METADATA = re.compile(rb"\xff[\xe0-\xef\xfe]..", re.DOTALL)
_FILES_PER_TASK = 256
_MAX_WAITS_PER_FILE = 0.25  # Below this the files are in memory, where threads only cost.
_WAITING_THREADS = 32


def content_id(read: Callable[[int, int], bytes], size: int) -> int:
    """Returns an image's 64-bit id, given `read(length, offset)`. JPEG metadata does not count."""
    head, start = read(8, 0), 0
    if head.startswith(b"\xff\xd8"):
        start = 2
        while _JPEG_METADATA.match(segment := read(4, start)):
            start += 2 + int.from_bytes(segment[2:])
    if size <= start:
        return UNKNOWN
    if _COMPRESSED.match(head) and size - start > 4 * _SAMPLE_BYTES:
        length, offsets = _SAMPLE_BYTES, [start, (start + size) // 2, size - _SAMPLE_BYTES]
    else:
        length, offsets = _CHUNK_BYTES, list(range(start, size, _CHUNK_BYTES))
    digest = hashlib.sha256(b"%d " % (size - start))
    for offset in offsets:
        digest.update(read(min(length, size - offset), offset))
    return int.from_bytes(digest.digest()[:8])


def id_of_bytes(data: bytes) -> int:
    return content_id(lambda length, offset: data[offset : offset + length], len(data))


def ids_of_files(root: bytes, paths: Sequence[bytes]) -> np.ndarray:
    """Returns the ids of absolute `paths`, cached under `root`. Reads only changed files."""

    def map_files(function: Callable[[bytes], int], files: Sequence[bytes]) -> np.ndarray:
        results = show_progress(_map_adaptively(function, files), "Looking for copies", len(files))
        return np.fromiter(results, np.uint64)

    def read_ids(indices: np.ndarray) -> np.ndarray:
        return map_files(id_of_file, [paths[index] for index in indices.tolist()])

    stamps, unknown = map_files(_stamp, paths), np.array(UNKNOWN, np.uint64)
    return map_cached("contents", root, stamps, read_ids, unknown, MIN_FILES_TO_CACHE)


def _stamp(path: bytes) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return hash((zlib.crc32(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)) % 2**64


def id_of_file(path: bytes) -> int:
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            head = os.read(file, _HEAD_BYTES)  # System calls are most of the cost.

            def read(length: int, offset: int) -> bytes:
                is_at_hand = offset + length <= len(head)
                return (
                    head[offset : offset + length] if is_at_hand else os.pread(file, length, offset)
                )

            return content_id(read, os.lseek(file, 0, os.SEEK_END))
        finally:
            os.close(file)
    except OSError:  # The loader will name it.
        return UNKNOWN


def _count_waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _map_adaptively(function: Callable[[bytes], int], paths: Sequence[bytes]) -> Iterator[int]:
    """Maps on this thread while files come quickly, and on many once the disk makes it wait."""
    tasks, initial_waits = itertools.batched(paths, _FILES_PER_TASK), _count_waits()
    for task_count, task in enumerate(tasks, 1):
        yield from map(function, task)
        if _count_waits() - initial_waits > task_count * _FILES_PER_TASK * _MAX_WAITS_PER_FILE:
            for results in build_ahead(lambda x: list(map(function, x)), tasks, _WAITING_THREADS):
                yield from results
