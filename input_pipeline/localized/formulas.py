"""What each method computes, in NumPy. `kernels` has the fast form for ordinary 8-bit pixels."""

import functools
import math

import numpy as np

from input_pipeline.errors import UserError
from input_pipeline.localized.matrices import entry_size, sparse_random_signs
from input_pipeline.preprocessing import Compression

MAX_MATRIX_ENTRIES = 2**24


def paper_ratios(compression: Compression) -> dict[str, float]:
    """Returns the paper's CR and SR, the work and room that default mode saves. Inline has 1."""
    computation = (compression.m / compression.n) ** 2 if compression.copies else 1.0
    storage = computation / max(compression.copies, 1)
    return {"computation_ratio": computation, "storage_ratio": storage}


def percentile_ranks(m: int, n: int) -> np.ndarray:
    """Returns the n * n evenly spaced places in a sorted block that `percentiles` keeps."""
    if n == 1:
        return np.array([m * m // 2])  # One value cannot span the range, so it is the median.
    return np.rint(np.arange(n * n) * (m * m - 1) / (n * n - 1)).astype(np.int64)


def random_signs(compression: Compression | None) -> list[list[int]] | None:
    """Returns the signs of the method's random matrix, if it has one, ready for JSON."""
    if compression is None or compression.method not in ("rmm", "ms"):
        return None
    return linear_map(compression)[0].tolist()


def check_random_signs(compression: Compression | None, saved: object, place: object) -> None:
    """Raises UserError unless the matrix saved in `place` is the one that would be used now."""
    if saved != random_signs(compression):
        raise UserError(
            f"The random matrix saved in {place} is not the one that its compression.seed gives. "
            "It was edited, or written by another version of dct-flax."
        )


@functools.lru_cache(maxsize=32)
def linear_map(compression: Compression) -> tuple[np.ndarray, float]:
    """Returns whole numbers W and a scale s for a linear method.

    A block X becomes s W vec(X) under `rmm`, and s W X W^T under `ms` and `downgrade`. Whole
    numbers keep the sums of pixels exact, so the result does not depend on the processor.
    """
    m, n = compression.m, compression.n
    if compression.method == "downgrade":
        weights = _overlaps(m, n) // math.gcd(m, n)
        return weights, 1 / int(weights[0].sum()) ** 2
    if compression.method == "ms":
        return sparse_random_signs(n, m, compression.seed), entry_size(m) ** 2
    if (m * n) ** 2 > MAX_MATRIX_ENTRIES:
        raise UserError(
            f"rmm with m = {m} and n = {n} needs a matrix of {(m * n) ** 2:,} entries, and the "
            f"limit is {MAX_MATRIX_ENTRIES:,}. Use smaller blocks, or ms."
        )
    return sparse_random_signs(n * n, m * m, compression.seed), entry_size(m * m)


def _overlaps(m: int, n: int) -> np.ndarray:
    """Returns how much of each of m pixels lies under each of n, in n-ths of a pixel."""
    output, pixel = np.ogrid[:n, :m]
    ends = np.minimum((output + 1) * m, (pixel + 1) * n)
    return np.maximum(ends - np.maximum(output * m, pixel * n), 0)


def rounding_nudge(compression: Compression) -> float:
    """Returns what to add to a mean before rounding it half to even, so as to match OpenCV.

    INTER_AREA rounds halves upwards when it shrinks by exactly two, and to even otherwise.
    """
    return (
        0.125 if compression.method == "downgrade" and compression.m == 2 * compression.n else 0.0
    )


def compress_with_numpy(image: np.ndarray, compression: Compression, out: np.ndarray) -> None:
    """Compresses one [height, width, channels] image of any number type into `out`."""
    m, n = compression.m, compression.n
    rows, columns, channels = image.shape[0] // m, image.shape[1] // m, image.shape[2]
    tiled = image[: rows * m, : columns * m].reshape(rows, m, columns, m, channels)
    blocks = tiled.transpose(0, 2, 4, 1, 3).reshape(-1, m, m)
    if compression.method == "percentiles":
        small = np.sort(blocks.reshape(-1, m * m))[:, percentile_ranks(m, n)]
    elif compression.method == "pca":
        small = _principal_components(blocks, n)
    else:
        small = _weighted_sums(blocks, compression)
        if out.dtype.kind != "f":
            small = np.rint(small + rounding_nudge(compression))
    out[...] = (
        small.reshape(rows, columns, channels, n, n).transpose(0, 3, 1, 4, 2).reshape(out.shape)
    )


def _weighted_sums(blocks: np.ndarray, compression: Compression) -> np.ndarray:
    whole_numbers, scale = linear_map(compression)
    weights = whole_numbers.astype(np.float64)
    if compression.method == "rmm":
        return blocks.reshape(len(blocks), -1) @ weights.T * scale
    return weights @ blocks @ weights.T * scale


def _principal_components(blocks: np.ndarray, n: int) -> np.ndarray:
    """Returns each block's largest singular values, each before its two vectors, then zeros."""
    count, m, _ = blocks.shape
    kept = n * n // (2 * m + 1)
    left, values, right = np.linalg.svd(blocks.astype(np.float64))
    left, values, right = left.swapaxes(1, 2)[:, :kept], values[:, :kept, None], right[:, :kept]
    # The decomposition leaves open the sign of each pair, and the vectors of a zero value.
    signs = np.where(left.sum(axis=2, keepdims=True) < 0, -1, 1)
    present = values > 1e-9 * values[:, :1]
    components = np.concatenate([values, signs * left, signs * right], axis=2) * present
    return np.pad(components.reshape(count, -1), ((0, 0), (0, n * n - kept * (2 * m + 1))))
