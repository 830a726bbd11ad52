"""A store whose images are files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.errors import ImageError
from input_pipeline.sources.copies import UNKNOWN, ids_of_files
from input_pipeline.sources.split import Split, stable_keys
from input_pipeline.support.file_ranges import WHOLE_FILE, FileRanges
from input_pipeline.support.files import read_file


class FileStore:
    """Paths under one directory, in an array: a million of them cost no million objects."""

    def __init__(self, root: Path, paths: Sequence[bytes]) -> None:
        self._root = os.fsencode(root.absolute()) + b"/"
        self._paths = np.array(paths, np.bytes_)
        self._ids = np.full(len(paths), UNKNOWN, np.uint64)

    def _path(self, position: int) -> bytes:
        path = self._paths.item(position)
        return path if path[:1] == b"/" else self._root + path

    def name(self, position: int) -> str:
        return os.fsdecode(self._path(position))

    def locate(self, positions: np.ndarray) -> FileRanges:
        paths = self._paths[positions]
        paths = np.where(np.strings.startswith(paths, b"/"), paths, self._root + paths)
        offsets = np.zeros(len(paths), np.int64)
        return FileRanges(paths, offsets, np.full_like(offsets, WHOLE_FILE))

    def content_ids(self, positions: np.ndarray) -> np.ndarray:
        if len(new := positions[self._ids[positions] == UNKNOWN]):
            self._ids[new] = ids_of_files(self._root, self.locate(new).paths.tolist())
        return self._ids[positions]

    def read(self, position: int) -> bytes:
        try:
            return read_file(self._path(position))
        except FileNotFoundError:
            if Path(name := self.name(position)).is_symlink():
                raise ImageError(name, "it is a link to a file that does not exist") from None
            raise


def make_file_split(root: Path, paths: Sequence[bytes]) -> Split:
    """Returns the files at `paths`, relative to `root`, all with label 0."""
    return Split.of(FileStore(root, paths), np.zeros(len(paths)), stable_keys(paths))
