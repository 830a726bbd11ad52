"""Resizes a data set once and writes it as shards, which --data=DIR then reads at full speed.

With compression.copies above 0 it stores that many augmented, compressed copies of each image
instead. Run the same command again to resume after an interruption.

examples:
  %(prog)s --data=photos --out=photos-shards
  %(prog)s --config=alexnet_64 --config.compression.copies=2 --data=gtsrb --out=signs-64
"""

import argparse
from typing import Any

from dct_flax.commands import arguments
from input_pipeline.errors import DataError, UserError
from input_pipeline.support.suggestions import some_of

_MOST_SKIPPED_SHOWN = 20  # --json lists them all.
_TOTALS = (
    "{examples:,} examples, {skipped:,} skipped: "
    "{bytes:,} bytes of shards from {source_bytes:,} bytes of files."
)
_RATIOS = (
    "By formula: computation ratio (CR) {computation_ratio:.4g}, "
    "storage ratio (SR) {storage_ratio:.4g}."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_path(parser, "--out", "DIR", "a new or empty folder", required=True)
    arguments.add_part(parser, "write only this machine's part of the shards")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from dct_flax.commands.chosen_configs import chosen_config, config_flag
    from dct_flax.config import preprocessing_from_config
    from dct_flax.datasets import open_for_config
    from dct_flax.models.variants import variant_from_config
    from input_pipeline.crop.size_chain import describe_sizes
    from input_pipeline.localized.formulas import paper_ratios
    from input_pipeline.shards.writer import prepare

    if not args.data:
        raise UserError("prepare needs the images to read: --data=PATH.")
    config = chosen_config(config_flag(args), args.overrides)
    dataset = open_for_config(args.data, config)
    preprocessing = preprocessing_from_config(config, mirror_safe=dataset.mirror_safe)
    variant_from_config(config).check_input(preprocessing)
    print(dataset.summary())
    print(describe_sizes(dataset.split("all"), preprocessing), flush=True)

    prepared = prepare(dataset, preprocessing, args.out, seed=config.seed, part=args.part)
    if prepared.skipped and not prepared.examples:
        raise DataError(f"None of the images can be read. The first is {prepared.skipped[0]}")
    result = {
        "examples": prepared.examples,
        "skipped": len(prepared.skipped),
        "bytes": prepared.total("file_bytes"),
        "source_bytes": prepared.total("source_bytes"),
        "complete": prepared.complete,
        "skipped_files": [{"file": bad.file, "error": bad.cause} for bad in prepared.skipped],
    }
    if prepared.skipped:
        print(some_of((f"Skipped {bad}" for bad in prepared.skipped), _MOST_SKIPPED_SHOWN, "\n"))
    print(_TOTALS.format_map(result))
    if compression := preprocessing.compression:
        result |= paper_ratios(compression)
        print(_RATIOS.format_map(result))
        if compression.copies and (on_disk := prepared.total("file_bytes", "train")):
            pixels = prepared.total("pixel_bytes", "train")
            result["storage_ratio_on_disk"] = pixels / on_disk
            print(
                f"On disk: SR {pixels / on_disk:.4g}, as the training images' {pixels:,} bytes "
                f"of resized pixels take {on_disk:,}."
            )
    if prepared.complete:
        print(f"Ready: use --data={args.out}")
    else:
        print(
            f"This part is done. {args.out} can be used once it holds the other parts' files too."
        )
    return result
