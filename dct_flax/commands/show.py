"""Pictures what a config's network sees of one image.

For a DCT network: the crop's blocks, its spectrum, and the crop rebuilt from the bands that are
kept. With localized compression: the methods side by side.

example:
  %(prog)s photo.jpg --config=upsampling_rfa_fbs16 --out=seen.png
"""

import argparse
from typing import Any

from dct_flax.commands import arguments
from input_pipeline.errors import UserError
from input_pipeline.support.suggestions import did_you_mean_path

UNLISTED_FLAGS = ("--data",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=arguments.path, metavar="PATH", help="an image file")
    arguments.add_path(parser, "--out", "PNG", "the picture to write", required=True)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from dct_flax.commands.chosen_configs import chosen_config, config_flag
    from dct_flax.config import config_name, preprocessing_from_config
    from dct_flax.models.variants import variant_from_config
    from dct_flax.reporting.input_picture import draw_input, is_our_picture

    if not args.image.exists():
        raise UserError(f"{args.image} does not exist. {did_you_mean_path(args.image)}")
    if args.out.suffix.lower() != ".png":
        raise UserError(f"--out={args.out} must end in .png.")
    if args.out.exists() and not is_our_picture(args.out):
        raise UserError(f"{args.out} exists, and `show` did not write it. Choose another --out.")
    config = chosen_config(config_flag(args), args.overrides)
    sees_chroma = getattr(variant_from_config(config), "input", None) != "luma"
    title = f"What {config_name(args.config)} sees of {args.image.name}"
    draw_input(args.image, preprocessing_from_config(config), sees_chroma, title, args.out)
    print(f"Wrote {args.out}")
    return {"out": str(args.out)}
