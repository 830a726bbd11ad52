"""A directory of images without labels."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.duplicates import find_duplicates
from input_pipeline.sources.files import make_file_split
from input_pipeline.sources.hold_out import HeldOut
from input_pipeline.sources.listing import list_images
from input_pipeline.sources.records import RULES_VERSION

HELD_OUT_FRACTION = 1 / 16
MAX_HELD_OUT = 256


def open_photos(
    directory: str,
    max_examples: int | None = None,
    held_out: HeldOut | None = None,
    version: int = RULES_VERSION,
) -> Dataset:
    """Returns every image under a directory, whatever its layout, with a few held out."""
    root = Path(directory)
    if not root.is_dir():
        raise DataError(f"{directory} is not a directory. Give --data a directory of images.")
    found = [parent + name for parent, names in list_images(root).items() for name in names]
    paths = [path for path in found if b"ilsvrc2012_val_" not in path.rpartition(b"/")[2].lower()]
    if len(paths) < len(found):
        logging.getLogger(__name__).warning(
            "Leaving out %d ImageNet validation images, so that they can still score the model.",
            len(found) - len(paths),
        )
    photos = make_file_split(root, paths)
    photos = photos.select(np.argsort(photos.keys, kind="stable")[:max_examples])
    if len(photos) < 2:
        raise DataError(f"A transfer needs at least 2 photos, and {directory} gives {len(photos)}.")
    held = np.arange(len(photos)) < np.clip(int(HELD_OUT_FRACTION * len(photos)), 1, MAX_HELD_OUT)
    splits = {"train": photos.select(~held), "validation": photos.select(held)}
    if version > 2:
        photos = replace(photos, groups=find_duplicates([(photos, root.resolve())]))
    if version > 1:  # Version 1 ignored duplicates.
        held_out = held_out or HeldOut.of(splits["validation"])
        divided = held_out.divide(photos)
        # Unless the directory is mostly copies of those few, or holds other photos altogether.
        if 0 < len(divided.get("validation", ())) <= len(divided.get("train", ())):
            splits = divided
    return Dataset(
        root.resolve().name,
        ("photo",),
        splits,
        has_own_splits=False,
        held_out=held_out,
        version=version,
        root=root.resolve(),
        reopen=functools.partial(open_photos, directory, max_examples),
    )
