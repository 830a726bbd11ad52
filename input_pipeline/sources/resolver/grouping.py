"""Resolves the groups of images that must be on one side of a hold-out."""

import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from input_pipeline.sources.duplicates import merge_groups
from input_pipeline.sources.names import plain_name
from input_pipeline.sources.records import Collection
from input_pipeline.sources.resolver.columns import GROUP_HEADINGS, LABEL_WORD, Columns
from input_pipeline.sources.resolver.values import marks_missing
from input_pipeline.sources.split import stable_keys
from input_pipeline.sources.table import Problems

_log = logging.getLogger(__name__)
_MIN_GROUPS = 8  # A column with fewer values is an attribute, such as the sex or the hospital.
_ATTRIBUTE = re.compile(
    r"(^|patient|subject|bone)age|width|height|size|year|month|fold|count|score|licen[cs]e|annotator"
    r"|^(key|imagepath)$"  # File names, which can restart in each shard or class.
)
_CODE = re.compile(r"(?!\d+x\d+$)(?=.*\d)(?=.*[A-Za-z]|(.*\.){3})[\w.:/#-]+( \d+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*(e-?\d+)?")
# Roboflow's and Augmentor's names, and suffixes or prefixes for an augmentation.
_DERIVED_NAME = re.compile(
    r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?[._]rf[._][0-9a-f]+|.+_original_(.+)\.\w+_[-0-9a-f]{36}"
    r"|aug(?:mented)?_(?:\d+_)?(.+)"
    r"|(.+?)(?:[-_](?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?)_?-?\d*)+",
    re.IGNORECASE,
)
_DERIVED_HINT = re.compile(r"[._]rf[._]|_original_|aug|flip|mirror|[-_]rot", re.IGNORECASE)


def resolve_groups(
    collection: Collection,
    tables: list[Columns],
    labels: np.ndarray,
    splits: np.ndarray,
    infers: bool,
) -> np.ndarray | None:
    """Returns each image's group key. With `infers`, values and file names are evidence too."""
    images = collection.images
    groupings: dict[str, np.ndarray] = defaultdict(images.keys.copy)  # By their evidence.
    candidates: dict[str, dict[Columns, int]] = defaultdict(dict)  # The index in each table.
    for columns in tables:
        others = columns.free if infers and not columns.options.group_column else []
        for index in columns.named_groups + others:
            candidates[columns.table.headings[index]].setdefault(columns, index)
    for heading, indices in candidates.items():
        for columns, index in indices.items() if _is_group(collection, indices, labels) else ():
            positions, values = _read_groups(collection, columns, index, splits, infers)
            groupings[repr(heading)][positions] = _hash_names(values)
    for evidence, names in _list_file_names(collection) if infers else ():
        if sources := _find_source_names(names, labels):
            groupings[evidence][list(sources)] = _hash_names(list(sources.values()))
    groups = images.groups
    for evidence, keys in groupings.items():
        if (merged := keys if groups is None else _merge_if_nested(groups, keys)) is groups:
            _log.warning(
                "%s: the groups by %s cross those by %s, so a hold-out may divide them. Set "
                "group_column to choose.",
                *(collection.root, evidence, next(iter(groupings))),
            )
        groups = merged
    return groups


def _merge_if_nested(groups: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Groupings that cross, such as patient and scanner, would make one group of all images."""
    merged = merge_groups(groups, other)
    size, *sizes = (int(np.unique_counts(keys).counts.max()) for keys in (merged, groups, other))
    return merged if size <= max(*sizes, len(merged) // 10) else groups


def _hash_names(names: Sequence[str]) -> np.ndarray:
    return stable_keys(name.encode(errors="surrogatepass") for name in names)


def _is_strict(columns: Columns, index: int) -> bool:
    """Whether the user declared the group. Published splits often divide a patient's images."""
    return bool(columns.options.group_column) or columns.table.headings[index] in GROUP_HEADINGS


def _is_group(collection: Collection, indices: dict[Columns, int], labels: np.ndarray) -> bool:
    """Judges a column by its rows in all tables, since each patient may have a table."""
    first, index = next(iter(indices.items()))
    is_named = index in first.named_groups
    if is_named and (_is_strict(first, index) or first.options.version < 3):
        return True
    heading, name = first.table.headings[index], first.table.header[index]
    column = [cell for columns, i in indices.items() for cell in columns.table.get_column(i)]
    row_labels = labels[np.concatenate([columns.records.positions for columns in indices])]
    pairs = {pair for pair in zip(column, row_labels, strict=True) if all(pair)}
    counts, class_count = Counter(filter(None, column)), len({label for _, label in pairs})
    if is_named:  # Unless it is the class under another name, or has a few categories.
        return (heading.endswith(("id", "patient")) or len(counts) > 3) and len(pairs) > class_count
    if (
        not _MIN_GROUPS <= len(counts) < counts.total()
        or 4 * max(counts.values()) > len(column)
        or len(pairs) < 2 * class_count
        or LABEL_WORD.search(heading)
        or _ATTRIBUTE.search(heading)
        or name in first.table.class_names
        or any(map(_FRACTION.fullmatch, counts))
    ):
        return False
    # An id has the form of a code, or its rows have one class, or they are adjacent.
    run_count = sum(bool(value) for value, _ in itertools.groupby(column))
    is_code = heading.endswith("id") or all(map(_CODE.fullmatch, counts))
    if is_id := is_code or min(len(pairs), run_count) <= 1.05 * len(counts):
        message = "%s: images with the same %r are held out together; group_column=none ignores it."
        _log.warning(message, collection.root, name)
    return is_id


def _read_groups(
    collection: Collection, columns: Columns, index: int, splits: np.ndarray, is_used: bool
) -> tuple[np.ndarray, Sequence[str]]:
    """Returns the positions and groups of the images that have one in the column at `index`."""
    records, table, column = columns.records, columns.table, columns.table.get_column(index)
    problems: Problems = []
    is_strict = _is_strict(columns, index) and columns.options.version > 2
    missing = set(filter(marks_missing, set(column))) if columns.options.version > 1 else set()
    if is_checked := is_strict or (is_used and index in columns.named_groups):
        hint = "marks a missing value; fill it in, leave it blank, or set group_column=none"
        columns.add_problems(problems, column, {x: f"the group {x} {hint}" for x in missing})
    plain = {value: "" if value in missing else plain_name(value) for value in set(column)}
    groups = list(map(plain.__getitem__, column))
    first: dict[str, tuple[int, str]] = {}
    row_splits = np.where(records.positions >= 0, splits[records.positions], "")
    for number, group, split in zip(table.row_numbers, groups, row_splits, strict=True):
        if is_strict and group and split:
            other_number, other = first.setdefault(group, (number, split))
            if other != split:
                cause = f"is in {split}, but in {other} in row {other_number}"
                problems.append(
                    (number, f"the group {group!r} {cause} (group_column=none allows it)")
                )
    checked_problems = problems if is_checked else None
    positions, values = records.collect("group", groups, checked_problems, collection.images)
    return positions[values != ""], values[values != ""].tolist()


def _list_file_names(collection: Collection) -> Iterator[tuple[str, Sequence[str]]]:
    """Yields the paths, or each column of shards that has file names, with a description."""
    if collection.paths:
        yield "file name", list(map(os.fsdecode, collection.paths))
    else:
        table = collection.tables[0].table
        for heading, column in zip(table.headings, table.cells, strict=True):
            if re.search("key|file|path|image|^id$", heading):
                yield f"the names in {heading!r}", column


def _find_source_names(paths: Sequence[str], labels: np.ndarray) -> dict[int, str]:
    """Returns the source image's name, by index, for names that declare one and for the sources."""
    if not _DERIVED_HINT.search("\n".join(paths)):
        return {}
    stems = [re.sub(r"^.*/|\.[A-Za-z]\w{1,3}$", "", path) for path in paths]
    matches = map(_DERIVED_NAME.fullmatch, stems)
    derived = {i: match[match.lastindex or 0] for i, match in enumerate(matches) if match}
    # In black_rot_1.jpg to black_rot_500.jpg, "black" is no source image but part of the class.
    class_sizes, sizes = Counter(labels), Counter((x, labels[i]) for i, x in derived.items())
    too_large = {x for (x, label), size in sizes.items() if size > max(10, class_sizes[label] / 2)}
    sources = set(derived.values()) - too_large.difference(stems)
    return {i: x for i, x in (dict(enumerate(stems)) | derived).items() if x in sources}
