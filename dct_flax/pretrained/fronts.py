"""The files of the shipped fronts: half-precision safetensors, with no weight of the tail.

To ship a finished transfer: python -m dct_flax.pretrained.fronts RUN_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import safe_open
from safetensors.numpy import save

from dct_flax.pretrained.hub import find_weights, sha256
from dct_flax.pretrained.teacher import Variables, front_of
from dct_flax.runs import SavedModel, load_model
from input_pipeline.errors import UserError

FORMAT = "dct-flax front 1"


def shipped_front(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")


def write_front(model: SavedModel, file: Path) -> None:
    """Only kernels are halved: the variance of a coefficient is too large for float16."""
    tensors = {
        name: np.ascontiguousarray(array, np.float16 if name.endswith("kernel") else np.float32)
        for name, array in flatten_dict(front_of(model.variables), sep="/").items()
    }
    teacher = sha256(find_weights(model.config.transfer.teacher))
    file.write_bytes(save(tensors, {"format": FORMAT, "teacher_sha256": teacher}))


def read_front(file: Path, teacher_sha256: str) -> Variables:
    with safe_open(file, "numpy") as stored:
        if stored.metadata() != {"format": FORMAT, "teacher_sha256": teacher_sha256}:
            raise UserError(f"{file} is not a front for this teacher. Reinstall dct-flax.")
        names = stored.keys()
        return unflatten_dict({name: stored.get_tensor(name).astype("f4") for name in names}, "/")


if __name__ == "__main__":
    finished = load_model(sys.argv[1])
    write_front(finished, shipped_front(finished.variant.name))
