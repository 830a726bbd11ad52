"""Tables I to V of "CNNs for JPEGs", which are on a subset of ImageNet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dct_flax.reproduce.grid import ACCURACY, Entry, Setting, Table
from dct_flax.reproduce.tables.jpeg_rows import LABELS, SCHEDULE, with_gains

_SUBSET = "ImageNet subset (215,018 training images; 12 coarse or 211 fine classes)"
# High chroma bands, low qualities and finer chroma must come from pixels, as in the paper.
_FROM_PIXELS = {"route": "pixels"}


def _on_subset(number: int, title: str, entries: list[Entry], *notes: str) -> Table:
    return Table(f"jpeg-{number}", title, SCHEDULE, _SUBSET, entries, notes)


def _column(tag: str, **fixed: Any) -> Setting:
    return Setting("", tag, fixed, "coarse")


def _ablation(columns: Mapping[str, Setting], **rows: Sequence[float]) -> list[Entry]:
    """`columns` gives each heading's setting, but for its config; `rows` each config's figures."""
    return [
        Entry(LABELS[config], heading, replace(setting, config=config), ACCURACY, printed)
        for config, figures in rows.items()
        for (heading, setting), printed in zip(columns.items(), figures, strict=True)
    ]


def _frequency_ranges() -> list[Entry]:
    printed = {"lowest": 94.53, "median": 93.27, "highest": 90.67, "extremes": 94.12}
    fixed = {"variant.frequencies": 32} | _FROM_PIXELS
    return [
        Entry(
            f"{band.capitalize()} (32 frequencies)",
            "Accuracy",
            Setting("upsampling_rfa_fbs32", band, fixed | {"variant.band": band}, "coarse"),
            ACCURACY,
            accuracy,
        )
        for band, accuracy in printed.items()
    ]


_RESOLUTIONS = {
    f"{side} px": _column(f"size{side}", resize_size=side, crop_size=side * 7 // 8)
    for side in (32, 64, 128, 256)
}
_QUALITIES = {
    f"Quality {quality}": _column(f"quality{quality}", jpeg_quality=quality, **_FROM_PIXELS)
    for quality in (25, 50, 75, 100)
}
_SUBSAMPLINGS = {
    scheme: _column(scheme.replace(":", ""), subsampling=scheme, **_FROM_PIXELS)
    for scheme in ("4:2:0", "4:2:2", "4:4:4")
}

TABLES = [
    _on_subset(1, "Table I: frequency ranges", with_gains(_frequency_ranges())),
    _on_subset(
        2,
        "Table II: image resolution",
        _ablation(
            _RESOLUTIONS,
            resnet50=(81.82, 90.39, 94.56, 96.49),
            upsampling_rfa=(72.72, 82.06, 90.32, 94.15),
            upsampling_rfa_fbs32=(71.83, 82.22, 90.78, 94.53),
            upsampling_rfa_fbs16=(70.35, 81.35, 90.16, 93.92),
        ),
    ),
    _on_subset(
        3,
        "Table III: JPEG quality",
        _ablation(
            _QUALITIES,
            resnet50=(95.78, 95.98, 96.09, 96.49),
            upsampling_rfa=(93.84, 94.02, 94.50, 94.15),
            upsampling_rfa_fbs32=(93.63, 93.97, 94.20, 94.53),
            upsampling_rfa_fbs16=(92.69, 93.26, 93.66, 93.92),
        ),
    ),
    _on_subset(
        4,
        "Table IV: chroma subsampling",
        _ablation(
            _SUBSAMPLINGS,
            upsampling_rfa=(94.15, 94.41, 94.72),
            upsampling_rfa_fbs32=(94.53, 94.88, 95.16),
            upsampling_rfa_fbs16=(93.92, 94.50, 95.23),
        ),
        "The paper prints 94.15 and 93.92 the other way round here, against Tables II, III and V.",
    ),
    _on_subset(
        5,
        "Table V: fine and coarse classes",
        _ablation(
            {"Fine": Setting("", "fine", task="fine"), "Coarse": _column("coarse")},
            resnet50=(76.28, 96.49),
            upsampling_rfa=(70.28, 94.15),
            upsampling_rfa_fbs32=(69.79, 94.53),
            upsampling_rfa_fbs16=(68.12, 93.92),
            upsampling_rfa_lp=(70.08, 93.17),
            upsampling_rfa_la=(69.15, 94.23),
            upsampling_rfa_ccpp=(70.09, 94.85),
        ),
    ),
]
