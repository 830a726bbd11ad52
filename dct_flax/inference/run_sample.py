"""Runs an exported model's StableHLO on its stored sample, with JAX alone and no dct-flax.

usage: python run_sample.py DIRECTORY
"""

import sys
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

PROGRAM_FILE = "model.stablehlo"
SAMPLE_FILE = "sample.safetensors"
OUTPUTS = ("logits", "embedding")
_TOLERANCE = 1e-4  # Of the largest value. Sums may be taken in another order.


def check_sample(directory: Path) -> None:
    program = jax.export.deserialize(bytearray((directory / PROGRAM_FILE).read_bytes()))
    weights = load_file(directory / "weights.safetensors")
    sample = load_file(directory / SAMPLE_FILE)
    for images in (slice(None), slice(1)):  # Two batch sizes.
        inputs = {name: array[images] for name, array in sample.items() if name not in OUTPUTS}
        outputs = program.call(weights, inputs)
        for name in OUTPUTS:
            error = np.abs(outputs[name] - sample[name][images]).max()
            if not error <= _TOLERANCE * np.abs(sample[name]).max():
                sys.exit(f"The program's {name} output is {error:.3g} away from the sample's.")


if __name__ == "__main__":
    check_sample(Path(sys.argv[1]))
