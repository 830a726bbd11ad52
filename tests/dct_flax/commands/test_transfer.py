import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from dct_flax.cli import main
from dct_flax.config import load_config
from dct_flax.hyperparameters import Hyperparameters
from dct_flax.models.build import build_model
from dct_flax.pretrained.fronts import read_front, write_front
from dct_flax.pretrained.hub import sha256
from dct_flax.pretrained.loading import open_model
from dct_flax.pretrained.teacher import TAIL, front_of, load_teacher
from dct_flax.training.transfer import front, phases
from dct_flax.training.transfer.objective import Distillation
from input_pipeline.batches import make_batch
from input_pipeline.errors import UserError
from input_pipeline.sources.photos import open_photos
from tests.pictures import encode, picture
from tests.teachers import CLASS_NAMES, write_teacher

STEPS, STOPPED_AT = 200, 160


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("transfer")
    write_teacher(root / "teacher")
    for seed in range(32):
        folder = root / "photos" / CLASS_NAMES[seed % 2]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.jpg").write_bytes(encode(picture(64, 80, seed)))
    return root


def transfer(root, workdir, *flags):
    # One of the paper's configs: its recipe is for labels, and its layout is not the teacher's.
    settings = {
        "transfer.teacher": root / "teacher",
        "transfer.crop_size": 32,
        "variant.reducer_channels": 32,
        "resize_size": 56,
        "crop_size": 48,
        "num_steps": STEPS,
        "log_every_steps": 10,
    }
    return main(
        [
            *("transfer", "--config=upsampling_rfa_ccpp_skip2", f"--data={root / 'photos'}"),
            *(f"--workdir={root / workdir}", f"--json={root / workdir}.json"),
            *(f"--config.{key}={value}" for key, value in settings.items()),
            *flags,
        ]
    )


@pytest.fixture(scope="module")
def fitted(root):
    """A finished run that SIGTERM stopped once on the way."""
    real = Distillation.take_step

    def interrupting(self, state, batch, step):
        if step == STOPPED_AT - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, state, batch, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(Distillation, "take_step", interrupting)
        transfer(root, "run")
    shutil.copytree(root / "run", root / "stopped")
    assert transfer(root, "run") == 0
    return root / "run"


def test_every_phase_lowers_its_error_and_resuming_loses_nothing(fitted):
    rows = [json.loads(line) for line in (fitted / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(10, STEPS + 1, 10))
    for name in ("stage3/block0", "stage3", "stage4"):
        errors = [row[name] for row in rows if name in row]
        assert errors[-1] < 0.9 * errors[0], name
    result = json.loads(fitted.with_suffix(".json").read_text())
    assert (result["step"], result["loss"], result["examples"]) == (STEPS, rows[-1]["loss"], 2)
    assert result["divergence"] < 0.01


def test_the_run_has_the_teachers_layout_tail_and_classes(fitted, root):
    saved, teacher = open_model(fitted), load_teacher(str(root / "teacher"))
    assert (saved.variant.stride_on, saved.variant.padding) == ("middle", "symmetric")
    assert saved.class_names == CLASS_NAMES
    ours = flatten_dict(saved.variables)
    for path, value in flatten_dict(teacher.variables).items():
        assert path[1] not in TAIL or np.array_equal(ours[path], value)


def test_eval_needs_labelled_data_and_scores_all_of_it(fitted, root, capsys):
    assert main(["eval", f"--model={fitted}"]) == 1
    assert "give --data" in capsys.readouterr().err
    flags = f"--data={root / 'photos'}", "--config.batch_size=8", f"--json={root / 'eval.json'}"
    assert main(["eval", f"--model={fitted}", *flags]) == 0
    assert json.loads((root / "eval.json").read_text())["examples"] == 32


def test_true_statistics_change_no_output_and_suit_training(fitted, root):
    saved, teacher = open_model(root / "stopped"), load_teacher(str(root / "teacher"))
    model = build_model(saved.variant, len(CLASS_NAMES))
    batch = make_batch(sorted(root.glob("photos/*/*.jpg")), saved.preprocessing)
    before = front_of(saved.variables)
    after = front.with_true_statistics(model, before, teacher, [batch])

    @jax.jit
    def stage3(variables):
        return [
            model.apply(
                {kind: saved.variables[kind] | variables[kind] for kind in variables},
                batch,
                train=train,
                mutable=True,
                capture_intermediates=True,
            )[1]["intermediates"]["stage3"]["__call__"][0]
            for train in (False, True)
        ]

    expected, drifted = stage3(before)
    assert np.abs(drifted - expected).max() > 0.1
    for output in stage3(after):
        np.testing.assert_allclose(output, expected, atol=5e-3)


def test_a_shipped_front_keeps_the_runs_weights_and_names_its_teacher(fitted, root):
    saved, file = open_model(fitted), root / "front.safetensors"
    write_front(saved, file)
    stored = flatten_dict(read_front(file, sha256(root / "teacher/model.safetensors")))
    expected = flatten_dict(front_of(saved.variables))
    assert stored.keys() == expected.keys()
    for path, value in expected.items():
        np.testing.assert_allclose(stored[path], value, rtol=1e-3, atol=1e-6)
    with pytest.raises(UserError, match="not a front for this teacher"):
        read_front(file, "0" * 64)


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--config.num_steps=300", "holds a run of 200 steps"),
        ("--config.transfer.crop_size=48", "transfer.crop_size was 32 and is now 48"),
        ("--config.seed=1", "seed was 0 and is now 1"),
        ("--config.transfer.crop_size=50", "multiple of 16"),
        ("--config.variant.stride_on=first", "the teacher's is middle"),
        ("--config.variant.skip=3", "has no DCT front"),
        ("--config.variant.input=late", "has no DCT front"),
        ("--config.init=dct_resnet50", "config.transfer.teacher"),
        ("--data=missing", "not a directory"),
    ],
)
def test_mistakes_get_one_message(fitted, root, capsys, flag, message):
    assert transfer(root, "run", flag) == 1
    assert message in capsys.readouterr().err


def test_imagenets_validation_images_are_never_used(tmp_path, caplog):
    for name in ("a.jpg", "b.jpg", "c.jpg", "ILSVRC2012_val_00000293.JPEG"):
        (tmp_path / name).write_bytes(encode(picture(16, 16)))
    found = open_photos(str(tmp_path))
    names = [[split.name(i)[-5:] for i in range(len(split))] for split in found.splits.values()]
    assert list(map(len, names)) == [2, 1]
    assert sorted(names[0] + names[1]) == ["a.jpg", "b.jpg", "c.jpg"]
    assert "Leaving out 1 ImageNet validation" in caplog.text


def test_a_few_bad_files_do_not_add_up_across_scales(fitted, root, tmp_path):
    good = encode(picture(16, 16))
    for number in range(400):
        (tmp_path / f"{number}.jpg").write_bytes(good if number % 20 else b"")
    saved, teacher = open_model(fitted), load_teacher(str(root / "teacher"))
    images = open_photos(str(tmp_path)).split("train")
    objective = Distillation(saved, Hyperparameters.of(saved.config), teacher, images)
    for batch in objective.batches(range(50)):
        assert batch["y"].any((1, 2, 3)).all()
    assert len(objective.skipped) > 15


def test_a_configs_own_recipe_survives_the_defaults():
    own = load_config("upsampling_rfa", {"learning_rate": 0.01, "num_epochs": 3.0})
    config = phases.with_transfer_defaults(own)
    assert (config.learning_rate, config.num_steps, config.batch_size) == (0.01, None, 8)


@pytest.mark.parametrize("total", [1, 2, 7, 8000])
def test_phases_cover_any_run_and_end_with_the_tail(total):
    ranges = phases.phase_steps(total)
    assert [step for _, steps in ranges for step in steps] == list(range(total))
    assert total - 1 in ranges[-1][1]
