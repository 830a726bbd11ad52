"""CPU time and peak memory of `open_dataset` on synthetic data, at one size and ten times that.

python -m benchmarks.open_dataset [--count=500] [--repeats=3] [--images=DIRECTORY]
"""

import argparse
import io
import os
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet
import simplejpeg
from tabulate import tabulate

from input_pipeline.loader import training_batches
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.sources.discover import open_dataset


def write_directories(root: Path, images: list[bytes]) -> None:
    """Also multiplies the classes: each has 20 images."""
    for index, image in enumerate(images):
        (directory := root / f"class{index // 20}").mkdir(exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(image)


def write_table(root: Path, images: list[bytes]) -> None:
    for index, image in enumerate(images):
        (root / f"{index}.jpg").write_bytes(image)
    rows = (f"{index}.jpg,c{index % 10},p{index // 3}" for index in range(len(images)))
    (root / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))


def write_row_groups(root: Path, images: list[bytes]) -> None:
    table = pyarrow.table({"image": images, "label": np.arange(len(images)) % 10})
    pyarrow.parquet.write_table(table, root / "train.parquet", row_group_size=10)


def write_shards(root: Path, images: list[bytes]) -> None:
    for start in range(0, len(images), 20):
        with tarfile.open(root / f"train-{start // 20}.tar", "w") as archive:
            for index, image in enumerate(images[start : start + 20], start):
                for suffix, data in (("jpg", image), ("cls", b"%d" % (index % 10))):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def load_images(directory: Path | None, max_count: int) -> list[bytes]:
    """Returns the JPEGs under `directory`, or synthetic ones of 150x150 pixels without it."""
    if directory:
        paths = sorted(directory.glob("**/*.jp*g", case_sensitive=False))
        return [path.read_bytes() for path in paths[:max_count]]
    blocks = np.random.default_rng(0).integers(256, size=(max_count, 10, 10, 3), dtype=np.uint8)
    return [simplejpeg.encode_jpeg(each.repeat(15, 0).repeat(15, 1)) for each in blocks]


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_layout(write: Callable[[Path, list[bytes]], None], images: list[bytes]) -> list[float]:
    """Returns the seconds of a first open, a second and one epoch, and the MB of a first open."""
    with tempfile.TemporaryDirectory() as directory:
        (root := Path(directory, "data")).mkdir()
        write(root, images)
        os.environ["DCT_FLAX_CACHE"] = f"{directory}/cache"
        seconds = [measure_seconds(lambda: open_dataset(root)) for _ in range(2)]
        split, steps = open_dataset(root).split("all"), range(len(images) // 20)
        epoch = training_batches(
            split, Preprocessing(), batch_size=20, seed=0, steps=steps, loader="threads"
        )
        seconds.append(measure_seconds(lambda: sum(1 for _ in epoch)))
        os.environ["DCT_FLAX_CACHE"] = f"{directory}/another cache"
        tracemalloc.start()
        open_dataset(root)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return [*seconds, peak_bytes / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="images at the smaller size")
    parser.add_argument("--repeats", type=int, default=3, help="runs of which to print the median")
    parser.add_argument("--images", type=Path, help="a directory of JPEGs to use instead")
    arguments = parser.parse_args()
    images = load_images(arguments.images, 10 * arguments.count)
    rows = []
    for write in (write_directories, write_table, write_row_groups, write_shards):
        measure_layout(write, images[:40])  # Imports modules and loads kernels.
        name = write.__name__.removeprefix("write_")
        for count in (len(images) // 10, len(images)):
            runs = [measure_layout(write, images[:count]) for _ in range(arguments.repeats)]
            rows.append([name, count, *np.median(runs, axis=0)])
    headers = ["layout", "images", "first open, s", "second, s", "one epoch, s", "peak, MB"]
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
