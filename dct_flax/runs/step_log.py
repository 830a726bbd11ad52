"""A run's logs: one JSON object a line, each with its `step`."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class StepLog:
    file: Path

    def append(self, row: dict[str, Any]) -> None:
        with self.file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(row) + "\n")

    def record(self, step: int, row: dict[str, Any]) -> None:
        """Makes this the last row, in place of any that a killed run left from `step` on."""
        self.forget_after(step - 1)
        self.append({"step": step, **row})

    def rows(self) -> list[dict[str, Any]]:
        return [row for row, _ in self._rows_and_ends()]

    def forget_after(self, step: int) -> None:
        """Drops what a killed run logged past its last checkpoint, since that will run again."""
        ends = [end for row, end in self._rows_and_ends() if row["step"] <= step]
        with self.file.open("ab") as stream:
            stream.truncate(max(ends, default=0))

    def _rows_and_ends(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Passes over what is not a whole row: a kill tears a line, and a power cut zeroes some."""
        lines = self.file.read_bytes().splitlines(keepends=True) if self.file.exists() else []
        end = 0
        for line in lines:
            end += len(line)
            with contextlib.suppress(ValueError):
                if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
                    yield row, end
