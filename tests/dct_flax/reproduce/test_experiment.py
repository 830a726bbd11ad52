import dataclasses
import json
import shutil

import pytest

from dct_flax.models.options import ResNetVariant
from dct_flax.models.variants import variant_from_config
from dct_flax.reproduce import trial_types
from dct_flax.reproduce.papers import plan_table
from dct_flax.reproduce.tables import TABLES
from dct_flax.runs import write_run
from dct_flax.training import preflight
from input_pipeline.errors import UserError
from input_pipeline.sources.selection import imagenet_subset


@pytest.fixture
def plan(tmp_path):
    def plan(table, data, **overrides):
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        overrides = {"dtype": "float32"} | overrides
        return plan_table(TABLES[table], tmp_path / "w", data, overrides, timing=(1, 1))

    return plan


def get_directories(experiment):
    return {trial.directory for trial in experiment.trials.values()}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_is_a_full_grid_of_distinct_valid_trials(name, plan, data, tmp_path):
    entries = TABLES[name].entries
    rows, columns = {entry.row for entry in entries}, {entry.column for entry in entries}
    assert len({(e.row, e.column) for e in entries}) == len(entries) == len(rows) * len(columns)
    (tmp_path / "groups.csv").write_text("class,group\nblue,cold\nred,warm\n")
    experiment = plan(name, data, min_image_side=1, class_groups=str(tmp_path / "groups.csv"))
    assert not experiment.invalid
    assert len(get_directories(experiment)) == len(experiment.trials)


def test_tables_share_their_identical_trials(plan, data):
    names = "jpeg-1", "jpeg-3", "jpeg-6", "jpeg-7", "jpeg-9", "jpeg-figure-3", "lc-1", "lc-3"
    trials = {name: get_directories(plan(name, data)) for name in names}
    assert trials["jpeg-7"] < trials["jpeg-9"] < trials["jpeg-figure-3"]
    assert len(trials["jpeg-6"] & trials["jpeg-figure-3"]) == 8 + 8 + 1  # Training, cost, timing.
    assert len(trials["jpeg-1"] & trials["jpeg-3"]) == 1
    assert len(trials["lc-1"] & trials["lc-3"]) == 2


def test_other_settings_or_images_are_other_trials(plan, data, write_data, tmp_path):
    default = get_directories(plan("jpeg-1", data))
    for change in (
        {"seed": 1},
        {"num_steps": 3},
        {"crop_size": 64},
        {"max_examples": 4},
        {"variant__width": 0.5},
        {"augmentation__flip": False},
        {"dtype": "bfloat16"},
        {"schedule": "cosine"},
        {"warmup": 0.1},
        {"label_smoothing": 0.1},
        {"weight_averaging": 0.1},
        {"accumulation_steps": 2},
    ):
        assert not default & get_directories(plan("jpeg-1", data, **change)), change
    other_images = write_data(tmp_path / "same names", seed=1)
    assert not default & get_directories(plan("jpeg-1", other_images))
    moved = str(shutil.copytree(data, tmp_path / "moved"))
    assert default == get_directories(plan("jpeg-1", moved, loader="threads", log_every_steps=1))


def test_a_new_field_renames_a_trial_only_where_it_is_set(plan, data, monkeypatch):
    def plan_with_field(value):
        def get_extended_variant(config):
            return extended(**vars(variant_from_config(config)) | {"gated": value})

        for module in (trial_types, preflight):
            monkeypatch.setattr(module, "variant_from_config", get_extended_variant)
        return get_directories(plan("jpeg-8", data)), get_directories(plan("jpeg-1", data))

    extended = dataclasses.make_dataclass(
        "ResNetVariant", [("gated", bool, False)], bases=(ResNetVariant,), frozen=True
    )
    before = get_directories(plan("jpeg-8", data)), get_directories(plan("jpeg-1", data))
    assert plan_with_field(False) == before
    assert not set.union(*plan_with_field(True)) & set.union(*before)


def test_auto_is_the_fastest_dtype_until_a_trial_has_started_in_another(plan, data, monkeypatch):
    def get_trials(dtype):
        return get_directories(plan("jpeg-1", data, dtype=dtype))

    monkeypatch.setattr("dct_flax.reproduce.experiment.fastest_dtype", lambda: "bfloat16")
    assert get_trials("auto") == get_trials("bfloat16")
    min(get_trials("float32")).mkdir(parents=True)
    assert get_trials("auto") == get_trials("float32")


def test_a_table_that_an_earlier_release_split_differently_is_refused(plan, data):
    trial = next(iter(plan("jpeg-1", data).trials.values()))
    (trial.directory / "run").mkdir(parents=True)
    write_run(trial.directory / "run", trial.run)
    file = trial.directory / "run/run.json"
    fields = json.loads(file.read_text())
    fields["libraries"]["dct-flax"] = "0.2.0"
    file.write_text(json.dumps(fields))
    assert trial.directory in get_directories(plan("jpeg-1", data))

    fields["data"]["fingerprint"] = "another hold-out"
    file.write_text(json.dumps(fields))
    with pytest.raises(UserError, match=r"earlier release .* other splits or labels"):
        plan("jpeg-1", data)
    assert trial.directory not in get_directories(plan("jpeg-1", data, max_examples=4))


def test_overrides_reach_every_trial_but_never_undo_the_table(plan, data):
    experiment = plan("jpeg-2", data, crop_size=32, variant__frequencies=8, num_steps=2)
    assert experiment.ignored_keys == ["crop_size", "variant.frequencies"]
    settings = [trial.settings for trial in experiment.trials.values()]
    assert {each["crop_size"][0] for each in settings} == {28, 56, 112, 224}
    assert {each["variant.frequencies"] for each in settings} == {16, 32, 64}
    assert {each["steps"] for each in settings} == {2}

    trials = plan("lc-1", data, variant__depth=0.1, compression__method="ms").trials
    assert trials["densenet121-none"].run.variant.depth == 0.1
    assert trials["alexnet-none"].run.variant.depth == 1
    assert trials["alexnet-none"].run.preprocessing.compression is None


def test_only_imagenet_gets_the_papers_subset(plan, data, write_data, tmp_path):
    imagenet = write_data(tmp_path / "imagenet", [*imagenet_subset(), "n03028079"])
    trials = plan("jpeg-5", imagenet).trials
    assert len(trials["resnet50-fine"].dataset.class_names) == 211
    assert len(trials["resnet50-coarse"].dataset.class_names) == 12
    experiment = plan("jpeg-5", data)
    assert experiment.trials["resnet50-fine"].dataset.class_names == ("blue", "red")
    assert "class_groups" in experiment.invalid["resnet50-coarse"]


def test_parts_divide_the_training_evenly(plan, data):
    experiment = plan("jpeg-6", data)
    parts = [experiment.select_trials([], rank, 2) for rank in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(experiment.trials)
    assert [sum(bool(experiment.trials[name].run) for name in part) for part in parts] == [5, 5]


def test_usage_errors_are_raised_before_anything_runs(plan, data):
    with pytest.raises(UserError, match="needs --data"):
        plan("jpeg-1", None)
    with pytest.raises(UserError, match="no config key"):
        plan("jpeg-1", data, variant__wdth=1)
    with pytest.raises(UserError, match="batch_size"):
        plan("jpeg-7", data, batch_size=0)
    with pytest.raises(UserError, match="alexnet-rmm"):
        plan("lc-1", data).select_trials(["alexnet-rm"], 0, 1)
    with pytest.raises(UserError, match=r"Cannot run alexnet-lc8.*35"):
        plan("lc-3", data, crop_size=128).select_trials(["alexnet-lc8"], 0, 1)
