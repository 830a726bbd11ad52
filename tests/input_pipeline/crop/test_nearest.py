import numpy as np
import pytest
from PIL import Image, ImageOps

from input_pipeline import ImageError, read_batch
from input_pipeline.preprocessing import Augmentation
from tests.pictures import encode, mean_errors, picture, upright

CLASS_IDS = np.random.default_rng(0).choice(np.uint8([0, 1, 7, 255]), (6, 8))
CLASS_IDS = CLASS_IDS.repeat(9, 0).repeat(9, 1)
AUGMENTATION = Augmentation(min_area=0.2, vertical_flip_probability=0.5)


def make_mask(kind):
    if kind == "16-bit":
        return Image.fromarray(CLASS_IDS.astype(np.uint16) * 200)
    mask = Image.fromarray(CLASS_IDS > 1 if kind == "1-bit" else CLASS_IDS)
    if "palette" in kind:
        mask.putpalette(np.random.default_rng(1).bytes(768))
    if "transparent" in kind:
        mask.info["transparency"] = 0
    return mask


def crop_with_pillow(image, batch, row, size):
    crop = image.resize(size, Image.Resampling.NEAREST, box=tuple(batch["box"][row]))
    crop = ImageOps.mirror(crop) if batch["flip"][row] else crop
    return np.asarray(ImageOps.flip(crop) if batch["vertical_flip"][row] else crop)


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("kind", ["gray", "palette", "transparent palette", "1-bit", "16-bit"])
def test_a_mask_keeps_its_stored_values_in_the_box_of_its_image(kind, is_file):
    # At this crop size no sample lies exactly between two pixels, where either would be correct.
    mask, images = make_mask(kind), [encode(picture(*CLASS_IDS.shape))] * 8
    batch = read_batch(images, True, 1, crop_size=(20, 32), augmentation=AUGMENTATION)
    actual = read_batch(
        [encode(mask, "PNG") if is_file else mask] * 8,
        crop_size=(20, 32),
        output="segmentation",
        boxes=batch["box"],
        flips=batch["flip"],
        vertical_flips=batch["vertical_flip"],
    )["segmentation"]
    reference = Image.fromarray(np.asarray(mask).astype(np.int32))
    for row in range(8):
        expected = crop_with_pillow(reference, batch, row, (32, 20))
        np.testing.assert_array_equal(actual[row, ..., 0], expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_nearest_matches_pillow_in_every_orientation(orientation):
    files = [encode(picture(37, 50, noise=40), "PNG", orientation)] * 6
    options = {"crop_size": (16, 32), "interpolation": "nearest", "augmentation": AUGMENTATION}
    batch = read_batch(files, True, 1, output="rgb", **options)
    coefficients = read_batch(files, True, 1, **options)
    for row in range(6):
        expected = crop_with_pillow(upright(files[0]), batch, row, (32, 16))
        np.testing.assert_array_equal(batch["image"][row], expected)
        assert max(mean_errors(coefficients, row, expected)) < 0.5


def test_colour_changes_and_cutout_leave_a_mask_unchanged():
    files, augmentation = [encode(make_mask("gray"), "PNG")], Augmentation(contrast=1, cutout=0.5)
    actual = read_batch(files, True, 0, output="segmentation", augmentation=augmentation)
    expected = read_batch(files, True, 0, output="segmentation")
    np.testing.assert_array_equal(actual["segmentation"], expected["segmentation"])


def test_a_colour_image_is_refused_as_a_mask():
    with pytest.raises(ImageError, match="stores colours"):
        read_batch([encode(picture(20, 20), "PNG")], output="segmentation")


@pytest.mark.parametrize("colour_count", [0, 2, 8])
def test_a_pillow_mask_keeps_indices_past_the_end_of_its_palette(colour_count):
    mask = Image.frombytes("P", CLASS_IDS.shape[::-1], CLASS_IDS.tobytes())
    if colour_count:
        mask.putpalette(bytes(range(3 * colour_count)))
    options = {"output": "segmentation", "resize_mode": "none", "crop_size": CLASS_IDS.shape}
    np.testing.assert_array_equal(
        read_batch([mask], **options)["segmentation"][0, ..., 0], CLASS_IDS
    )
