"""What all sharded formats share: the names of shards, a cached index, and reads in place."""

import importlib
import logging
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.index_cache import load_index, save_index, show_progress
from input_pipeline.sources.names import split_in
from input_pipeline.sources.records import Collection, Records, fill_strings
from input_pipeline.sources.split import Split
from input_pipeline.sources.table import Table
from input_pipeline.support.file_ranges import FileRanges
from input_pipeline.support.suggestions import some_of

Rows = Sequence[tuple[int, ...]]

_log = logging.getLogger(__name__)
_NUMBERED = re.compile(r"(.*?)(?:[-_. ]*(\d+)(?:[-_]of[-_](\d+)(?:-[0-9a-f]+)?)?)?")
# The image is bytes `start` to `end` of the file's range once that is unpacked, if it is packed.
_ROW = np.dtype([(x, "<u8") for x in ("id", "offset", "length", "unpacked_length", "start", "end")])


class Index(NamedTuple):
    """The contents of one shard."""

    rows: bytes  # From `pack_rows`.
    columns: dict[str, list[str]]
    class_names: dict[str, list[str]]  # As in `Table`.
    unpacked_file: str = ""  # Holds the images if they cannot be read from the shard singly.
    skipped_keys: Sequence[str] = ()  # Of the examples that have no image.


def pack_rows(rows: Rows) -> bytes:
    """Each row is a content id, an offset and a length, and the rest of `_ROW` if it is packed."""
    return np.array([(*row, 0, 0, 0)[:6] for row in rows], _ROW).tobytes()


def import_optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DataError(f"This format needs {error.name}: pip install {error.name}") from None


def get_stamp(shard: Path) -> bytes:
    """Returns a key that changes with the file. Unpacking can restore its mtime, but not ctime."""
    status = shard.stat()
    return ascii((shard.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()


class ShardStore:
    """The images of many shards. A subclass reads those that are packed."""

    def __init__(self, shards: Sequence[Path], indexes: Sequence[Index]) -> None:
        self.shards, self.version = shards, uuid.uuid4().int  # Identifies its open files.
        files = (x.unpacked_file or shard for shard, x in zip(shards, indexes, strict=True))
        self._paths = np.array(list(map(os.fsencode, files)))
        self.rows = np.frombuffer(b"".join(index.rows for index in indexes), _ROW)
        self.starts = np.cumsum([0, *(len(index.rows) // _ROW.itemsize for index in indexes)])

    def find_shard(self, positions: Any) -> Any:
        return self.starts.searchsorted(positions, "right") - 1

    def name(self, position: int) -> str:
        number = self.find_shard(position)
        return f"{self.shards[number]} record {position - self.starts[number]}"

    def read(self, position: int) -> bytes:
        _, offset, length, *_ = self.rows.item(position)
        # Opened for each read, since ImageNet has more shards than a process may keep open.
        descriptor = os.open(self._paths.item(self.find_shard(position)), os.O_RDONLY)
        try:
            data = os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)
        if len(data) < length:
            raise OSError(f"the shard of {self.name(position)} has been cut short")
        return data

    def locate(self, positions: np.ndarray) -> FileRanges:
        rows = self.rows[positions]
        paths = np.where(rows["unpacked_length"], b"", self._paths[self.find_shard(positions)])
        return FileRanges(paths, rows["offset"].astype(np.int64), rows["length"].astype(np.int64))

    def content_ids(self, positions: np.ndarray) -> np.ndarray:
        return self.rows["id"][positions]


def name_splits(root: Path, shards: Sequence[Path], version: int) -> dict[Path, str]:
    """Returns the split that each shard's file or directory names, or "" for all if none does."""
    if not root.is_dir():  # A single file has no splits, whatever its name.
        return {root: ""}
    parts = {}
    numbers: dict[tuple[tuple[str, ...], str], set[int]] = defaultdict(set)
    for shard in shards:
        stem, number, total = _NUMBERED.fullmatch(shard.stem).groups()  # type: ignore[union-attr]
        parts[shard] = (*shard.relative_to(root).parent.parts, stem)
        numbers[parts[shard], total] |= {int(number)} if number else set()
    for (path, total), present in numbers.items():
        expected = int(total or max(present, default=0) + (0 in present))
        if len(present) < expected and (total or len(present) > 1):
            _log.warning(
                "%s has only %d of the %d shards of %s.", root, len(present), expected, Path(*path)
            )
    depths = {x: [i for i, part in enumerate(path) if split_in(part)] for x, path in parts.items()}
    named = {shard: found[-1] for shard, found in depths.items() if found}
    datasets = {
        "/".join(x for x in parts[shard][:-1] if not split_in(x)) for shard in named or parts
    }
    if len(datasets) > 1:
        names = some_of(sorted(name or "." for name in datasets), 20)
        raise DataError(f"{root} holds several data sets. Give --data one of these: {names}.")
    if version < 3:  # Shards of no standard split were left out, unless all were such.
        return {x: parts[x][depth] for x, depth in named.items()} or dict.fromkeys(shards, "")
    if not named and not (len(numbers) > 1 and all(total for _, total in numbers)):
        return dict.fromkeys(shards, "")
    depth = min(named.values(), default=-1)  # Where a split of any other name is, as extra is.
    splits = {x: path[named.get(x, min(depth, len(path) - 1))] for x, path in parts.items()}
    return {shard: split or "other" for shard, split in splits.items()}


def read_shards(
    root: Path,
    splits: Mapping[Path, str],
    build_index: Callable[..., Index],
    *arguments: Any,
    store_type: type[ShardStore] = ShardStore,
) -> Collection:
    """Reads the shards that key `splits`, with `build_index(shard, *arguments)` unless cached."""
    shards, indexes = list(splits), []
    for shard in show_progress(shards, "Indexing shards", len(shards)):
        stored = load_index("indexes", key := get_stamp(shard) + ascii(arguments).encode())
        if not stored or not Path(Index(*stored).unpacked_file).exists():
            save_index("indexes", key, stored := build_index(shard, *arguments))
        indexes.append(Index(*stored))
    store, origins = store_type(shards, indexes), dict[str, Path]()
    class_names: dict[str, Sequence[str]] = {}
    counts, count = np.diff(store.starts).tolist(), len(store.rows)
    columns: dict[str, list[str]] = defaultdict(lambda: [""] * count)
    for shard, index, start, size in zip(shards, indexes, store.starts, counts, strict=False):
        if not size:
            _log.warning("Left out %s, which has no images.", shard)
        elif index.skipped_keys:
            _log.warning("%s: left out keys with no image: %s", shard, some_of(index.skipped_keys))
        for name, cells in index.columns.items():
            columns[name][start : start + size] = cells
        for name, classes in index.class_names.items():
            if class_names.setdefault(name, classes) != classes:
                other = origins[name]
                raise DataError(f"{shard} and {other} differ in the classes of {name!r}. Move one.")
            origins[name] = shard
    if not count:
        raise DataError(f"There are no images in {root}.")
    table = Table(root, list(columns), list(columns.values()), range(count), class_names)
    # Content identifies an image however the data set is cut into shards.
    images = Split.of(store, np.zeros(count), store.content_ids(np.arange(count)))
    path_splits = np.repeat(np.array(list(splits.values()), object), counts)
    name = root.name if root.is_dir() else root.stem
    records = Records(table, positions=np.arange(count))
    return Collection(name, root, images, [records], path_splits, fill_strings(count))
