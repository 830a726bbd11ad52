"""How --config.KEY=VALUE changes a config."""

import ast
import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.errors import UserError
from input_pipeline.support.checks import require_choice
from input_pipeline.support.suggestions import did_you_mean

# The override recipe=NAME stands for all of these. Other overrides win over them.
RECIPES = {
    "modern": {
        "schedule": "cosine",
        "warmup": 0.05,
        "label_smoothing": 0.1,
        "weight_averaging": 0.05,
        "augmentation.min_area": 0.35,
        "augmentation.brightness": 0.2,
        "augmentation.contrast": 0.2,
        "augmentation.saturation": 0.2,
        "augmentation.mixup": 0.1,
    }
}

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy with dotted keys set. A string is read as the key's own type."""
    config = copy.deepcopy(config)
    keys = [*config_keys(config), "recipe"]
    if "recipe" in overrides:
        others = dict(overrides)
        require_choice("recipe", recipe := others.pop("recipe"), RECIPES)
        overrides = RECIPES[recipe] | others
    if "num_epochs" in overrides:
        config.num_steps, config.min_steps = None, 0  # Or they would silently win over the user.
    for key, value in overrides.items():
        if key not in keys:
            advice = did_you_mean(key, keys, f"The keys are {', '.join(keys)}.")
            raise UserError(f"There is no config key {key!r}. {advice}")
        group_name, _, leaf = key.rpartition(".")
        group = config[group_name] if group_name else config
        kind = group.get_type(leaf)
        try:
            group[leaf] = _parse_value(value, kind) if isinstance(value, str) else value
        except (KeyError, TypeError, ValueError):
            expected = _KINDS.get(kind, f"a {kind.__name__}")
            raise UserError(f"config.{key} must be {expected}, not {value!r}.") from None
    return config


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy with just these dotted keys set, as they are."""
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(values)
    return config


def config_keys(config: ConfigDict) -> list[str]:
    return list(flatten(config.to_dict()))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves under dotted keys, as overrides name them."""
    leaves: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[prefix + key] = value
    return leaves


def _parse_value(text: str, kind: type) -> Any:
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind in (int, float):
        return kind(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
