import io

import numpy as np
import pytest
from PIL import Image

from dct_flax import demo
from dct_flax.config import config_names, load_config, preprocessing_from_config
from dct_flax.datasets import open_for_config
from dct_flax.models.variants import variant_from_config


@pytest.mark.parametrize("photo", range(len(demo.PHOTOS)))
def test_the_splits_share_no_pixel(photo):
    covered = np.zeros((2, demo.PHOTO_SIDE, demo.PHOTO_SIDE), bool)
    for mask, split in zip(covered, ("train", "validation"), strict=True):
        for left, top, right, bottom in demo.tile_boxes(split, photo):
            assert mask[top:bottom, left:right].shape == (demo.TILE_SIDE, demo.TILE_SIDE)
            mask[top:bottom, left:right] = True
    assert covered.any(axis=(1, 2)).all()
    assert not covered.all(axis=0).any()


def test_the_tiles_open_as_a_balanced_data_set():
    dataset = open_for_config(None, load_config(None))
    assert dataset.class_names == tuple(demo.PHOTOS)
    assert np.bincount(dataset.split("validation").labels).tolist() == [30] * 10


def test_the_photos_are_jpegs_large_enough_for_a_full_crop():
    images = [Image.open(io.BytesIO(data)) for data in demo.demo_jpegs()]
    assert {image.format for image in images} == {"JPEG"}
    assert min(min(image.size) for image in images) >= 256


@pytest.mark.parametrize("name", config_names())
def test_the_recipe_suits_every_config(name):
    config = demo.demo_config(load_config(name), {})
    preprocessing = preprocessing_from_config(config)
    variant_from_config(config).check_input(preprocessing)
    assert preprocessing.compression or preprocessing.crop_size == (64, 64)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"batch_size": "4", "num_epochs": "1"}, {"batch_size": 4, "num_steps": None}),
        ({"crop_size": "224"}, {"crop_size": 224, "resize_size": 252}),
        ({"resize_size": "36"}, {"crop_size": 32, "resize_size": 36}),
        ({"crop_size": "16", "resize_size": "40"}, {"crop_size": 16, "resize_size": 40}),
    ],
)
def test_the_users_overrides_win(overrides, expected):
    config = demo.demo_config(load_config(None), overrides)
    assert {key: config[key] for key in expected} == expected
