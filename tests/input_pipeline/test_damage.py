import io
import os
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from input_pipeline import ImageError, read_batch, read_coefficients
from input_pipeline.crop.pixels import image_size
from input_pipeline.support.limits import MAX_FILE_BYTES, MAX_SCANS
from tests.pictures import assert_shows, encode, picture, segments, upright, with_size

IMAGE = picture(96, 128, noise=20)
KINDS = {
    "baseline": encode(IMAGE),
    "progressive": encode(IMAGE, progressive=True),
    "restarts": encode(IMAGE, restart_marker_rows=1),
    "cmyk": encode(IMAGE.convert("CMYK")),
}
READERS = {
    "coefficients": lambda file: read_batch([file], resize_size=64, crop_size=32)["y"],
    "pixels": lambda file: read_batch([file], resize_size=64, crop_size=32, route="pixels")["y"],
    "rgb": lambda file: read_batch([file], resize_size=64, crop_size=32, output="rgb")["image"],
    "planes": lambda file: read_coefficients(file).planes[0],
}
every_kind = pytest.mark.parametrize("clean", KINDS.values(), ids=KINDS)
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@every_kind
@every_reader
def test_a_file_cut_anywhere_is_called_truncated(clean, read):
    before_last_scan = clean.rindex(b"\xff\xda")
    for length in [*range(3, len(clean) - 3, 53), before_last_scan, len(clean) - 4]:
        with pytest.raises(ImageError, match="truncated"):
            read(clean[:length])


@every_kind
@every_reader
def test_a_cut_file_is_refused_even_with_an_end_marker_or_zeros_after_it(clean, read):
    cut = clean[: len(clean) - 300]
    with pytest.raises(ImageError, match="corrupt"):
        read(cut + b"\xff\xd9")
    with pytest.raises(ImageError, match="truncated"):
        read(cut + bytes(5000))


@every_kind
@every_reader
def test_a_file_with_a_piece_missing_is_refused(clean, read):
    middle = len(clean) * 3 // 4
    with pytest.raises(ImageError, match="corrupt"):
        read(clean[:middle] + clean[middle + 400 :])


@every_reader
def test_a_lost_sector_is_noticed_wherever_it_lies(read):
    clean = encode(picture(200, 200, noise=30), quality=95, subsampling=0)
    for start in range(1024, len(clean) - 4200, 1024):
        for end in (start + 4096, len(clean) - 2):
            with pytest.raises(ImageError, match="corrupt"):
                read(clean[:start] + bytes(end - start) + clean[end:])


@every_kind
@every_reader
def test_flaws_that_viewers_pass_over_change_nothing(clean, read):
    scan = segments(clean, 0xDA)[0][0]
    flawed = [
        clean[:-2],
        clean[:-1],
        clean + b"trailing \xff\xd8\xff data",
        clean[:scan] + b"stray\0bytes" + clean[scan:],
        clean[:scan] + b"\xff" * 5 + clean[scan:],
        clean[:-2] + b"\xff" * 5 + clean[-2:],
        clean[:-2] + bytes(40) + clean[-2:],
        clean[:-2] + b"stray bytes" + clean[-2:],
        clean.replace(b"\xff\xd1", b"\xff\xff\xff\xd1"),
    ]
    for data in flawed:
        np.testing.assert_array_equal(read(data), read(clean))


def test_both_routes_refuse_the_same_damaged_files():
    random, files = np.random.default_rng(0), []
    for clean in [*KINDS.values(), encode(IMAGE.convert("L"))]:
        for at in random.integers(2, 700, 150):
            files.append(clean[:at] + random.bytes(1) + clean[at + 1 :])
    options = {"resize_size": 16, "crop_size": 16, "on_error": "mask"}
    masks = [
        read_batch(files, route=route, **options)["mask"] for route in ("coefficients", "pixels")
    ]
    assert 0.3 < masks[0].mean() < 0.9
    np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_segment_that_libjpeg_refuses_is_passed_over_on_the_pixel_route_too(mode):
    clean = encode(picture(97, 129).convert(mode))
    flawed = clean[:20] + b"\xff\x55\0\4??" + clean[20:]  # A reserved marker.
    with pytest.raises(OSError):
        Image.open(io.BytesIO(flawed)).load()
    assert_shows(read_batch([flawed], route="pixels"), 0, upright(clean))


@every_reader
def test_errors_name_the_file_and_the_cause(read, tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "folder.jpg").mkdir()
    os.mkfifo(tmp_path / "pipe.jpg")
    with (tmp_path / "huge.jpg").open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    causes = {
        "empty": "empty",
        "page": "not a",
        "folder": "directory",
        "absent": "No such",
        "pipe": "empty",
        "huge": "limit",
    }
    for name, cause in causes.items():
        with pytest.raises(ImageError) as raised:
            read(tmp_path / f"{name}.jpg")
        assert raised.value.file == str(tmp_path / f"{name}.jpg") and cause in raised.value.cause
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "PPM", "GIF", "TIFF"])
def test_other_formats_are_refused_when_cut(format):
    data = encode(IMAGE, format)
    with pytest.raises(ImageError):
        read_batch([data[: len(data) // 2]])


def test_masking_keeps_rows_aligned():
    good, other = KINDS["baseline"], encode(picture(50, 50, seed=1))
    batch = read_batch([good, good[:900], other, b""], on_error="mask")
    assert batch["mask"].tolist() == [True, False, True, False]
    assert [error and error.file for error in batch["errors"]] == [
        None,
        "<bytes of image 1>",
        None,
        "<bytes of image 3>",
    ]
    np.testing.assert_array_equal(batch["y"][[0, 2]], read_batch([good, other])["y"])
    assert not batch["y"][[1, 3]].any() and not batch["box"][[1, 3]].any()


@every_reader
def test_headers_past_the_limits_are_refused(read):
    with pytest.raises(ImageError, match=r"limit of .* pixels"):
        read(with_size(KINDS["baseline"], 65000, 65000))
    with pytest.raises(ImageError, match="truncated"):  # Within the limit, but with no such data.
        read(with_size(KINDS["progressive"], 17000, 17000))
    last_scan = KINDS["progressive"][KINDS["progressive"].rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="progressive scans"):
        read(KINDS["progressive"][:-2] + last_scan * MAX_SCANS + b"\xff\xd9")


@pytest.mark.parametrize("size", [(20000, 20000), (100000, 100000), (1, 70000)])
def test_png_headers_past_the_limits_are_refused(size):
    data = encode(IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(ImageError, match="over the limit"):
        read_batch([data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "GIF"])
def test_the_calling_programs_limit_on_pillow_is_neither_used_nor_changed(kind, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 12  # Pillow's default.
    data = encode(IMAGE, kind)
    expected = read_batch([data])["y"]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert (read_batch([data])["y"] == expected).all()
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_within_the_limit():
    data = encode(Image.new("1", (16320, 12240)), "TIFF", compression="packbits")
    assert image_size(data, "scan.tif") == (12240, 16320)


def test_a_cut_file_is_refused_though_the_calling_program_lets_pillow_pad_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ImageError, match="truncated"):
        read_batch([encode(IMAGE, "PNG")[:9000]])


def test_postscript_is_not_opened():
    with pytest.raises(ImageError, match="not an image in a known format"):
        read_batch([encode(IMAGE, "EPS")])
