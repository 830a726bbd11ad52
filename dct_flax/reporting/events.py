"""Scalars for TensorBoard. Its own writers and CLU's import TensorFlow, so this uses its parts."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_PREFIX = "events.out.tfevents."
_SUFFIX = ".dct-flax"
_SHOWN = {
    "train": ("loss", "top1", "learning_rate", "images_per_second", "input_wait"),
    "eval": ("loss", "top1", "top5"),
}


class EventFile:
    """The events of one start of a run."""

    def __init__(self, directory: Path) -> None:
        # A TensorBoard that is already running reads a file of a later name from its start.
        self._file = directory / f"{_PREFIX}{time.time():.3f}{_SUFFIX}"

    def remove_earlier(self) -> None:
        """The files of earlier starts may hold steps that will be taken again."""
        for earlier in self._file.parent.glob(f"{_PREFIX}*{_SUFFIX}"):
            earlier.unlink()

    def write(self, group: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab") as stream:
            records = RecordWriter(stream)
            if stream.tell() == 0:
                header = Event(wall_time=time.time(), file_version="brain.Event:2")
                records.write(header.SerializeToString())
            for row in rows:
                records.write(_event(group, row).SerializeToString())


def _event(group: str, row: Mapping[str, Any]) -> Event:
    values = [
        Summary.Value(tag=f"{group}/{key}", simple_value=row[key])
        for key in _SHOWN[group]
        if row.get(key) is not None
    ]
    when = row.get("time") or time.time()
    return Event(wall_time=when, step=row["step"], summary=Summary(value=values))
