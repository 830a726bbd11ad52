"""Reads image files, with the directories and the tables that describe them."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources import names
from input_pipeline.sources import table as table_files
from input_pipeline.sources.files import make_file_split
from input_pipeline.sources.formats import published, tables
from input_pipeline.sources.formats.finder import ImageFinder
from input_pipeline.sources.formats.layout import (
    Layout,
    collect_classes,
    group_by_child,
    label_by_directory,
    read_layout,
)
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.records import Collection, Options
from input_pipeline.sources.resolver.columns import Columns, restrict_options
from input_pipeline.sources.resolver.labels import has_labels
from input_pipeline.sources.split import stable_keys
from input_pipeline.sources.table import LABEL_COLUMNS
from input_pipeline.support.suggestions import some_of

_log = logging.getLogger(__name__)
_NOT_LABELS = re.compile(r"submission|predictions|^loc_|b?box(es)?\b|\.coco\.", re.IGNORECASE)
_ABOUT_LABELS = re.compile(r"label|annotation|truth|metadata|^gt\b|list|manifest", re.IGNORECASE)
_PREDICTION_ROW = re.compile(r'^(\{"job": ")?v\d+(-\w{8}){3}[",]', re.MULTILINE)  # Of `predict`.
_GTSRB_CLASS = re.compile(rb"(.*/|)(\d{5})/")


def read_label_file(path: Path, options: Options) -> Collection:
    """Reads the images that one table names. The table's own name gives no split."""
    finder = ImageFinder(path.parent)
    if (table := tables.read_label_table(path, finder, options)) is None:
        if "json" not in path.suffix.lower():
            hint = "Any column names work if one column names images in its directory; none does."
            raise table_files.missing_header(path, LABEL_COLUMNS, hint)
        table = table_files.read_json(path)
    if not len(table):
        raise DataError(f"{path} has no rows.")
    matched = tables.match_table(table, finder, options)
    matched.records.split = ""
    if not any(matched.records.paths):
        table_files.raise_problems(path, matched.records.unmatched)
    error = DataError(f"{path} has no labels in its columns: {some_of(table.header, 20)}.")
    return _collect(path.stem, path.parent, {}, Layout(errors={"": error}), [matched])


def read_directory(
    name: str, root: Path, listing: Listing, side_files: Sequence[Path], options: Options
) -> Collection:
    """`side_files` are the files under `root` that may be tables."""
    if signs := _read_gtsrb(name, root, listing, options.version):
        return signs
    ignores_tables = options.label_column == "folder"
    literal = ignores_tables or options.version == 1
    if options.version > 1:
        side_files = [file for file in side_files if not _NOT_LABELS.search(file.name)]
    usual = [
        file
        for file in side_files
        if file.parent == root and file.suffix.lower() in (".csv", ".tsv") and not ignores_tables
        if table_files.has_columns(file, LABEL_COLUMNS)
    ]
    wrapper = _find_wrapper(listing, literal)
    layout = Layout() if wrapper else read_layout(root, listing, literal, options.version)
    has_classes = len(collect_classes(layout.labels)) > 1
    is_complete = all(names.split_in(split) == "test" for split in layout.errors)
    if literal and usual and not (has_classes and is_complete):
        return read_label_file(usual[0], options)
    # With label_column=folder, tables still give the splits and groups that other keys name.
    reads_tables = not literal or (
        ignores_tables and (options.split_column or options.group_column)
    )
    matched = []
    if reads_tables and (usual or not wrapper):
        finder, has_splits = ImageFinder(root, listing), is_complete and bool(layout.splits)
        matched = list(_find_tables(finder, side_files, bool(layout.labels), has_splits, options))
    # A table of labels above a wrapper is not compared with the directories inside it.
    if wrapper and not any(has_labels(x, names.split_in(x.records.split)) for x in matched):
        inside = group_by_child(listing, b"")[wrapper].items()
        listing = {directory.partition(b"/")[2]: files for directory, files in inside}
        return read_directory(name, root / os.fsdecode(wrapper), listing, side_files, options)
    if reads_tables and not any(each.candidates for each in matched):
        for file in side_files:
            is_workbook = file.suffix.lower() in (".xlsx", ".xls", ".ods")
            if is_workbook and ("label" in file.name.lower() or not has_classes):
                raise DataError(f'{file} is not read. Save it as "CSV UTF-8", and move it away.')
        if unused := some_of(file.name for file in filter(_may_be_table, side_files)):
            for split, error in layout.errors.items():
                layout.errors[split] = DataError(f"{error} Found no labels for them in {unused}.")
    for key in ("label_column", "split_column", "group_column"):
        if not matched and getattr(options, key) not in (None, "none", "folder"):
            _log.warning("%s is not used: %s has no table of its images.", key, root)
    return _collect(name, root, listing, layout, matched)


def _collect(
    name: str, root: Path, listing: Listing, layout: Layout, matched: Sequence[Columns] = ()
) -> Collection:
    paths: list[bytes] = []
    labels: list[str] = []
    splits: list[str] = []
    for directory, files in listing.items():
        paths += [directory + file for file in files]
        labels += layout.labels.get(directory) or [""] * len(files)
        split = layout.splits.get(directory)
        if split is None and matched and (directory not in layout.labels or not layout.splits):
            split = names.find_split_directory(os.fsdecode(directory)) * (not layout.labels)
        splits += [split or ""] * len(files)
    records = [columns.records for columns in matched]
    if records:  # In order of path, so that the order of the rows changes nothing.
        listed = dict(zip(map(os.fsdecode, paths), zip(labels, splits, strict=True), strict=True))
        for path in set().union(*(each.paths for each in records)) - listed.keys() - {""}:
            listed[path] = "", names.find_split_directory(path)
        positions = {path: position for position, path in enumerate(sorted(listed))}
        paths = list(map(os.fsencode, positions))
        labels, splits = ([listed[path][part] for path in positions] for part in (0, 1))
        for each in records:
            each.positions = np.array([positions.get(path, -1) for path in each.paths])
    path_splits, path_labels = np.array(splits, object), np.array(labels, object)
    images = make_file_split(root, paths)
    collection = Collection(
        name, root, images, records, path_splits, path_labels, paths, layout.errors
    )
    return replace(collection, has_labels_in_file_names=layout.from_file_names)


def _find_wrapper(listing: Listing, literal: bool) -> bytes | None:
    """Returns the one directory that holds all the data, such as unpacking an archive leaves."""
    tops = list(group_by_child(listing, b""))
    if not literal:
        images = [top for top in tops if not names.holds_annotations(os.fsdecode(top))]
        if len(images) == 1 and not names.split_in(name := os.fsdecode(images[0])):
            nested = images[0] + b"/" not in listing
            # An image or two at the top illustrate the data set.
            if len(listing.get(b"", ())) <= 2 * nested and (nested or names.is_container(name)):
                return images[0]
    if len(tops) != 1 or b"" in listing or tops[0] + b"/" in listing:
        return None
    return None if os.fsdecode(tops[0]).lower() in names.SPLIT_NAMES else tops[0]


def _may_be_table(file: Path) -> bool:
    if file.suffix.lower() in (".txt", ".json"):  # These also hold boxes, captions and much else.
        return bool(_ABOUT_LABELS.search(file.stem) or names.split_in(file.stem))
    return file.suffix.lower() in tables.TABLE_SUFFIXES or file.name == "metadata.parquet"


def _find_tables(
    finder: ImageFinder,
    files: Sequence[Path],
    has_classes: bool,
    has_splits: bool,
    options: Options,
) -> Iterator[Columns]:
    """Yields the tables that name images."""
    found = list(published.read_published_tables(files))
    explained = {table.path.parent for table in found}
    for file in filter(_may_be_table, files):
        # A text file with an image's name is about that one image.
        if file.suffix.lower() in (".txt", ".json") and (
            has_splits or file.parent in explained or finder.search(file.stem, str(file.parent))
        ):
            continue
        if not _PREDICTION_ROW.search(table_files.read_start(file)):
            table = tables.read_label_table(file, finder, options)
            found += [] if table is None else [table]
    headings = {heading for table in found for heading in table.headings}
    for table in found:
        own_options = restrict_options(options, table, headings)
        try:
            matched = tables.match_table(table, finder, own_options)
        except tables.NoImagesError:
            continue
        is_other = own_options.label_column != options.label_column
        if not any(matched.records.paths) and has_classes:
            _log.warning("The directories give the classes. To use %s, make it --data.", table.path)
        elif not (is_other and has_labels(matched, None)) and not _numbers_rows(matched):
            yield matched


def _numbers_rows(columns: Columns) -> bool:
    """Returns whether a table of classes or epochs names 1.jpg and 2.jpg by chance."""
    table, index = columns.table, columns.records.file_index or 0
    has_header = table.path.suffix.lower() not in (".txt", ".json")
    return (
        all(map(str.isdecimal, table.get_column(index)))
        and not (has_header and re.search(r"image|img|file|photo", table.headings[index]))
        and not (columns.records.split or columns.options.label_column or columns.split is not None)
        and all(len(set(table.get_column(other))) == len(table) for other in columns.candidates)
    )


def _read_gtsrb(name: str, root: Path, listing: Listing, version: int) -> Collection | None:
    """Reads the German Traffic Sign Recognition Benchmark, or returns None for other data."""
    test = [x for x in listing if (bytes(root) + b"/" + x).endswith(b"/Final_Test/Images/")]
    training = {  # The parents of class directories such as 00007/, which holds GT-00007.csv.
        match[1]
        for match in map(_GTSRB_CLASS.fullmatch, listing)
        if match and (root / os.fsdecode(b"%sGT-%s.csv" % (match[0], match[2]))).exists()
    }
    if not training and not test:
        return None
    if len(training) > 1:  # The user has divided it into splits.
        layout = read_layout(root, listing, literal=True, version=version)
    else:
        labels = label_by_directory(root, listing, *training) if training else {}
        layout = Layout(labels, dict.fromkeys(labels, "train") | dict.fromkeys(test[:1], "test"))
        for x in test[:1]:
            labels[x] = published.label_gtsrb_test(root / os.fsdecode(x), listing[x])
    signs = _collect(name, root, listing, layout)
    # The 30 frames of a track, <track>_<frame>.ppm, show one sign.
    tracks = stable_keys(path.rpartition(b"_")[0] for path in signs.paths)
    # A horizontal flip turns "keep left" into "keep right".
    return replace(signs, images=replace(signs.images, groups=tracks), mirror_safe=False)
