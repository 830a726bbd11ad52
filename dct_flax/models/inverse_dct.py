"""Fixed layers that undo JPEG's chroma subsampling, transform and colour conversion."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from input_pipeline.dct import DCT, RGB_TO_YCBCR, ZIGZAG

# A block's cosines at twice the resolution, as [half, frequency, sample].
_STRETCHED = np.cos(np.outer(np.arange(8), np.arange(0.5, 16)) * np.pi / 16) / 2
_STRETCHED[0] /= np.sqrt(2)
_STRETCHED = np.stack(np.split(_STRETCHED, 2, axis=1))


def _sample_basis(rows: int, columns: int, chroma_grid: tuple[int, ...]) -> np.ndarray:
    """Returns [blocks down, blocks across, band, sample]: what one block adds to the luma grid."""
    down, across = (
        _STRETCHED if blocks < luma_blocks else DCT[None]
        for blocks, luma_blocks in zip(chroma_grid, (rows, columns), strict=True)
    )
    basis = np.einsum("aur,bvc->abuvrc", down, across)
    return basis.reshape(len(down), len(across), 64, 64)[:, :, ZIGZAG]


def _spread(planes: Array, basis: np.ndarray, rows: int, columns: int) -> Array:
    """Maps each component's blocks to the luma grid, as [images, rows, columns, component, out]."""
    images, own_rows, own_columns, _ = planes.shape
    down, across, bands, outputs = basis.shape
    matrix = basis.transpose(2, 0, 1, 3).reshape(bands, -1).astype(np.float32)
    # An accelerator's default products keep too few bits for a coefficient.
    x = jnp.dot(planes.astype(jnp.float32).reshape(-1, bands), matrix, precision="highest")
    x = x.reshape(images, own_rows, own_columns, -1, down, across, outputs)
    x = x.transpose(0, 1, 4, 2, 5, 3, 6)
    return x.reshape(images, own_rows * down, own_columns * across, -1, outputs)[:, :rows, :columns]


def interpolate_chroma(cbcr: Array, rows: int, columns: int, bands: tuple[int, ...]) -> Array:
    """Returns the coefficients of the chroma that lies under each luma block."""
    to_bands = np.kron(DCT, DCT)[ZIGZAG].T
    basis = _sample_basis(rows, columns, cbcr.shape[1:3]) @ to_bands
    kept = basis[:, :, list(bands)][..., list(bands)]
    return _spread(cbcr, kept, rows, columns).reshape(cbcr.shape[0], rows, columns, -1)


def to_pixels(y: Array, cbcr: Array, bands: tuple[int, ...]) -> Array:
    """Returns float32 RGB from 0 to 255."""
    images, rows, columns, _ = y.shape

    def samples(planes: Array) -> Array:
        basis = _sample_basis(rows, columns, planes.shape[1:3])[:, :, list(bands)]
        x = _spread(planes, basis, rows, columns).reshape(images, rows, columns, -1, 8, 8)
        return x.transpose(3, 0, 1, 4, 2, 5).reshape(-1, images, 8 * rows, 8 * columns, 1)

    to_rgb = np.linalg.inv(RGB_TO_YCBCR).astype(np.float32)
    components = (*samples(y), *samples(cbcr))
    rgb = sum(plane * weights for plane, weights in zip(components, to_rgb.T, strict=True))
    return jnp.clip(rgb + 128, 0, 255)
