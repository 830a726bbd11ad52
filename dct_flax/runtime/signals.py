"""Puts off Ctrl-C, SIGTERM, SIGHUP and the time limit until the run can save."""

import contextlib
import errno
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

RESUME_EXIT_CODE = 75  # EX_TEMPFAIL of sysexits.h: run the same command again.
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """Whether this process has been asked to stop."""

    def __init__(self, time_limit: float | None) -> None:
        self._deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self.signalled = False

    def is_due(self, *, has_advanced: bool) -> bool:
        """The limit waits for some progress, or a job that is requeued might never finish."""
        return self.signalled or (has_advanced and time.monotonic() >= self._deadline)


@contextlib.contextmanager
def stop_requests(time_limit: float | None = None) -> Iterator[StopRequest]:
    """Yields a request that any of the signals makes. A second Ctrl-C interrupts at once."""
    stop = StopRequest(time_limit)

    def request(number: int, _: FrameType | None) -> None:
        if stop.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signalled = True
        with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that reads this.
            os.write(2, b"\nStopping as soon as all is saved.\n")  # It may cut into a print.

    with (
        _handled(request, signal.SIGINT, *_ENDINGS),
        contextlib.redirect_stdout(sys.stdout and _MaybeGone(sys.stdout)),
        contextlib.redirect_stderr(sys.stderr and _MaybeGone(sys.stderr)),
    ):
        yield stop


def exit_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """For start-up, when there is nothing to save yet but a job must still be requeued."""
    return _handled(lambda *_: sys.exit(RESUME_EXIT_CODE), *_ENDINGS)


class _MaybeGone:
    """A stream whose terminal or reader may go, which must not keep the run from saving."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with Path(os.devnull).open("w") as nowhere:  # Also for Python's flush at exit.
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _handled(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in numbers:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                    restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
