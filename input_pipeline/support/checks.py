"""Refusing a setting that is not among its choices, or outside its range."""

from collections.abc import Collection

from input_pipeline.errors import UserError
from input_pipeline.support.suggestions import did_you_mean


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        names = list(map(str, choices))
        advice = did_you_mean(str(value), names)
        raise UserError(f"{name} is {value!r}; choose from {', '.join(names)}. {advice}".rstrip())


def require_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise UserError(f"{name} is {value}; it must be from {low} to {high}.")
