import numpy as np
import pytest

from input_pipeline.localized.matrices import sparse_random_matrix, sparse_random_signs


def test_a_seed_always_gives_the_same_matrix():
    """Saved models depend on this draw."""
    assert sparse_random_signs(2, 7, 0).tolist() == [
        [0, 0, -1, -1, -1, 0, 0],
        [-1, 0, 0, 1, 1, 0, 0],
    ]
    assert not np.array_equal(sparse_random_signs(2, 7, 0), sparse_random_signs(2, 7, 1))


def test_entries_follow_the_sparse_distribution():
    matrix = sparse_random_matrix(100, 300, seed=3)
    values, counts = np.unique(matrix, return_counts=True)
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(values, [-0.1, 0, 0.1])
    np.testing.assert_allclose(counts / matrix.size, [1 / 6, 2 / 3, 1 / 6], atol=0.01)


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (2, 3), (4, 9), (13, 25)])
def test_every_draw_has_full_rank(rows, columns):
    for seed in range(50):
        assert np.linalg.matrix_rank(sparse_random_matrix(rows, columns, seed)) == rows
