"""Tables I to V of "Localized Compression"."""

from collections.abc import Sequence
from typing import Any

from dct_flax.reproduce import grid
from dct_flax.reproduce.grid import ACCURACY, Entry, Setting, Table

_SCHEDULE = "65 epochs, rate 0.01, 224 px crops of 256x256, with flips"
_NETWORKS = {"alexnet": "AlexNet", "densenet121": "DenseNet"}
_COPIES = 2  # The paper uses default mode with two copies from Table III on.


def _compressed(method: str, copies: int = 0, **sizes: int) -> dict[str, Any]:
    settings = {"method": method, "copies": copies, **sizes}
    return {f"compression.{key}": value for key, value in settings.items()}


def _accuracies(
    row: str, tag: str, fixed: dict[str, Any], printed: Sequence[float], column: str = ""
) -> list[Entry]:
    """`printed` is in the paper's order: AlexNet and DenseNet on ImageNet, then on GTSRB."""
    imagenet, gtsrb = printed[:2], printed[2:]
    return [
        Entry(row, label + column, Setting(config, tag, fixed), ACCURACY, paper, paper_on_gtsrb)
        for (config, label), paper, paper_on_gtsrb in zip(
            _NETWORKS.items(), imagenet, gtsrb or (None, None), strict=True
        )
    ]


def _methods() -> list[Entry]:
    rows = {
        "none": ("Uncompressed", (56.8, 68.7, 96.8, 94.9)),
        "downgrade": ("Downgraded", (27.0, 47.3, 92.8, 92.9)),
        "percentiles": ("Percentiles", (29.4, 47.9, 94.3, 93.8)),
        "rmm": ("RMM", (26.4, 45.7, 93.1, 94.0)),
        "ms": ("MS", (26.4, 42.0, 93.4, 93.4)),
    }
    return [
        entry
        for method, (row, printed) in rows.items()
        for entry in _accuracies(row, method, _compressed(method), printed)
    ]


def _modes() -> list[Entry]:
    rows = {  # Copies: CR, SR, accuracies.
        1: (12.25, 12.25, (28.4, 47.4, 94.5, 94.4)),
        2: (12.25, 6.125, (28.9, 47.9, 94.1, 93.5)),
        4: (12.25, 3.06, (29.0, 48.0, 94.4, 93.7)),
        0: (1, 1, (29.4, 47.9, 94.3, 93.8)),
    }
    entries = []
    for copies, (computation, storage, printed) in rows.items():
        row, tag = (f"Default, c = {copies}", f"copies{copies}") if copies else ("Inline", "inline")
        fixed = _compressed("percentiles", copies)
        setting = Setting("alexnet", tag, fixed)
        entries.append(Entry(row, "CR", setting, grid.COMPUTATION_RATIO, computation))
        entries.append(Entry(row, "SR", setting, grid.STORAGE_RATIO, storage))
        entries += _accuracies(row, tag, fixed, printed)
    return entries


def _block_sizes() -> list[Entry]:
    rows = {  # m: localized compression, downgrading.
        8: ((27.6, 42.7, 94.0, 93.7), (25.6, 42.3, 93.2, 93.5)),
        7: ((28.9, 47.9, 94.1, 93.5), (27.0, 47.3, 92.8, 92.9)),
        6: ((31.8, 50.2, 94.0, 94.0), (30.7, 50.2, 94.1, 93.3)),
        5: ((37.0, 53.0, 94.9, 94.7), (36.1, 53.2, 94.4, 93.7)),
        4: ((44.2, 58.1, 95.5, 94.3), (45.4, 61.2, 95.0, 94.2)),
        3: ((52.5, 62.6, 96.0, 94.3), (52.2, 63.4, 97.0, 94.0)),
    }
    entries = []
    for m, (localized, downgraded) in rows.items():
        row = f"{m}x{m} to 2x2"
        both = [
            *_accuracies(
                row, f"lc{m}", _compressed("percentiles", _COPIES, m=m, n=2), localized, " LC"
            ),
            *_accuracies(row, f"dg{m}", _compressed("downgrade", m=m, n=2), downgraded, " DG"),
        ]
        entries += sorted(both, key=lambda entry: entry.setting.config)
    return entries


def _sketches() -> list[Entry]:
    rows = {  # The figures are on ImageNet, on GTSRB, and the fraction of parameters kept.
        "alexnet": ("No sketch", 58.4, 96.8, 1.0),
        "alexnet_sketch_fc1": ("FC1", 57.5, 96.5, 0.59),
        "alexnet_sketch_fc123": ("FC1, FC2, FC3", 57.8, 96.0, 0.55),
        "alexnet_sketch_fc123_2048": ("FC1, FC2, FC3, 2048 nodes", 54.3, 98.2, 0.28),
        "alexnet_sketch_fc12": ("FC1, FC2 (row 2, reread)", 57.5, 96.5, 0.59),
        "alexnet_sketch_fc12_2048": ("FC1, FC2, 2048 nodes (row 4, reread)", 54.3, 98.2, 0.28),
    }
    entries, plain = [], Setting("alexnet")
    for config, (row, imagenet, gtsrb, kept) in rows.items():
        entries.append(Entry(row, "Accuracy", Setting(config), ACCURACY, imagenet, gtsrb))
        entries.append(Entry(row, "CR", Setting(config), grid.PARAMETERS, kept, baseline=plain))
    return entries


TABLES = [
    Table("lc-1", "Table I: compression methods, inline", _SCHEDULE, "ImageNet", _methods()),
    Table("lc-2", "Table II: default mode against inline", _SCHEDULE, "ImageNet", _modes()),
    Table(
        "lc-3",
        "Table III: block sizes",
        _SCHEDULE,
        "ImageNet",
        _block_sizes(),
        ("LC is percentiles in default mode with two copies. DG is downgrading, inline.",),
    ),
    Table(
        "lc-4",
        "Table IV: large images",
        "65 epochs, rate 0.01, 784 px crops compressed to 224",
        "ImageNet's images over 784x784 (30,192 training images)",
        [
            *_accuracies("Downgraded", "dg", _compressed("downgrade"), (16.7, 15.5)),
            *_accuracies("Percentiles", "lc", _compressed("percentiles", _COPIES), (17.2, 17.8)),
        ],
        defaults={"min_image_side": 785, "resize_size": 896, "crop_size": 784},
    ),
    Table(
        "lc-5",
        "Table V: sketched dense layers of AlexNet",
        _SCHEDULE,
        "ImageNet",
        _sketches(),
        (
            "CR is the fraction of parameters kept, at 1000 classes. The paper's CR in rows 2 and "
            "4 fits a sketch of FC1 and FC2, not the layers it lists, so both readings are run.",
        ),
    ),
]
