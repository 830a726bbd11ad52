"""What follows a whole scan is ignored, and what only looks like that is still damage."""

import numpy as np
import pytest
from PIL import Image

from input_pipeline import ImageError, read_batch, read_coefficients
from tests.input_pipeline.test_damage import KINDS, READERS, every_reader
from tests.pictures import encode, picture

RANDOM = np.random.default_rng(0)
VIDEO = b"\0\0\0\x18ftypmp42\0\0\0\0isommp42" + bytes(700) + RANDOM.bytes(60_000)
TRAILERS = [
    *(bytes([byte]) * count for byte in (0, 0x20, 0x55, 0xAA, 0xFF) for count in (5, 300, 70_000)),
    b"A caption, left by an editor. " * 40,
    RANDOM.bytes(3000),
    RANDOM.bytes(3000).replace(b"\xff", b"\xfe"),
    b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1700000000000SEFH" + bytes(20) + b"SEFT",
    b"\0\0\x30\x0a\x10\0\0\0MotionPhoto_Data" + VIDEO,
    encode(picture(16, 16, seed=1)),
]
PAGE = Image.new("RGB", (400, 400), "white")  # Its own Huffman codes write the margin as zeros.
PAGE.paste(picture(40, 400), (0, 360))
WHOLE = KINDS | {
    "page": encode(PAGE, optimize=True),
    "progressive page": encode(PAGE, progressive=True),
}


@every_reader
@pytest.mark.parametrize("clean", WHOLE.values(), ids=WHOLE)
def test_whatever_follows_a_whole_scan_is_ignored(clean, read):
    wanted = read(clean)
    for trailer in TRAILERS:
        for data in (clean[:-2] + trailer, clean[:-2] + trailer + clean[-2:], clean + trailer):
            np.testing.assert_array_equal(read(data), wanted)


def test_that_holds_wherever_in_its_byte_the_scan_ends():
    for seed in range(40):
        clean = encode(picture(24, 40, seed), optimize=seed % 2 == 0, progressive=seed % 5 == 0)
        wanted = read_coefficients(clean).planes[2]
        for trailer in (bytes(300), VIDEO, bytes(300) + b"\xff\xd9"):
            np.testing.assert_array_equal(read_coefficients(clean[:-2] + trailer).planes[2], wanted)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_piece_written_twice_is_not_taken_for_padding(optimize):
    clean = encode(picture(200, 200, noise=20), optimize=optimize)
    for start in range(700, len(clean) - 1000, 97):
        with pytest.raises(ImageError, match="corrupt"):
            read_coefficients(clean[: start + 600] + clean[start:])


@pytest.mark.parametrize("clean", WHOLE.values(), ids=WHOLE)
def test_a_download_that_stopped_is_refused_though_zeros_fill_the_file(clean):
    for length in range(clean.rindex(b"\xff\xda") + 20, len(clean) - 12, 7):
        with pytest.raises(ImageError, match="truncated"):
            read_coefficients(clean[:length] + bytes(20_000))


@pytest.mark.parametrize("clean", KINDS.values(), ids=KINDS)
def test_all_routes_accept_and_refuse_the_same_files(clean):
    random, verdicts = np.random.default_rng(1), set()
    for _ in range(150):
        data = bytearray(clean)
        data[random.integers(clean.index(b"\xff\xda") + 20, len(data))] ^= 1 << random.integers(8)
        causes = set()
        for read in READERS.values():
            try:
                read(bytes(data))
                causes.add(None)
            except ImageError as error:
                causes.add(error.cause)
        assert len(causes) == 1
        verdicts |= causes
    assert None in verdicts and len(verdicts) > 1


@pytest.mark.parametrize("route", ["coefficients", "pixels"])
@pytest.mark.parametrize(
    ("exif", "xmp", "wanted"),
    [
        (None, '<rdf:Description tiff:Orientation="6"/>', 6),
        (None, "<tiff:Orientation>3</tiff:Orientation>", 3),
        (0, "<rdf:Description tiff:Orientation = '5'/>", 5),
        (None, '<rdf:Description tiff:Orientation="9"/>', 1),
        (None, "<tiff:Orientation>", 1),
        (1, '<rdf:Description tiff:Orientation="6"/>', 1),
        (8, '<rdf:Description tiff:Orientation="3"/>', 8),
    ],
)
def test_exifs_orientation_counts_and_else_xmps(exif, xmp, wanted, route):
    image = picture(40, 56)
    data = encode(image, orientation=exif, xmp=xmp.encode())
    assert read_coefficients(data).orientation == wanted
    batch = read_batch([data, encode(image, orientation=wanted)], route=route)
    np.testing.assert_array_equal(batch["y"][0], batch["y"][1])
