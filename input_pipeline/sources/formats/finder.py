"""Finds the image that a cell names: by its path, its bare name, or its name with no extension."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any

from input_pipeline.sources import names
from input_pipeline.sources.copies import id_of_file
from input_pipeline.sources.listing import IMAGE_SUFFIXES, Listing, list_images

_MAX_NAMESAKES_COMPARED = 4
_MAX_CACHED_SEARCHES = 4096


def _get_split(path: str) -> str | None:
    return names.split_in(names.find_split_directory(path))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _plain_stem(name: str) -> str:
    """A spreadsheet drops an id's leading zeros, and Windows and macOS ignore case."""
    stem = unicodedata.normalize("NFC", _stem(name)).casefold()
    return names.plain_name(stem) if stem[:1] == "0" or stem.endswith(".0") else stem


def _list_files(directory: str) -> set[str]:
    """One listing of a directory is far quicker than a system call for each file in it."""
    try:
        with os.scandir(directory) as entries:
            return {entry.name for entry in entries if entry.is_file()}
    except (OSError, ValueError):
        return set()


class ImageFinder:
    """Gives paths from `root`. It lists that directory only if some name is not a path."""

    def __init__(self, root: Path, listing: Listing | None = None) -> None:
        self.root, self._listing, self._prefix = root, listing, os.path.join(root, "")  # noqa: PTH118
        self._list_files = functools.cache(_list_files)
        self._find_cached = functools.lru_cache(_MAX_CACHED_SEARCHES)(self._find_directories)

    @functools.cached_property
    def _by_stem(self) -> dict[str, dict[str, list[str]]]:
        """The names of each stem's files, in each directory that has any."""
        found: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for encoded, files in (self._listing or list_images(self.root)).items():
            directory = os.fsdecode(encoded)
            for name in map(os.fsdecode, files):
                found[_plain_stem(name)].setdefault(directory, []).append(name)
        return dict(found)

    @functools.cached_property
    def _directories(self) -> dict[tuple[str, Hashable], set[str]]:
        """An index by property, since thousands of directories can each have a 0.jpg."""
        index = defaultdict(set)
        for directory in set[str]().union(*self._by_stem.values()):
            inner, parts = directory.split("/")[:-1], (self._prefix + directory).split("/")[:-1]
            keys: list[tuple[str, Hashable]] = [("name", name) for name in inner]
            keys += [("split", _get_split(directory))]
            keys += [("annotations", any(map(names.holds_annotations, inner)))]
            for end in range(1, len(parts) + 1):
                keys += [("ancestor", "/".join(parts[:end])), ("ending", tuple(parts[-end:]))]
            for key in keys:
                index[key].add(directory)
        return index

    def _get_directories(self, kind: str, value: Hashable) -> set[str]:
        return self._directories.get((kind, value), set())

    @functools.cached_property
    def _splits_reuse_names(self) -> bool:
        return any(
            len(directories) > 1 and {"train", "test"} <= set(map(_get_split, directories))
            for directories in self._by_stem.values()
        )

    def exact(self, typed: str, directory: str) -> str | None:
        """Returns the one spelling of a path from `directory`, or None if it is no file."""
        spellings = [typed]
        if "\\" in typed or not typed.isascii():  # As Windows and macOS write paths.
            portable = typed.replace("\\", "/")
            spellings += [unicodedata.normalize(form, portable) for form in ("NFC", "NFD")]
        for spelling in spellings:
            path = os.path.normpath(os.path.join(directory, spelling))  # noqa: PTH118
            parent, _, name = path.rpartition("/")
            if name in self._list_files(parent):
                if path.startswith(self._prefix) or spelling.startswith("/"):
                    return path.removeprefix(self._prefix)
                return os.path.relpath(path, self.root)
        return None

    def names_image(self, typed: str, directory: str) -> bool:
        if typed.lower().endswith(IMAGE_SUFFIXES) and self.exact(typed, directory):
            return True
        return bool(typed and self.search(typed, directory))

    def search(
        self, typed: str, directory: str, split: str | None = None, cells: Collection[str] = ()
    ) -> list[str]:
        """Returns the images that fit a name best, given its row's split and other cells."""
        parent, _, name = typed.replace("\\", "/").removeprefix("./").rpartition("/")
        if not (namesakes := self._by_stem.get(stem := _plain_stem(name))):
            return []
        matches = self._find_cached(stem, parent, directory, split)
        if len(matches) > 1:
            named = (matches & self._get_directories("name", cell) for cell in cells)
            matches = set[str]().union(*named) or matches
            matches = matches - self._get_directories("annotations", True) or matches
        ordered = sorted(matches, key=lambda each: each.split("/"))
        paths = [each + file for each in ordered for file in namesakes[each]]
        if len(paths) > 1:
            paths = [x for x in paths if _stem(x.rpartition("/")[2]) == _stem(name)] or paths
            paths = [x for x in paths if x.rpartition("/")[2] == name] or paths
        if 1 < len(paths) <= _MAX_NAMESAKES_COMPARED:  # Some archives hold their files twice.
            files = [os.fsencode(self._prefix + path) for path in paths]
            return paths[:1] if len(set(map(id_of_file, files))) == 1 else paths
        return paths

    def _find_directories(
        self, stem: str, parent: str, directory: str, split: str | None
    ) -> set[str]:
        """Returns the directories with a file of `stem`, preferring the table's and its split's."""
        matches: Any = self._by_stem[stem].keys()
        barred = set[str]()
        if parent:  # It may lack the outer directories, or have those of another machine.
            parts = parent.lstrip("/").split("/")
            endings = {"/".join(parts[start:]) + "/" for start in range(len(parts))}
            matches = matches & endings | matches & self._get_directories("ending", tuple(parts))
        elif self._splits_reuse_names:  # Then test/7.jpg must not stand in for a lost train/7.jpg.
            barred = self._get_directories("split", "train" if split == "test" else "test")
        nearby = matches & self._get_directories("ancestor", directory)
        matches = nearby - barred or set(matches) - barred
        return matches & self._get_directories("split", split or "train") or matches
