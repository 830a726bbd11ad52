"""A map-style data set over our sources, an `ImageFolder` or a sequence of samples."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from input_pipeline.batches import make_batch, preprocessing_of
from input_pipeline.errors import DataError, ImageError, UserError
from input_pipeline.loader import read_example
from input_pipeline.preprocessing import Augmentation, Preprocessing
from input_pipeline.sources.dataset import SPLIT_NAMES, Dataset
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.files import FileStore
from input_pipeline.sources.split import Split, make_empty_ranges
from input_pipeline.support.file_ranges import WHOLE_FILE, FileRanges
from input_pipeline.support.files import name_of, read_encoded
from input_pipeline.support.suggestions import did_you_mean
from input_pipeline.torch.pipeline import Pipeline, Transform, add_transform

_FOLDER_GETTER, _DATASET_GETTER = "DatasetFolder.__getitem__", "ImageDataset.__getitem__"


class ImageDataset(torch_data.Dataset):
    """Examples by index, for a `DataLoader` of your own. The arguments are `ImageLoader`'s.

    As with torchvision's transforms, PyTorch's random state decides the training crops.
    """

    train: bool
    _options: dict[str, Any]

    def __init__(
        self,
        data: Any,
        split: str | None = None,
        *,
        train: bool = False,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        **options: Any,
    ) -> None:
        subsets: list[Any] = []
        while _get_getter_name(data) == "Subset.__getitem__":
            data, subsets = data.dataset, [data.indices, *subsets]
        self._has_inherited_transform, self._dataset = False, None
        if isinstance(data, str | os.PathLike | Dataset):
            self._dataset = data if isinstance(data, Dataset) else open_dataset(os.fspath(data))
            split = split or _get_default_split(data, self._dataset, train)
            self.source = _sort_like_image_folder(self._dataset.split(split))
            self.targets: Any = self.source.labels.astype(np.int64)
            self.classes = list(self._dataset.class_names)
        elif split:
            raise UserError(f"split={split!r} applies only to a path or to open_dataset's result.")
        elif _get_getter_name(data) == _DATASET_GETTER:
            self.source, self.targets, self.classes = data.source, data.targets, data.classes
            self._dataset, train, options = (
                data._dataset,
                train or data.train,
                data._options | options,
            )
            self._has_inherited_transform = data._has_inherited_transform and transform is None
        else:
            self.source, self.targets = _open_samples(data)
            self.classes = list(getattr(data, "classes", ()))
            self._has_inherited_transform = transform is None
        for indices in subsets:
            self.source = self.source.select(np.asarray(indices, np.int64))
            self.targets = self.get_stored_targets(np.asarray(indices, np.int64))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.train, self._options = train, options
        # Any other data set's __getitem__ has already applied its own target_transform.
        if target_transform is None and _get_getter_name(data) in (_FOLDER_GETTER, _DATASET_GETTER):
            target_transform = data.target_transform
        self.target_transform = target_transform
        self._set_transform(getattr(data, "transform", None) if transform is None else transform)

    @property
    def transform(self) -> Transform | None:
        return self._transform

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        self._has_inherited_transform = False
        self._set_transform(transform)

    def _set_transform(self, transform: Transform | None) -> None:
        base = _make_pipeline(self._dataset, self.train, **self._options)
        self._transform = transform
        self.pipeline = add_transform(base, transform, self._has_inherited_transform)
        self.preprocessing = self.pipeline.preprocessing
        if self._dataset:
            self._dataset.check_serves(self.preprocessing)

    @functools.cached_property
    def samples(self) -> list[tuple[str, Any]]:
        """The name and the target of each example."""
        targets = self.targets.tolist() if isinstance(self.targets, np.ndarray) else self.targets
        return [(self.source.name(index), target) for index, target in enumerate(targets)]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        index, train = range(len(self))[index], self.pipeline.train
        encoded, _ = read_example(self.source, index)
        seed = int(torch.randint(2**62, ())) if train else 0
        try:
            batch = make_batch([encoded], self.preprocessing, train=train, seed=seed)
        except ImageError as error:
            raise ImageError(self.source.name(index), error.cause) from None
        (image,) = self.pipeline.transform_images(self.pipeline.convert_batch(batch))
        return image, self.get_targets(np.array([index]))[0]

    def get_stored_targets(self, indices: np.ndarray) -> Any:
        if isinstance(self.targets, np.ndarray):
            return self.targets[indices]
        return [self.targets[index] for index in indices.tolist()]

    def get_targets(self, indices: np.ndarray) -> list[Any]:
        """Returns the targets after `target_transform`."""
        targets = self.get_stored_targets(indices)
        targets = targets.tolist() if isinstance(targets, np.ndarray) else targets
        return list(map(self.target_transform, targets)) if self.target_transform else targets


def _make_pipeline(
    dataset: Dataset | None, train: bool, /, mean: Any = None, std: Any = None, **fields: Any
) -> Pipeline:
    names = [field.name for field in dataclasses.fields(Preprocessing)]
    for name in sorted(fields.keys() - names):
        hint = did_you_mean(name, [*names, "transform", "shuffle", "sampler", "threads"])
        raise UserError(f"The argument {name!r} is not supported. {hint}".rstrip())
    augmentation = fields.get("augmentation", Augmentation())
    if augmentation.mixes_images:
        raise UserError("mixup and cutmix give an image two labels. Apply them in a collate_fn.")
    if dataset and not dataset.mirror_safe and not augmentation.is_flip_explicit:
        augmentation = dataclasses.replace(augmentation, flip=False)
    preprocessing = preprocessing_of(**{"output": "rgb"} | fields | {"augmentation": augmentation})
    mean, std = (None if x is None else np.ravel(x).astype(float).tolist() for x in (mean, std))
    for name, values in {"mean": mean, "std": std}.items():
        if values is not None and (len(values) not in (1, 3) or preprocessing.output != "rgb"):
            raise UserError(f"{name}={values} must be 1 or 3 values, and requires output='rgb'.")
    if std and min(std) <= 0:
        raise UserError(f"std={std} must be above 0.")
    return Pipeline(preprocessing, train, mean, std)


def _get_default_split(data: Any, dataset: Dataset, train: bool) -> str:
    split = "train" if train else dataset.evaluation_split
    if dataset.has_own_splits:
        return split
    if not isinstance(data, Dataset) and Path(data).name.lower() in SPLIT_NAMES:
        return "all"  # Such as imagenet/val, which is a split itself.
    logging.getLogger(__name__).warning(
        '%s has no splits of its own, so this takes the %s part of a hold-out. split="all" takes '
        "every image.",
        dataset.name,
        split,
    )
    return split


def _sort_like_image_folder(split: Split) -> Split:
    """Orders image files by class, directory and name. Packed examples keep their order."""
    if split.locate(np.arange(min(1, len(split)))).lengths.tolist() != [WHOLE_FILE]:
        return split
    directories, _, names = np.strings.rpartition(split.locate(np.arange(len(split))).paths, b"/")
    return split.select(np.lexsort((names, directories, split.labels)))


def _get_getter_name(data: Any) -> str:
    """Identifies `data` by its __getitem__, since one that a subclass overrides must be called."""
    return getattr(getattr(data, "__getitem__", None), "__qualname__", "")


def _open_samples(data: Any) -> tuple[Split, Any]:
    """Returns the images and targets of an `ImageFolder` or of (path or bytes, target) pairs."""
    samples = data
    if _get_getter_name(data) == _FOLDER_GETTER:
        samples = data.samples
    elif isinstance(data, Sized) and not isinstance(data, Iterable):
        # Python would iterate until an IndexError, which a map-style data set need not raise.
        samples = (data[index] for index in range(len(data)))  # type: ignore[index]
    images: list[Any] = []
    targets = []
    for sample in samples:
        match sample:
            case [str() | os.PathLike() | bytes() | bytearray() | memoryview() as image, target]:
                images.append(image)
                targets.append(target)
            case _:
                raise UserError(
                    "data must be a path, an ImageFolder, a Subset of one, or a sequence of (path "
                    f"or bytes, target), but item {len(images)} of the {type(data).__name__} is "
                    f"{sample!r:.100}."
                )
    if not images:
        raise DataError("data has no samples.")
    store: Any = _MemoryStore(images)
    if all(isinstance(image, str | os.PathLike) for image in images):
        store = FileStore(Path.cwd(), list(map(os.fsencode, images)))
    return Split.of(store, np.zeros(len(images), np.int32)), targets


@dataclasses.dataclass(frozen=True)
class _MemoryStore:
    images: Sequence[Any]

    def read(self, position: int) -> bytes:
        return read_encoded(self.images[position])

    def name(self, position: int) -> str:
        return name_of(self.images[position], position)

    def locate(self, positions: np.ndarray) -> FileRanges:
        return make_empty_ranges(len(positions))
