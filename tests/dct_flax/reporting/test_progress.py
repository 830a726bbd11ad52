import io
import sys

import tqdm

from dct_flax.reporting import progress


def test_a_log_gets_whole_lines_now_and_then(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(tqdm.std, "time", lambda: now)
    with progress.progress("Training", 1000) as show:
        for now, count in ((0, 100), (1, 120), (20, 500), (21, 520)):  # noqa: B007
            show(count, "loss 2")
            progress.say("This redraws a bar, but repeats no line.")
    assert capsys.readouterr().err == "Training 50%, 20.00 images/s, 00:25 left, loss 2\n"


def test_a_pause_to_score_does_not_blow_up_the_time_left(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(tqdm.std, "time", lambda: now)
    with progress.progress("Training", 1000) as show:
        for now, count in ((0, 0), (20, 490), (50, 500)):  # noqa: B007
            show(count, "")
    assert capsys.readouterr().err.endswith("10.00 images/s, 00:50 left\n")


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.progress("Training", 1000) as show:
        show(500, "")
    assert "\rTraining  50%|" in sys.stderr.getvalue()
