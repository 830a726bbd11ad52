"""Plans a predefined table on the user's data. Overrides apply except where they would undo it."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dct_flax import __version__
from dct_flax.config import base_config, load_config
from dct_flax.datasets import SELECTION_KEYS, absolute
from dct_flax.models.options import AlexNetVariant
from dct_flax.models.variants import variant_from_config
from dct_flax.overrides import with_overrides
from dct_flax.reproduce.experiment import Experiment
from dct_flax.reproduce.grid import Setting, Table, Task
from dct_flax.reproduce.trial import TRIALS_DIRECTORY
from dct_flax.reproduce.trial_types import CostTrial, TimingTrial, TrainingTrial, get_network
from dct_flax.runs import RUN_FILE, Run, read_run
from dct_flax.training.preflight import new_run
from input_pipeline.errors import UserError
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.selection import IMAGENET_COARSE, IMAGENET_FINE, has_imagenet_subset


def plan_table(
    table: Table,
    workdir: Path,
    data: str | None,
    overrides: Mapping[str, Any],
    seeds: int = 1,
    timing: tuple[int, int] = (10, 25),
) -> Experiment:
    """Validates every trial before any runs. `timing` is the protocol's runs and batches."""
    applied = _filter_overrides(table, overrides)
    ignored = [key for key in overrides if key not in applied]
    experiment = Experiment(table, workdir, data, seeds, applied, ignored)
    required, trials = experiment.list_required_trials(), experiment.trials
    training_names = [name for name, (kind, *_) in required.items() if kind == "train"]
    if training_names and not data:
        raise UserError(f"{table.name} trains networks, so it needs --data.")
    open_data = functools.cache(functools.partial(open_dataset, data or ""))
    compares_tasks = any(entry.setting.task == "fine" for entry in table.entries)

    for name, (kind, setting, seed_offset) in required.items():
        config = _load_setting(table, setting, applied)
        config.seed += seed_offset
        if kind == "train":
            if setting.task:
                _select_classes(config, setting.task, has_imagenet_subset(open_data()))
            dataset = open_data(**{key: config[key] for key in SELECTION_KEYS})
        try:
            if kind == "cost":
                trials[name] = CostTrial(workdir, get_network(config))
            elif kind == "timing":
                in_float32 = {"dtype": "float32"} | applied
                timed = {c: _load_setting(table, Setting(c), in_float32) for c in table.timed}
                trials[name] = TimingTrial(workdir, timed, data, *timing)
            elif compares_tasks and setting.task == "coarse" and not config.class_groups:
                raise UserError("Coarse classes need --config.class_groups for this data.")
            else:
                trials[name] = TrainingTrial(workdir, new_run(config, dataset, data), dataset)
        except UserError as error:
            experiment.invalid[name] = str(error)
    essential = training_names or list(required)
    if all(name in experiment.invalid for name in essential):
        raise UserError(experiment.invalid[essential[0]])
    experiment.resolve_dtype()
    _check_stored_splits(experiment)
    return experiment


def _check_stored_splits(experiment: Experiment) -> None:
    """Raises UserError if an earlier release split or labelled the same data differently."""
    runs = [trial.run for trial in experiment.trials.values() if trial.run]
    fingerprints = {_identify_data(run): run.data and run.data.fingerprint for run in runs}
    for file in (experiment.workdir / TRIALS_DIRECTORY).glob(f"*/run/{RUN_FILE}") if runs else ():
        if f'"dct-flax": "{__version__}"'.encode() in file.read_bytes():
            continue
        stored = read_run(file.parent)
        expected = fingerprints.get(_identify_data(stored))
        if expected and stored.data and stored.data.fingerprint != expected:
            raise UserError(
                f"An earlier release trained {file.parent} on other splits or labels than "
                f"--data={experiment.data} has now. Choose another --workdir. `eval` and `compare` "
                "still open the finished runs."
            )


def _identify_data(run: Run) -> tuple[Any, ...]:
    selection = run.config.to_dict() | {"class_groups": absolute(run.config.class_groups)}
    return run.data and run.data.location, *(selection[key] for key in SELECTION_KEYS)


def _select_classes(config: ConfigDict, task: Task, is_imagenet: bool) -> None:
    """ImageNet gets the paper's subset. Other data keeps its classes, or the user's groups."""
    groups = config.class_groups or (IMAGENET_COARSE if is_imagenet else None)
    if task == "fine":
        groups = IMAGENET_FINE if groups in (IMAGENET_COARSE, IMAGENET_FINE) else None
    elif groups == IMAGENET_FINE:
        groups = IMAGENET_COARSE
    config.class_groups = groups


def _filter_overrides(table: Table, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `overrides` without the keys that the table fixes or varies, or no network has."""
    with_overrides(base_config(), overrides)  # A mistyped key or value is an error all the same.
    settings = [entry.setting for entry in table.entries]
    options = [_get_variant_options(config) for config in {setting.config for setting in settings}]
    ignored = {"model"}.union(*(setting.fixed for setting in settings))
    for key in overrides:
        if key.startswith("variant.") and len({each[key] for each in options if key in each}) != 1:
            ignored.add(key)
    return {key: value for key, value in overrides.items() if key not in ignored}


def _load_setting(table: Table, setting: Setting, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a setting's config. Options of another family of networks are skipped."""
    options = _get_variant_options(setting.config)
    applied = {k: v for k, v in overrides.items() if k in options or not k.startswith("variant.")}
    config = load_config(setting.config, {**table.defaults, **applied, **setting.fixed})
    if setting.width_factor != 1:
        config.variant.width = max(1 / 64, variant_from_config(config).width * setting.width_factor)
    return config


@functools.cache
def _get_variant_options(config: str) -> dict[str, Any]:
    variant = variant_from_config(load_config(config))
    unused = ("name", "depth") if isinstance(variant, AlexNetVariant) else ("name",)
    return {f"variant.{key}": value for key, value in vars(variant).items() if key not in unused}
