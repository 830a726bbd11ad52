"""Resolves each image's label from its path and the tables, and numbers the classes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.names import plain_name, split_in
from input_pipeline.sources.records import Collection, Options, Records, fill_strings
from input_pipeline.sources.resolver.columns import Columns, is_one_to_one
from input_pipeline.sources.resolver.values import marks_missing
from input_pipeline.support.suggestions import some_of

_log = logging.getLogger(__name__)
DIRECTORY_HINT = "If the directories are the classes, set label_column=folder."
_INTEGER = re.compile(r"(-?\d{1,18})(\.0+)?")
_MAX_SPARSE_LABEL = 1000  # Above this, labels with few values between them are ids, not indices.


def drop_withheld_labels(records: Records, options: Options) -> Records:
    """Returns the rows of shards whose label is neither null nor -1."""
    table, columns = records.table, Columns(records, options)
    if columns.is_one_hot:
        return records
    labels = table.get_column(columns.label)
    # Without class names, -1 may be a class beside 1.
    is_signed = table.get_values(columns.label) == {"-1", "1"}
    has_names = table.class_names.get(table.header[columns.label])
    withheld = {""} if is_signed and not has_names else {"", "-1"}
    if withheld.isdisjoint(labels):
        return records
    if not (rows := [row for row, label in enumerate(labels) if label not in withheld]):
        raise DataError(f"No image in {table.path} has a label.")
    return replace(records, table=table.select(rows), positions=records.positions[rows])


def has_labels(columns: Columns, split: str | None) -> bool:
    """Returns whether a table has labels, and not a placeholder in every row as test tables do."""
    values = set().union(*map(columns.table.get_values, columns.candidates))
    if len(values) == 1 and len(columns.table) > 1 and columns.records.file_index is not None:
        (value,) = values
        if "sample" in columns.table.path.name.lower():
            return False
        if split == "test":
            is_placeholder = value == "-1" or marks_missing(value)
            return not is_placeholder and (value != "0" or len(columns.table) < 10)
    return bool(values)


def resolve_labels(
    collection: Collection, tables: list[Columns]
) -> tuple[np.ndarray, list[Columns]]:
    """Returns each image's label or "", and the tables that replace the labels of the paths."""
    labels, path_splits = collection.path_labels, collection.path_splits
    sources = [
        x
        for x in tables
        if not (x.has_path_labels and x.options.label_column == "folder")
        if has_labels(x, split_in(x.records.split or path_splits[x.records.positions.max()]))
    ]
    flat = []  # Tiny ImageNet has class directories for train, and a table for val.
    if any(columns.has_path_labels for columns in sources):
        count, has_splits = int(np.count_nonzero(labels)), path_splits.any()
        if overriding := {x for x in sources if _overrides(collection, x, count)}:
            # Each split directory may have a table of its own.
            sources = [x for x in sources if x in overriding or (has_splits and x.records.split)]
        else:
            listed = {x: x.records.positions[x.records.positions >= 0] for x in sources}
            flat = [x for x, i in listed.items() if path_splits[i].any() and not labels[i].any()]
            sources = []
    if sources:
        return _merge_labels(collection, sources, fill_strings(len(labels))), sources
    labels = _merge_labels(collection, flat, labels.copy())
    for split, error in collection.label_errors.items():
        is_withheld = split and split_in(split) not in ("train", "validation") and labels.any()
        if not is_withheld and not labels[path_splits == split].any():
            raise error
    if collection.has_labels_in_file_names:
        _log.warning("%s: the classes are taken from the file names.", collection.root)
    return labels, []


def _overrides(collection: Collection, columns: Columns, count: int) -> bool:
    """Returns whether a table replaces the `count` path labels. Raises if that is ambiguous."""
    records, table = columns.records, columns.table
    labels = collection.path_labels[records.positions]
    rows = np.flatnonzero((records.positions >= 0) & (labels != "")).tolist()
    if not rows or columns.options.label_column:
        return bool(rows)
    indices = columns.named_labels or list(filter(columns.has_repeats, columns.candidates))
    options = [columns.read_labels([])] if columns.is_one_hot else [*map(table.get_column, indices)]
    classes = set(map(plain_name, set(labels[rows])))
    for values in options:
        pairs = {(labels[row], values[row]) for row in rows}
        is_swapped = any(
            plain_name(value) != plain_name(label) and plain_name(value) in classes
            for label, value in pairs
            if not value.isdecimal()
        )
        if is_one_to_one(pairs) and not is_swapped:
            return False
    if not options:
        return False
    is_whole = len(rows) >= 0.9 * count or collection.path_splits[records.positions[rows]].all()
    is_other = classes.isdisjoint(map(plain_name, set(options[0])))
    if collection.has_labels_in_file_names or (is_whole and is_other and columns.named_labels):
        _log.warning("The classes are those of %s. %s", table.path, DIRECTORY_HINT)
        return True
    raise DataError(
        f"{table.path} and the directories beside it ({some_of(sorted(set(labels[rows])), 3)}) "
        "give different classes. To use the table, set label_column to one of "
        f"{some_of(repr(table.header[index]) for index in indices or columns.candidates)}; if that "
        f"column is a group, set group_column to it. {DIRECTORY_HINT}"
    )


def _merge_labels(collection: Collection, sources: list[Columns], labels: np.ndarray) -> np.ndarray:
    """Fills `labels` from tables that label different images, or that agree."""
    origins = np.empty(len(labels), object)
    for columns in sources:
        records, table = columns.records, columns.table
        values = columns.read_labels(problems := list(records.unmatched))
        if records.file_index is not None:
            rows = zip(table.row_numbers, table.get_column(records.file_index), values, strict=True)
            problems += [(n, f"the label of {file!r} is blank") for n, file, x in rows if not x]
            _log_corrections(columns)
        positions, new = records.collect("label", values, problems, collection.images)
        for position in positions[labels[positions].astype(bool) & (labels[positions] != new)][:1]:
            raise DataError(
                f"{collection.root} has several label files, which differ on "
                f"{collection.images.name(position)}. Give --data one of: {origins[position]}, "
                f"{table.path}; or move the other away."
            )
        labels[positions], origins[positions] = new, table.path
    return labels


def _log_corrections(columns: Columns) -> None:
    records, table, index = columns.records, columns.table, columns.candidates[0]
    is_padded = np.array(table.get_column(index), object) != np.array(table.cells[index], object)
    is_repeat = records.positions >= 0
    is_repeat[np.unique(records.positions, return_index=True)[1]] = False
    for what, mask in (("spaces around the label", is_padded), ("a repeated row", is_repeat)):
        if rows := [table.row_numbers[row] for row in np.flatnonzero(mask).tolist()]:
            _log.warning("%s: ignored %s in row %s", table.path, what, some_of(rows))


def order_integer_classes(labels: set[str], is_from_paths: bool) -> Sequence[str] | None:
    """Returns class names in which each integer label is at its own index, or None for text.

    Negative or very sparse integers are sorted by value instead. Names in paths are text, as in
    other image loaders, unless they count from 0 with no gap.
    """
    numbers = {int(match[1]): label for label in labels if (match := _INTEGER.fullmatch(label))}
    if len(numbers) < len(labels) or (is_from_paths and set(numbers) != set(range(len(labels)))):
        return None
    limit = max(_MAX_SPARSE_LABEL, 10 * len(numbers))
    if len(numbers) == 1 or min(numbers) < 0 or max(numbers) > limit:
        return [numbers[number] for number in sorted(numbers)]
    return [numbers.get(number, str(number)) for number in range(max(numbers) + 1)]
