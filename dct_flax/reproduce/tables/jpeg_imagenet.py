"""Tables VI to X and Figure 3 of "CNNs for JPEGs", which are on all of ImageNet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dct_flax.models.published import PUBLISHED
from dct_flax.reproduce import grid
from dct_flax.reproduce.grid import ACCURACY, Entry, Measure, Setting, Table
from dct_flax.reproduce.tables.jpeg_rows import LABELS, SCHEDULE, with_gains

# Tables VI, VII and IX: network FPS and top-1.
_ON_IMAGENET = {
    "resnet50": (588, 73.46),
    "upsampling_rfa": (494, 72.33),
    "upsampling_rfa_fbs32": (616, 70.22),
    "upsampling_rfa_fbs16": (645, 67.03),
    "upsampling_rfa_lp": (492, 69.62),
    "upsampling_rfa_la": (626, 69.96),
    "upsampling_rfa_ccpp": (639, 69.73),
    "upsampling_rfa_ccpp_skip2": (771, 70.49),
    "lc_rfa": (510, 71.67),
    "lc_rfa_ccpp32": (616, 71.04),
    "lc_rfa_ccpp16": (624, 69.84),
    "lc_rfa_ccpp32_skip2": (735, 70.04),
    "lc_rfa_ccpp16_skip2": (727, 69.14),
    "deconvolution_rfa": (268, 76.06),
    "lc_rfa_y": (329, 73.25),
}

# Table X: the mean and deviation of the three times, then network and total FPS.
_TIMES = {
    "resnet50": (85.848, 2.640, 339.704, 5.428, 425.615, 6.689, 588, 469),
    "upsampling_rfa": (79.820, 2.015, 404.396, 2.471, 484.268, 3.396, 494, 412),
    "upsampling_rfa_fbs32": (53.492, 2.222, 324.331, 6.872, 377.870, 8.585, 616, 529),
    "upsampling_rfa_fbs16": (39.698, 1.834, 310.072, 9.765, 349.815, 10.662, 645, 571),
    "upsampling_rfa_lp": (80.240, 2.082, 406.354, 6.505, 486.651, 7.925, 492, 410),
    "upsampling_rfa_la": (82.484, 2.953, 319.416, 5.744, 401.955, 7.667, 629, 497),
    "upsampling_rfa_ccpp": (83.099, 2.718, 312.987, 18.200, 396.134, 20.276, 639, 504),
    "upsampling_rfa_ccpp_skip2": (83.232, 3.599, 259.335, 7.847, 342.624, 9.908, 771, 583),
    "lc_rfa": (69.379, 5.261, 391.433, 4.049, 460.857, 8.454, 510, 433),
    "lc_rfa_ccpp32": (69.688, 2.516, 324.484, 17.518, 394.219, 19.123, 616, 507),
    "lc_rfa_ccpp16": (68.247, 3.707, 320.320, 18.981, 388.610, 22.341, 624, 514),
    "lc_rfa_ccpp32_skip2": (69.770, 2.338, 271.874, 16.434, 341.687, 18.625, 735, 585),
    "lc_rfa_ccpp16_skip2": (70.366, 3.820, 275.031, 15.022, 345.441, 18.151, 727, 578),
}

_COSTS = {"GFLOPs": grid.GFLOPS, "Parameters": grid.PARAMETERS}
_COMPARED = _COSTS | {"FPS": grid.NETWORK_FPS, "Accuracy": ACCURACY}
_GFLOPS_NOTE = "The paper's GFLOPs are multiply-adds. Costs and speeds are for 1000 classes."


def _on_imagenet(name: str, title: str, entries: list[Entry], *notes: str) -> Table:
    schedule = f"{SCHEDULE}, 224 px crops; timed on a Titan Xp"
    if any(entry.measure == grid.GFLOPS for entry in entries):
        notes = _GFLOPS_NOTE, *notes
    return Table(name, title, schedule, "ImageNet", entries, notes, timed=tuple(_ON_IMAGENET))


def _entries(configs: Sequence[str], columns: Mapping[str, Measure] = _COMPARED) -> list[Entry]:
    def printed(config: str) -> dict[str, float | None]:
        fps, accuracy = _ON_IMAGENET.get(config, (None, None))
        gflops, parameters = PUBLISHED[config].gflops, PUBLISHED[config].params_millions
        return {"GFLOPs": gflops, "Parameters": parameters, "FPS": fps, "Accuracy": accuracy}

    return [
        Entry(LABELS[config], column, Setting(config), measure, printed(config).get(column))
        for config in configs
        for column, measure in columns.items()
    ]


def _timings() -> list[Entry]:
    entries = []
    for config, (*times, network_fps, total_fps) in _TIMES.items():
        row, setting = LABELS[config], Setting(config)
        entries += [
            Entry(row, column, setting, measure, mean, paper_deviation=deviation)
            for column, measure, mean, deviation in (
                ("Preprocessing", grid.PREPROCESS_TIME, times[0], times[1]),
                ("Network", grid.NETWORK_TIME, times[2], times[3]),
                ("Total", grid.TOTAL_TIME, times[4], times[5]),
            )
        ]
        entries.append(Entry(row, "Network FPS", setting, grid.NETWORK_FPS, network_fps))
        entries.append(Entry(row, "Total FPS", setting, grid.TOTAL_FPS, total_fps))
    return entries


def _beside_resnet(entries: list[Entry]) -> list[Entry]:
    resnet = {entry.column: entry.paper for entry in _entries(["resnet50"]) if entry.paper}
    return [
        replace(
            entry, paper=round(entry.paper / resnet[entry.column], 3), baseline=Setting("resnet50")
        )
        for entry in entries
        if entry.paper
    ]


def _summary(configs: Sequence[str]) -> list[Entry]:
    costs = _entries(configs, {"GFLOPs": grid.GFLOPS._replace(decimals=3)})  # For small crops.
    times = _entries(configs, {"Time": grid.TRAINING_TIME, "CPU time": grid.TRAINING_CPU_TIME})
    return costs + with_gains(_entries(configs, {"Accuracy": ACCURACY})) + times


_BASELINES = ["resnet50", "upsampling_rfa", "lc_rfa"]
_FBS = ["upsampling_rfa_fbs32", "upsampling_rfa_fbs16"]
_CCPP = ["upsampling_rfa_ccpp", "lc_rfa_ccpp32", "lc_rfa_ccpp16"]
_SKIPS = [f"upsampling_rfa_ccpp{skip}" for skip in ("", "_skip2", "_skip3", "_skip4")]
_REDUCERS = [f"upsampling_rfa_{reducer}" for reducer in ("lp", "la", "ccpp")]

TABLES = [
    _on_imagenet(
        "jpeg-6",
        "Table VI: fewer input channels",
        _entries([*_BASELINES, *_FBS, *_REDUCERS, "deconvolution_rfa", "lc_rfa_y"]),
        "The paper quotes the last two rows, FPS included, from Gueguen et al. and Deguerre et al.",
    ),
    _on_imagenet("jpeg-7", "Table VII: no chroma upsampling", _entries(_BASELINES + _CCPP)),
    _on_imagenet("jpeg-8", "Table VIII: skipping stages", _entries(_SKIPS, _COSTS)),
    _on_imagenet(
        "jpeg-9",
        "Table IX: fewer channels and layers",
        _entries(_BASELINES + _FBS + _CCPP + [f"{config}_skip2" for config in _CCPP]),
        "The paper prints 72.75 for LC-RFA here, against 71.67 in Tables VI and VII and its text.",
    ),
    _on_imagenet("jpeg-10", "Table X: inference time", _timings()),
    _on_imagenet(
        "jpeg-figure-3",
        "Figure 3: in proportion to ResNet-50",
        _beside_resnet(_entries(list(_TIMES))),
        "The paper's values are worked out from its Tables VI, VII and IX.",
        "An accuracy's interval is divided by ResNet-50's accuracy, as if that were exact.",
    ),
    Table(
        "jpeg-summary",
        "the main networks of Tables VI to IX",
        f"{SCHEDULE}, 224 px crops",
        "ImageNet",
        _summary([*_BASELINES[:2], *_FBS, "upsampling_rfa_ccpp_skip2", "lc_rfa_ccpp32"]),
        (
            "The paper's GFLOPs are multiply-adds. Costs are for 1000 classes.",
            "Times are those of the training steps, without compilation, saving and scoring.",
        ),
    ),
]
