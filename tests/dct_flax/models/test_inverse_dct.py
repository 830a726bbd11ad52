import numpy as np
import pytest

from dct_flax.models.inverse_dct import interpolate_chroma, to_pixels
from input_pipeline import read_batch
from input_pipeline.preprocessing import ALL_BANDS
from tests.pictures import encode, picture, pillow_crop, samples, upright


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_pixels_are_those_that_pillow_decodes_and_resizes(subsampling):
    data = encode(picture(150, 200), quality=100, subsampling=0)
    batch = read_batch([data], resize_size=96, crop_size=(56, 80), subsampling=subsampling)
    ours = np.asarray(to_pixels(batch["y"], batch["cbcr"], ALL_BANDS))[0]
    error = np.abs(ours - np.asarray(pillow_crop(upright(data), batch, 0, (56, 80))))
    assert error.mean() < (0.6 if subsampling == "4:4:4" else 1.5)


def test_pixels_are_clipped_like_a_decoders():
    y, cbcr = np.zeros((1, 1, 2, 64)), np.zeros((1, 1, 1, 128))
    y[0, 0, :, 0] = -2000, 2000
    assert np.unique(to_pixels(y, cbcr, ALL_BANDS)).tolist() == [0, 255]


def test_interpolated_chroma_samples_the_same_cosine_twice_as_finely():
    cbcr = np.zeros((1, 1, 1, 128))
    cbcr[..., 64 + 8] = 80  # Of Cr: two half-waves down and one across.
    planes = np.asarray(interpolate_chroma(cbcr, 2, 2, ALL_BANDS))[0]
    place = (np.arange(16) + 0.5) / 16
    expected = 128 + 80 / 4 * np.outer(np.cos(2 * np.pi * place), np.cos(np.pi * place))
    np.testing.assert_allclose(samples(planes[..., 64:]), expected, atol=1e-3)
    assert not planes[..., :64].any()


def test_fewer_bands_are_the_same_as_zeroing_the_others():
    bands = (0, 1, 2, 5, 9)
    kept = np.append(bands, np.add(bands, 64))
    cbcr = np.zeros((2, 2, 3, 128))
    cbcr[..., kept] = np.random.default_rng(0).normal(0, 50, (2, 2, 3, 10))
    whole = np.asarray(interpolate_chroma(cbcr, 3, 6, ALL_BANDS))
    few = interpolate_chroma(cbcr[..., kept], 3, 6, bands)
    np.testing.assert_allclose(few, whole[..., kept], atol=1e-3)
