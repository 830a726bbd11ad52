"""Generated pictures, and independent references for what the pipeline should make of them."""

import io

import numpy as np
import scipy.fft
from PIL import Image, ImageOps

# ITU-T T.81, figure A.6: the zig-zag position of each coefficient, row by row.
ZIGZAG_POSITION = np.array(
    [
        [0, 1, 5, 6, 14, 15, 27, 28],
        [2, 4, 7, 13, 16, 26, 29, 42],
        [3, 8, 12, 17, 25, 30, 41, 43],
        [9, 11, 18, 24, 31, 40, 44, 53],
        [10, 19, 23, 32, 39, 45, 52, 54],
        [20, 22, 33, 38, 46, 51, 55, 60],
        [21, 34, 37, 47, 50, 56, 59, 61],
        [35, 36, 48, 49, 57, 58, 62, 63],
    ]
)


def picture(height, width, seed=0, noise=6):
    """Smooth colours under fine gray detail, with no symmetry."""
    random = np.random.default_rng(seed)
    coarse = random.integers(40, 216, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    detail = random.normal(0, noise, (height, width, 1))
    return Image.fromarray(np.clip(smooth + detail, 0, 255).astype(np.uint8))


def encode(image, format="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def upright(data):
    """The picture as a viewer shows it, on a white page."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def samples(plane):
    """The inverse DCT, by SciPy."""
    blocks = scipy.fft.idctn(plane[..., ZIGZAG_POSITION].astype(float), axes=(2, 3), norm="ortho")
    return blocks.transpose(0, 2, 1, 3).reshape(8 * plane.shape[0], -1) + 128


def ycbcr(rgb):
    red, green, blue = np.moveaxis(np.asarray(rgb, float), -1, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return luma, (blue - luma) / 1.772 + 128, (red - luma) / 1.402 + 128


def pillow_crop(image, batch, row, size):
    crop = image.resize(size[::-1], Image.Resampling.BILINEAR, box=tuple(batch["box"][row]))
    return ImageOps.mirror(crop) if batch["flip"][row] else crop


def mean_errors(batch, row, rgb, subsampling=(2, 2)):
    """How far a row of coefficients is from an RGB picture, in levels of luma and of chroma."""
    luma, *chroma = ycbcr(rgb)
    (height, width), (down, across) = luma.shape, subsampling
    chroma_errors = []
    for plane, wanted in zip(np.split(batch["cbcr"][row], 2, axis=-1), chroma, strict=True):
        wanted = np.pad(wanted, [(0, -height % down), (0, -width % across)], mode="edge")
        wanted = wanted.reshape(-1, down, wanted.shape[1] // across, across).mean((1, 3))
        chroma_errors.append(
            np.abs(samples(plane)[: len(wanted), : wanted.shape[1]] - wanted).mean()
        )
    return np.abs(samples(batch["y"][row])[:height, :width] - luma).mean(), max(chroma_errors)


def assert_shows(batch, row, image, size=(224, 224), luma=1.0, chroma=2.0, subsampling=(2, 2)):
    """Asserts that a row holds Pillow's bilinear resize of its box of `image`."""
    errors = mean_errors(batch, row, pillow_crop(image, batch, row, size), subsampling)
    assert errors[0] < luma and errors[1] < chroma, errors


def segments(data, marker):
    """The bounds of each segment with this marker, up to and including the first scan's header."""
    at, found = 2, []
    while True:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] == marker:
            found.append((at, end))
        if data[at + 1] == 0xDA:
            return found
        at = end


def with_size(data, height, width):
    """A JPEG whose frame header claims another size."""
    start, _ = (segments(data, 0xC0) or segments(data, 0xC2))[0]
    return data[: start + 5] + height.to_bytes(2) + width.to_bytes(2) + data[start + 9 :]
