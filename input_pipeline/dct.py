"""JPEG's 8 x 8 transform, and the zig-zag order of its coefficients."""

import numpy as np


def _orthonormal_dct() -> np.ndarray:
    frequency, sample = np.ogrid[:8, :8]
    matrix = np.cos((2 * sample + 1) * frequency * np.pi / 16) / 2
    matrix[0] /= np.sqrt(2)
    return matrix


def _zigzag() -> np.ndarray:
    row, column = np.divmod(np.arange(64), 8)
    diagonal = row + column
    return np.lexsort((np.where(diagonal % 2, row, column), diagonal))


DCT = _orthonormal_dct()  # [frequency, sample]
ZIGZAG = _zigzag()  # For each band, 8 x its vertical frequency + its horizontal one.
UNZIGZAG = np.argsort(ZIGZAG)

# JFIF's colour space. Subtract 128 from R, G and B to get Y, Cb and Cr as the DCT takes them.
RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)


def inverse_dct(plane: np.ndarray) -> np.ndarray:
    """Turns [rows, columns, 64] zig-zag coefficients into samples around 128, not clipped."""
    rows, columns, _ = plane.shape
    blocks = DCT.T @ plane[..., UNZIGZAG].reshape(rows, columns, 8, 8) @ DCT
    return blocks.transpose(0, 2, 1, 3).reshape(8 * rows, 8 * columns) + 128
