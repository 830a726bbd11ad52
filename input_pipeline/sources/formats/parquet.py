"""Parquet and Arrow files with a column of encoded images, as Hugging Face's libraries write."""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from input_pipeline.errors import DataError
from input_pipeline.sources.copies import id_of_bytes
from input_pipeline.sources.formats import shards
from input_pipeline.sources.formats.parquet_pages import Locator, unpack
from input_pipeline.sources.formats.shards import Rows
from input_pipeline.sources.records import Collection, Options
from input_pipeline.sources.table import Table, format_cell
from input_pipeline.support.atomic import replacing
from input_pipeline.support.cache import cache_directory
from input_pipeline.support.suggestions import some_of

_IMAGES_PER_BATCH = 16
_BUFFER_BYTES = 1 << 20  # Without a buffer, Arrow reads a whole row group into memory.


class _ParquetStore(shards.ShardStore):
    def read(self, position: int) -> bytes:
        data, (*_, unpacked_length, start, end) = super().read(position), self.rows.item(position)
        return unpack(data, unpacked_length)[start:end] if unpacked_length else data


def read_collection(root: Path, files: Sequence[Path], options: Options) -> Collection:
    splits = shards.name_splits(root, files, options.version)
    arguments = options.file_column, options.label_column
    return shards.read_shards(root, splits, _build_index, *arguments, store_type=_ParquetStore)


def read_table(path: Path) -> Table:
    """Reads a Parquet table that names image files."""
    with _report_damage(path):
        table = pyarrow.parquet.ParquetFile(path).read()
    columns = _format_columns(table)
    return Table(path, list(columns), list(columns.values()), range(1, len(table) + 1))


@contextlib.contextmanager
def _report_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(
            f"{file} is not a whole {file.suffix[1:].title()} file ({error}). Download it again; "
            "a clone of a repository needs `git lfs pull`."
        ) from None


def _format_columns(table: pyarrow.Table) -> dict[str, list[str]]:
    """Returns the columns as text, without those that Python cannot represent."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        with contextlib.suppress(pyarrow.ArrowException, ValueError, OverflowError):
            columns[name] = list(map(format_cell, column.to_pylist()))
    return columns


def _has_bytes(kind: pyarrow.DataType) -> bool:
    if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)


def _build_index(shard: Path, file_column: str | None, label_column: str | None) -> shards.Index:
    is_arrow = shard.suffix.lower() == ".arrow"
    with _report_damage(shard):
        if is_arrow:
            buffer = pyarrow.memory_map(str(shard)).read_buffer()
            is_file = buffer[:6].to_pybytes() == b"ARROW1"
            table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(
                buffer
            ).read_all()
        else:
            file = pyarrow.parquet.ParquetFile(shard, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema = table.schema if is_arrow else file.schema_arrow
        if not (binary := [field.name for field in schema if _has_bytes(field.type)]):
            return shards.Index(b"", {}, {})
        images = [name for name in binary if name == (file_column or "image")]
        if len(images := images or ([] if file_column else binary)) != 1:
            raise DataError(
                f"{shard} has encoded images in the columns {some_of(binary)}. "
                "Set file_column to one of them."
            )
        subfields = [field.name for field in getattr(schema.field(images[0]).type, "fields", ())]
        image = f"{images[0]}.bytes" if subfields else images[0]
        names = [f"{images[0]}.path"] * ("path" in subfields) + [
            field.name
            for field in schema
            if field.name == label_column
            or "label" in field.name.lower()
            or not field.type.num_fields
            if field.name not in binary and schema.names.count(field.name) == 1
        ]
        flat = (table if is_arrow else file.read(names)).flatten()
        columns = _format_columns(flat.select([x for x in names if x in flat.column_names]))
        rows = _locate_arrow(flat[image], buffer) if is_arrow else _locate_pages(shard, file, image)
        unpacked_file = ""
        if rows is None:
            batches = flat[image].chunks if is_arrow else _read_batches(file, image)
            rows, unpacked_file = _unpack_images(shard, image, batches)
    if rows and not any(row[2] for row in rows):
        raise DataError(f"{shard} holds the paths of its images, but not the images themselves.")
    if names and names[0].endswith(".path"):  # Under a name that the resolver never takes as label.
        columns["image.path"] = columns.pop(names[0], [""] * len(rows))
    return shards.Index(shards.pack_rows(rows), columns, _read_class_names(schema), unpacked_file)


def _read_class_names(schema: pyarrow.Schema) -> dict[str, list[str]]:
    """Returns the names of each ClassLabel feature."""
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = (description.get("info", {}).get("features") or {}).items()
    return {key: x["names"] for key, x in features if isinstance(x, dict) and x.get("names")}


def _read_batches(file: Any, column: str, row_groups: list[int] | None = None) -> Iterator[Any]:
    for batch in file.iter_batches(_IMAGES_PER_BATCH, row_groups, [column], use_threads=False):
        yield pyarrow.Table.from_batches([batch]).flatten().column(0)


def _locate_arrow(column: pyarrow.ChunkedArray, buffer: pyarrow.Buffer) -> Rows | None:
    """Returns where the images are in the memory-mapped file, or None if it is compressed."""
    rows = []
    for chunk in filter(len, column.chunks):
        _, offsets, values = chunk.buffers()
        if not 0 <= (base := values.address - buffer.address) <= buffer.size:
            return None
        bounds = memoryview(offsets).cast("i" if chunk.type == pyarrow.binary() else "q")
        for start, end in itertools.pairwise(bounds[chunk.offset :][: len(chunk) + 1]):
            rows.append((id_of_bytes(values[start:end].to_pybytes()), base + start, end - start))
    return rows


def _locate_pages(shard: Path, file: Any, image: str) -> Rows | None:
    """Returns where the images are in a Parquet file, or None if they cannot be read singly."""
    metadata, rows = file.metadata, []
    index = [metadata.schema.column(i).path for i in range(metadata.num_columns)].index(image)
    with shard.open("rb") as stream:
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(index)
            if chunk.compression not in ("SNAPPY", "UNCOMPRESSED"):
                return None
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            span = range(start, start + chunk.total_compressed_size)
            locator = Locator(stream, span, chunk.compression == "SNAPPY")
            for batch in _read_batches(file, image, [group]):
                for data in batch.to_pylist():
                    if not (location := locator.locate(data or b"")):
                        return None
                    rows.append((id_of_bytes(data or b""), *location))
    return rows


def _unpack_images(shard: Path, image: str, batches: Iterator[Any]) -> tuple[Rows, str]:
    digest = hashlib.sha256(bytes(shard.resolve()) + image.encode()).hexdigest()[:16]
    path, rows = cache_directory("unpacked") / f"{shard.stem}.{digest}", []
    logging.getLogger(__name__).warning("%s is compressed, so it is unpacked to %s.", shard, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary_path, temporary_path.open("wb") as file:
        for data in (value or b"" for batch in batches for value in batch.to_pylist()):
            rows.append((id_of_bytes(data), file.tell(), file.write(data)))
    return rows, str(path)
