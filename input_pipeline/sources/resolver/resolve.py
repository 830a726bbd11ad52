"""Turns the records of any format into a data set."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.sources.dataset import Dataset
from input_pipeline.sources.names import plain_name
from input_pipeline.sources.records import Collection, Options
from input_pipeline.sources.resolver import labels as label_rules
from input_pipeline.sources.resolver.columns import Columns, restrict_options
from input_pipeline.sources.resolver.grouping import resolve_groups
from input_pipeline.sources.resolver.splits import resolve_splits
from input_pipeline.support.suggestions import some_of

_log = logging.getLogger(__name__)
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


def resolve(
    collection: Collection, options: Options, extend_classes: Callable[[set[str]], set[str]]
) -> Dataset:
    """`extend_classes` adds the classes of sibling splits to labels that have no fixed index."""
    images, records = collection.images, collection.tables
    if not collection.paths:
        records = [label_rules.drop_withheld_labels(records[0], options)]
    has_path_labels = bool(records) and len(set(collection.path_labels) - {""}) > 1
    headings = {heading for each in records for heading in each.table.headings}
    tables = [
        Columns(each, restrict_options(options, each.table, headings), has_path_labels)
        for each in records
    ]
    labels, sources = label_rules.resolve_labels(collection, tables)
    splits = resolve_splits(collection, tables, sources, labels, options)
    kept = np.flatnonzero(splits)
    if not len(kept):
        raise DataError(f"No image in {collection.root} has a label.")
    if len(kept) < len(images):
        left_out = np.flatnonzero(splits == "")
        _log.warning(
            "%s: left out %d images that have no label or no split, such as %s.",
            *(collection.root, len(left_out), images.name(left_out[0])),
        )

    names, declared = set(labels[kept]), None
    if sources and not (first := sources[0]).is_one_hot:
        declared = first.table.class_names.get(first.table.header[first.label])
    indexed = options.version > 2 and sources and label_rules.order_integer_classes(names, False)
    # Sibling shards are slow to open, and cannot move a label that is its own index.
    keeps_values = indexed and all(plain_name(x) == str(i) for i, x in enumerate(indexed))
    if options.version > 2 and not declared and (collection.paths or not keeps_values):
        names = extend_classes(names)
    ordered = options.version > 2 and label_rules.order_integer_classes(names, not sources)
    class_names = tuple(declared or ordered or sorted(names))
    numbers = {str(i) if declared else name: i for i, name in enumerate(class_names)}

    split_names = sorted(set(splits) - {""}, key=lambda name: (_SPLIT_ORDER.get(name, 3), name))
    infers_groups = options.version > 2 and not {"validation", "test"} & set(split_names)
    if options.version < 3 and not sources and collection.path_splits.any():
        tables = []  # Split directories were not combined with tables.
    groups = resolve_groups(collection, tables, labels, splits, infers_groups)
    indices = np.fromiter(map(numbers.get, labels[kept]), np.int32, len(kept))
    examples = replace(replace(images, groups=groups).select(kept), labels=indices)
    if collection.paths:  # Files are in order of class, and shards in their own.
        order = np.argsort(indices, kind="stable")
        examples, kept = examples.select(order), kept[order]
    divided = {name: examples.select((splits == name)[kept]) for name in split_names}
    is_checked = collection.paths or options.version > 2
    if "train" in divided and is_checked and not (declared or indexed):
        _check_trained(collection, class_names, np.setdiff1d(indices, divided["train"].labels))
    name, mirror_safe = collection.name, collection.mirror_safe
    if len(sources) == 1 and (path := sources[0].table.path).parent == collection.root:
        name = f"{path.parent.resolve().name}-{path.stem}"
    dataset = Dataset(name, class_names, divided, mirror_safe=mirror_safe, version=options.version)
    return replace(dataset, root=collection.root)


def _check_trained(collection: Collection, names: tuple[str, ...], untrained: np.ndarray) -> None:
    if len(untrained):
        raise DataError(
            f"{collection.root}: the training split has no images of "
            f"{some_of(repr(names[label]) for label in untrained)}, which another split has. "
            "Give each class the same name in every split."
        )
