"""`read_coefficients` and RGB crops beside jpeg2dct, jpeglib, simplejpeg and Pillow, on one core.

python -m benchmarks.reader FOLDER_OF_JPEGS
"""

import argparse
import functools
import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import jpeglib
import numpy as np
import simplejpeg
from PIL import Image, ImageOps
from tabulate import tabulate

from benchmarks.photos import originals, saved_again, twelve_megapixels
from benchmarks.timing import best_seconds
from input_pipeline import read_batch, read_coefficients
from input_pipeline.preprocessing import FILTER_LOBES

_CROPPERS = (
    "dct-flax, RGB",
    "dct-flax, RGB, bicubic",
    "dct-flax, coefficients",
    "simplejpeg's scaled decode, OpenCV",
    "simplejpeg's whole decode, OpenCV",
    "Pillow's draft mode",
)


def _each(read: Callable[[Any], object], files: Sequence[Any]) -> None:
    for file in files:
        read(file)


def _compare(files: list[bytes], rounds: int) -> list[str]:
    # Its libjpeg would take the place of jpeglib's own, if loaded first.
    jpeglib.version.set("turbo210")
    import jpeg2dct.numpy

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.jpg") for index in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            path.write_bytes(data)
        readers: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
            "ours": (read_coefficients, files),
            "jpeg2dct": (jpeg2dct.numpy.loads, files),
            "simplejpeg": (simplejpeg.decode_jpeg, files),
            "jpeglib": (lambda path: jpeglib.read_dct(str(path)).Y, paths),  # It reads only files.
        }
        jobs = {name: functools.partial(_each, *job) for name, job in readers.items()}
        seconds = best_seconds(jobs, rounds)
    ours = seconds.pop("ours")
    peers = [f"{1e6 * time / len(files):,.0f} ({time / ours:.2f}x)" for time in seconds.values()]
    return [f"{1e6 * ours / len(files):,.0f}", *peers]


def _centre(height: int, width: int) -> tuple[int, int, int, int]:
    """Returns the box of a 224 px crop, were the short side resized to 256."""
    side = round(min(height, width) * 224 / 256)
    top, left = (height - side) // 2, (width - side) // 2
    return left, top, left + side, top + side


def _simplejpeg_and_opencv(data: bytes, side: int) -> np.ndarray:
    """Both at their quickest, though that resize does not antialias. A side of 0 is full size."""
    pixels = simplejpeg.decode_jpeg(
        data, fastdct=True, fastupsample=True, min_height=side, min_width=side
    )
    left, top, right, bottom = _centre(*pixels.shape[:2])
    return cv2.resize(pixels[top:bottom, left:right], (224, 224), interpolation=cv2.INTER_LINEAR)


def _pillow_draft(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    image.draft("RGB", (256, 256))
    crop = image.resize((224, 224), Image.Resampling.BILINEAR, _centre(image.height, image.width))
    return np.asarray(crop.convert("RGB"))


def _batches(files: list[bytes], **options: Any) -> None:
    for first in range(0, len(files), 32):
        read_batch(files[first : first + 32], threads=1, **options)


def _time_crops(files: list[bytes], rounds: int) -> list[float]:
    """Returns the seconds an image for each of _CROPPERS."""
    ours = ({"output": "rgb"}, {"output": "rgb", "interpolation": "bicubic"}, {"output": "dct"})
    peers = [functools.partial(_simplejpeg_and_opencv, side=side) for side in (256, 0)]
    jobs = [functools.partial(_batches, files, **options) for options in ours]
    jobs += [functools.partial(_each, crop, files) for crop in peers]
    jobs.append(functools.partial(_each, _pillow_draft, files))
    seconds = best_seconds(dict(zip(_CROPPERS, jobs, strict=True)), rounds)
    return [time / len(files) for time in seconds.values()]


def _distance_from_pillow(files: list[bytes], interpolation: str) -> float:
    batch = read_batch(files, output="rgb", interpolation=interpolation)
    resampling, distances = Image.Resampling[interpolation.upper()], []
    for data, box, ours in zip(files, batch["box"], batch["image"], strict=True):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        theirs = np.asarray(image.resize((224, 224), resampling, tuple(box)), int)
        distances.append(np.abs(ours - theirs).mean())
    return float(np.mean(distances))


def _report_crops(photos: list[bytes], rounds: int) -> None:
    sets = {
        "originals": photos,
        "12 megapixels": [twelve_megapixels(photos)] * 4,
        "256 px, quality 90": saved_again(photos, short_side=256, quality=90),
    }
    columns = {}
    for name, files in sets.items():
        seconds = _time_crops(files, rounds)
        columns[name] = [f"{1e6 * time:,.0f} ({time / seconds[0]:.2f}x)" for time in seconds]
        columns[name] += [f"{_distance_from_pillow(files, kind):.2f}" for kind in FILTER_LOBES]
    names = [*_CROPPERS, *(f"Levels from Pillow's {kind}" for kind in FILTER_LOBES)]
    print("Microseconds for a 224 px centre crop, and how many times the first row:")
    print(tabulate({"": names} | columns, "keys", "github"))


def _report_coefficients(photos: list[bytes], rounds: int) -> None:
    sets = {
        **{f"224 px, quality {q}": saved_again(photos, crop=224, quality=q) for q in (75, 90, 100)},
        **{f"full size, quality {q}": saved_again(photos, quality=q) for q in (75, 90)},
        "originals": photos,
        "progressive, quality 90": saved_again(photos, quality=90, progressive=True),
    }
    rows = [[name, *_compare(files, rounds)] for name, files in sets.items()]
    print("Microseconds an image, and how many times ours:")
    print(tabulate(rows, ["Files", "dct-flax", "jpeg2dct", "simplejpeg", "jpeglib"], "github"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("coefficients", "crops"))
    args = parser.parse_args()
    cv2.setNumThreads(1)
    photos = originals(args.photos, args.count)
    if args.only != "crops":
        _report_coefficients(photos, args.rounds)
    if args.only != "coefficients":
        _report_crops(photos, args.rounds)


if __name__ == "__main__":
    main()
