"""Applies the config keys that choose classes and images, alike on every machine and run."""

import io
import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.classes import find_classes
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.files import FileStore
from input_pipeline.sources.index_cache import map_cached, show_progress
from input_pipeline.sources.names import plain_name
from input_pipeline.sources.split import Split, scramble
from input_pipeline.sources.table import raise_problems, read_table
from input_pipeline.support.limits import MAX_SIDE
from input_pipeline.support.pillow import Image, open_image
from input_pipeline.support.suggestions import did_you_mean, did_you_mean_path, some_of
from input_pipeline.support.threads import build_ahead, usable_cores

_log = logging.getLogger(__name__)
IMAGENET_FINE, IMAGENET_COARSE = "imagenet_fine", "imagenet_coarse"
_GROUP_COLUMNS = {
    "class": ("class", "classname", "label", "wnid", "fine"),
    "group": ("group", "groupname", "superclass", "coarse"),
}


def read_groups(path: Path) -> dict[str, str]:
    """Returns the group of each class in a CSV of class and group."""
    groups: dict[str, str] = {}
    spellings: dict[str, str] = {}
    problems = []
    for number, name, group in read_table(path, _GROUP_COLUMNS):
        if not name or not group:
            problems.append((number, f"the {'group' if name else 'class'} is blank"))
        elif (spelling := spellings.setdefault(plain_name(group), group)) != group:
            problems.append((number, f"the group {group!r} is written {spelling!r} above"))
        elif groups.setdefault(name, group) != group:
            problems.append((number, f"{name!r} is in the group {groups[name]!r} above"))
    raise_problems(path, problems)
    return groups


def imagenet_subset() -> dict[str, str]:
    """Returns the coarse class of each wnid in section V of "CNNs for JPEGs"."""
    return read_groups(Path(__file__).with_name("imagenet_subset.csv"))


def has_imagenet_subset(dataset: Dataset) -> bool:
    return imagenet_subset().keys() <= set(dataset.class_names)


def group_classes(dataset: Dataset, class_groups: str) -> Dataset:
    """Merges and selects classes as a config's `class_groups` says."""
    if class_groups in (IMAGENET_FINE, IMAGENET_COARSE):
        suffix = class_groups.removeprefix("imagenet_")
        groups = _match_imagenet_groups(dataset, class_groups)
    else:
        suffix, groups = Path(class_groups).stem, _match_user_groups(dataset, class_groups)
    numbers = {name: number for number, name in enumerate(sorted(set(groups.values())))}
    labels = [numbers[groups[i]] if i in groups else -1 for i in range(len(dataset.class_names))]
    renamed = replace(dataset, name=f"{dataset.name}-{suffix}", class_names=tuple(numbers))
    return renamed.map_splits(lambda split: split.relabel(labels))


def _match_imagenet_groups(dataset: Dataset, task: str) -> dict[int, str]:
    """Returns the group of each of the data set's class indices that `task` has."""
    subset = {wnid: wnid if task == IMAGENET_FINE else x for wnid, x in imagenet_subset().items()}
    indices = find_classes(list(subset), dataset.class_names)
    groups = {i: group for i, group in zip(indices, subset.values(), strict=True) if i >= 0}
    if not groups:
        raise DataError(f"{dataset.name} has none of the {len(subset)} ImageNet classes of {task}.")
    if len(groups) < len(subset):
        message = "%s has only %d of the %d classes of %s."
        _log.warning(message, dataset.name, len(groups), len(subset), task)
    return groups


def _match_user_groups(dataset: Dataset, class_groups: str) -> dict[int, str]:
    """Returns the group of each of the data set's class indices that the CSV file lists."""
    if not (path := Path(class_groups).expanduser()).is_file():
        hint = did_you_mean_path(path, did_you_mean(path.name, (IMAGENET_FINE, IMAGENET_COARSE)))
        raise DataError(
            f"class_groups is {class_groups!r}; give {IMAGENET_FINE}, {IMAGENET_COARSE} "
            f"or a CSV file of class and group. {hint}".rstrip()
        )
    listed = read_groups(path)
    indices = find_classes(list(listed), dataset.class_names)
    if unknown := [repr(name) for name, index in zip(listed, indices, strict=True) if index < 0]:
        raise DataError(
            f"{path} names classes that {dataset.name} does not have: {some_of(unknown)}. "
            f"Its classes are {some_of(map(repr, dataset.class_names))}."
        )
    groups: dict[int, str] = {}
    for index, group in zip(indices, listed.values(), strict=True):
        if groups.setdefault(index, group) != group:
            raise DataError(f"{path} puts {dataset.class_names[index]!r} in two groups.")
    if omitted := [name for i, name in enumerate(dataset.class_names) if i not in groups]:
        _log.warning("Left out the classes that %s does not list: %s", path, some_of(omitted))
    return groups


def keep_large_images(dataset: Dataset, min_side: int) -> Dataset:
    """Selects images by their shorter side, as "Localized Compression" does for its Table IV."""
    if dataset.prepared:
        raise DataError(
            f"{dataset.name} is already resized, so min_image_side cannot select from it. "
            "Set min_image_side when you run prepare, and leave it out afterwards."
        )
    large = dataset.map_splits(lambda x: x.select(_read_short_sides(x, dataset.root) >= min_side))
    if emptied := [name for name in dataset.splits if name not in large.splits]:
        raise DataError(
            f"The {emptied[0]} split of {dataset.name} has no image of at least {min_side} pixels "
            "on both sides. Lower config.min_image_side."
        )
    return replace(large, name=f"{dataset.name}-from{min_side}px")


def _read_short_sides(split: Split, root: Path) -> np.ndarray:
    """Returns each image's shorter side, or 0 if it has no header. Reads only a file's start."""

    def read_side(index: int) -> int:
        try:
            if not isinstance(split.store, FileStore):
                return min(open_image(io.BytesIO(split.get(index)[0])).size)
            with Path(split.name(index)).open("rb") as file:
                return min(open_image(file).size)
        except Image.DecompressionBombError:  # The loader will report it.
            return MAX_SIDE
        except (OSError, ValueError):
            return 0

    def read_sides(indices: np.ndarray) -> np.ndarray:
        sides = build_ahead(read_side, indices, usable_cores())
        return np.fromiter(show_progress(sides, "Reading sizes", len(indices)), np.int64)

    sides = map_cached("sides", os.fsencode(root), split.content_ids(), read_sides, np.array(0))
    if names := list(map(split.name, np.flatnonzero(sides == 0).tolist())):
        _log.warning("Left out images whose size cannot be read: %s", some_of(names))
    return sides


def balanced_subset(split: Split, count: int) -> Split:
    """Returns `count` examples, drawn evenly from the classes. A larger count only adds to them."""
    if count >= len(split):
        return split
    priority = scramble(split.keys)  # Not the keys themselves, which chose the hold-out.
    order = np.lexsort((priority, split.labels))
    labels = split.labels[order]
    rank = np.arange(len(split)) - np.searchsorted(labels, labels)
    return split.select(np.sort(order[np.lexsort((priority[order], rank))[:count]]))
