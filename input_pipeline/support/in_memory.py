"""Images that a Python program hands over: open files, Pillow images and arrays."""

import io
import os
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from input_pipeline.errors import UserError
from input_pipeline.support.files import TOO_LARGE, Captured, Encoded
from input_pipeline.support.limits import MAX_FILE_BYTES
from input_pipeline.support.orientation import orientation_of

AnyImage = Encoded | IO[bytes] | Image.Image | np.ndarray

_ENCODED = (str, os.PathLike, bytes, bytearray, memoryview, Captured)


def is_one_image(value: object) -> bool:
    """Tells one image from an iterable of them, which files and arrays also look like."""
    if isinstance(value, np.ndarray):
        return value.ndim < 4 and value.dtype.kind in "buif"
    return isinstance(value, (*_ENCODED, Image.Image)) or hasattr(value, "read")


def capture(image: AnyImage) -> Encoded:
    """Returns an image in a form that any thread can read later.

    Call it as each one arrives: its owner may then close the file, or reuse the array.
    """
    if isinstance(image, _ENCODED):
        return image
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    elif isinstance(image, io.TextIOBase):
        raise UserError(f"{_path_of(image) or 'The file'} is open as text. Open it with mode 'rb'.")
    elif not is_one_image(image):
        raise UserError(
            "An image must be a path, a file's bytes, an open file, a Pillow image or a uint8 "
            f"NumPy array, not {type(image).__name__}."
        )
    try:
        data = _encode_losslessly(image) if isinstance(image, Image.Image) else _read_whole(image)
    except (OSError, SyntaxError, ValueError) as error:
        return Captured(_path_of(image), b"", str(error))
    return Captured(_path_of(image), data)


def _path_of(image: object) -> str:
    path = getattr(image, "filename", None) or getattr(image, "name", None)
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise UserError(
            "An array must be uint8 and shaped [height, width] or [height, width, 1, 3 or 4], in "
            f"RGB order; this one is {array.dtype} and shaped {list(array.shape)}."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _read_whole(file: IO[bytes]) -> bytes:
    """Reads from the start, as Pillow does: a buffer that was just written stands at its end."""
    if hasattr(file, "seekable") and file.seekable():
        if (file.seek(0, os.SEEK_END) or 0) > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
        file.seek(0)
    return file.read()


def _pad_palette(image: Image.Image) -> Image.Image:
    """Returns a copy with 256 colours. PNG's writer truncates indices to a short palette's bits."""
    mode = "RGBA" if image.palette and image.palette.mode == "RGBA" else "RGB"
    palette, padded = image.getpalette(mode) or [], image.copy()
    black = [0, 0, 0, 255][: len(mode)]
    padded.putpalette(palette + black * (256 - len(palette) // len(mode)), mode)
    return padded


def _encode_losslessly(image: Image.Image) -> bytes:
    """Wraps the samples uncompressed, so that they meet the same rules as those of any file."""
    if 0 in image.size:
        raise ValueError("the image has no pixels")
    image.load()
    tags: dict[int, int] = {ExifTags.Base.Orientation: orientation_of(image)}
    file = io.BytesIO()
    if image.mode == "P":  # A mask's values are its indices. TIFF has no transparent palettes.
        exif = Image.Exif()
        exif.update(tags)
        _pad_palette(image).save(file, "PNG", compress_level=0, icc_profile=None, exif=exif)
        return file.getvalue()
    if image.mode == "I" and image.format == "PPM":
        image = image.convert("I;16")
    elif image.mode in ("1", "L") and not image.has_transparency_data:
        image = image.copy()
    elif image.mode[0] not in "IF":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    else:
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            tags[ExifTags.Base.PhotometricInterpretation] = 0  # Pillow leaves WhiteIsZero as it is.
        image = image.copy()  # Without the other tags of the TIFF that it may come from.
    image.save(file, "TIFF", compression="raw", icc_profile=None, tiffinfo=tags)
    return file.getvalue()
