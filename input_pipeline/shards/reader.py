"""Opens the output of `prepare` as a data set."""

import os
import uuid
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError, ImageError
from input_pipeline.localized.formulas import check_random_signs
from input_pipeline.shards.array_records import import_array_record, locate_records, read_record
from input_pipeline.shards.description import DESCRIPTION_FILE, Description, Receipt
from input_pipeline.sources.copies import UNKNOWN
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.split import Split
from input_pipeline.support.file_ranges import FileRanges


def is_prepared(path: str | Path) -> bool:
    """Returns whether `prepare` has started to write this directory."""
    return Path(path, DESCRIPTION_FILE).is_file()


def open_prepared(path: str | Path) -> Dataset:
    """Returns the data set in a directory of shards, or raises DataError if any is missing."""
    directory = Path(path).resolve()
    description = Description.read(directory)
    check_random_signs(description.preprocessing.compression, description.random_signs, directory)
    shards = description.shards()
    receipts = {shard: Receipt.read(directory, shard, description) for shard in shards}
    missing = [shard.records_file(directory).name for shard in shards if not receipts[shard]]
    if missing:
        raise DataError(
            f"{path} is not completely prepared: {len(missing)} of {len(shards)} shards are "
            f"missing or cut short, such as {missing[0]}. Run the same prepare command again to "
            "finish it; with --part, run every part and gather the files in one directory."
        )
    import_array_record()
    complete = {shard.records_file(directory): x for shard, x in receipts.items() if x}
    labels = np.concatenate([receipt.labels for receipt in complete.values()])
    keys = np.concatenate([np.array(receipt.keys, "u8") for receipt in complete.values()])
    examples = Split.of(_ShardStore(complete), labels, keys)
    splits = np.repeat([shard.split for shard in shards], [len(x.examples) for x in shards])
    return Dataset(
        name=directory.name,
        class_names=tuple(description.class_names),
        splits={name: examples.select(splits == name) for name in description.examples},
        has_own_splits=description.has_own_splits,
        mirror_safe=description.mirror_safe,
        prepared=description.preprocessing,
        fingerprint=description.fingerprint,
        root=directory,
    )


def _list_ranges(receipt: Receipt) -> np.ndarray:
    """Returns each record's offset, length and checksum, or zeros if the receipt has no sizes."""
    if receipt.record_sizes is None or receipt.record_checksums is None:
        return np.zeros((len(receipt.names), 3), np.int64)
    return np.column_stack([*locate_records(receipt.record_sizes), receipt.record_checksums])


class _ShardStore:
    def __init__(self, receipts: dict[Path, Receipt]) -> None:
        self._files, self._version = list(receipts), uuid.uuid4().int  # A shard can be rewritten.
        self._starts = np.cumsum([0, *(len(receipt.names) for receipt in receipts.values())])
        self._skipped = {
            int(start) + int(index): cause
            for start, receipt in zip(self._starts, receipts.values(), strict=False)
            for index, cause in receipt.skipped.items()
        }
        self._names = np.array([os.fsencode(x) for each in receipts.values() for x in each.names])
        ids = (each.content_ids or [UNKNOWN] * len(each.names) for each in receipts.values())
        self._ids = np.concatenate([np.array(each, np.uint64) for each in ids])
        self._paths = np.array(list(map(os.fsencode, self._files)))
        self._ranges = np.concatenate(list(map(_list_ranges, receipts.values())))

    def content_ids(self, positions: np.ndarray) -> np.ndarray:
        return self._ids[positions]

    def locate(self, positions: np.ndarray) -> FileRanges:
        paths = self._paths[self._starts.searchsorted(positions, "right") - 1]
        return FileRanges(paths, *self._ranges[positions].T)

    def name(self, position: int) -> str:
        return os.fsdecode(self._names.item(position))

    def read(self, position: int) -> bytes:
        if position in self._skipped:
            raise ImageError(self.name(position), self._skipped[position])
        number = self._starts.searchsorted(position, "right") - 1
        return read_record(self._files[number], position - self._starts.item(number), self._version)
