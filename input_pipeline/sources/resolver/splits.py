"""Resolves each image's split from its directory or shard, its table's name and a split column."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.names import SPLIT_NAMES, is_part, split_in
from input_pipeline.sources.records import Collection, Options, fill_strings
from input_pipeline.sources.resolver.columns import Columns
from input_pipeline.sources.table import Problems

Evidence = tuple[np.ndarray, np.ndarray]  # Each image's split, and the text that names its source.

_PART = re.compile(r"(?i)(part|batch|shard|chunk)[-_ .]?\d+$")


def resolve_splits(
    collection: Collection,
    tables: list[Columns],
    sources: list[Columns],
    labels: np.ndarray,
    options: Options,
) -> np.ndarray:
    """Returns each image's split, or "" to leave it out. `sources` are the tables of `labels`."""
    is_labelled = labels.astype(bool)
    splits = np.where(is_labelled, collection.path_splits, "")
    if sources and collection.paths:  # Beside a table, a directory named train may be a class.
        names = set(splits[is_labelled])
        if "" in names or len(set(map(_get_kind, names))) < 2 or options.version == 1:
            splits = fill_strings(len(splits))
    if options.version < 3:  # Tables without labels divided only data that had no splits.
        has_splits = splits.any() or len({split_in(x.records.split) for x in sources} - {None}) > 1
        tables = sources if has_splits or any(x.split is not None for x in sources) else tables
    if tables and options.split_column != "folder":
        evidence = splits, fill_strings(len(splits), "its path")
        for from_columns in (False, True):
            other = _read_tables(
                collection, tables, is_labelled, evidence[0], from_columns, options
            )
            if other[0].any():
                evidence = _combine_evidence(collection, evidence, other, options)
        splits = evidence[0]
    standard = _standardize_names(set(splits) - {""}, options.version)
    lists = {split_in(x.records.split) or x.split is not None for x in set(tables) - set(sources)}
    # Lists that name the training images exclude the rest, if they name any other split.
    is_listed = lists & {"train", True} and {"train"} < set(standard.values())
    standard[""] = "" if is_listed or (not sources and collection.path_splits.any()) else "train"
    return np.where(is_labelled, np.array(list(map(standard.get, splits)), object), "")


def _get_kind(name: str) -> str:
    return split_in(name) or name


def _read_tables(
    collection: Collection,
    tables: list[Columns],
    is_labelled: np.ndarray,
    path_splits: np.ndarray,
    from_columns: bool,
    options: Options,
) -> Evidence:
    """Returns the splits that the tables' columns give, or else their names."""
    splits, origins = fill_strings(len(is_labelled)), fill_strings(len(is_labelled))
    # The first table to list an image decides, so that train.txt and val.txt divide trainval.txt.
    for columns in sorted(tables, key=lambda x: (_is_trainval(name := x.records.split), len(name))):
        records, table = columns.records, columns.table
        is_used = (records.positions >= 0) & is_labelled[records.positions]
        if not is_used.any() or (columns.split is None if from_columns else not records.split):
            continue
        problems: Problems = []
        values, origin = [records.split] * len(table), f"the name of {table.path}"
        if from_columns and columns.split is not None:
            outer = path_splits[records.positions].tolist() if options.version > 2 else []
            values = columns.read_splits(problems, outer)
            origin = f"the column {table.header[columns.split]!r} of {table.path}"
        positions, new = records.collect("split", values, problems, collection.images)
        positions, new = positions[is_labelled[positions]], new[is_labelled[positions]]
        is_known = splits[positions].astype(bool)
        for position, split in zip(positions[is_known], new[is_known], strict=True):
            if _get_kind(split) != _get_kind(splits[position]) and not _is_trainval(split):
                if options.version < 3:
                    return fill_strings(len(splits)), origins
                raise DataError(
                    f"{collection.images.name(position)} is in {splits[position]!r} by "
                    f"{origins[position]}, but in {split!r} by {origin}. Move one table away, or "
                    "set split_column=folder to take no split from a table."
                )
        splits[positions[~is_known]], origins[positions[~is_known]] = new[~is_known], origin
    if options.version < 3 and not from_columns and len(set(splits) - {""}) < 2:
        splits[:] = "" if all(columns.candidates for columns in tables) else splits
    return splits, origins


def _is_trainval(name: str) -> bool:
    return "trainval" in re.sub(r"[\W_]", "", name.lower())


def _combine_evidence(
    collection: Collection, outer: Evidence, inner: Evidence, options: Options
) -> Evidence:
    """`inner` may move training images to a split that `outer` lacks, but not contradict it."""
    outer_kinds = set(map(_get_kind, set(outer[0]))) - {""}
    pairs = list(zip(outer[0], inner[0], strict=True))
    takes_inner = {}
    for old, new in dict.fromkeys(pairs):
        is_same = _get_kind(old) == _get_kind(new)
        takes_inner[old, new] = bool(new) and not (is_same and new.lower() in SPLIT_NAMES)
        is_division = _get_kind(old) == "train" and _get_kind(new) not in outer_kinds
        is_resolved = options.split_column or options.version < 3
        if old and new and not (is_same or is_division or is_resolved):
            position = pairs.index((old, new))
            is_column = inner[1][position].startswith("the column")
            choices = "that column's name or to none" if is_column else "none or to folder"
            raise DataError(
                f"{collection.images.name(position)} is in {new!r} by {inner[1][position]}, but in "
                f"{old!r} by {outer[1][position]}. To choose the first or the second, set "
                f"split_column to {choices}."
            )
    mask = np.fromiter(map(takes_inner.get, pairs), bool, len(pairs))
    return np.where(mask, inner[0], outer[0]), np.where(mask, inner[1], outer[1])


def _standardize_names(names: Iterable[str], version: int) -> dict[str, str]:
    """Maps test to "test" and pets_val to "validation", but keeps test_corrupted beside test."""
    if version < 3:
        return {name: split_in(name) or "" for name in names}
    standard = {}
    rivals: dict[str, dict[str, set[str]]] = defaultdict(dict)  # The words of each name, by kind.
    for name in names:
        kind = split_in(name)
        own_name = re.sub(r"[^\w.+-]", "_", name.lower())
        standard[name] = "all_" if own_name == "all" else own_name  # "all" means every split.
        if kind and (_PART.search(name) or (kind == "train" and is_part(name))):
            standard[name] = kind
        if kind:
            rivals[kind][name] = set(re.findall(r"[a-z]+|\d+", standard[name]))
    for kind, words in rivals.items():
        if kind not in map(standard.get, words):
            common = set.intersection(*words.values())
            standard |= {name: kind for name in words if words[name] == common}
    return standard
