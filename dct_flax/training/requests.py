"""When a run stops, and when it saves by the clock. All hosts reach the same answer."""

import time
from collections.abc import Callable

import jax

from dct_flax.runtime import hosts

_SECONDS_BETWEEN_MEETINGS = 1.0
_MEETINGS_TO_TIME = 16  # The first steps of a start say little of the later ones' pace.
_WRITING_ALLOWANCE = 0.1  # Of the time between checkpoints.


class Requests:
    """Several hosts meet about once a second, since a barrier in every step would slow them all."""

    def __init__(self, is_asked_to_stop: Callable[[], bool], minutes_between_saves: float) -> None:
        self._is_asked_to_stop = is_asked_to_stop
        self._patience = 60 * minutes_between_saves * (1 - _WRITING_ALLOWANCE)
        self._meetings, self._stride, self._met_at_step = 0, 1, 0
        self._met_at = time.monotonic()
        self.to_stop = False
        self.saved()

    def saved(self) -> None:
        self.to_save, self._saved_at = False, time.monotonic()

    def agree(self, step: int, *, now: bool = False) -> None:
        """Updates `to_stop` and `to_save`. Every host must call it with the same steps."""
        if not now and step < self._met_at_step + self._stride:
            return
        clock, stride = time.monotonic(), self._stride
        since = clock - self._met_at
        if not now and jax.process_count() > 1 and self._meetings >= _MEETINGS_TO_TIME:
            stride = max(1, min(2 * stride, int(stride * _SECONDS_BETWEEN_MEETINGS / since)))
        # The next chance to save comes as long from now as the last one was ago.
        overdue = not now and clock + since - self._saved_at >= self._patience
        stops, saves, strides = zip(
            *hosts.gather((self._is_asked_to_stop(), overdue, stride)), strict=True
        )
        self.to_stop, self.to_save, self._stride = any(stops), any(saves), min(strides)
        self._meetings, self._met_at_step, self._met_at = self._meetings + 1, step, clock
