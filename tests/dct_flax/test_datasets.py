"""A run and its data: copies, files that come and go, and what version 1 stored."""

import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from dct_flax import cli
from dct_flax.datasets import DataRecord
from input_pipeline.sources.discover import open_dataset
from tests.colour_task import COLOURS, shade, write_images
from tests.runs import small_flags

pytestmark = pytest.mark.usefixtures("small_model")


@pytest.fixture
def run(tmp_path):
    def run(*flags):
        result = tmp_path / "result.json"
        return None if cli.main([*flags, f"--json={result}"]) else json.loads(result.read_text())

    return run


@pytest.fixture
def train(run, tmp_path):
    flags = [flag for flag in small_flags(num_epochs=1, min_steps=0) if "num_steps" not in flag]
    places = f"--data={tmp_path / 'photos'}", f"--workdir={tmp_path / 'run'}"
    return lambda *others: run(*flags, *places, *others)


def score(result):
    return result["step"], result["examples"], pytest.approx(result["loss"])


def as_version_1_stored_it(workdir):
    fields = json.loads((workdir / "run.json").read_text())
    for key in (
        "as_version_1",
        "examples",
        "sketch",
        "held_out",
        "epoch_size",
        "version",
        "signatures",
    ):
        del fields["data"][key]
    (workdir / "run.json").write_text(json.dumps(fields))


def test_a_run_goes_on_when_a_few_images_change(train, run, tmp_path, capsys, caplog):
    photos = write_images(tmp_path / "photos", 14, seed=0)
    first = train()
    for file in write_images(tmp_path / "more", 4, seed=1).glob("*/*"):
        file.rename(photos / file.parent.name / f"new {file.name}")
    assert score(run("eval", f"--model={tmp_path / 'run'}")) == score(first)
    for _ in range(2):
        assert score(train()) == score(first)
    assert caplog.text.count("12 added and 0 removed") == 1

    for file in photos.glob("*/[1-9]*"):
        file.unlink()
    assert train() is None
    assert "the data has other files" in capsys.readouterr().err


def test_copies_across_splits_are_in_the_results(train, run, tmp_path, capsys):
    for seed, split in enumerate(("train", "val")):
        write_images(tmp_path / "photos" / split, 3, seed)
    shutil.copy(tmp_path / "photos/train/red/0.jpg", tmp_path / "photos/val/red/twin.jpg")
    assert train()["copies_in_training"] == 1
    assert run("eval", f"--model={tmp_path / 'run'}")["copies_in_training"] == 1
    assert capsys.readouterr().out.count("1 of the images to be scored have a copy") == 2
    for count, split in enumerate(("test", "test_hard"), 1):
        write_images(tmp_path / "photos" / split, count, seed=2)
    result = run("eval", f"--model={tmp_path / 'run'}", "--split=test_hard")
    assert (result["split"], result["examples"]) == ("test_hard", 6)


def test_eval_recognises_the_runs_data_by_content_alone(run, tmp_path):
    def write_noise(directory, seed, size=32, prefix=""):
        for index in range(20):
            pixels = np.random.default_rng([seed, index]).integers(256, size=(4, 4, 3), dtype="u1")
            (path := tmp_path / directory / sorted(COLOURS)[index % 3]).mkdir(0o777, True, True)
            Image.fromarray(pixels).resize((size, size)).save(path / f"{prefix}{index}.jpg")
        return f"--data={tmp_path / directory}"

    def evaluate(*flags):
        result = run("eval", f"--model={tmp_path / 'run'}", *flags)
        return result["examples"], result["copies_in_training"]

    data, shards = write_noise("own", seed=0), tmp_path / "shards"
    run("prepare", data, f"--out={shards}", *small_flags())
    trained = run(*small_flags(num_steps=1), f"--data={shards}", f"--workdir={tmp_path / 'run'}")
    held_count = trained["examples"]
    assert evaluate(write_noise("resized", seed=0, size=64))[0] == held_count < 20
    assert evaluate(write_noise("same_names", seed=1)) == (20, 0)
    renamed = write_noise("renamed", seed=0, prefix="sample_")
    assert evaluate(renamed) == (20, 20 - held_count)
    shutil.rmtree(shards)
    assert evaluate(renamed) == (20, None)


def test_a_run_of_version_2_keeps_its_class_order_and_merged_splits(tmp_path):
    for split in ("train", "test", "test_hard"):
        images = [shade(seed) for seed in range(12)]
        table = pyarrow.table({"image": images, "label": range(12)})
        pyarrow.parquet.write_table(table, tmp_path / f"{split}.parquet")
    record = DataRecord.of(open_dataset(tmp_path, version=2), str(tmp_path))
    recalled = record.recall(open_dataset(tmp_path))
    assert recalled.class_names == tuple(sorted(map(str, range(12))))
    assert len(recalled.split("test")) == 24


def test_a_run_of_version_1_keeps_labels_that_are_now_refused(train, run, tmp_path, capsys):
    photos = write_images(tmp_path / "photos", 14, seed=0)
    for number, folder in enumerate(sorted(photos.iterdir())):
        folder.rename(photos / f"batch_{number}")
    assert train() is None
    first = train("--config.label_column=folder")
    as_version_1_stored_it(tmp_path / "run")
    fields = json.loads((tmp_path / "run/run.json").read_text())
    del fields["config"]["label_column"]
    (tmp_path / "run/run.json").write_text(json.dumps(fields))
    assert score(run("eval", f"--model={tmp_path / 'run'}")) == score(first)
    write_images(tmp_path / "more", 1, 1).joinpath("red/0.jpg").rename(photos / "batch_2/new.jpg")
    assert train("--config.label_column=folder")["step"] == first["step"]

    write_images(
        shutil.rmtree(photos) or photos, 14, 2, dict.fromkeys(fields["class_names"], (0,) * 3)
    )
    assert train("--config.label_column=folder") is None
    assert "other images" in capsys.readouterr().err
