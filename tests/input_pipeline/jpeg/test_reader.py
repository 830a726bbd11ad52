import csv
import io

import jpeglib
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from input_pipeline import ImageError, read_coefficients
from tests.pictures import ZIGZAG_POSITION, encode, picture, samples, segments


def assert_equals_libjpeg(path):
    reference = jpeglib.read_dct(str(path))
    planes = [p for p in (reference.Y, reference.Cb, reference.Cr, reference.K) if p is not None]
    stored, scaled = read_coefficients(path, dequantize=False), read_coefficients(path)
    natural = read_coefficients(path, dequantize=False, order="natural")
    assert (stored.height, stored.width) == (reference.height, reference.width)
    assert len(stored.planes) == len(planes) == len(stored.tables)
    for component, plane in enumerate(planes):
        table = reference.qt[reference.quant_tbl_no[component]]
        assert stored.planes[component].dtype == np.int16
        assert np.array_equal(stored.planes[component][..., ZIGZAG_POSITION], plane), path
        assert np.array_equal(stored.tables[component][ZIGZAG_POSITION], table), path
        assert np.array_equal(scaled.planes[component][..., ZIGZAG_POSITION], plane * table), path
        assert np.array_equal(natural.planes[component], plane), path
        assert np.array_equal(natural.tables[component], table), path


def assert_same_planes(one, other):
    for first, second in zip(
        read_coefficients(one).planes, read_coefficients(other).planes, strict=True
    ):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("seed", range(60))
def test_generated_files_equal_libjpeg(seed, tmp_path):
    random = np.random.default_rng(seed)
    image = picture(*random.integers(1, 150, 2), seed, noise=random.choice([0, 6, 90]))
    path = tmp_path / "image.jpg"
    data = encode(
        image.convert(str(random.choice(["RGB", "RGB", "L", "CMYK"]))),
        quality=int(random.choice([5, 50, 90, 100])),
        subsampling=int(random.integers(3)),
        progressive=bool(seed % 2),
        optimize=bool(seed % 3),
        restart_marker_blocks=int(random.choice([0, 0, 1, 7])),
    )
    path.write_bytes(data)
    assert_equals_libjpeg(path)


def test_imagenet_originals_equal_libjpeg(shared_data):
    paths = sorted(shared_data.glob("imagenet/val/*/*"))
    assert len(paths) == 500
    for path in paths:
        assert_equals_libjpeg(path)


def test_format_samples_equal_libjpeg_or_are_refused_by_kind(shared_data):
    with (shared_data / "formats/index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    for row in rows:
        path = shared_data / "formats" / row["path"]
        if row["jpeglib_read_dct"] == "yes":
            assert_equals_libjpeg(path)
            continue
        described = f"{row['frame']} {row['bits']}-bit {row['features']}".lower()
        kinds = [kind for kind in ("arithmetic", "lossless", "12-bit", "dnl") if kind in described]
        kinds += {"jpeg-ls": ["lossless"], "png": ["not a jpeg"]}.get(row["frame"], [])
        with pytest.raises(ImageError) as raised:
            read_coefficients(path)
        assert any(kind in raised.value.cause.lower() for kind in kinds), raised.value


@pytest.mark.parametrize(
    ("subsampling", "factors"), [("420", (2, 2)), ("422", (2, 1)), ("440", (1, 2)), ("411", (4, 1))]
)
def test_block_grids_round_up(subsampling, factors):
    data = simplejpeg.encode_jpeg(np.asarray(picture(33, 65)), colorsubsampling=subsampling)
    jpeg = read_coefficients(data)
    assert jpeg.sampling == [factors, (1, 1), (1, 1)]
    chroma = (int(np.ceil(33 / factors[1] / 8)), int(np.ceil(65 / factors[0] / 8)), 64)
    assert [plane.shape for plane in jpeg.planes] == [(5, 9, 64), chroma, chroma]


def test_inverting_the_coefficients_gives_the_decoded_picture():
    data = encode(picture(40, 56).convert("L"), quality=80)
    decoded = simplejpeg.decode_jpeg(data, "GRAY")[..., 0]
    assert np.abs(samples(read_coefficients(data).planes[0]) - decoded).max() < 1


def test_a_progressive_file_equals_its_baseline_twin():
    image = picture(70, 90)
    assert_same_planes(encode(image), encode(image, progressive=True))


def test_16_bit_quantisation_tables(tmp_path):
    (path := tmp_path / "wide.jpg").write_bytes(
        encode(picture(32, 32, noise=90), qtables=[[300] * 64])
    )
    assert read_coefficients(path).tables.max() == 300
    assert_equals_libjpeg(path)


def test_missing_huffman_tables_are_the_standard_ones():
    clean = frame = encode(picture(48, 48, noise=40), quality=95)
    for start, end in reversed(segments(clean, 0xC4)):
        frame = frame[:start] + frame[end:]
    assert len(frame) < len(clean) - 400
    read_coefficients(encode(picture(48, 48), optimize=True))  # Must not linger in the decoder.
    assert_same_planes(frame, clean)


def test_an_embedded_thumbnail_is_not_taken_for_the_picture():
    clean, thumbnail = encode(picture(48, 64)), b"JFXX\0\x10" + encode(picture(8, 8, seed=1))
    segment = b"\xff\xe0" + (len(thumbnail) + 2).to_bytes(2) + thumbnail
    assert_same_planes(clean[:2] + segment + clean[2:], clean)


@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize(("written", "read"), [(6, 6), (3, 3), (0, 1), (9, 1)])
def test_orientation_is_reported_but_not_applied(byte_order, written, read):
    exif = Image.Exif()
    exif.endian, exif[0x0112], exif[0x010F] = byte_order, written, "camera"
    jpeg = read_coefficients(encode(picture(16, 40), exif=exif))
    assert (jpeg.orientation, jpeg.height, jpeg.width, jpeg.planes[0].shape) == (
        read,
        16,
        40,
        (2, 5, 64),
    )


def test_an_open_file_is_read_and_an_unknown_order_is_named():
    data = encode(picture(16, 16))
    assert_same_planes(io.BytesIO(data), data)
    with pytest.raises(ValueError, match="natural"):
        read_coefficients(data, order="rows")


def test_results_do_not_share_memory_with_later_reads():
    first = read_coefficients(encode(picture(16, 16), quality=30))
    plane, tables = first.planes[0].copy(), first.tables.copy()
    read_coefficients(encode(picture(16, 16, seed=1), quality=95))
    assert np.array_equal(first.planes[0], plane) and np.array_equal(first.tables, tables)
