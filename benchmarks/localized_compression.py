"""Times localized compression beside NumPy's sort and OpenCV's INTER_AREA, on one core.

python -m benchmarks.localized_compression
"""

import functools
from collections.abc import Callable
from typing import Literal

import cv2
import numpy as np
import skimage.data
from tabulate import tabulate

from benchmarks.timing import best_seconds
from input_pipeline import compress_blocks
from input_pipeline.localized.formulas import percentile_ranks

METHODS = ("percentiles", "rmm", "ms", "downgrade")
Sort = Literal["quicksort", "stable"]
SORTS: tuple[Sort, ...] = ("quicksort", "stable")
N = 2
# Height, width, m and the images in each call.
CASES = [
    *((224, 224, m, 8) for m in (7, 3, 4, 5, 6, 8)),
    (784, 784, 7, 1),
    (2160, 3840, 16, 1),
    (2160, 3840, 32, 1),
]


def numpy_percentiles(images: np.ndarray, m: int, kind: Sort) -> np.ndarray:
    count, height, width, _ = images.shape
    rows, columns = height // m, width // m
    tiled = images[:, : rows * m, : columns * m].reshape(count, rows, m, columns, m, 3)
    blocks = tiled.transpose(0, 1, 3, 5, 2, 4).reshape(count, rows, columns, 3, m * m)
    blocks.sort(kind=kind)
    kept = blocks[..., percentile_ranks(m, N)].reshape(count, rows, columns, 3, N, N)
    return kept.transpose(0, 1, 4, 2, 5, 3).reshape(count, rows * N, columns * N, 3)


def inter_area(images: np.ndarray, m: int) -> list[np.ndarray]:
    rows, columns = images.shape[1] // m, images.shape[2] // m
    size = (columns * N, rows * N)
    whole_blocks = images[:, : rows * m, : columns * m]
    return [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in whole_blocks]


def photos(height: int, width: int, count: int) -> np.ndarray:
    """Returns a real photo, tiled to size: how long a sort takes depends on the picture."""
    photo = skimage.data.astronaut()
    tiled = np.tile(photo, (height // 512 + 2, width // 512 + 2, 1))
    return np.stack(
        [tiled[40 * i : 40 * i + height, 40 * i : 40 * i + width] for i in range(count)]
    )


def measure(height: int, width: int, m: int, count: int) -> dict[str, object]:
    images = photos(height, width, count)
    if not np.array_equal(
        compress_blocks(images, m=m, n=N), numpy_percentiles(images, m, "stable")
    ):
        raise SystemExit(f"Percentiles differs from NumPy's at m = {m}.")
    # NumPy has two sorts for bytes, and which is faster depends on m. We compare with the faster.
    sorts: dict[str, Callable[[], object]] = {
        kind: functools.partial(numpy_percentiles, images, m, kind) for kind in SORTS
    }
    fast = {name: functools.partial(compress_blocks, images, name, m, N) for name in METHODS}
    seconds = best_seconds({**fast, "INTER_AREA": lambda: inter_area(images, m)}, rounds=30)
    seconds["NumPy sort"] = min(best_seconds(sorts, rounds=5).values())
    return {
        "image": f"{width}x{height}",
        "m": m,
        **{name: round(time / count * 1e6) for name, time in seconds.items()},
        "x NumPy": seconds["NumPy sort"] / seconds["percentiles"],
        "x INTER_AREA": seconds["INTER_AREA"] / seconds["percentiles"],
    }


def main() -> None:
    cv2.setNumThreads(1)
    print(f"Microseconds an image at n = {N}, then how many times faster percentiles is.\n")
    rows = [measure(*case) for case in CASES]
    print(tabulate(rows, "keys", tablefmt="github", floatfmt=".1f", intfmt=","))


if __name__ == "__main__":
    main()
