"""WebDataset's tar shards, in which the files of one example share a key before the first dot."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.errors import DataError
from input_pipeline.sources.copies import content_id
from input_pipeline.sources.formats import shards
from input_pipeline.sources.listing import IMAGE_SUFFIXES, is_hidden
from input_pipeline.sources.records import Collection, Options
from input_pipeline.sources.table import Table, read_text
from input_pipeline.support.suggestions import some_of

_TEXT_EXTENSIONS = ("cls", "cls2", "class", "label", "index", "id", "txt")
_MAX_TEXT_BYTES = 1 << 20
_BLOCK_BYTES = 512
_MAX_END_BYTES = 22 * _BLOCK_BYTES  # An end marker and its padding.
# The name, size, checksum, type, link target, magic and name prefix of POSIX's ustar header.
_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_PAX_RECORD = re.compile(rb"^\d+ (path|linkpath|size)=(.*)$", re.MULTILINE)
_GNU_KEYS = {b"L": b"path", b"K": b"linkpath"}  # The types of GNU's headers for long names.
_PAX, _HARD_LINK, _REGULAR_TYPES = b"x", b"1", (b"0", b"", b"7")


class _Member(NamedTuple):
    descriptor: int  # Of the shard.
    offset: int
    size: int

    def read(self, length: int, start: int = 0) -> bytes:
        length = max(0, min(length, self.size - start))
        return os.pread(self.descriptor, length, self.offset + start)


Example = dict[str, _Member]  # By extension, such as "jpg" or "output.cls".


def read_collection(root: Path, files: Sequence[Path], options: Options) -> Collection:
    splits = shards.name_splits(root, files, options.version)
    collection = shards.read_shards(root, splits, _build_index, options.file_column)
    table = collection.tables[0].table
    if table.header == ["__key__"]:
        raise DataError(f"{files[0]} is no WebDataset shard with labels. Unpack {files[0]}.")
    common = Path(os.path.commonpath([file.parent for file in files]))
    limit = (root if root.is_dir() else common).parents[: 1 if options.version < 3 else 0]
    directories = [x for x in (common, *common.parents) if x == common or x.is_relative_to(root)]
    lists = [file for x in (*directories, *limit) if (file := x / "classnames.txt").exists()]
    names = read_text(lists[0]).strip().splitlines() if lists else []
    table.class_names = {name: names for name in table.header if name.split(".")[-1] == "cls"}
    return collection


def _read_members(descriptor: int) -> Iterator[tuple[str, _Member]]:
    """Yields the files of a tar, or of several concatenated. Raises ValueError for a damaged one.

    `tarfile` takes about as long for an example's headers as the reader takes for its thumbnail.
    """
    offset, overrides, members = 0, dict[bytes, bytes](), dict[bytes, _Member]()
    while len(header := os.pread(descriptor, _BLOCK_BYTES, offset)) == _BLOCK_BYTES:
        if not any(header):
            tail = os.pread(descriptor, _MAX_END_BYTES + _BLOCK_BYTES, offset)
            if (zero_count := len(tail) - len(tail.lstrip(b"\0"))) > _MAX_END_BYTES:
                raise ValueError(f"it has zeros from byte {offset}, as an unfinished download has")
            if zero_count == len(tail):
                return
            offset += zero_count
            continue
        fields = [field.partition(b"\0")[0] for field in _HEADER.unpack(header)]
        name, octal_size, checksum, kind, link, magic, prefix = fields
        # The sum takes the checksum's own 8 bytes for spaces.
        if checksum.strip().lstrip(b"0") != b"%o" % (sum(header) - sum(header[148:156]) + 256):
            raise ValueError(f"it has no valid header at byte {offset}")
        size = int(overrides.get(b"size", 0)) or int(octal_size.strip() or b"0", 8)
        if not 0 <= size < 1 << 62:
            raise ValueError(f"its header at byte {offset} gives the size {size}")
        member = _Member(descriptor, offset + _BLOCK_BYTES, 0 if kind == _HARD_LINK else size)
        offset = member.offset + member.size + -member.size % _BLOCK_BYTES
        if kind == _PAX:
            overrides |= _PAX_RECORD.findall(member.read(_MAX_TEXT_BYTES))
        elif kind in _GNU_KEYS:
            overrides[_GNU_KEYS[kind]] = member.read(_MAX_TEXT_BYTES).rstrip(b"\0")
        else:
            name = prefix + b"/" + name if prefix and magic == b"ustar" else name
            name, link = overrides.get(b"path", name), overrides.get(b"linkpath", link)
            overrides = {}
            if kind in _REGULAR_TYPES or (kind == _HARD_LINK and link in members):
                members[name] = members[link] if kind == _HARD_LINK else member
                yield os.fsdecode(name), members[name]
    raise ValueError("it has no end marker")


def _group_members(members: Iterator[tuple[str, _Member]]) -> list[tuple[str, Example]]:
    """Returns each key with its files. A repeated extension starts another example."""
    examples: list[tuple[str, Example]] = []
    latest: dict[str, Example] = {}
    for path, member in members:
        directory, separator, name = path.rpartition("/")
        if name and not is_hidden(os.fsencode(name)):
            stem, _, extension = name.partition(".")
            key, extension = directory + separator + stem, extension.lower()
            if key not in latest or extension in latest[key]:
                latest[key] = {}
                examples.append((key, latest[key]))
            latest[key][extension] = member
    return examples


def _build_index(shard: Path, image_extension: str | None) -> shards.Index:
    rows: list[tuple[int, ...]] = []
    objects, skipped_keys = {}, []
    with shard.open("rb") as file:
        try:
            examples = _group_members(_read_members(file.fileno()))
        except ValueError as error:
            raise DataError(f"{shard} is damaged, cut short or compressed: {error}.") from None
        for key, parts in examples:
            images = [x for x in parts if f".{x}".endswith(IMAGE_SUFFIXES)]
            if image_extension not in images and (len(images) > 1 or (images and image_extension)):
                hint = "Set file_column to the one to read."
                raise DataError(f"{shard}: {key} has the images {some_of(images)}. {hint}")
            if images:
                image = parts[image_extension or images[0]]
                objects[len(rows)] = _read_annotations(parts) | {"__key__": key}
                rows.append((content_id(image.read, image.size), image.offset, image.size))
            elif any(extension.endswith("cls") for extension in parts):
                raise DataError(f"{shard}: {key} has a class but no image.")
            else:
                skipped_keys.append(key)
    table = Table.from_objects(shard, objects)
    columns = {name: table.get_column(index) for index, name in enumerate(table.header)}
    return shards.Index(shards.pack_rows(rows), columns, {}, skipped_keys=skipped_keys)


def _read_annotations(parts: Example) -> dict[str, Any]:
    """Returns an example's text files and JSON keys. Invalid JSON gives no keys."""
    columns: dict[str, Any] = {}
    for extension, member in parts.items():
        if (kind := extension.rpartition(".")[2]) == "json" or kind in _TEXT_EXTENSIONS:
            text = member.read(_MAX_TEXT_BYTES).decode("utf-8-sig", "replace")
            with contextlib.suppress(ValueError):
                value = json.loads(text) if kind == "json" else text
                columns = (
                    value | columns if isinstance(value, dict) else columns | {extension: value}
                )
    return columns
