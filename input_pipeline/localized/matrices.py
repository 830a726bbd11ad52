"""The fixed random matrices of RMM, MS and AlexNet's sketched layers."""

import numpy as np

# A die with these faces gives each sign with probability gamma / 2, for the paper's gamma of 1/3.
_FACES = np.array([-1, 0, 0, 0, 0, 1], np.int8)
DENSITY = np.count_nonzero(_FACES) / len(_FACES)


def sparse_random_signs(rows: int, columns: int, seed: int) -> np.ndarray:
    """Returns an int8 matrix of full rank whose entries are -1, 0 and 1."""
    # NumPy promises that PCG64's raw stream never changes, but not that Generator's methods don't.
    bits = np.random.PCG64(seed)
    while True:
        signs = _FACES[bits.random_raw((rows, columns)) % np.uint64(len(_FACES))]
        if np.linalg.matrix_rank(signs) == min(rows, columns):
            return signs


def entry_size(columns: int) -> float:
    """Returns the size of a nonzero entry, which gives each row an expected length of one."""
    return (DENSITY * columns) ** -0.5


def sparse_random_matrix(rows: int, columns: int, seed: int) -> np.ndarray:
    """Returns a float32 matrix of full rank, the same for a seed on every machine."""
    return (sparse_random_signs(rows, columns, seed) * entry_size(columns)).astype(np.float32)
