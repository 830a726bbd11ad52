"""Progress in images a second and time left: a bar on a terminal, a line now and then in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

Show = Callable[[int, str], None]

_FIGURES = "{rate_noinv_fmt}, {remaining} left{postfix}"


class _WholeLines:
    """Stands in for a terminal, on which tqdm would redraw one line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


_MEAN_RATE = {"smoothing": 0}  # So that the time left includes saves and scores.
_BAR = {"bar_format": "{desc} {percentage:3.0f}%|{bar}| " + _FIGURES}
_LINES = {"bar_format": "{desc} {percentage:.0f}%, " + _FIGURES, "file": _WholeLines()}
_LINES |= {"delay": 20, "mininterval": 20, "miniters": 1, "position": 0}


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Show]:
    """Yields a function that takes the count of images done so far, and a note to show.

    The clock starts at its first call, which leaves compilation out of the rate. Like `print`, it
    shows nothing while sys.stdout is None, as on a host that another speaks for.
    """
    with contextlib.ExitStack() as stack:
        meter: Any = None

        def show(done: int, note: str) -> None:
            nonlocal meter
            if meter is None:
                from tqdm import tqdm  # A short job shows no bar, and need not wait for this.

                style = (_BAR if sys.stderr.isatty() else _LINES) | _MEAN_RATE
                counts = {"initial": done, "total": total, "unit": " images"}
                meter = tqdm(desc=title, leave=False, disable=not sys.stdout, **counts, **style)
                stack.enter_context(meter)
            meter.set_postfix_str(note, refresh=False)
            meter.update(done - meter.n)

        yield show


def say(text: str) -> None:
    """Prints above any bar, and at once even into a file."""
    bars = sys.modules.get("tqdm")
    with bars.tqdm.external_write_mode() if bars else contextlib.nullcontext():
        print(text, flush=True)
