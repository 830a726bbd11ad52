"""A saved model that labels images, reading the next ones while the network runs."""

import abc
import contextlib
import itertools
import logging
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from dct_flax.inference.heads import Outputs
from dct_flax.inference.inputs import Images, iterate_images
from dct_flax.inference.loop import Batch, Batches, Runner
from input_pipeline.errors import ImageError
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.support.buffers import BufferPool
from input_pipeline.support.checks import require_choice
from input_pipeline.support.files import Captured, Encoded, name_of
from input_pipeline.support.threads import build_ahead

_FLOAT_RESULTS = ("probabilities", "top_probabilities", "embedding")
_MAX_QUEUED_BATCH_BYTES = 512 * 2**20  # Of images in memory. Up to six batches are read ahead.


class Prediction(NamedTuple):
    """One image's result. If it has an error, its numbers are NaN."""

    file: str
    probabilities: np.ndarray
    embedding: np.ndarray
    error: ImageError | None


class Rows(np.ndarray):
    """An array with a row for each image. What is sliced or computed from it is a plain array."""

    files: list[str]
    errors: list[ImageError | None]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_rows, (np.asarray(self), vars(self))


def _as_rows(array: np.ndarray, attributes: dict[str, Any]) -> Rows:
    rows = array.view(Rows)
    vars(rows).update(attributes)
    return rows


class Model(abc.ABC):
    """What `dct_flax.load` returns."""

    name: str
    class_names: list[str]
    embedding_size: int
    preprocessing: Preprocessing
    dtype: str
    macs: int  # The network's multiply-adds for one image.
    runner: Runner
    threads: int | None = None  # That read images.

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Returns a digest of everything that decides the predictions."""

    def predict(self, images: Images, on_error: str = "raise") -> Rows:
        """Returns float32 probabilities, [images, classes], with `.files` and `.errors` by row.

        Args:
            images: One or many paths, directories, bytes, open files, Pillow images or arrays.
            on_error: "raise" the first ImageError, or "mask" to give such rows NaN and go on.
        """
        return self._collect(images, on_error, "probabilities", len(self.class_names))

    def embed(self, images: Images, on_error: str = "raise") -> Rows:
        """As `predict`, but returns what the classifier reads: [images, embedding_size]."""
        return self._collect(images, on_error, "embedding", self.embedding_size)

    def stream(self, images: Images) -> Generator[Prediction, None, None]:
        """Yields each image's result in order, and holds only a few batches at any time."""
        outputs = Outputs(("probabilities", "embedding"))
        with contextlib.closing(self.predict_batches(iterate_images(images), outputs)) as batches:
            for batch in batches:
                arrays = batch["probabilities"], batch["embedding"]
                errors = map(batch["errors"].get, itertools.count())
                yield from map(Prediction, batch["files"], *arrays, errors)

    def predict_batches(self, images: Iterable[Encoded], outputs: Outputs) -> Batches:
        """Yields `outputs` by the batch, with "files", and "errors" as a dict by row index."""
        if (first_image := next(images := iter(images), None)) is None:
            return
        batch_sizes = self.runner.batch_sizes
        batch_size = min(batch_sizes[0], _count_fitting_images(first_image))
        groups = itertools.batched(itertools.chain([first_image], images), batch_size)
        first = next(groups)
        self.runner.expect(len(first))
        from input_pipeline.batches import make_batch  # Numba loads while the network compiles.

        pool = BufferPool()

        def read_group(job: tuple[int, tuple[Encoded, ...]]) -> Batch:
            start, group = job
            batch = make_batch(
                group, self.preprocessing, threads=self.threads, on_error="mask", pool=pool
            )
            files = [x if type(x) is str else name_of(x, i) for i, x in enumerate(group, start)]
            return batch | {"files": files}

        jobs = zip(itertools.count(0, batch_size), itertools.chain([first], groups))
        # The last batch is padded like the first, so that a job compiles one program.
        min_rows = min(size for size in batch_sizes if size >= len(first))
        running = self.runner.run(build_ahead(read_group, jobs, 2), outputs, min_rows)
        with contextlib.closing(running):
            for batch in running:
                yield _mask_errors(batch)

    def _collect(self, images: Images, on_error: str, name: str, width: int) -> Rows:
        require_choice("on_error", on_error, ("raise", "mask"))
        arrays, files = [np.empty((0, width), np.float32)], []
        errors: list[ImageError | None] = []
        batches = self.predict_batches(iterate_images(images), Outputs((name,)))
        with contextlib.closing(batches):
            for batch in batches:
                for error in batch["errors"].values():
                    if on_error == "raise":
                        raise error
                    logging.getLogger(__name__).warning("Skipping %s", error)
                arrays.append(batch[name])
                files += batch["files"]
                errors += map(batch["errors"].get, range(len(batch["files"])))
        return _as_rows(np.concatenate(arrays), {"files": files, "errors": errors})


def _count_fitting_images(image: Encoded) -> int:
    """Returns how many images as large as `image`, such as video frames, a batch may hold."""
    data = image.data if isinstance(image, Captured) else image
    byte_count = len(data) if isinstance(data, bytes | bytearray | memoryview) else 0
    return max(_MAX_QUEUED_BATCH_BYTES // max(byte_count, 1), 1)


def _mask_errors(batch: Batch) -> Batch:
    """Fills with NaN the results of unreadable images, and those that are not all finite."""
    results = [batch[name] for name in _FLOAT_RESULTS if name in batch]
    is_valid = np.all([batch["mask"], *(np.isfinite(x).all(axis=1) for x in results)], axis=0)
    errors = {}
    for row in np.flatnonzero(~is_valid).tolist():
        read_error = batch["errors"][row]
        cause = read_error.cause if read_error else "the network's output is not finite"
        errors[row] = ImageError(batch["files"][row], cause)
        for array in results:
            array[row] = np.nan
    return batch | {"errors": errors}
