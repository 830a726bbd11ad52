"""Runs each page's commands and code in order, on generated images and narrow networks.

Not run, and only checked by test_pages.py: other programs than ours, and training on several hosts.
`python -m MODULE` runs until it has parsed its arguments, since benchmarks need their peers. A
`reproduce` table is planned whole, and then only its first trial is trained, or none on ImageNet.
"""

import argparse
import json
import math
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from dct_flax import cli
from dct_flax.commands.parsing import parse
from dct_flax.config import load_config
from dct_flax.inference import runners
from dct_flax.models.variants import variant_from_config
from dct_flax.overrides import with_overrides
from dct_flax.pretrained import hub, teacher
from tests.dct_flax.pretrained.test_inverted_residual import write_narrow_mobilenet
from tests.docs.pages import PAGES, ROOT, get_cli_arguments, iterate_examples
from tests.pictures import encode, picture
from tests.teachers import CLASS_NAMES, write_teacher

pytestmark = pytest.mark.manual

RELEASED_APIS = sorted(ROOT.glob("tests/released/*/api.md"))
IMAGE_FILES = ("photo.jpg", "new_photo.jpg", "sign.jpg")
WITHOUT_SPLITS = ("photos", "more_photos", "frames")
WITH_SPLITS = ("imagenet", "imagenette", "imagenette2-160", "imagenette2-320", "gtsrb", "pets")


def get_small_overrides(config):
    """Returns the overrides that shrink a config. Equal sizes let examples share compilations."""
    sizes = {
        "num_steps": 2,
        "batch_size": math.lcm(8, config.accumulation_steps),
        "transfer.crop_size": 32,
    }
    family = variant_from_config(config).family
    if (
        family not in ("alexnet", "densenet", "inverted_residual")
        and config.compression.method == "none"
    ):
        sizes |= {"resize_size": 40, "crop_size": 32}
    if not config.init and family != "custom":  # An `init` is narrow already.
        sizes |= {"variant.width": 0.125} | ({} if family == "alexnet" else {"variant.depth": 0.1})
    return sizes


def load_smaller_config(name, overrides=None):
    config = load_config(name, overrides)
    return with_overrides(config, get_small_overrides(config))


def run_smaller(arguments):
    try:
        command, args = parse(arguments)
    except SystemExit:  # After --help.
        return
    name = command.__name__.rpartition(".")[2]
    if getattr(args, "coordinator", None):
        return
    first_config = args.configs[0] if name == "compare" else args.config
    if name == "compare" and not args.data:  # Of finished runs.
        return run(arguments)
    sizes = get_small_overrides(load_config(first_config, args.overrides))
    flags = ["--runs=1", "--batches=1"] if name in ("benchmark", "reproduce") else []
    if name == "transfer":  # The teacher decides the network's size.
        sizes = {key: value for key, value in sizes.items() if not key.startswith("variant.")}
        sizes |= {"num_steps": 20, "variant.reducer_channels": 32}
    elif name == "benchmark" or (name == "reproduce" and args.table.startswith("lc-")):
        sizes = {key: sizes[key] for key in ("num_steps", "batch_size", "variant.width")}
        flags += ["lc_rfa"] if name == "benchmark" and not args.configs else []
    elif name == "compare":  # Its overrides must suit every config, and no swept key.
        flags = ["--seeds=1"]
        swept = {key for sweep in args.sweep for key in sweep[0]}
        others = [get_small_overrides(load_config(c, args.overrides)) for c in args.configs]
        sizes = {key: sizes[key] for key in set(sizes).intersection(*others) - swept}
    elif name not in ("train", "prepare", "reproduce"):
        sizes = {}
    line = [*arguments, *flags, *(f"--config.{key}={value}" for key, value in sizes.items())]
    if name == "reproduce" and args.data and not args.dry_run:
        run([*line, "--dry_run", "--json=plan.json"])
        if args.data == "imagenet":
            return
        trials = json.loads(Path("plan.json").read_text())["cells"]
        line = [word for word in line if not word.startswith(("--trial=", "--cell=", "--part="))]
        line.append(f"--trial={trials[0]['cell']}")
    run(line)


def run(arguments):
    assert cli.main(arguments) == 0, arguments


def run_until_parsed(module, arguments):
    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, *given):
        parse(parser, *given)
        raise Parsed

    parse, spec = argparse.ArgumentParser.parse_args, find_spec(module)
    spec = find_spec(f"{module}.__main__") if spec.submodule_search_locations else spec
    if "parse_args" not in Path(spec.origin).read_text():
        return
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(sys, "argv", [module, *arguments])
        patch.delitem(sys.modules, spec.name, raising=False)  # Another test may have imported it.
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_module(module, run_name="__main__")


def write_class_directories(directory, first_seed):
    for seed in range(first_seed, first_seed + 18):
        file = directory / CLASS_NAMES[seed % 3] / f"{seed}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encode(picture(64, 80, seed)))


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the files that the manual assumes. No weights are downloaded."""
    directory = tmp_path_factory.mktemp("example_directory")
    for name in IMAGE_FILES:
        (directory / name).write_bytes(encode(picture(300, 400)))
    (directory / "mask.png").write_bytes(encode(picture(300, 400).convert("L"), "PNG"))
    for number, name in enumerate(WITHOUT_SPLITS):
        write_class_directories(directory / name, 100 * number)
    for name in WITH_SPLITS:
        write_class_directories(directory / name / "train", 1000)
        write_class_directories(directory / name / "val", 2000)
    narrow = dict.fromkeys(hub.PINS, str(write_teacher(directory / "my_teacher")))
    narrow[hub.MOBILENET_TEACHER] = str(write_narrow_mobilenet(directory / "mobilenet"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher, "find_weights", lambda n: hub.find_weights(narrow.get(n, n)))
        patch.setattr(runners, "HAS_INT8_PRODUCTS", False)  # The calibrations are for real weights.
        patch.chdir(directory)
        run_smaller(["--data=photos", "--workdir=runs/mine"])
        run(["export", "--model=runs/mine", "--out=my_model"])
        yield directory


@pytest.mark.filterwarnings(
    *("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning"),
    "ignore:Error reading persistent compilation cache",  # The other worker is writing the entry.
)
@pytest.mark.parametrize(
    "page", [*PAGES, *RELEASED_APIS], ids=lambda page: f"{page.parent.name}/{page.name}"
)
def test_examples_run_without_warnings(page, example_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    if "from input_pipeline.torch" in page.read_text():
        pytest.importorskip("torch")
    if "--out=my_model" in page.read_text():
        shutil.rmtree("my_model")
    names = {"load_smaller_config": load_smaller_config}
    for example in iterate_examples(page):
        print(f"\n>>> {example}")
        if isinstance(example, str):
            exec(example.replace("load_config(", "load_smaller_config("), names)
            if "get_config" in names:  # A config file.
                variant_from_config(names.pop("get_config")())
        elif (arguments := get_cli_arguments(example)) is not None:
            run_smaller(arguments)
        elif example[:2] == ["python", "-m"] and example[2] not in sys.stdlib_module_names:
            run_until_parsed(example[2], example[3:])
    loggers = {record.name.partition(".")[0] for record in caplog.records}
    assert loggers <= {"root", "dct_flax", "input_pipeline"}, caplog.text
