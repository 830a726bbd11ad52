import dataclasses

import numpy as np
import pytest

from input_pipeline import DataError, ImageError, compress_blocks
from input_pipeline.localized.matrices import sparse_random_matrix
from input_pipeline.localized.stored import crop_stored, is_stored, pack_copies
from input_pipeline.preprocessing import Augmentation, Compression, Preprocessing

LAST = np.nextafter(1, 0)


def settings(method="percentiles", m=7, n=2, copies=2, flip=True):
    compression = Compression(method, m, n, copies)
    return Preprocessing(
        "rgb", crop_size=(3 * m, 4 * m), compression=compression, augmentation=Augmentation(flip)
    )


def record_of(preprocessing, images=None, augmented=True):
    compression = preprocessing.compression
    m, n = compression.m, compression.n
    if images is None:
        images = np.random.default_rng(0).integers(0, 256, (2, 5 * m, 7 * m, 3), np.uint8)
    copies = compress_blocks(images, compression.method, m, n)
    return pack_copies(copies, compression, augmented=augmented), images


def crop(record, preprocessing, draws):
    out = np.empty(*preprocessing.layout()["image"])
    crop_stored(record, "a.png", preprocessing, draws and np.array(draws), out)
    return out


@pytest.mark.parametrize("method", ["percentiles", "rmm", "ms", "downgrade", "pca"])
@pytest.mark.parametrize(("x", "left"), [(0, 0), (0.3, 1), (LAST, 3)])
@pytest.mark.parametrize(("y", "top", "copy"), [(0, 0, 0), (LAST, 2, 1)])
def test_a_stored_crop_is_exactly_the_compressed_crop(method, x, left, y, top, copy):
    preprocessing = settings(method, n=4)
    record, images = record_of(preprocessing)
    pixels = images[copy, 7 * top : 7 * (top + 3), 7 * left : 7 * (left + 4)]
    got = crop(record, preprocessing, (x, y, 0.9, copy * LAST))
    np.testing.assert_array_equal(got, compress_blocks(pixels, method, 7, 4))
    assert is_stored(record)


def test_sums_take_two_bytes_until_they_outgrow_them():
    for m, fits in ((7, True), (64, False)):
        preprocessing = settings("ms", m, 4)
        signs = np.sign(np.kron(*[sparse_random_matrix(4, m, 0)] * 2)[0]).reshape(m, m)
        images = np.tile(np.uint8(255 * (signs > 0))[None, :, :, None], (2, 3, 4, 3))
        record, _ = record_of(preprocessing, images)
        expected = compress_blocks(images[0], "ms", m, 4)
        assert len(record) == 56 + 2 * expected.size * (2 if fits else 4)
        np.testing.assert_array_equal(crop(record, preprocessing, (0, 0, 1, 0)), expected)


@pytest.mark.parametrize("method", ["percentiles", "rmm"])
def test_a_flip_reverses_the_blocks_but_not_their_insides(method):
    preprocessing = settings(method)
    record, _ = record_of(preprocessing)
    plain, flipped = (crop(record, preprocessing, (0.5, 0.5, flip, 0)) for flip in (0.5, 0.49))
    np.testing.assert_array_equal(flipped, plain[:, [6, 7, 4, 5, 2, 3, 0, 1]])
    np.testing.assert_array_equal(
        crop(record, settings(method, flip=False), (0.5, 0.5, 0, 0)), plain
    )


def test_a_config_with_fewer_copies_uses_the_first():
    record, _ = record_of(settings())
    first = crop(record, settings(), (0, 0, 1, 0))
    np.testing.assert_array_equal(crop(record, settings(copies=1), (0, 0, 1, LAST)), first)


def test_wrong_uses_are_refused():
    record, _ = record_of(settings())
    with pytest.raises(DataError, match="only augmented copies"):
        crop(record, settings(), None)
    with pytest.raises(DataError, match="other compression settings"):
        crop(record, settings("downgrade"), (0, 0, 0, 0))
    with pytest.raises(DataError, match="smaller crop_size"):
        crop(record, dataclasses.replace(settings(), crop_size=(70, 70)), (0, 0, 0, 0))
    for length in (20, len(record) - 1):
        with pytest.raises(ImageError, match="damaged"):
            crop(record[:length], settings(), (0, 0, 0, 0))
    assert not is_stored(b"\xff\xd8\xff\xe0" + record)
