"""Writes a data set as shards: in parallel, resumably, and over nothing but its own leftovers."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from input_pipeline.errors import DataError, ImageError, UserError
from input_pipeline.jpeg.file_reader import compute_checksum
from input_pipeline.loader import read_example
from input_pipeline.localized.formulas import random_signs
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.shards.array_records import WRITER_OPTIONS, import_array_record
from input_pipeline.shards.description import Description, Receipt, Shard
from input_pipeline.shards.reader import is_prepared
from input_pipeline.shards.records import make_record
from input_pipeline.shards.settings import differences, held_by_shards, stored_copies
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.split import Split
from input_pipeline.support.atomic import PARTIAL_SUFFIX, locked, replacing
from input_pipeline.support.threads import build_ahead, usable_cores

# Training keeps every shard of a split open, and macOS allows a process 256 open files.
MAX_SHARDS_PER_SPLIT = 64
MIN_EXAMPLES_PER_SHARD = 256
_SAMPLED_EXAMPLES = 16


@dataclass(frozen=True)
class Prepared:
    """One part's shards, whether this call wrote them or an earlier one did."""

    receipts: dict[Shard, Receipt]
    complete: bool  # Whether the shards of every other part are there too.

    @functools.cached_property
    def skipped(self) -> list[ImageError]:
        return [
            ImageError(receipt.names[int(position)], cause)
            for receipt in self.receipts.values()
            for position, cause in receipt.skipped.items()
        ]

    @property
    def examples(self) -> int:
        return sum(len(shard.examples) for shard in self.receipts) - len(self.skipped)

    def total(self, field: str, split: str | None = None) -> int:
        """Adds up one of the receipts' byte counts, over one split or all."""
        chosen = (shard for shard in self.receipts if split in (None, shard.split))
        return sum(getattr(self.receipts[shard], field) for shard in chosen)


def prepare(
    dataset: Dataset,
    preprocessing: Preprocessing,
    out: Path,
    *,
    seed: int = 0,
    part: tuple[int, int] = (0, 1),
    threads: int | None = None,
) -> Prepared:
    """Writes the shards that `out` still lacks. `part` is (offset, total), counted from 0."""
    if stored_copies(dataset.prepared):
        raise DataError(f"{dataset.name} holds compressed copies. Prepare the original images.")
    dataset.check_serves(preprocessing)
    import_array_record()
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Shards need a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / ".part-{}-of-{}.lock".format(*part), _busy(out)):
        description = _describe(dataset, preprocessing, seed)
        with locked(out / ".description.lock"):
            description = _claim(out, description)
        return _write_part(dataset, description, out, part, threads)


def _busy(out: Path) -> UserError:
    return UserError(f"Another prepare is writing these shards to {out}. Let it finish.")


def _write_part(
    dataset: Dataset,
    description: Description,
    out: Path,
    part: tuple[int, int],
    threads: int | None,
) -> Prepared:
    offset, total = part
    shards = description.shards()[offset::total]
    receipts = {shard: Receipt.read(out, shard, description) for shard in shards}
    finished = {shard: receipt for shard, receipt in receipts.items() if receipt}
    with _Workers("Checking finished shards", finished, threads) as workers:
        for shard, receipt in finished.items():  # No name would show that an image has changed.
            checksum = functools.partial(_source_checksum, dataset.splits[shard.split])
            if _combine(workers.map(checksum, shard)) != receipt.source_checksum:
                raise UserError(
                    f"{shard.records_file(out)} was prepared from other data: its images have "
                    "changed since. Use another folder, or delete that file to have it rewritten."
                )
    with _Workers("Preparing", receipts.keys() - finished, threads) as workers:
        for shard in (shard for shard in shards if shard not in finished):
            # Other values of --part can mean the same shard.
            with locked(out / f".{shard.records_file(out).stem}.lock", _busy(out)):
                finished[shard] = Receipt.read(out, shard, description) or _write_shard(
                    dataset, description, shard, out, workers
                )
    complete = all(
        shard in receipts or Receipt.read(out, shard, description) for shard in description.shards()
    )
    return Prepared({shard: finished[shard] for shard in shards}, complete)


def _describe(dataset: Dataset, preprocessing: Preprocessing, seed: int) -> Description:
    held = held_by_shards(preprocessing)
    everything = dataset.split("all")
    sampled = range(0, len(everything), math.ceil(len(everything) / _SAMPLED_EXAMPLES))
    return Description(
        name=dataset.name,
        fingerprint=dataset.fingerprint,
        sample_checksum=_combine(_source_checksum(everything, index) for index in sampled),
        class_names=list(dataset.class_names),
        has_own_splits=dataset.has_own_splits,
        mirror_safe=dataset.mirror_safe,
        examples={name: len(split) for name, split in dataset.splits.items()},
        examples_per_shard={
            name: max(MIN_EXAMPLES_PER_SHARD, math.ceil(len(split) / MAX_SHARDS_PER_SPLIT))
            for name, split in dataset.splits.items()
        },
        preprocessing=held,
        seed=seed if stored_copies(held) else None,
        random_signs=random_signs(held.compression),
    )


def _claim(out: Path, description: Description) -> Description:
    """Makes `out` the folder of this description, unless it holds anything else.

    Returns the one stored there, so that a set begun with `legacy_pixels` is finished alike.
    """
    # Listed first: where locks do not work, another part may begin to write at any moment.
    others = [
        file.name
        for file in out.iterdir()
        if not file.name.startswith(".") and file.suffix != PARTIAL_SUFFIX
    ]
    if not is_prepared(out):
        if others:
            raise UserError(
                f"{out} already holds other files, such as {min(others)!r}. "
                "Shards need a new or empty folder."
            )
        description.write(out)
    found = Description.read(out)
    if found.digest != description.digest:
        settings = list(differences(found.preprocessing, description.preprocessing))
        if not settings and found.seed != description.seed:
            settings = [f"seed is {found.seed}, not {description.seed}"]
        other_data = "from other data, or by a release that gave it other labels or splits"
        held = f"with other settings ({'; '.join(settings)})" if settings else other_data
        raise UserError(f"{out} holds shards of {found.name} prepared {held}. Use another folder.")
    return found


class _Workers(tqdm):
    """Threads that go through shards' examples under one progress bar."""

    def __init__(self, title: str, shards: Iterable[Shard], threads: int | None) -> None:
        total = sum(len(shard.examples) for shard in shards)
        super().__init__(desc=title, total=total, unit=" images", delay=2, mininterval=1)
        self._threads = threads or usable_cores()

    def map[Result](self, work: Callable[[int], Result], shard: Shard) -> Iterator[Result]:
        with closing(build_ahead(work, shard.examples, self._threads)) as results:
            for result in results:
                self.update()
                yield result


def _write_shard(
    dataset: Dataset, description: Description, shard: Shard, out: Path, workers: _Workers
) -> Receipt:
    split, file = dataset.splits[shard.split], shard.records_file(out)
    seed = description.seed if shard.split == "train" else None
    make = functools.partial(make_record, split, held=description.preprocessing, seed=seed)
    shard.receipt_file(out).unlink(missing_ok=True)
    for leftover in out.glob(f"{file.stem}.*{PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)
    records, sizes, checksums = [], [], []
    writer_type = import_array_record().ArrayRecordWriter
    try:
        with replacing(file) as draft, closing(writer_type(str(draft), WRITER_OPTIONS)) as writer:
            for record in workers.map(make, shard):
                writer.write(record.data)
                sizes.append(len(record.data))
                checksums.append(compute_checksum(np.frombuffer(record.data, np.uint8)))
                records.append(record._replace(data=b""))
    except RuntimeError as error:  # How ArrayRecord reports a full disk, for one.
        raise OSError(f"{file} cannot be written: {error}") from error
    receipt = Receipt(
        digest=description.digest,
        file_bytes=file.stat().st_size,
        source_bytes=sum(record.source_bytes for record in records),
        source_checksum=_combine(record.source_checksum for record in records),
        pixel_bytes=sum(record.pixel_bytes for record in records),
        names=[split.name(index) for index in shard.examples],
        labels=split.labels[shard.examples].tolist(),
        keys=split.keys[shard.examples].tolist(),
        skipped={str(i): record.cause for i, record in enumerate(records) if record.cause},
        content_ids=[record.content_id for record in records],
        record_sizes=sizes,
        record_checksums=checksums,
    )
    receipt.write(out, shard)
    return receipt


def _source_checksum(split: Split, index: int) -> int:
    try:
        return zlib.crc32(read_example(split, index)[0])
    except ImageError:
        return 0


def _combine(checksums: Iterable[int]) -> int:
    return zlib.crc32(b"".join(checksum.to_bytes(4) for checksum in checksums))
