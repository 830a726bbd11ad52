import io
import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from input_pipeline import read_batch
from input_pipeline.errors import UserError
from input_pipeline.support.in_memory import is_one_image
from tests.pictures import encode, picture

IMAGE = picture(40, 56)


def read(images, **options):
    return read_batch(images, resize_size=32, crop_size=32, route="pixels", **options)["y"]


def test_open_files_give_what_their_paths_give(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encode(IMAGE))
    just_written = io.BytesIO()
    just_written.write(path.read_bytes())
    out, into = os.pipe()
    os.write(into, path.read_bytes())
    os.close(into)
    with path.open("rb") as file, os.fdopen(out, "rb") as pipe:
        rows = read([file, file, just_written, pipe], threads=4)
    np.testing.assert_array_equal(rows, read([path] * 4))


@pytest.mark.parametrize("orientation", [None, 6])
@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("TIFF", "RGB"), *(("PNG", m) for m in ("1", "P", "LA"))],
)
def test_a_pillow_image_gives_what_its_file_gives(format, mode, orientation):
    data = encode(IMAGE.convert(mode), format, orientation)
    opened, upright = (Image.open(io.BytesIO(data)) for _ in range(2))
    rows = read([opened, opened, ImageOps.exif_transpose(upright)])
    assert np.abs(rows - read([data])).max() <= 1


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_an_array_gives_what_a_png_of_it_gives(mode):
    array = np.asarray(IMAGE.convert(mode))[:, ::-1]
    wanted = read([encode(Image.fromarray(array), "PNG")] * 2)
    np.testing.assert_array_equal(read([array, np.atleast_3d(array)]), wanted)
    np.testing.assert_array_equal(read(np.stack([np.atleast_3d(array)] * 2)), wanted)


def test_an_image_is_taken_before_its_owner_closes_or_reuses_it():
    frame = np.zeros((32, 32), np.uint8)

    def images():
        for gray in (128, 138):
            frame[...] = gray
            yield frame
        with io.BytesIO(encode(Image.new("L", (32, 32), 148), "PNG")) as file:
            yield file

    assert read(images())[:, 0, 0, 0].tolist() == [0, 80, 160]


def test_unreadable_ones_are_masked_by_name(tmp_path):
    (path := tmp_path / "cut.png").write_bytes(encode(IMAGE, "PNG")[:900])
    (closed := io.BytesIO()).close()
    with Image.open(path) as cut, path.open("rb") as file:
        images = [cut, file, closed, np.zeros((0, 5), np.uint8), IMAGE]
        *errors, none = read_batch(images, on_error="mask")["errors"]
    assert [error.file for error in errors] == [str(path), str(path), "<image 2>", "<image 3>"]
    assert "truncated" in errors[0].cause and "closed" in errors[2].cause and none is None


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([np.zeros((9, 9, 3))], "uint8.* float64"),
        ([np.zeros((3, 9, 9), np.uint8)], r"shaped \[3, 9, 9\]"),
        ([io.StringIO()], "mode 'rb'"),
        (io.BytesIO(), "put it in a list"),
        (np.zeros((9, 9, 3), np.uint8), "put it in a list"),
    ],
)
def test_what_is_no_image_is_refused_with_the_remedy(images, message):
    with pytest.raises(UserError, match=message):
        read_batch(images, on_error="mask")


def test_one_image_is_told_from_several():
    array = np.asarray(IMAGE)
    assert all(map(is_one_image, ["a.jpg", b"", io.BytesIO(), IMAGE, array, array[..., 0]]))
    assert not any(map(is_one_image, [[IMAGE], array[None], np.array(["a.jpg"]), iter([])]))
