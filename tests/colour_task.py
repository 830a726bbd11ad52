"""A task that a narrow network learns in a few steps: images of three colours."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.pictures import encode

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
STEPS = 12
TINY = {
    "variant.width": 0.125,
    "variant.depth": 0.1,
    "variant.skip": 3,  # Two blocks, one strided, have every kind of layer and compile quickly.
    "dtype": "float32",  # So that tolerances hold on any hardware.
    "resize_size": 40,
    "crop_size": 32,
    "batch_size": 8,
    "num_steps": STEPS,
    "log_every_steps": 1,
    "checkpoint_every_steps": 6,
    "loader": "threads",
}


def tiny(**changes):
    return [f"--config.{key}={value}" for key, value in (TINY | changes).items()]


def write_images(folder, count, seed, colours=COLOURS):
    random = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            shade = random.normal(colour, 10).clip(0, 255).astype(int).tolist()
            Image.new("RGB", (48, 40), tuple(shade)).save(folder / name / f"{index}.jpg")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shade(seed):
    """A JPEG of a grayish colour, of which a network that has learned the task is unsure."""
    colour = np.random.default_rng(seed).integers(75, 115, 3).tolist()
    return encode(Image.new("RGB", (48, 40), tuple(colour)))
