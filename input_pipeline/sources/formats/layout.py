"""Reads the classes and splits that the names of directories or files give."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.sources import names
from input_pipeline.sources.formats import published
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.resolver.labels import DIRECTORY_HINT
from input_pipeline.support.suggestions import some_of

Labels = dict[bytes, list[str]]  # The label of each image in some directories of a listing.

_SPLIT_DECORATION = re.compile(
    r"^(seg|images?|ilsvrc2012_img)[-_ ]|[-_ ]?(set|data|dataset|images|split|\d{4})$"
)
_HINT = "Put each class in a directory of its own, or give --data a CSV of file and label."


class NoLabelsError(DataError):
    """A directory whose layout does not give its images a class."""


@dataclass
class Layout:
    labels: Labels = field(default_factory=dict)
    splits: dict[bytes, str] = field(default_factory=dict)  # By directory.
    errors: dict[str, DataError] = field(default_factory=dict)  # Why each such split has no labels.
    from_file_names: bool = False


def group_by_child(listing: Listing, parent: bytes) -> dict[bytes, Listing]:
    """Divides the directories under `parent` by the child of `parent` that contains them."""
    children: dict[bytes, Listing] = defaultdict(dict)
    for directory, files in listing.items():
        if directory != parent and directory.startswith(parent):
            children[directory[len(parent) :].partition(b"/")[0]][directory] = files
    return children


def decode_class_name(name: bytes) -> str:
    return unicodedata.normalize("NFC", os.fsdecode(name))  # macOS decomposes accents.


def collect_classes(labels: Labels) -> set[str]:
    return set().union(*labels.values()) - {""}


def label_by_directory(root: Path, listing: Listing, parent: bytes) -> Labels:
    """Labels the images in the class directories of `parent`, and ImageNet's validation images."""
    labels = published.label_imagenet_validation(root, parent, listing.get(parent, []))
    for child, inside in group_by_child(listing, parent).items():
        labels |= {path: [decode_class_name(child)] * len(files) for path, files in inside.items()}
    return labels


def read_layout(root: Path, listing: Listing, literal: bool, version: int) -> Layout:
    """With `literal`, any directory is a class unless it has one of the usual names of a split."""
    tops, layout = group_by_child(listing, b""), Layout()
    if not literal and (inverted := _read_splits_inside_classes(tops)):
        return Layout(label_by_directory(root, listing, b""), inverted)
    named = _find_split_directories(listing, tops, literal)
    others = [top for top in tops if top not in named]
    if len(named) == 1 and not all(names.holds_unlabelled(os.fsdecode(top)) for top in others):
        layout.errors[""] = NoLabelsError(
            f"{root / os.fsdecode(named[0])} could be a split, or a class like "
            f"{some_of(map(os.fsdecode, others), 3)} beside it. If it is a split, give --data that "
            "directory or name the others val and test. If it is a class, rename it."
        )
        return layout
    known: set[str] = set()
    for top in sorted(named, key=lambda top: names.split_in(os.fsdecode(top)) != "train"):
        layout.splits |= dict.fromkeys(tops[top], name := os.fsdecode(top))
        labels = _label_split(layout, name, root, tops[top], top + b"/", known, literal)
        known |= collect_classes(labels) if names.split_in(name) == "train" else set()
    for top in others if named and version > 2 else ():  # Such as extra/, with train's classes.
        labels = label_by_directory(root, tops[top], top + b"/")
        if labels and collect_classes(labels) <= known:
            layout.labels |= labels
            layout.splits |= dict.fromkeys(labels, os.fsdecode(top))
    # ImageNet's validation archive has no directory of its own.
    is_flat = "validation" not in map(names.split_in, map(os.fsdecode, named)) and (
        named or not tops
    )
    if is_flat and (flat := published.label_imagenet_validation(root, b"", listing.get(b"", []))):
        layout.labels |= flat
        layout.splits[b""] = "validation"
    elif not named:
        _label_split(layout, "", root, listing, b"", known, literal)
    return layout


def _is_usual_split(directory: bytes) -> bool:
    name = os.fsdecode(directory).lower()
    return name in names.SPLIT_NAMES or _SPLIT_DECORATION.sub("", name) in names.SPLIT_NAMES


def _find_split_directories(
    listing: Listing, tops: dict[bytes, Listing], literal: bool
) -> list[bytes]:
    """Returns the top directories that are splits. "train" can also be a class."""
    usual = list(filter(_is_usual_split, tops))
    if not literal:
        loose = {top: split for top in tops if (split := names.split_in(os.fsdecode(top)))}
        has_several = len(set(loose.values())) > 1
        if (has_several and (2 * len(loose) >= len(tops) or len(usual) > 1)) or (
            len(loose) == len(tops) and all(top + b"/" not in listing for top in loose)
        ):
            return list(loose)
    has_classes = any(
        list(tops[top]) != [top + b"/"]
        or any(map(published.IMAGENET_VALIDATION_NAME.match, listing[top + b"/"]))
        or (not literal and _label_by_file_name(tops[top], set()))
        for top in usual
    )
    return usual if has_classes or len(usual) == len(tops) else []


def _read_splits_inside_classes(tops: dict[bytes, Listing]) -> dict[bytes, str]:
    """Returns the split of directories such as cat/train/, or nothing for any other layout."""
    splits = {}
    for top, inside in tops.items():
        name = os.fsdecode(top)
        for directory in inside:
            _, inner, *deeper = directory.split(b"/")
            split = len(deeper) == 1 and _is_usual_split(inner) and names.split_in(inner.decode())
            if not split or split == names.split_in(name) or _is_no_class(name):
                return {}
            splits[directory] = split
    return splits if len(set(splits.values())) > 1 and len(tops) > 1 else {}


def _label_split(
    layout: Layout,
    split: str,
    root: Path,
    listing: Listing,
    parent: bytes,
    known: set[str],
    literal: bool,
) -> Labels:
    """Adds the labels of the images under `parent` to `layout`, or the reason for having none."""
    try:
        if literal:
            labels = label_by_directory(root, listing, parent)
        elif not (labels := _label_nested(root, listing, parent, known)):
            labels = _label_by_file_name(listing, known)
            layout.from_file_names |= bool(labels)
        if not labels:
            raise NoLabelsError(
                f"The images in {root / os.fsdecode(parent)} have no labels. {_HINT}"
            )
    except NoLabelsError as error:
        labels, layout.errors[split] = {}, error
    layout.labels |= labels
    return labels


def _label_by_file_name(listing: Listing, known: set[str]) -> Labels:
    if not all(names.parse_class_name(files[0]) for files in listing.values()):
        return {}
    labels = {path: list(map(names.parse_class_name, files)) for path, files in listing.items()}
    classes = set().union(*labels.values())
    has_repeats = 1 < len(classes) <= sum(map(len, labels.values())) / 2
    is_plausible = classes <= known if known else has_repeats
    return labels if is_plausible and names.are_class_names(classes) else {}


def _label_nested(root: Path, listing: Listing, parent: bytes, known: set[str]) -> Labels:
    """Labels by the class directories under `parent`, descending through wrappers and parts."""
    children = group_by_child(listing, parent)
    titles = [os.fsdecode(child) for child in children]
    if not children or not known.isdisjoint(titles):
        return label_by_directory(root, listing, parent)
    nested = all(parent + child + b"/" not in listing for child in children)
    if all(map(names.is_part, titles)) or (
        len(titles) == 1 and (nested or _is_no_class(titles[0]) or names.split_in(titles[0]))
    ):
        parts = [
            _label_nested(root, x, parent + child + b"/", known) for child, x in children.items()
        ]
        if all(parts) or (len(parts) == 1 and parent not in listing):
            merged = {path: labels for part in parts for path, labels in part.items()}
            if len(collect_classes(merged)) != 1 or known or _is_no_class(titles[0]):
                return merged
        elif _label_by_file_name(listing, known):
            return {}
    # Test images are often in a dummy class, and a single directory may be a wrapper.
    if len(titles) == 1 and (
        titles[0].lower() == "unknown" if known else _label_by_file_name(listing, known)
    ):
        return {}
    if cause := _explain_no_classes(children, parent):
        raise NoLabelsError(
            f"{root / os.fsdecode(parent)} has no labels: {cause}. {DIRECTORY_HINT}"
        )
    return label_by_directory(root, listing, parent)


def _is_no_class(name: str) -> bool:
    return names.is_container(name) or names.is_part(name) or names.holds_unlabelled(name)


def _explain_no_classes(children: dict[bytes, Listing], parent: bytes) -> str | None:
    """Returns why these directories are not classes, with a hint, or None if they are."""
    titles = [os.fsdecode(child) for child in children]
    odd = [name for name in titles if _is_no_class(name)]
    splits = [name for name in titles if names.split_in(name)]
    if len(set(map(names.split_in, splits))) > 1:
        odd += splits
    if 2 * len(odd) >= len(titles):
        return (
            f"its directories ({some_of(odd, 3)}) look like splits or parts, not classes. "
            "Put a CSV of file and label beside them"
        )
    if stray := [name for name in titles if names.holds_unlabelled(name) or name == "images"]:
        return f"the directory {stray[0]} looks like no class. Move it away"
    counts: Counter[str] = Counter()
    for name, (child, inside) in zip(titles, children.items(), strict=True):
        inner = group_by_child(inside, parent + child + b"/")
        counts.update(inner_titles := list(map(os.fsdecode, inner)))
        if sum(each in children and each != child for each in inner) > 1:
            return (
                f"{name} holds the other directories again. Give --data that one, or move it away"
            )
        if other := list(filter(names.holds_annotations, inner_titles)):
            return f"{name}/{other[0]} looks like annotations. Move such directories away"
    repeated = [name for name, count in counts.items() if count > 1]
    words = [name for name in repeated if not name.isdecimal() and not names.is_part(name)]
    is_grid = len(words) > 1 and all(counts[word] == len(titles) for word in words)
    if is_grid or len(words) > len(titles) or len(set(map(names.split_in, repeated)) - {None}) > 1:
        return (
            f"its directories ({some_of(titles, 3)}) hold the same directories "
            f"({some_of(repeated, 3)}), which may be the classes or the splits. If so, give --data "
            "one of the former"
        )
    return None
