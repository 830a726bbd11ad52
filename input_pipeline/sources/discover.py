"""Recognises the layout of `--data` and opens it."""

import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError, UserError
from input_pipeline.shards.reader import is_prepared, open_prepared
from input_pipeline.sources import names, selection
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.formats import directory, shards, tfds, webdataset
from input_pipeline.sources.formats.layout import decode_class_name
from input_pipeline.sources.formats.tables import TABLE_SUFFIXES
from input_pipeline.sources.hold_out import HeldOut
from input_pipeline.sources.listing import is_hidden, list_files, visible
from input_pipeline.sources.records import RULES_VERSION, Collection, Options
from input_pipeline.sources.resolver.resolve import resolve
from input_pipeline.support.suggestions import did_you_mean_path, some_of

_LAYOUTS = (
    "a directory of class directories, a CSV of file and label, Parquet, Arrow or WebDataset "
    "shards, tfds:NAME or the output of prepare"
)
_ARCHIVES = ("*.zip", "*.tar.gz", "*.tgz", "*.7z", "*/*.tar.gz")
_MAX_ILLUSTRATIONS = 20  # A repository of shards may have a few images for its front page.


def open_dataset(
    data: str | Path,
    *,
    max_examples: int | None = None,
    class_groups: str | None = None,
    min_image_side: int | None = None,
    label_column: str | None = None,
    file_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    held_out: HeldOut | None = None,
    version: int = RULES_VERSION,
    as_version_1: bool = False,
) -> Dataset:
    """Opens a data set in any layout.

    Args:
        data: A path, or tfds:NAME.
        max_examples: Keeps at most this many examples of each split, evenly from the classes.
        class_groups: A CSV of class and group, "imagenet_fine" or "imagenet_coarse".
        min_image_side: Keeps only images with at least this many pixels on both sides.
        label_column: The column of a table that holds the class, or "folder" to use no table.
        file_column: The column that names or holds the image.
        split_column: The column that holds the split, "none", or "folder" to use only paths.
        group_column: The column whose equal values are held out together, or "none".
        held_out: An earlier `Dataset.held_out`, to hold out just those images again.
        version: Of the rules for labels and splits. A stored run records its own.
        as_version_1: The same as `version=1`.
    """
    subset: dict[str, Any] = {"max_examples": max_examples, "min_image_side": min_image_side}
    for key, value in subset.items():
        if value is not None and value < 1:
            raise UserError(f"{key} is {value}; it must be at least 1.")
    columns: dict[str, Any] = {"label_column": label_column, "file_column": file_column}
    columns |= {"split_column": split_column, "group_column": group_column}
    options = Options(**columns, version=1 if as_version_1 else version)
    if is_prepared(data):
        dataset = replace(open_prepared(data), version=options.version)
    else:
        collection = _read_collection(str(data), options)
        extend = functools.partial(_add_sibling_classes, Path(os.path.abspath(data)), options)  # noqa: PTH100
        dataset = resolve(collection, options, extend)
    # "CNNs for JPEGs" divides ImageNet's training images 80/20, alike for both of its tasks.
    is_papers = class_groups in (selection.IMAGENET_FINE, selection.IMAGENET_COARSE)
    if not dataset.has_own_splits:
        dataset = _keep_apart(dataset, held_out)
    elif is_papers or names.split_in(dataset.evaluation_split) not in ("validation", "test"):
        dataset = dataset.with_hold_out(held_out) if "train" in dataset.splits else dataset
    if class_groups:
        dataset = selection.group_classes(dataset, class_groups)
    if min_image_side:
        dataset = selection.keep_large_images(dataset, min_image_side)
    if max_examples:
        dataset = dataset.map_splits(lambda split: selection.balanced_subset(split, max_examples))
    reopen = functools.partial(open_dataset, data, class_groups=class_groups, **subset, **columns)
    return replace(dataset, reopen=reopen)


def _keep_apart(prepared: Dataset, held_out: HeldOut | None) -> Dataset:
    """Leaves out the examples that the shards' fixed splits put on another side than `held_out`."""
    if not held_out:
        held = prepared.splits.get("validation")
        return replace(prepared, held_out=HeldOut.of(held) if held else None)
    splits = {
        name: kept
        for name, split in prepared.splits.items()
        if (kept := held_out.divide(split).get(name) if name in names.SPLIT_NAMES else split)
    }
    return replace(prepared, splits=splits, fingerprint="", held_out=held_out)


def _has_visible_entry(path: Path) -> bool:
    with os.scandir(os.fsencode(path)) as entries:
        return not all(is_hidden(entry.name) for entry in entries)


def _add_sibling_classes(path: Path, options: Options, classes: set[str]) -> set[str]:
    """If `path` is a split such as data/val, adds the classes of the splits beside it."""
    if not names.split_in(path.name) or not path.is_dir():
        return classes
    union, pattern = set(classes), names.strip_split(path.name)
    for sibling in visible(path.parent, "*/"):
        is_split = names.split_in(sibling.name) and names.strip_split(sibling.name) in ("", pattern)
        if sibling == path or not is_split:
            continue
        with contextlib.suppress(DataError, OSError):
            children = filter(_has_visible_entry, visible(sibling, "*/"))
            others = {decode_class_name(os.fsencode(child.name)) for child in children}
            if others.isdisjoint(classes):  # They are not class directories.
                collection = _read_collection(str(sibling), options)
                others = set(resolve(collection, replace(options, version=2), set).class_names)
            union |= others if others & classes else set()
    return union


def _read_collection(data: str, options: Options) -> Collection:
    if data.startswith("tfds:"):
        return tfds.read_collection(tfds.find_by_name(data.removeprefix("tfds:")), options)
    path = Path(os.path.abspath(data))  # noqa: PTH100  (Links keep their names.)
    if not path.exists():
        hint = did_you_mean_path(data, f"The data can be {_LAYOUTS}.")
        raise DataError(f"{data} does not exist. {hint}")
    if not path.is_dir():
        if path.suffix.lower() in TABLE_SUFFIXES or path.name == "metadata.parquet":
            return directory.read_label_file(path, options)
        if collection := _read_shards(path, [path], options):
            return collection
        raise DataError(f"{data} is not a CSV file. The data can be {_LAYOUTS}.")
    is_split = path.name.lower() in names.SPLIT_NAMES
    name = f"{path.parent.name}-{path.name}" if is_split else path.name
    kaggle_roots = (path / "ILSVRC/Data/CLS-LOC", path / "Data/CLS-LOC")  # Of ImageNet.
    root = next(filter(Path.is_dir, kaggle_roots), path)
    listing, side_files = list_files(root)
    is_described = any(file.name == tfds.INFO_FILE for file in side_files)
    if is_described and (version := tfds.find_version_directory(path)):
        return tfds.read_collection(version, options)
    if not listing:
        if collection := _read_shards(root, side_files, options):
            return collection
        packed = [file for pattern in _ARCHIVES for file in visible(root, pattern)]
        hint = f"Unpack {some_of(packed, 1)}." if packed else f"The data can be {_LAYOUTS}."
        raise DataError(f"There are no images in {data}. {hint}")
    if len(listing) <= 2 and sum(map(len, listing.values())) <= _MAX_ILLUSTRATIONS:
        with contextlib.suppress(DataError):
            if collection := _read_shards(root, side_files, options):
                return collection
    return directory.read_directory(name, root, listing, side_files, options)


def _read_shards(root: Path, files: list[Path], options: Options) -> Collection | None:
    # Tars come first: img2dataset writes a Parquet table of metadata beside each.
    if matches := [file for file in files if file.suffix.lower() == ".tar"]:
        return webdataset.read_collection(root, matches, options)
    # The cache-*.arrow files of a saved data set hold the results of `map` and `filter`.
    files = [file for file in files if not file.match("cache-*.arrow")]
    for suffix in (".parquet", ".arrow"):
        if matches := [file for file in files if file.suffix.lower() == suffix]:
            reader = shards.import_optional("input_pipeline.sources.formats.parquet")
            return reader.read_collection(root, matches, options)
    return None
