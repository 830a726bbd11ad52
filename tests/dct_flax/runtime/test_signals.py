import os
import signal
import subprocess
import sys

from dct_flax.runtime.signals import stop_requests
from tests.colour_task import ROOT

IN_A_TERMINAL = """
import fcntl, sys, termios, time
from dct_flax.reporting.progress import say
from dct_flax.runtime.signals import RESUME_EXIT_CODE, stop_requests

fcntl.ioctl(1, termios.TIOCSCTTY)
with stop_requests() as stop:
    say("Training.")
    while not stop.is_due(has_advanced=True):
        time.sleep(0.01)
    say("Saving.")
    print("Stopped.", file=sys.stderr)
sys.exit(RESUME_EXIT_CODE)
"""


def test_closing_the_terminal_asks_for_a_stop_and_printing_does_no_harm():
    ours, terminal = os.openpty()
    line = [sys.executable, "-c", IN_A_TERMINAL]
    run = subprocess.Popen(line, cwd=ROOT, stdout=terminal, stderr=terminal, start_new_session=True)
    os.close(terminal)
    assert os.read(ours, 9) == b"Training."
    os.close(ours)
    assert run.wait(60) == 75


def test_a_run_under_nohup_goes_on():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stop_requests() as stop:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert not stop.is_due(has_advanced=True)
