"""Scores a model on a split, counting each readable image exactly once."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from dct_flax.hyperparameters import MAX_BATCH_SIZE
from dct_flax.inference.heads import Head, compute_metrics
from dct_flax.inference.loop import Calibration, Runner
from dct_flax.inference.runners import make_runner
from dct_flax.reporting.progress import progress
from dct_flax.runtime import hosts
from input_pipeline.errors import DataError, ImageError
from input_pipeline.loader import SkipLog, evaluation_batches
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.sources.source import Source
from input_pipeline.sources.split import Split
from input_pipeline.support.checks import require_range

_MOST_CLASSES_WITHOUT_TOP5 = 10  # Guessing alone would score 50% or more.
_FIELDS = {
    "labels": int,
    "readable": bool,
    "guesses": int,
    "in_top5": bool,
    "losses": float,
    "confidences": float,
}


@dataclass(frozen=True)
class Outcomes:
    """An evaluation, with an entry in each array for every image of the split."""

    labels: np.ndarray
    readable: np.ndarray  # Where this is False, the other entries mean nothing.
    guesses: np.ndarray
    in_top5: np.ndarray
    losses: np.ndarray
    confidences: np.ndarray  # The probability of the guess.
    seconds: float
    skipped_files: list[dict[str, str]]

    def hits(self) -> np.ndarray:
        """Returns 1 for a right guess, 0 for a wrong one and -1 for an unreadable image."""
        return np.where(self.readable, self.guesses == self.labels, -1).astype(np.int8)

    def score(self) -> dict[str, Any]:
        examples, loss = int(self.readable.sum()), float(self.losses[self.readable].mean())
        return {
            "examples": examples,
            "skipped": len(self.skipped_files),
            "top1": float(self.hits()[self.readable].mean()),
            "majority": float(np.bincount(self.labels[self.readable]).max() / examples),
            "top5": float(self.in_top5[self.readable].mean()),
            "loss": loss if math.isfinite(loss) else None,  # JSON has no NaN.
            "images_per_second": examples / self.seconds,
            "skipped_files": self.skipped_files,
        }


def compute_outputs(
    runner: Runner,
    images: Source,
    preprocessing: Preprocessing,
    head: Head,
    *,
    title: str,
    batch_size: int | None = None,
    skipped: SkipLog | None = None,
    threads: int | None = None,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, np.ndarray]:
    """Returns the results of `head`, "label" and "mask", with one row for each of `images`.

    "mask" is False for an unreadable image. `title` labels the progress bar.
    """
    size = batch_size or min(runner.batch_sizes[0], len(images))
    batches = evaluation_batches(
        images, preprocessing, batch_size=size, skipped=skipped, threads=threads
    )
    columns, input_names = defaultdict(list), preprocessing.layout().keys()
    with (
        contextlib.closing(runner.run(batches, head)) as running,
        progress(title, len(images)) as show,
    ):
        for batch_count, batch in enumerate(running, 1):
            between_batches()
            for name in batch.keys() - input_names:
                columns[name].append(batch[name])
            show(min(batch_count * size, len(images)), "")
    return {name: np.concatenate(arrays)[: len(images)] for name, arrays in columns.items()}


class Evaluator:
    """Scores any weights of one model on one split, as `predict` runs them.

    Each host scores its own slice of the images, and all of them get the whole result.
    `batch_size` is a limit over all hosts, or None for the runner's choice. With a `calibration`,
    the network runs in int8.
    """

    def __init__(
        self,
        model: nn.Module,
        source: Split,
        preprocessing: Preprocessing,
        batch_size: int | None,
        calibration: Calibration | None = None,
        threads: int | None = None,
    ) -> None:
        batch_size = MAX_BATCH_SIZE if batch_size is None else batch_size
        require_range("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        host, count = jax.process_index(), jax.process_count()
        self._images = source.select(np.array_split(np.arange(len(source)), count)[host])
        self._batch_size = math.ceil(min(batch_size, len(source)) / count)
        self._model, self._preprocessing, self._calibration = model, preprocessing, calibration
        self._threads, self.ran_in = threads, ""
        self._skipped = SkipLog()  # Kept between calls, so that a bad file is named once.

    def outcomes(
        self, variables: dict[str, Any], between_batches: Callable[[], None] = lambda: None
    ) -> Outcomes:
        slices = hosts.gather(self._score_slice(variables, between_batches))
        outcomes = Outcomes(
            **{
                field: np.concatenate([np.array(host[field], kind) for host in slices])
                for field, kind in _FIELDS.items()
            },
            seconds=max(host["seconds"] for host in slices),
            skipped_files=[file for host in slices for file in host["skipped_files"]],
        )
        if not outcomes.readable.any():
            first = ImageError(*outcomes.skipped_files[0].values())
            raise DataError(f"None of the {len(outcomes.labels):,} images could be read. {first}")
        return outcomes

    def _score_slice(
        self, variables: dict[str, Any], between_batches: Callable[[], None]
    ) -> dict[str, Any]:
        runner = make_runner(self._model, self._preprocessing, variables, self._calibration)
        size = min(self._batch_size, runner.batch_sizes[0])
        runner.compile(size, compute_metrics)
        self.ran_in, start = str(runner), time.perf_counter()
        arrays: dict[str, Any] = compute_outputs(
            runner,
            self._images,
            self._preprocessing,
            compute_metrics,
            title="Scoring",
            batch_size=size,
            skipped=self._skipped,
            threads=self._threads,
            between_batches=between_batches,
        )
        seconds = time.perf_counter() - start
        arrays |= {"labels": arrays.get("label", []), "readable": arrays.get("mask", [])}
        # A host has no arrays if there are more hosts than images.
        columns = {field: np.asarray(arrays.get(field, [])).tolist() for field in _FIELDS}
        return columns | {"seconds": seconds, "skipped_files": list_skipped(self._skipped.errors)}


def list_skipped(errors: Sequence[ImageError]) -> list[dict[str, str]]:
    return [{"file": error.file, "error": error.cause} for error in errors]


def describe_score(score: dict[str, Any], classes: int) -> str:
    loss = "not finite" if score["loss"] is None else f"{score['loss']:.4f}"
    top5 = f", top-5 {score['top5']:.2%}" if classes > _MOST_CLASSES_WITHOUT_TOP5 else ""
    skipped = f", {score['skipped']:,} unreadable and skipped" if score["skipped"] else ""
    return (
        f"top-1 {score['top1']:.2%} (majority class {score['majority']:.2%}){top5}, loss {loss} "
        f"({score['examples']:,} images{skipped}, {score['images_per_second']:,.0f} images/s)"
    )


def describe_split(name: str, *, held_out: bool) -> str:
    """Says what is scored, and above all when it is not a fair test."""
    if name == "all":
        return "all images"
    if name == "train":
        return "the training images"
    return "the images held out from training" if held_out else f"the {name} split"
