"""Crops of the stored integers, against jpeglib."""

import jpeglib
import numpy as np
import pytest
import simplejpeg

from input_pipeline import ImageError, read_batch
from input_pipeline.errors import UserError
from input_pipeline.preprocessing import SUBSAMPLINGS, Augmentation
from tests.pictures import ZIGZAG_POSITION, encode, picture

IMAGE = picture(101, 150, noise=20)


def assert_equals_jpeglib(batch, row, path, factors):
    reference = jpeglib.read_dct(str(path))
    left, top, right, bottom = batch["box"][row].astype(int)
    assert right <= reference.width and bottom <= reference.height and not batch["flip"][row]
    ours = [batch["y"][row], *np.split(batch["cbcr"][row], 2, axis=-1)]
    for component, plane in enumerate((reference.Y, reference.Cb, reference.Cr)):
        if plane is None:
            assert not ours[component].any()
            continue
        down, across = 8 * np.array(factors if component else (1, 1))
        assert top % down == left % across == 0
        wanted = plane[top // down : -(-bottom // down), left // across : -(-right // across)]
        np.testing.assert_array_equal(ours[component][..., ZIGZAG_POSITION], wanted)
        table = reference.qt[reference.quant_tbl_no[component]]
        np.testing.assert_array_equal(batch["tables"][row, component][ZIGZAG_POSITION], table)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_blocks_and_tables_equal_jpeglibs(subsampling, train, tmp_path):
    kinds = [{"quality": 40}, {"progressive": True}, {"restart_marker_blocks": 3, "orientation": 6}]
    files = [encode(IMAGE.convert("L"))] + [
        encode(IMAGE, subsampling=subsampling, **kind) for kind in kinds
    ]
    paths = [tmp_path / f"{index}.jpg" for index in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    batch = read_batch(paths, train, seed=0, crop_size=(40, 64), aligned=True)
    assert batch["orientation"].tolist() == [1, 1, 1, 6]
    for row, path in enumerate(paths):
        assert_equals_jpeglib(batch, row, path, SUBSAMPLINGS[subsampling])


def test_imagenet_originals_equal_jpeglibs(shared_data):
    paths, read = sorted(shared_data.glob("imagenet/val/*/*"))[::4], set()
    for subsampling, factors in SUBSAMPLINGS.items():
        options = {"subsampling": subsampling, "crop_size": 48, "on_error": "mask"}
        batch = read_batch(paths, train=True, seed=0, aligned=True, **options)
        for row in np.flatnonzero(batch["mask"]):
            assert_equals_jpeglib(batch, row, paths[row], factors)
            read.add(row)
    assert len(read) == len(paths)


def test_crops_are_central_or_cover_the_grid_or_are_the_callers():
    data = encode(IMAGE)
    central = read_batch([data], crop_size=64, aligned=True)
    assert central["box"].tolist() == [[48, 16, 112, 80]]
    boxes = read_batch([data] * 200, train=True, seed=0, crop_size=64, aligned=True)["box"]
    assert set(boxes[:, 0]) == set(range(0, 81, 16)) and set(boxes[:, 1]) == {0, 16, 32}
    chosen = read_batch([data], crop_size=32, boxes=[[64, 32, 96, 64]], bands=[0, 9], aligned=True)
    np.testing.assert_array_equal(chosen["y"], central["y"][:, 2:6, 2:6, [0, 9]])
    np.testing.assert_array_equal(chosen["tables"], central["tables"][..., [0, 9]])
    for box in ([8, 0, 40, 32], [0, 0, 48, 32], [128, 0, 160, 32], [0, np.nan, 32, 32]):
        with pytest.raises(ImageError, match="16x16 grid"):
            read_batch([data], crop_size=32, boxes=[box], aligned=True)


def test_files_that_would_need_resampling_are_refused_by_cause():
    causes = {
        'subsampling="4:4:4"': encode(IMAGE, subsampling=0),
        "use read_coefficients": simplejpeg.encode_jpeg(np.asarray(IMAGE), colorsubsampling="411"),
        "neither gray nor YCbCr": encode(IMAGE.convert("CMYK")),
        "smaller than": encode(picture(63, 200)),
        "not a JPEG": encode(IMAGE, "PNG"),
        "truncated": encode(IMAGE)[:-200],
    }
    batch = read_batch(
        [encode(IMAGE), *causes.values()], crop_size=64, aligned=True, on_error="mask"
    )
    assert batch["mask"][0] and not batch["y"][1:].any() and not batch["tables"][1:].any()
    for cause, error in zip(causes, batch["errors"][1:], strict=True):
        assert cause in error.cause


@pytest.mark.parametrize(
    "option",
    [
        {"output": "rgb"},
        {"route": "pixels"},
        {"resize_size": 128},
        {"jpeg_quality": 80},
        {"crop_size": 60},
        {"augmentation": Augmentation(brightness=0.2)},
    ],
)
def test_settings_that_would_change_the_integers_are_refused(option):
    with pytest.raises(UserError, match=next(iter(option))):
        read_batch([encode(IMAGE)], aligned=True, **{"crop_size": 64} | option)
