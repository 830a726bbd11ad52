import dataclasses

import numpy as np
import pytest
from PIL import Image

from input_pipeline import read_batch
from input_pipeline.batches import make_batch
from input_pipeline.preprocessing import Preprocessing
from tests.pictures import encode

BLACK, NAVY, WHITE, CREAM = (0, 0, 0), (0, 0, 128), (255, 255, 255), (255, 250, 220)


def drawing(first, second, hidden=BLACK):
    """Three bands: two inks, and then nothing."""
    pixels = np.array([(*first, 255), (*second, 255), (*hidden, 0)], np.uint8)
    return Image.fromarray(pixels.repeat(16, 0)[None].repeat(48, 0))


def bands(image):
    batch = read_batch([image], resize_size=48, crop_size=48, output="rgb")
    return batch["image"][0, 24, 8::16]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF", "TGA", "QOI", "ICO", None])
@pytest.mark.parametrize(
    ("inks", "paper"), [((BLACK, NAVY), WHITE), ((WHITE, NAVY), WHITE), ((WHITE, CREAM), BLACK)]
)
def test_a_drawing_is_laid_on_paper_that_shows_it(inks, paper, format):
    image = drawing(*inks, hidden=inks[0])
    given = encode(image, format, lossless=True) if format else np.asarray(image)
    np.testing.assert_allclose(bands(given), [*inks, paper], atol=1)


@pytest.mark.parametrize(("mode", "key"), [("RGB", (9, 9, 9)), ("L", 9), ("I;16", 9 * 257)])
def test_a_transparent_colour_counts_as_alpha(mode, key):
    gray = drawing(BLACK, (99, 99, 99), hidden=(9, 9, 9)).convert("L")
    wide = Image.fromarray(np.asarray(gray) * np.uint16(257))
    image = wide if mode == "I;16" else gray.convert(mode)
    np.testing.assert_allclose(bands(encode(image, "PNG", transparency=key))[:, 0], [0, 99, 255])


@pytest.mark.parametrize(("alpha", "shown"), [(0, NAVY), (51, (204, 204, 230)), (255, NAVY)])
def test_even_alpha_blends_unless_it_would_hide_everything(alpha, shown):
    np.testing.assert_allclose(bands(Image.new("RGBA", (48, 48), (*NAVY, alpha)))[0], shown, atol=1)


def test_settings_stored_by_the_first_release_keep_its_pixels():
    fields = dataclasses.asdict(Preprocessing("rgb", 48, crop_size=(48, 48)))
    del fields["sample_bits"], fields["legacy_pixels"]
    twelve_bits = Image.fromarray(np.full((48, 48), 4095, np.uint16))
    files = [
        encode(image, "PNG") for image in (drawing(BLACK, NAVY), drawing(BLACK, BLACK), twelve_bits)
    ]
    shown = make_batch(files, Preprocessing.from_dict(fields))["image"][:, 24, 8::16]
    wanted = [[BLACK, NAVY, BLACK], [BLACK, BLACK, WHITE], [(15, 15, 15)] * 3]
    np.testing.assert_allclose(shown, wanted, atol=1)
