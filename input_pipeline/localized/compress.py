"""Localized compression of images: each m x m block of each channel becomes n x n values."""

import operator

import numpy as np
from numpy.typing import ArrayLike

from input_pipeline.errors import UserError
from input_pipeline.localized import kernels
from input_pipeline.localized.formulas import compress_with_numpy
from input_pipeline.preprocessing import Compression


def compress_blocks(
    images: ArrayLike, method: str = "percentiles", m: int = 7, n: int = 2, seed: int = 0
) -> np.ndarray:
    """Compresses [..., height, width, channels] images to sides of side // m * n.

    `percentiles` and `downgrade` keep the number type; `rmm`, `ms` and `pca` give float32. `seed`
    chooses the random matrix. A remainder at the right and the bottom is dropped.
    """
    compression = Compression(method, operator.index(m), operator.index(n), seed=seed)
    images = np.asarray(images)
    if images.ndim < 3 or images.dtype.kind not in "uif":
        raise UserError(
            "compress_blocks takes numbers shaped [..., height, width, channels], "
            f"not {images.dtype} shaped {list(images.shape)}."
        )
    *batch, height, width, channels = images.shape
    if min(height, width) < m:
        raise UserError(
            f"An image of {width}x{height} holds no whole block of {m}x{m}. "
            "The last three axes must be height, width and channels."
        )
    dtype = images.dtype if compression.dtype is np.uint8 else np.float32
    out = np.empty((*batch, height // m * n, width // m * n, channels), dtype)
    if out.size:
        for index in np.ndindex(*batch):
            compress_image(images[index], compression, out[index])
    return out


def compress_image(image: np.ndarray, compression: Compression, out: np.ndarray) -> None:
    """Compresses one [height, width, channels] image, or a crop of one, into `out`."""
    m, n = compression.m, compression.n
    height, width, channels = image.shape
    if out.shape != (height // m * n, width // m * n, channels):
        raise ValueError(f"{image.shape} does not compress to {out.shape} by {compression}.")
    if kernels.can_compress(image, compression, out):
        kernels.compress(image, compression, out)
    else:
        compress_with_numpy(image, compression, out)
