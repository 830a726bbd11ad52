"""Writes each image's prediction, and pictures the most confident errors: often wrong labels."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dct_flax.inference.evaluation import Outcomes
from dct_flax.inference.per_class import write_csv
from dct_flax.reporting.user_text import plain_text_in_plots, printable
from input_pipeline.batches import make_batch
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.sources.classes import imagenet_classes
from input_pipeline.sources.split import Split
from input_pipeline.support.atomic import replacing

_MOST_SHOWN, _COLUMNS = 24, 6
_SIDE = 224
_LINE_LENGTH = 28


def write_mistakes(
    outcomes: Outcomes,
    images: Split,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    directory: Path,
) -> list[Path]:
    """Returns the files that it has written."""
    # The last name is that of -1, which a network guesses when its output is not finite.
    names = [*(imagenet_classes().get(name, name) for name in class_names), ""]

    def row(index: int) -> list[object]:
        label, guess = names[outcomes.labels[index]], names[outcomes.guesses[index]]
        return [images.name(index), label, guess, round(float(outcomes.confidences[index]), 6)]

    table, plot = directory / "predictions.csv", directory / "mistakes.png"
    rows = map(row, np.flatnonzero(outcomes.readable).tolist())
    write_csv(table, ("file", "label", "prediction", "probability"), rows)

    wrong, worst = int(np.sum(outcomes.hits() == 0)), most_confident_errors(outcomes)
    pictures = _read(images, worst, preprocessing)
    with plain_text_in_plots(), replacing(plot) as partial:
        _draw(pictures, [*map(row, worst)], wrong).savefig(partial, format="png", dpi=100)
    return [table, plot]


def most_confident_errors(outcomes: Outcomes) -> list[int]:
    wrong = np.flatnonzero(outcomes.hits() == 0)
    return wrong[np.argsort(-outcomes.confidences[wrong], kind="stable")][:_MOST_SHOWN].tolist()


def _read(images: Split, indices: list[int], preprocessing: Preprocessing) -> np.ndarray:
    """Returns the centre of each image. Stored compressed copies hold no picture, and are black."""
    centre = Preprocessing(
        "rgb", _SIDE, crop_size=(_SIDE, _SIDE), sample_bits=preprocessing.sample_bits
    )
    return make_batch([images.get(i)[0] for i in indices], centre, on_error="mask")["image"]


def _draw(pictures: np.ndarray, rows: list[list[object]], wrong: int) -> Figure:
    lines = math.ceil(len(rows) / _COLUMNS)
    canvas = Figure(figsize=(2 * _COLUMNS, 0.5 + 2.45 * lines), layout="constrained")
    canvas.suptitle(
        f"The {len(rows)} most confident of {wrong:,} mistakes" if rows else "No mistakes"
    )
    for number, (picture, row) in enumerate(zip(pictures, rows, strict=True), 1):
        file, label, guess = (printable(str(cell)) for cell in row[:3])
        caption = f"labelled {label}"[:_LINE_LENGTH], f"{row[3]:.0%} {guess}"[:_LINE_LENGTH]
        panel = canvas.add_subplot(lines, _COLUMNS, number, xticks=[], yticks=[])
        panel.imshow(picture)
        panel.set_title("\n".join(caption), size=8)
        panel.set_xlabel(file[-_LINE_LENGTH:], size=7)
    return canvas
