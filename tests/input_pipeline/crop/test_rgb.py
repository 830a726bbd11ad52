"""RGB crops made straight from coefficients, and the choice of filter."""

import dataclasses
import json

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from input_pipeline import read_batch
from input_pipeline.batches import make_batch
from input_pipeline.crop.resize import read_resized
from input_pipeline.preprocessing import Augmentation, Preprocessing
from tests.pictures import encode, mean_errors, picture, upright

both_routes = pytest.mark.parametrize("route", ["coefficients", "pixels"])
both_filters = pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])


def pillows(data, batch, row, size, interpolation):
    resampling = Image.Resampling[interpolation.upper()]
    crop = upright(data).resize(size[::-1], resampling, box=tuple(batch["box"][row]))
    return np.asarray(ImageOps.mirror(crop) if batch["flip"][row] else crop, int)


def errors(files, size, interpolation="bilinear", **options):
    """Each image's distance from Pillow's resize of the same box, pixel by pixel."""
    batch = read_batch(files, output="rgb", crop_size=size, interpolation=interpolation, **options)
    return [
        np.abs(batch["image"][row] - pillows(data, batch, row, size, interpolation))
        for row, data in enumerate(files)
    ]


@both_filters
def test_imagenet_originals_are_within_a_level_of_pillow(interpolation, shared_data):
    files = [path.read_bytes() for path in sorted(shared_data.glob("imagenet/val/*/*"))[::4]]
    means = [error.mean() for error in errors(files, (224, 224), interpolation)]
    assert np.mean(means) < 0.5 and max(means) < 1.5


@both_routes
@both_filters
def test_every_orientation_sampling_and_scale_matches_pillow(route, interpolation):
    image = picture(203, 317)
    files = [encode(image, orientation=n + 1, subsampling=n % 3, quality=95) for n in range(8)]
    files += [encode(image.convert("L")), encode(image, progressive=True, quality=95)]
    files += [simplejpeg.encode_jpeg(np.asarray(image), 95, "RGB", s) for s in ("440", "411")]
    options = {"train": True, "augmentation": Augmentation(min_area=0.3), "route": route}
    for seed, size in enumerate([(64, 96), (33, 71), (250, 31), (300, 300)]):
        *usual, quartered = errors(files, size, interpolation, seed=seed, **options)
        for error in usual:
            assert error.mean() < 0.6 and error.max() <= (2 if route == "pixels" else 5)
        assert quartered.mean() < 2.5  # libjpeg repeats 4:1:1 chroma, where we interpolate.


@both_routes
def test_bicubic_coefficients_are_those_of_pillows_bicubic(route):
    data = encode(picture(150, 200, noise=25), quality=95, subsampling=0)
    batch = read_batch([data], resize_size=128, crop_size=96, interpolation="bicubic", route=route)
    bicubic, bilinear = (
        mean_errors(batch, 0, pillows(data, batch, 0, (96, 96), name))
        for name in ("bicubic", "bilinear")
    )
    assert max(bicubic) < 0.6 and bilinear[0] > 2


def test_prepare_resizes_with_the_chosen_filter():
    data = encode(picture(150, 200, noise=25))
    resized = read_resized(data, "photo", Preprocessing(resize_size=90, interpolation="bicubic"))
    wanted = np.asarray(upright(data).resize((120, 90), Image.Resampling.BICUBIC), int)
    assert np.abs(resized - wanted).max() <= 2


@both_filters
@pytest.mark.parametrize("shrink", [3.9, 4, 8, 12])
def test_leaving_out_high_bands_does_not_show(shrink, interpolation):
    image, side = picture(480, 480, noise=20), int(480 / shrink)
    files = [
        encode(image, quality=95),
        encode(image, quality=95, progressive=True),
        encode(image, quality=95, subsampling=0, restart_marker_blocks=7, orientation=6),
    ]
    for error in errors(files, (side, side), interpolation, boxes=[[0, 0, 480, 480]] * 3):
        assert error.mean() < 0.9
    batch = read_batch(files, output="rgb", resize_size=side, crop_size=side - 9)
    np.testing.assert_array_equal(batch["image"][0], batch["image"][1])


def test_rgb_settings_stored_before_this_route_keep_going_through_pixels():
    today = Preprocessing("rgb", 40, crop_size=(32, 32))
    stored = json.loads(json.dumps(dataclasses.asdict(today)))
    assert Preprocessing.from_dict(stored) == today and today.route == "coefficients"
    del stored["interpolation"]
    assert Preprocessing.from_dict(stored | {"output": "dct"}).route == "coefficients"
    files = [encode(picture(60, 80, noise=30))]
    released = make_batch(files, Preprocessing.from_dict(stored))["image"]
    through_pixels = make_batch(files, dataclasses.replace(today, route="pixels"))["image"]
    assert (released == through_pixels).all()
    assert (released != make_batch(files, today)["image"]).any()
