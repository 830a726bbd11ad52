import io

import numpy as np
import pytest
from PIL import Image

from input_pipeline.crop.size_chain import describe_sizes
from input_pipeline.localized.stored import pack_copies
from input_pipeline.preprocessing import Compression, Preprocessing


class Frames(list):
    def get(self, index):
        return self[index], 0

    def name(self, index):
        return str(index)


def jpeg(width, height):
    Image.new("L", (width, height)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "3840x2160 -> 455x256 -> 224x224"),
        (
            {"resize_mode": "square", "compression": Compression()},
            "3840x2160 -> 256x256 -> 64x64 (percentiles of 7x7 blocks to 2x2 in a 224x224 crop)",
        ),
        (
            {
                "resize_mode": "none",
                "crop_size": (2160, 3840),
                "compression": Compression("ms", 32),
            },
            "3840x2160 -> 240x134 (ms of 32x32 blocks to 2x2 in a 3840x2160 crop)",
        ),
        (
            {"resize_mode": "none", "compression": Compression("ms")},
            "3840x2160 -> 224x224 -> 64x64 (ms of 7x7 blocks to 2x2 in a 224x224 crop)",
        ),
    ],
)
def test_the_chain_of_a_4k_frame(fields, expected):
    frames = Frames([b"not an image", jpeg(3840, 2160)])
    assert describe_sizes(frames, Preprocessing("rgb", **fields)) == f"Sizes: {expected}"


def test_mixed_sizes_show_the_middle_one():
    frames = Frames([jpeg(900, 900), jpeg(40, 30), jpeg(512, 300)])
    expected = "Sizes: 512x300 -> 436x256 -> 224x224 (a typical image)"
    assert describe_sizes(frames, Preprocessing()) == expected


def test_stored_copies_start_from_the_resized_image():
    compression = Compression(copies=1)
    record = pack_copies(np.zeros((1, 74, 74, 3), np.uint8), compression, augmented=True)
    preprocessing = Preprocessing("rgb", resize_mode="square", compression=compression)
    assert describe_sizes(Frames([record]), preprocessing).startswith("Sizes: 256x256 -> 64x64 (")
