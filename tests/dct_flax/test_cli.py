import argparse
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dct_flax
from dct_flax import cli
from dct_flax.commands import COMMANDS, arguments, process, train
from dct_flax.commands.parsing import parse
from tests.colour_task import write_images

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "line",
    [
        "eval --model=m --data=d --config.seed=3",
        "--config.seed 3 --data d eval --model m",
        "--model=m --config.seed=3 --data=d eval",
    ],
)
def test_words_come_in_any_order(line):
    command, args = parse(line.split())
    assert command.__name__ == "dct_flax.commands.eval"
    assert (args.model, args.data, args.overrides) == ("m", "d", {"seed": "3"})


def test_train_is_the_default_even_when_a_value_is_a_commands_name():
    command, args = parse(["--workdir", "eval"])
    assert command is train
    assert args.workdir == Path("eval")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("--wrokdir=x", "Did you mean --workdir?"),
        ("eval --modle x", "Did you mean --model?"),
        ("--batch-size=8", "Did you mean --config.batch_size?"),
        ("--bachsize=8", "Did you mean --config.batch_size?"),
        ("--epochs 8", "Did you mean --config.num_epochs?"),
        ("--confg.seed=8", "Did you mean --config.seed?"),
        ("--config.workdir=x", "Did you mean --workdir?"),
        ("resnet50", "Did you mean --config=resnet50?"),
        ("--config.route=pixel", "Did you mean pixels?"),
        ("eval --model=resnet50", "It is a config, which has no weights."),
        ("--config.bach_size=8", "Did you mean batch_size?"),
        ("--config=upsampling_rfa_fsb32", "Did you mean upsampling_rfa_fbs32?"),
        ("--config.batch_size=many", "must be a whole number"),
        ("--config.crop_size=big", "height,width"),
        ("--config.seed --data=x", "needs a value"),
        ("--data=", "empty"),
        ("--data=nowhere", "nowhere"),
        ("--json=.", "not a file"),
        ("eval", "needs --model"),
        ("--flagfile=nowhere", "nowhere"),
        ("--verbosity=loud", "verbosity"),
        ("eval --model=nowhere", "neither a run directory nor"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(line.split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("--data=Photos", "photos"),
        ("--data=photos --config.class_groups=gropus.csv", "groups.csv"),
        ("predict fotos/red/0.jpeg", "photos/red/0.jpg"),
        ("show photos/rde/0.jpg --out=a.png", "photos/red/0.jpg"),
        ("eval --model=run/mien", "runs/mine"),
        ("eval --model=mine", "runs/mine"),
        ("eval --model=expotred", "exported"),
    ],
)
def test_a_mistyped_path_gets_the_real_one(line, meant, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("photos"), 1, seed=0)
    for file in map(Path, ("groups.csv", "runs/mine/run.json", "exported/model.json")):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert refusal(*line.split()).endswith(f"Did you mean {meant}?\n")


@pytest.mark.parametrize(
    ("line", "shown"),
    [("--help", "predict"), ("help eval", "--split"), ("--version", dct_flax.__version__)],
)
def test_questions_about_the_program(line, shown, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(line.split())
    assert stopped.value.code == 0
    assert shown in capsys.readouterr().out


def test_json_holds_what_the_command_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "run", lambda args: {"seed": args.overrides["seed"]})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli.main(["--json=~/new/out.json", "--config.seed=4"]) == 0
    assert json.loads((tmp_path / "new/out.json").read_text()) == {"seed": "4"}


def test_parts_count_from_one():
    assert arguments.part("1/4") == (0, 4)
    for text in ("0/4", "5/4", "1", "a/b"):
        with pytest.raises(argparse.ArgumentTypeError):
            arguments.part(text)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(command, tmp_path):
    line = [sys.executable, "-X", "importtime", ROOT / "main.py", command, "--help"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numba", "tensorflow", "matplotlib"}
    assert re.search(rf"(main.py|dct-flax) {command} [-\w]", done.stdout)


def test_a_replaced_network_is_counted_under_its_own_name(run):
    assert list(run("cost", "--config.model=alexnet")) == ["alexnet"]


def test_a_dry_run_needs_no_data(run):
    assert len(run("reproduce", "jpeg-1", "--dry_run")["cells"]) == 4


def test_the_json_folder_is_made_only_at_the_end(tmp_path):
    assert cli.main(["eval", f"--json={tmp_path}/new/result.json"]) == 1
    assert not (tmp_path / "new").exists()


def start(*words, cwd):
    line = [sys.executable, ROOT / "main.py", *words]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True)


def test_a_flag_file_holds_the_command_and_its_overrides(tmp_path):
    file = tmp_path / "flags.txt"
    file.write_text("# A comment.\neval\n--model=m\n--config.seed=3\n--data=first\n")
    _, args = parse([f"--flagfile={file}", "--data=last"])
    assert (args.command, args.model, args.data) == ("eval", "m", "last")
    assert args.overrides == {"seed": "3"}


def test_absl_writes_its_log_to_a_file_or_the_terminal(tmp_path):
    logged = start("eval", "--log_dir=logs", cwd=tmp_path)
    assert (logged.returncode, logged.stderr.count("\n")) == (1, 1)
    text = (tmp_path / "logs/dct-flax.INFO").read_text()
    assert "eval --log_dir=logs" in text and "needs --model" in text
    assert re.match(r"I\d{4} .* Running ", start("eval", "--verbosity=0", cwd=tmp_path).stderr)
    assert start("eval", "--verbosity=-1", cwd=tmp_path).stderr == logged.stderr


@pytest.mark.parametrize(("command", "calls"), [("train", [([], "GPU")]), ("predict", [])])
def test_only_training_hides_gpus_from_tensorflow(command, calls, tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "class config:\n calls = []\n def set_visible_devices(*call): config.calls.append(call)"
    )
    script = (
        f"from dct_flax import cli; cli.main(['{command}', '--json=.'])\n"
        "import tensorflow; print(tensorflow.config.calls)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    line = [sys.executable, "-c", script]
    assert subprocess.check_output(line, cwd=tmp_path, env=environment, text=True) == f"{calls}\n"


def test_a_notebooks_plotting_backend_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    write_images(tmp_path, 1, seed=0)
    done = start("show", "red/0.jpg", "--out=seen.png", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "seen.png").read_bytes().startswith(b"\x89PNG")


def test_the_errors_of_xla_and_nccl_are_not_silenced(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DCT_FLAX_CACHE": os.environ["DCT_FLAX_CACHE"]})
    process.set_up_libraries()
    assert (os.environ["TF_CPP_MIN_LOG_LEVEL"], os.environ["NCCL_DEBUG"]) == ("2", "WARN")


def test_json_replaces_only_an_earlier_result_and_only_whole(tmp_path, monkeypatch, capsys):
    from dct_flax import cli

    file = tmp_path / "result.json"
    command = ["cost", "alexnet", f"--json={file}"]
    assert (cli.main(command), cli.main(command)) == (0, 0)
    before = file.read_bytes()

    def fail_on_full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_on_full_disk)
    assert cli.main(command) == 1 and file.read_bytes() == before
    assert f"{file}: No space left" in capsys.readouterr().err
    file.write_text('{"a.jpg": "cat"}')
    assert cli.main(command) == 1 and "left alone" in capsys.readouterr().err


def test_a_damaged_entry_of_the_xla_cache_fails_to_decompress():
    from compression import zstd
    from jax._src import compilation_cache

    from dct_flax.commands.process import set_up_libraries

    set_up_libraries()
    program = random.Random(0).randbytes(4096)  # Incompressible, so damage leaves a valid frame.
    entry = bytearray(compilation_cache.compress_executable(program))
    assert compilation_cache.decompress_executable(bytes(entry)) == program
    entry[2000] ^= 1
    with pytest.raises(zstd.ZstdError):
        compilation_cache.decompress_executable(bytes(entry))
