"""Fits a DCT front to a pretrained RGB ResNet-50, on photos that need no labels.

The teacher's stages 4 and 5 and its classifier are kept, so the result knows the teacher's classes.
--config.transfer.teacher takes a Hugging Face name or a folder. The same command again resumes.

example:
  %(prog)s --config=upsampling_rfa_ccpp_skip2_pretrained --data=photos
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from dct_flax.commands import arguments
from input_pipeline.errors import UserError

DEFAULT_CONFIG = "upsampling_rfa_ccpp_skip2_pretrained"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_path(parser, "--workdir", "DIR", "for the run (default: runs/CONFIG-transfer)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from dct_flax.config import config_name, load_config
    from dct_flax.overrides import with_overrides
    from dct_flax.training.transfer.phases import with_transfer_defaults

    if not args.data:
        raise UserError("transfer needs --data=FOLDER: varied photos, at best a thousand or more.")
    name = args.config or DEFAULT_CONFIG
    config = with_overrides(with_transfer_defaults(load_config(name)), args.overrides)
    workdir = args.workdir or Path("runs", f"{config_name(name)}-transfer")

    from dct_flax.training.transfer.objective import (
        transfer,  # Last, so that mistakes need not wait for JAX.
    )

    result = transfer(config, args.data, workdir)
    print(f"To use it: {arguments.program_name()} predict --model={shlex.quote(str(workdir))} PATH")
    return result
