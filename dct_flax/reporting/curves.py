"""Draws a run's curves."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from input_pipeline.support.atomic import replacing

Rows = list[dict[str, Any]]

_MOST_MARKED_POINTS = 40
_PANELS = {"loss": "Loss", "top1": "Top-1", "learning_rate": "Learning rate"}


def save_curves(logged: Rows, scores: dict[str, Rows], file: Path) -> None:
    """`scores` are by the name of the images that were scored."""
    keys = [key for key in _PANELS if key in logged[-1]]
    canvas = Figure(figsize=(4 * len(keys), 3.2))
    canvas.subplots_adjust(left=0.2 / len(keys), right=0.98, bottom=0.15, top=0.9, wspace=0.25)
    panels = canvas.subplots(1, len(keys), squeeze=False)[0]
    for panel, key in zip(panels, keys, strict=True):
        for colour, (name, rows) in enumerate(({"training": logged} | scores).items()):
            if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
                style = f"C{colour}{'o' * (len(points) <= _MOST_MARKED_POINTS)}-"
                line = {"label": name, "lw": 1, "markersize": 3, "clip_on": False}
                panel.plot(*zip(*points, strict=True), style, **line)
        # Axes that fit the points would blow a short run's noise up to the whole panel.
        highest = 1 if key == "top1" else 1.05 * panel.dataLim.ymax or 1
        limits = {"xlim": (0, logged[-1]["step"]), "ylim": (0, highest)}
        panel.set(title=_PANELS[key], xlabel="step", **limits)
        panel.locator_params("x", nbins=5, integer=True)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="best")
    with replacing(file) as partial:
        canvas.savefig(partial, format="png", dpi=100)
