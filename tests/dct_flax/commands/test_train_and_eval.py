"""`train` and `eval` as a user runs them, on a narrow network and images of three colours."""

import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

from dct_flax.config import load_config
from dct_flax.datasets import open_for_config
from dct_flax.runs import load_model
from dct_flax.runs.checkpoints import Checkpoints
from dct_flax.training import classification, loop, preflight
from tests.colour_task import COLOURS, STEPS, contents, tiny, write_images
from tests.runs import log_of, score_of, small_flags

pytestmark = pytest.mark.usefixtures("small_model")


def test_a_short_run_learns_and_logs_a_scaled_schedule(finished):
    assert (finished["step"], finished["examples"], finished["top1"]) == (STEPS, 21, 1)
    rows = log_of(Path(finished["workdir"]))
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    rates = np.repeat([0.05, 0.005, 0.0005, 0.00005], 3)
    assert [row["learning_rate"] for row in rows] == pytest.approx(rates)
    assert finished["loss"] < 0.9 * rows[0]["loss"]


def test_the_result_names_the_config_and_its_overrides(small_run):
    assert small_run["config_name"] == "small_model"
    assert small_run["overrides"]["num_steps"] == str(STEPS)


def test_the_configs_and_their_keys_are_listed(run, capsys):
    assert {"fine_tune", "resnet50"} <= set(run("--list_configs")["configs"])
    assert run("--config=fine_tune", "--list_keys")["optimizer"] == "scaled_adamw"
    assert {"resnet50", "--config.augmentation.mixup=0.0"} <= set(capsys.readouterr().out.split())


def test_scores_come_at_the_first_checkpoint_of_each_epoch(run, data, tmp_path):
    run(
        *small_flags(num_steps=9, checkpoint_every_steps=2),
        f"--data={data}",
        f"--workdir={tmp_path}",
    )
    assert [row["step"] for row in Checkpoints(tmp_path).scores.rows()] == [4, 6, 9]


def test_signs_are_not_flipped_by_default(shared_data):
    config = load_config(None)
    signs = open_for_config(str(shared_data / "gtsrb"), config)
    assert not preflight.new_run(config, signs, None).preprocessing.augmentation.flip


def test_eval_repeats_the_score_from_any_directory(run, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert score_of(run("eval", f"--model={finished['workdir']}")) == score_of(finished)


@pytest.mark.parametrize("batch_size", [5, 1000])
def test_each_image_counts_once_at_any_batch_size(run, finished, batch_size):
    result = run("eval", f"--model={finished['workdir']}", f"--config.batch_size={batch_size}")
    assert score_of(result) == pytest.approx(score_of(finished), rel=1e-4)


def test_new_data_is_scored_whole_by_class_name_without_its_bad_files(run, finished, tmp_path):
    write_images(tmp_path, 5, seed=2, colours={"red": COLOURS["red"], "green": COLOURS["green"]})
    (tmp_path / "red/broken.jpg").write_bytes((tmp_path / "red/0.jpg").read_bytes()[:300])
    result = run("eval", f"--model={finished['workdir']}", f"--data={tmp_path}")
    assert (result["examples"], result["skipped"], result["top1"]) == (10, 1, 1)
    assert result["skipped_files"][0]["file"].endswith("red/broken.jpg")


def test_a_run_is_never_scored_on_its_training_images_by_default(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_images(tmp_path / "photos", 15, seed=3)
    trained = run(*small_flags(num_steps=1), "--data=photos")
    assert trained["workdir"] == "runs/small_model-photos"
    model = f"--model={trained['workdir']}"

    moved = photos.rename(tmp_path / "moved")
    shutil.copy(moved / "red/0.jpg", moved / "red/added.jpg")
    assert run("eval", model, "--data=moved")["examples"] - trained["examples"] in (0, 1)
    write_images(tmp_path / "same_names", 14, seed=4)
    assert run("eval", model, "--data=same_names")["examples"] == 42


def test_a_longer_rerun_runs_the_schedule_again_even_if_the_data_moved(
    run, data, small_copy, tmp_path
):
    moved = shutil.copytree(data, tmp_path / "moved")
    assert (
        run(*small_flags(num_steps=24), f"--data={moved}", f"--workdir={small_copy}")["step"] == 24
    )
    rates = [row["learning_rate"] for row in log_of(small_copy)]
    assert rates[STEPS:] == rates[:STEPS]
    assert load_model(small_copy).data.location == str(moved)


def test_the_best_checkpoint_is_an_option(run, data, tmp_path):
    run(*small_flags(num_steps=6), f"--data={data}", f"--workdir={tmp_path}")
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(7, variables=checkpoints.restore(6, "variables"))
    assert load_model(tmp_path).step == 7
    assert run("eval", f"--model={tmp_path}", "--checkpoint=best")["step"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model": "lc_rfa", "variant.skip": 1},
            "model was upsampling_rfa_fbs32 and is now lc_rfa.",
        ),
        ({"variant.width": 0.25}, "variant.width was 0.125 and is now 0.25"),
        ({"jpeg_quality": 50}, "jpeg_quality was 100 and is now 50"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"schedule": "cosine"}, "schedule was staircase and is now cosine"),
        ({"max_examples": 9}, "other files"),
    ],
)
def test_a_different_rerun_is_refused(change, message, refusal, data, copy):
    before = contents(copy)
    assert message in refusal(*tiny(**change), f"--data={data}", f"--workdir={copy}")
    assert contents(copy) == before


def test_a_key_that_a_config_file_adds_decides_the_run(run, refusal, data, tmp_path):
    def words(value):
        (tmp_path / "mine.py").write_text(
            "from dct_flax.config import load_config\n"
            "def get_config():\n"
            "    config = load_config(None, {'model': 'small'}).unlock()\n"
            f"    config.mine = {value}\n"
            "    return config\n"
        )
        places = f"--config={tmp_path}/mine.py", f"--data={data}", f"--workdir={tmp_path}/run"
        return [*small_flags(num_steps=1), *places]

    assert run(*words((1, 2)))["loss"] == run(*words((1, 2)))["loss"]
    assert "mine was [1, 2] and is now [1, 3]" in refusal(*words((1, 3)))


def test_other_images_under_the_same_names_are_other_data(refusal, copy, tmp_path):
    write_images(tmp_path / "data/train", 8, seed=5)
    write_images(tmp_path / "data/val", 7, seed=1)
    assert "other images" in refusal(*tiny(), f"--data={tmp_path / 'data'}", f"--workdir={copy}")


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_someone_elses_directory_is_left_alone(name, refusal, data, tmp_path):
    (tmp_path / name).write_text("[]")
    assert "dct-flax" in refusal(*tiny(), f"--data={data}", f"--workdir={tmp_path}")
    assert contents(tmp_path) == {tmp_path / name: b"[]"}


def test_two_runs_cannot_write_one_directory(refusal, data, copy):
    with filelock.FileLock(copy / "run.lock"):
        assert "Another run" in refusal(*tiny(), f"--data={data}", f"--workdir={copy}")


def test_divergence_keeps_the_last_good_checkpoint(refusal, data, small_copy, monkeypatch):
    monkeypatch.setattr(classification.Schedule, "rate", lambda self, step: float("inf"))
    before = contents(small_copy / "checkpoints")
    for last_step, cause in ((STEPS + 1, "model"), (STEPS + 3, "loss")):
        message = refusal(
            *small_flags(num_steps=last_step), f"--data={data}", f"--workdir={small_copy}"
        )
        assert f"the {cause} is not finite" in message
        assert contents(small_copy / "checkpoints") == before


def test_a_run_that_never_saved_can_start_again_with_other_settings(run, refusal, data, tmp_path):
    places = [f"--data={data}", f"--workdir={tmp_path}"]
    assert "diverged" in refusal(*small_flags(learning_rate=1e30), *places)
    run(*small_flags(num_steps=2), *places)
    assert [row["learning_rate"] for row in log_of(tmp_path)] == pytest.approx([0.05, 0.0005])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 7}, "among 4 devices. Try --config.batch_size=8"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"num_steps": -1}, "num_steps is -1"),
        ({"learning_rate": "nan"}, "learning_rate is nan"),
        ({"loader": "torch"}, "choose from"),
        ({"loss": "focal"}, "choose from cross_entropy"),
        ({"optimizer": "lion"}, "choose from sgd, adamw, scaled_adamw, muon"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(
    change, message, refusal, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(preflight.jax, "device_count", lambda: 4)
    assert message in refusal(*tiny(**change), f"--data={data}", f"--workdir={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_eval_refuses_what_does_not_fit_the_weights(refusal, copy, tmp_path):
    model = f"--model={copy}"
    assert "architecture" in refusal("eval", model, "--config.variant.frequencies=16")
    assert "not resnet50" in refusal("eval", model, "--config=resnet50")
    write_images(tmp_path / "new", 2, seed=0, colours={"pink": (250, 150, 150), "red": (9, 0, 0)})
    assert "'pink'" in refusal("eval", model, f"--data={tmp_path / 'new'}")
    fields = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(fields | {"version": 99}))
    assert "format version 99" in refusal("eval", model)


def test_a_compression_run_prints_its_sizes_and_keeps_its_matrix(
    run, refusal, data, tmp_path, capsys
):
    options = "variant.width=0.125 compression.method=rmm batch_size=8 num_steps=2 loader=threads"
    flags = [f"--config.{option}" for option in options.split()]
    trained = run("--config=alexnet_64", *flags, f"--data={data}", f"--workdir={tmp_path}")
    assert "48x40 -> 256x256 -> 64x64" in capsys.readouterr().out
    assert score_of(run("eval", f"--model={tmp_path}")) == score_of(trained)
    assert "do not fit" in refusal("eval", f"--model={tmp_path}", "--config.crop_size=700")

    fields = json.loads((tmp_path / "run.json").read_text())
    assert [len(row) for row in fields["compression_signs"]] == [49] * 4
    fields["compression_signs"].reverse()
    (tmp_path / "run.json").write_text(json.dumps(fields))
    assert "random matrix" in refusal("eval", f"--model={tmp_path}")


def test_the_demonstration_says_so_and_runs_twice(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "model=small num_steps=3 augmentation.mixup=0.2"
    flags = [f"--config.{option}" for option in options.split()]
    first = run(*flags)
    output = capsys.readouterr().out
    assert "DEMONSTRATION" in output
    assert "--config=upsampling_rfa_fbs32 --data=PATH" in output
    assert (first["step"], first["examples"]) == (3, 300)
    assert score_of(run(*flags)) == score_of(first)
    assert score_of(run("eval", "--model=runs/upsampling_rfa_fbs32-demo")) == score_of(first)


def test_the_demonstrations_recipe_stays_out_of_real_runs(run, data, monkeypatch):
    monkeypatch.setattr(loop, "train", lambda config, *_: config.to_dict())
    named = {"config_name": "upsampling_rfa_fbs32", "overrides": {}}
    assert run()["batch_size"] == 32
    assert run(f"--data={data}") == load_config(None).to_dict() | named


def test_a_hold_out_that_renaming_has_lost_is_not_scored(run, refusal, tmp_path):
    photos = write_images(tmp_path / "photos", 12, seed=0)
    run(*small_flags(num_steps=1), f"--data={photos}", f"--workdir={tmp_path / 'run'}")
    for file in list(photos.glob("*/*.jpg")):
        file.rename(file.with_suffix(".JPEG"))
    assert "--split=all" in refusal("eval", f"--model={tmp_path / 'run'}")
    assert run("eval", f"--model={tmp_path / 'run'}", "--split=all")["examples"] == 36


def test_an_extended_trial_ends_as_well_as_a_fresh_run(run, data, tmp_path):
    def loss(workdir, *lengths):
        places = f"--data={data}", f"--workdir={tmp_path / workdir}"
        return [
            run(*small_flags(num_steps=n, checkpoint_every_steps=99), *places) for n in lengths
        ][-1]["loss"]

    assert loss("extended", 2, 60) < 1.5 * loss("fresh", 60) < 0.3


def test_a_grouped_run_scores_data_that_is_sorted_into_its_groups(run, data, tmp_path):
    (groups := tmp_path / "groups.csv").write_text("class,group\nblue,cold\ngreen,cold\nred,warm\n")
    run(
        *small_flags(num_steps=1, class_groups=groups),
        f"--data={data}",
        f"--workdir={tmp_path / 'run'}",
    )
    new = write_images(tmp_path / "new", 2, 0, {"cold": COLOURS["blue"], "warm": COLOURS["red"]})
    assert run("eval", f"--model={tmp_path / 'run'}", f"--data={new}")["examples"] == 4
