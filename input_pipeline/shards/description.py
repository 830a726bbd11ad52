"""The files in a folder of shards, and what they say about it.

The description comes first and lists every shard to come. A shard counts only once its receipt is
beside it, so the set is whole exactly when all the receipts are there.
"""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError
from input_pipeline.preprocessing import BEFORE_THE_FIELD, Augmentation, Preprocessing
from input_pipeline.support.atomic import replace_text

_FIRST_AUGMENTATION_KEYS = "flip min_area brightness contrast saturation cutout mixup".split()  # noqa: SIM905
FORMAT_VERSION = 1
DESCRIPTION_FILE = "dct-flax-shards.json"


@dataclass(frozen=True)
class Shard:
    split: str
    number: int
    examples: range  # Of the split.

    def records_file(self, folder: Path) -> Path:
        return folder / f"{self.split}-{self.number:05}.array_record"

    def receipt_file(self, folder: Path) -> Path:
        return self.records_file(folder).with_suffix(".json")


@dataclass(frozen=True)
class Description:
    name: str
    fingerprint: str
    sample_checksum: int  # Of a few source images: data sets can share all names and labels.
    class_names: list[str]
    has_own_splits: bool
    mirror_safe: bool
    examples: dict[str, int]  # In each split, the unreadable ones included.
    examples_per_shard: dict[str, int]
    preprocessing: Preprocessing
    seed: int | None  # Of the augmented copies, if there are any.
    random_signs: list[list[int]] | None  # Of the matrix that rmm or ms used.

    def shards(self) -> list[Shard]:
        return [
            Shard(split, number, range(start, min(start + size, self.examples[split])))
            for split, size in self.examples_per_shard.items()
            for number, start in enumerate(range(0, self.examples[split], size))
        ]

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the set, whatever each machine calls the data's folder."""
        fields: dict[str, Any] = dataclasses.asdict(self) | {"name": None}
        # Receipts hold this, so the settings count in the form that the first release stored.
        settings = fields["preprocessing"] | {"route": "coefficients", "legacy_pixels": True}
        settings["augmentation"] = {
            key: value
            for key, value in settings["augmentation"].items()
            if key in _FIRST_AUGMENTATION_KEYS or value != getattr(Augmentation, key)
        }
        fields["preprocessing"] = {
            key: value
            for key, value in settings.items()
            if (key, value) not in BEFORE_THE_FIELD.items() and key != "legacy_samples"
        }
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        replace_text(folder / DESCRIPTION_FILE, json.dumps(fields) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Description":
        file = folder / DESCRIPTION_FILE
        try:
            fields = json.loads(file.read_bytes())
            if (version := fields.pop("format_version")) == FORMAT_VERSION:
                preprocessing = Preprocessing.from_dict(fields["preprocessing"])
                return cls(**fields | {"preprocessing": preprocessing})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{file} is damaged ({error!r}). Prepare a new folder.") from None
        raise DataError(
            f"{folder} has shards of format {version}, and this dct-flax reads format "
            f"{FORMAT_VERSION}. Use the version that wrote them, or prepare a new folder."
        )


@dataclass(frozen=True)
class Receipt:
    """Written after its shard. The lists have an entry for each record."""

    digest: str  # Of the description.
    file_bytes: int
    source_bytes: int
    source_checksum: int
    pixel_bytes: int  # Of the resized images, as 8-bit RGB.
    names: list[str]
    labels: list[int]
    keys: list[int]
    skipped: dict[str, str]  # Why a record is empty, by its position.
    content_ids: list[int] | None = None  # Of the source images. The first release wrote none.
    # With these, a kernel reads the records. Without them, ArrayRecord's reader does.
    record_sizes: list[int] | None = None
    record_checksums: list[int] | None = None

    def write(self, folder: Path, shard: Shard) -> None:
        replace_text(shard.receipt_file(folder), json.dumps(vars(self)) + "\n")

    @classmethod
    def read(cls, folder: Path, shard: Shard, description: Description) -> "Receipt | None":
        """Returns None unless the shard is finished and all there."""
        try:
            receipt = cls(**json.loads(shard.receipt_file(folder).read_bytes()))
            file_bytes = shard.records_file(folder).stat().st_size
        except (FileNotFoundError, TypeError, ValueError):
            return None
        if receipt.digest != description.digest:
            raise DataError(
                f"{shard.records_file(folder)} was prepared from other data or with other settings "
                f"than {DESCRIPTION_FILE} describes. Move it and its .json file out of the folder."
            )
        return receipt if file_bytes == receipt.file_bytes else None
