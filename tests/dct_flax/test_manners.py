"""The library leaves the process as it found it. Only the command line sets it up."""

import json
import os
import subprocess
import sys

from tests.colour_task import ROOT, TINY

SCRIPT = """
import gc, json, logging, os, signal, sys
import jax, numba, orbax.checkpoint, tensorflow  # What they do when imported is their affair.
from PIL import Image, ImageFile

def settings():
    return {
        **os.environ,
        **jax.config.values,
        **{number.name: signal.getsignal(number) for number in signal.Signals},
        "logging": (logging.root.level, [*logging.root.handlers]),
        "gc": gc.get_threshold(),
        "Pillow": (Image.MAX_IMAGE_PIXELS, Image._decompression_bomb_check, Image.open),
        "truncation": ImageFile.LOAD_TRUNCATED_IMAGES,
        "streams": (sys.stdout, sys.stderr),
    }

jax.numpy.ones(2).sum()  # This opens the tests' cache, which then stays open though unnamed.
jax.config.update("jax_compilation_cache_dir", None)
os.environ["JAX_PLATFORMS"] = "tpu"  # JAX has read it already.
before = settings()

import dct_flax
from dct_flax.config import load_config
from dct_flax.datasets import open_for_config
from dct_flax.training.loop import train

data, overrides = sys.argv[1], json.loads(sys.argv[2])
config = load_config(None, overrides)
train(config, open_for_config(data, config), "run", data)
dct_flax.load("run").predict([f"{data}/val/red/0.jpg"])
changed = {name: value for name, value in settings().items() if value != before.get(name)}
assert not changed, changed
"""


def test_importing_training_and_predicting_change_nothing_global(data, tmp_path):
    # Earlier commands in this process have set those.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("TF_")}
    overrides = json.dumps(TINY | {"num_steps": 1, "loader": "tf_data"})
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, data, overrides],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
