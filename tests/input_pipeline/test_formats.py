import csv
import io
import tracemalloc

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from input_pipeline import ImageError, read_batch
from input_pipeline.crop.pixels import image_size
from input_pipeline.jpeg import workspace
from tests.pictures import assert_shows, encode, picture, samples, upright

both_routes = pytest.mark.parametrize("route", ["coefficients", "pixels"])
IMAGE = picture(97, 129)


@both_routes
@pytest.mark.filterwarnings("ignore:Palette images")
def test_format_samples_look_like_pillows_picture_or_are_refused(route, shared_data):
    with (shared_data / "formats/index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    paths = [shared_data / "formats" / row["path"] for row in rows]
    batch = read_batch(paths, route=route, on_error="mask")
    assert batch["mask"].tolist() == [row["pillow"] == "yes" for row in rows]
    for row in np.flatnonzero(batch["mask"]):
        image = upright(paths[row].read_bytes())
        # Pillow clips to RGB and upsamples chroma before it resizes. That shows in saturated
        # graphics, and most in the tiny test patterns, which are enlarged eightfold or more.
        limits = (1, 2) if route == "pixels" else (1.2, 2.4) if image.width > 32 else (5, 11)
        assert_shows(batch, row, image, (224, 224), *limits)


@both_routes
@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[(format, "RGB", {}) for format in ("WEBP", "BMP", "PPM", "GIF", "TIFF", "JPEG2000")],
    ],
)
def test_the_content_decides_the_format(format, mode, options, route, tmp_path):
    data = encode(IMAGE.convert(mode), format, **options)
    (path := tmp_path / "misnamed.JPEG").write_bytes(data)
    assert_shows(read_batch([path], route=route), 0, upright(data))


@both_routes
def test_gray_has_neutral_chroma(route):
    batch = read_batch([encode(IMAGE), encode(IMAGE.convert("L"))], route=route)
    assert batch["cbcr"][0].any() and not batch["cbcr"][1].any()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_is_scaled_not_clipped(format):
    gray = IMAGE.convert("L")
    data = encode(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257), format)
    assert_shows(read_batch([data]), 0, gray.convert("RGB"))


@pytest.mark.parametrize("mode", ["F", "I"])
def test_samples_of_no_agreed_range_are_refused(mode):
    with pytest.raises(ImageError, match="floating-point"):
        read_batch([encode(IMAGE.convert(mode), "TIFF")])


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_held_in_alpha_alone_stays_visible(ink, paper):
    drawing = Image.new("RGBA", (32, 32), (ink, ink, ink, 0))
    ImageDraw.Draw(drawing).rectangle((8, 8, 23, 23), fill=(ink, ink, ink, 255))
    image = read_batch([encode(drawing, "PNG")], resize_size=32, crop_size=32, output="rgb")[
        "image"
    ][0]
    assert (image[16, 16, 0], image[0, 0, 0]) == (ink, paper)


@both_routes
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGB"), ("WEBP", "RGB"), ("TIFF", "RGB")],
)
def test_every_orientation_comes_out_upright(format, mode, orientation, route):
    data = encode(IMAGE.convert(mode), format, orientation=orientation)
    wanted = upright(data)
    assert (
        image_size(data, "photo")
        == wanted.size[::-1]
        == ((97, 129) if orientation < 5 else (129, 97))
    )
    assert_shows(read_batch([data], train=True, seed=orientation, route=route), 0, wanted)


def with_xmp(format, xmp, **options):
    if format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    elif format == "TIFF":
        options["tiffinfo"] = {700: xmp.encode()}
        options["tiffinfo"] |= {274: options["orientation"]} if options.get("orientation") else {}
        options.pop("orientation", None)
    return encode(IMAGE, format, xmp=xmp.encode(), **options)


@both_routes
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "xmp", ['<a tiff:Orientation="6"/>', "<tiff:Orientation>6</tiff:Orientation>"]
)
@pytest.mark.parametrize(("exif", "applied"), [(None, 6), (1, 1), (3, 3)])
def test_xmp_gives_the_orientation_where_exif_does_not(exif, applied, xmp, format, route):
    files = with_xmp(format, xmp, orientation=exif), encode(IMAGE, format, applied)
    assert image_size(files[0], "") == image_size(files[1], "")
    np.testing.assert_array_equal(*read_batch(files, route=route)["y"])


def test_large_metadata_changes_nothing():
    xmp = f'<a tiff:Orientation="6"/>{" " * (3 << 20)}'
    files = with_xmp("PNG", xmp, icc_profile=bytes(3 << 20)), encode(IMAGE, "PNG", 6)
    np.testing.assert_array_equal(*read_batch(files)["y"])
    for format, mode in [("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("TIFF", "RGB")]:
        files = [encode(IMAGE.convert(mode), format, icc_profile=p) for p in (bytes(3 << 20), b"")]
        np.testing.assert_array_equal(*read_batch(files, route="pixels")["y"])


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_heic_photos_come_out_upright(orientation, monkeypatch):
    # imageio registers the plugin when an earlier test loads scikit-image's samples.
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    (exif := Image.Exif())[0x0112] = orientation
    file = io.BytesIO()
    pillow_heif.from_pillow(IMAGE).save(file, quality=-1, chroma=444, exif=exif.tobytes())
    wanted = upright(encode(IMAGE, "PNG", orientation))
    assert image_size(file.getvalue(), "") == wanted.size[::-1]
    assert_shows(read_batch([file]), 0, wanted)
    assert "HEIF" not in Image.OPEN
    with pytest.raises(ImageError):
        read_batch([file.getvalue()[:-2000]])


@both_routes
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 9), (1, 20000), (20000, 1), (2100, 2900)])
def test_extreme_sizes(size, format, route):
    data = encode(picture(*size), format, subsampling=0, compress_level=0)
    assert_shows(read_batch([data], route=route), 0, upright(data))


@both_routes
def test_memory_does_not_grow_with_large_photos_or_threads(route, monkeypatch):
    large = encode(Image.new("RGB", (3000, 3000), "teal"))
    monkeypatch.setattr(workspace, "LARGE_IMAGE_MEMORY", 1 << 20)
    workspace.memory_budget.reset()
    idle = [workspace.borrowed_workspace() for _ in range(6)]  # Made before the count starts.
    for work in idle:
        work.__exit__()

    def peak(count):
        tracemalloc.start()
        batch = read_batch(
            [large] * count, crop_size=32, resize_size=32, route=route, threads=count
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert np.abs(samples(batch["y"][-1]) - 90).max() < 2
        return most

    try:
        peak(1)
        assert peak(6) < 1.3 * peak(1)
    finally:
        monkeypatch.undo()
        workspace.memory_budget.reset()
