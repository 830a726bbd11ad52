"""Gives dct-flax the reader's dependencies and extras too, so that each is stated once."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class SharedDependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        file = Path(self.root, "input_pipeline/pyproject.toml")
        reader = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
        lists = [self.config["dependencies"], reader["dependencies"]]
        lists += reader["optional-dependencies"].values()
        metadata["dependencies"] = [line for lines in lists for line in lines]
