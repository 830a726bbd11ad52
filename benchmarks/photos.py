"""The files that the benchmarks run on, made from a folder of the user's photos."""

import io
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps


def originals(folder: Path, count: int) -> list[bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"There are no JPEG files under {folder}.")
    return [path.read_bytes() for path in paths[:count]]


def saved_again(
    photos: list[bytes], *, crop: int | None = None, short_side: int | None = None, **options: Any
) -> list[bytes]:
    """Returns the photos as 4:2:0 JPEGs, saved by Pillow with `options`."""
    files = []
    for photo in photos:
        image = Image.open(io.BytesIO(photo)).convert("RGB")
        if crop:
            image = ImageOps.fit(image, (crop, crop), Image.Resampling.BILINEAR)
        if short_side:
            image = ImageOps.cover(image, (short_side, short_side), Image.Resampling.BILINEAR)
        files.append(encoded(image, **options))
    return files


def encoded(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", subsampling="4:2:0", **options)
    return file.getvalue()


def twelve_megapixels(photos: list[bytes]) -> bytes:
    """Returns a 4000 x 3000 mosaic. Enlarging one photo would leave too little detail to decode."""
    mosaic = Image.new("RGB", (4000, 3000))
    for index in range(64):
        photo = Image.open(io.BytesIO(photos[index % len(photos)])).convert("RGB")
        mosaic.paste(ImageOps.fit(photo, (500, 375)), (index % 8 * 500, index // 8 * 375))
    return encoded(mosaic, quality=90)


def built_in(count: int) -> list[bytes]:
    """Returns the demonstration's photos, over and over, at ImageNet's commonest size."""
    from dct_flax.demo import demo_jpegs

    images = (ImageOps.fit(Image.open(io.BytesIO(photo)), (500, 375)) for photo in demo_jpegs())
    files = [encoded(image, quality=95) for image in images]
    return [files[index % len(files)] for index in range(count)]


def write_class_folders(files: list[bytes], folder: Path) -> Path:
    for index, data in enumerate(files):
        path = folder / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder
