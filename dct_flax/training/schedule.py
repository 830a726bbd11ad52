"""A run's learning rate at each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dct_flax.hyperparameters import Hyperparameters

_COSINE_FLOOR = 1e-3  # As a fraction of the peak. The papers' staircase ends there too.
_ROUNDING = 1e-9  # Keeps 65 * (20 / 65) from landing just past step 20.


@dataclass(frozen=True)
class Schedule:
    """Steps count from 0. Each extension of the run goes through the whole shape again.

    Plain Python, since Optax's schedules would queue behind the step on the device.
    """

    hparams: Hyperparameters
    length: int
    extensions: Sequence[tuple[int, int]] = ()  # The first step and the end of each.

    def rate(self, step: int) -> float:
        for first, end in reversed(self.extensions):
            if step >= first:  # A short one has no time to settle from the full rate.
                damping = min(1, (end - first) / first)
                return damping * Schedule(self.hparams, end - first).rate(step - first)
        step = min(step, self.length - 1)
        rising = math.ceil(self.hparams.warmup * self.length - _ROUNDING)
        rate = self.hparams.learning_rate / 10 ** self._decays(step)
        if step < rising:
            return rate * (step + 1) / rising
        if self.hparams.schedule == "cosine":
            angle = math.pi * (step - rising) / (self.length - rising)
            return rate * (_COSINE_FLOOR + (1 - _COSINE_FLOOR) * (1 + math.cos(angle)) / 2)
        return rate

    def steps_since_decay(self, step: int) -> int:
        """Counts the steps since the rate last fell tenfold at once, `step` included."""
        for first, end in reversed(self.extensions):
            if step >= first and end >= 2 * first:
                return Schedule(self.hparams, end - first).steps_since_decay(step - first)
        first = math.ceil((self._decays(step) - _ROUNDING) * self.length * self.hparams.decay_every)
        return step - max(first, 0) + 1

    def _decays(self, step: int) -> int:
        if self.hparams.schedule != "staircase":
            return 0
        period = self.length * self.hparams.decay_every
        return int(min(step, self.length - 1) / period + _ROUNDING)
