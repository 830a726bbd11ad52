import numpy as np
import pytest
from PIL import Image

from input_pipeline.shards import writer


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "MIN_EXAMPLES_PER_SHARD", 4)


@pytest.fixture
def photos(tmp_path):
    """Smooth pictures in class folders: 14 to train on, 6 to validate and 2 to test."""
    random = np.random.default_rng(0)
    for split, count in (("train", 7), ("val", 3), ("test", 1)):
        for label in ("cat", "Bär"):
            (folder := tmp_path / "photos" / split / label).mkdir(parents=True)
            for number in range(count):
                seeds = Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8))
                seeds.resize((96, 72), Image.Resampling.BICUBIC).save(folder / f"{number} é.png")
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "shards"
