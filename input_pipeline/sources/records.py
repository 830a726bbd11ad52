"""What a format reader passes to the resolver: images, raw columns and the names in their paths."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.split import Split
from input_pipeline.sources.table import Problems, Table, raise_problems

RULES_VERSION = 3


@dataclass(frozen=True)
class Options:
    """The config keys that resolve ambiguities."""

    label_column: str | None = None
    file_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    version: int = RULES_VERSION  # Lower for a stored run, which keeps the labels that it had.


@dataclass(eq=False)
class Records:
    """A table, and the image of each row."""

    table: Table
    file_index: int | None = None  # Of the column that names the images. Shards have none.
    split: str = ""  # As the table's path names it.
    # Of each row's image in `Collection.images`, or -1 for a row that matches no image.
    positions: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    paths: list[str] = field(default_factory=list)  # Of each row's image file, or "".
    unmatched: Problems = field(default_factory=list)  # Why each such row matches no image.

    def collect(
        self, role: str, values: Sequence[str], problems: Problems | None, images: Split
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's position and the value in its first row.

        Raises `problems`, with any rows that disagree on an image, unless that is None.
        """
        rows = np.flatnonzero(self.positions >= 0)
        positions, first, inverse = np.unique(self.positions[rows], True, True)
        column, numbers = np.array(values, object), self.table.row_numbers
        if problems is not None:
            differs = column[rows] != column[first_rows := rows[first][inverse]]
            for row, other in zip(rows[differs], first_rows[differs], strict=True):
                cause = f"the {role} {column[row]!r}, but {column[other]!r} in row {numbers[other]}"
                problems.append((numbers[row], f"{self.paths[row]!r} has {cause}"))
            raise_problems(self.table.path, problems, None if self.paths else images.name)
        return positions, column[rows[first]]


@dataclass(eq=False)
class Collection:
    """All images under `root`, with or without labels. In the string arrays, "" means none."""

    name: str
    root: Path
    images: Split  # Its labels are unset.
    tables: list[Records]
    path_splits: np.ndarray  # The split that each image's directory or shard names.
    path_labels: np.ndarray  # The class that each image's directory or file name gives.
    paths: Sequence[bytes] = ()  # Relative to `root`. Empty if the images are in shards.
    # Why the paths give no classes, by the name of the split that lacks them.
    label_errors: dict[str, DataError] = field(default_factory=dict)
    has_labels_in_file_names: bool = False
    mirror_safe: bool = True


def fill_strings(count: int, value: str = "") -> np.ndarray:
    return np.full(count, value, object)
