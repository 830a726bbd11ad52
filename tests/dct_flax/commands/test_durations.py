import argparse

import pytest

from dct_flax.commands.arguments import seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("45s", 45),
        ("90m", 5400),
        ("90 min", 5400),
        ("1.5H", 5400),
        ("1h30m", 5400),
        ("2d", 172_800),
        ("3:50:00", 13_800),
        ("48:00:00", 172_800),
        ("1-12:00:05", 129_605),
    ],
)
def test_durations(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize("text", ["", "90", "3:50", "1h30", "0s", "-5m", "5ms", "1:75:00", "nanh"])
def test_what_is_ambiguous_or_no_duration_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 45s"):
        seconds(text)
