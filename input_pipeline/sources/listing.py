"""Lists the images under a directory, and caches each subdirectory's list until it changes."""

import functools
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from input_pipeline.sources.index_cache import MIN_FILES_TO_CACHE, load_index, save_index

# The images in each directory. A key is a path with a final slash, or empty for the top directory.
Listing = dict[bytes, list[bytes]]

_IMAGE_EXTENSIONS = (
    "jpg|jpeg|jpe|jfif|mpo|png|apng|webp|bmp|dib|ppm|pgm|pbm|pnm|gif|tif|tiff|avif|heic|heif|jp2"
    "|j2k|jxl|tga|qoi|ico"
)
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in _IMAGE_EXTENSIONS.split("|"))
_IMAGE_NAME = re.compile(rf"[^.].*\.(?:{_IMAGE_EXTENSIONS})".encode(), re.IGNORECASE | re.DOTALL)
# Camera raw files begin like a TIFF, and usually have a JPEG beside them.
_RAW_SUFFIXES = tuple(
    b".dng .nef .nrw .cr2 .cr3 .arw .sr2 .pef .srw .orf .rw2 .raf .3fr .iiq .erf".split()
)
_SIDE_SUFFIXES = tuple(
    b".csv .tsv .txt .json .jsonl .ndjson .mat .xls .xlsx .ods .parquet .arrow .tar".split()
)
# Kinds that may not decode (HEIC, JPEG XL) count too: they should be reported, not overlooked.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|qoif|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s+[#\d]|II[*+]\0"
    rb"|MM\0[*+]|....ftyp(avif|heic|heix|mif1)|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51",
    re.DOTALL,
)
_CLUTTER = frozenset(
    (b"__macosx", b"thumbs.db", b"desktop.ini", b"@eadir", b"$recycle.bin", b"lost+found")
)
OUTPUT_MARKER = ".dct-flax-output"  # In a directory of our results.
# Files that only our own outputs hold: a run, `prepare`'s shards, and marked directories.
_OUTPUT_FILES = frozenset((b"run.lock", b"dct-flax-shards.json", OUTPUT_MARKER.encode()))
_REPORT_FILES = {b"confusion.png", b"mistakes.png"}  # Beside `eval`'s per_class.csv.
# A change within one tick of the file system's clock leaves a directory's times as they were.
_SETTLING_SECONDS = 3.0


def is_hidden(name: bytes) -> bool:
    return name.startswith(b".") or name.lower() in _CLUTTER


def visible(directory: Path, pattern: str) -> list[Path]:
    """Returns what matches a glob pattern, without hidden files and hidden directories' files."""
    return sorted(
        path
        for path in directory.glob(pattern)
        if not any(is_hidden(os.fsencode(part)) for part in path.relative_to(directory).parts)
    )


@functools.cache
def _devices_without_directory_times() -> frozenset[int]:
    """Mounted buckets and FAT disks can gain a file with no change to its directory's times."""
    mounts = Path("/proc/self/mountinfo")
    found = re.findall(
        rb"^\d+ \d+ (\d+):(\d+) .* - (?:fuse|vfat|exfat|9p|cifs|smb)",
        mounts.read_bytes() if mounts.exists() else b"",
        re.MULTILINE,
    )
    return frozenset(os.makedev(int(major), int(minor)) for major, minor in found)


class _Contents(NamedTuple):
    """What one directory holds."""

    stamp: bytes  # Changes when an entry is added, removed or renamed. Empty: do not reuse.
    images: list[bytes]
    directories: list[bytes]
    side_files: list[bytes]


def _stamp(status: os.stat_result) -> bytes:
    settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLING_SECONDS
    if not settled or status.st_dev in _devices_without_directory_times():
        return b""
    return b"%d %d %d" % (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def _scan(directory: bytes, stamp: bytes) -> _Contents:
    with os.scandir(directory) as iterator:
        entries = list(iterator)
    # Most entries are these. An empty or damaged image counts too: the loader will report it.
    images = {
        entry.name
        for entry in entries
        if _IMAGE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
    }
    directories, side_files = [], []
    for entry in [entry for entry in entries if entry.name not in images]:
        if (name := entry.name) in _OUTPUT_FILES:
            side_files.append(name)
        elif is_hidden(name):
            continue
        elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            directories.append(name)
        elif entry.is_symlink() and _IMAGE_NAME.fullmatch(name):
            images.add(name)
        elif entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
            stamp = b""  # Its target can appear with no change here.
        elif name.lower().endswith(_RAW_SUFFIXES):
            side_files.append(name)
        elif entry.is_file():
            with open(entry, "rb", buffering=0) as file:  # noqa: PTH123
                if _IMAGE_START.match(file.read(16)):
                    images.add(name)
                    continue
            if name.lower().endswith(_SIDE_SUFFIXES):
                side_files.append(name)
            if time.time() - entry.stat().st_ctime < _SETTLING_SECONDS:
                stamp = b""  # It may be an image that is still being written.
    if b"per_class.csv" in side_files:
        images -= _REPORT_FILES
    return _Contents(stamp, sorted(images), sorted(directories), sorted(side_files))


def _is_output(directory: bytes, side_files: list[bytes]) -> bool:
    is_run = b"run.json" in side_files and os.path.isdir(directory + b"checkpoints")  # noqa: PTH112
    return is_run or not _OUTPUT_FILES.isdisjoint(side_files)


def list_images(root: Path) -> Listing:
    """Returns the names of the images in each directory that has any, at or under `root`."""
    return list_files(root)[0]


def list_files(root: Path) -> tuple[Listing, list[Path]]:
    """Returns the images at or under `root`, and the files there that may be tables or shards."""
    top = os.fsencode(root.resolve()) + b"/"
    known = {path: _Contents(*row) for path, row in (load_index("directories", top) or {}).items()}

    def walk(path: bytes, above: frozenset[tuple[int, int]]) -> Iterator[tuple[bytes, _Contents]]:
        status = os.stat(top + path)  # noqa: PTH116
        identity = (status.st_dev, status.st_ino)
        if identity in above:  # A link back up the tree.
            return
        stamp, contents = _stamp(status), known.get(path)
        if not (stamp and contents and contents.stamp == stamp):
            contents = _scan(top + path, stamp)
        if path and _is_output(top + path, contents.side_files):
            return
        yield path, contents
        for name in contents.directories:
            if os.path.isdir(top + path + name):  # noqa: PTH112  (A link's target can go.)
                yield from walk(path + name + b"/", above | {identity})

    parents = (parent.stat() for parent in root.resolve().parents)
    found = dict(walk(b"", frozenset((status.st_dev, status.st_ino) for status in parents)))
    images = {path: contents.images for path, contents in found.items() if contents.images}
    if found != known and sum(map(len, images.values())) >= MIN_FILES_TO_CACHE:
        save_index("directories", top, found)
    side_files = [path + name for path, contents in found.items() for name in contents.side_files]
    if raw_count := sum(file.lower().endswith(_RAW_SUFFIXES) for file in side_files):
        logging.getLogger(__name__).warning("%s: left out %d camera raw files.", root, raw_count)
    return images, [root / os.fsdecode(file) for file in side_files]
