"""Reads a CSV, JSON or text table that names image files, and matches its rows to them."""

import functools
import re
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.sources import names
from input_pipeline.sources import table as tables
from input_pipeline.sources.formats.finder import ImageFinder
from input_pipeline.sources.formats.shards import import_optional
from input_pipeline.sources.records import Options, Records
from input_pipeline.sources.resolver.columns import Columns
from input_pipeline.sources.table import LABEL_COLUMNS, Table
from input_pipeline.support.suggestions import some_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_SAMPLED_ROWS = 200
_MAX_AMBIGUOUS_MATCHES = 2_000_000  # Over all rows. Each can match a file in every directory.
# A list has no header. The file comes first, and only its name may hold spaces.
_LIST_LINE = re.compile(r"\s*(.*?\.(?i:jpe?g|png|bmp|tiff?|webp|ppm)|\S+)(?:\s+(.*?))?\s*")
_LABEL_AND_NUMBERS = re.compile(r"(\S+)(\s+[-\d.]+){2,}|(\d+)\s+\d+")
_TABLE_WORD = re.compile(r"(?i)[-_ .]?(labels?|list|annotations?|metadata|images|split|set|data)")


class NoImagesError(DataError):
    """A table that has no column of images."""


def read_label_table(path: Path, finder: ImageFinder, options: Options) -> Table | None:
    """Returns the table in a file, or None if its first rows name no image."""
    if path.suffix.lower() == ".parquet":
        return import_optional("input_pipeline.sources.formats.parquet").read_table(path)
    start = tables.read_start(path)
    is_image = functools.partial(finder.names_image, directory=str(path.parent))
    if "json" in path.suffix.lower():
        cells = re.findall(r'"([^"\n]*)"|(\d+)', start)[: 5 * _SAMPLED_ROWS]
        is_flat = not re.match(r'\s*{\s*"[^"]*"\s*:\s*\[\s*[{\[]|\s*{\s*"info"', start)
        has_images = is_flat and any(is_image(text or number) for text, number in cells)
        return tables.read_json(path) if has_images else None
    requested = {"file": options.file_column, "label": options.label_column}
    headings = LABEL_COLUMNS | {key: [tables.plain_heading(x)] for key, x in requested.items() if x}
    header = tables.header_with(start, headings) or tables.header_above(start, is_image)
    if header and header.number:
        return tables.read_csv(path, header)
    if path.suffix.lower() == ".csv" and header and header.separator in start:
        raise tables.missing_header(path, LABEL_COLUMNS)
    if not any(is_image(file) for file, _ in list(_parse_list(start).values())[:_SAMPLED_ROWS]):
        return None
    return Table.from_rows(path, ["file", "label"], _parse_list(tables.read_text(path)))


def _parse_list(text: str) -> dict[int, tuple[str, str]]:
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.startswith("#") and (match := _LIST_LINE.fullmatch(line)):
            rest = (match[2] or "").partition("\t")[0]
            boxed = _LABEL_AND_NUMBERS.fullmatch(rest)  # A box or other ids may follow the label.
            rows[number] = match[1], (boxed and boxed[1]) or rest
    return rows


def match_table(table: Table, finder: ImageFinder, options: Options) -> Columns:
    """Finds each row's image. A row's split only chooses among files of one name."""
    path, directory = table.path, str(table.path.parent)
    is_nested = not finder.root.is_relative_to(path.parent)
    is_nested &= options.version > 2 or path.is_relative_to(finder.root)
    titles = [_TABLE_WORD.sub("", path.stem), path.parent.name if is_nested else ""]
    split = next(filter(names.split_in, titles), "")  # Of train.csv, or of test/metadata.csv.
    index = _find_file_column(table, finder, options, names.split_in(split))
    label_indices = Columns(Records(table, index), options).candidates[:1]
    table = table.drop_blank_rows([index, *label_indices])
    columns = Columns(records := Records(table, index, split), options)
    rows = zip(table.get_column(index), table.cells[index], columns.read_splits([]), strict=True)
    ambiguous_count = 0
    for row, (name, cell, row_split) in enumerate(rows):
        if file := finder.exact(name, directory) or (
            cell != name and finder.exact(cell, directory)
        ):
            records.paths.append(file)
            continue
        cells = [table.get_column(other)[row] for other in range(len(table.header))]
        matches = finder.search(name, directory, names.split_in(row_split or split), cells)
        records.paths.append(matches[0] if len(matches) == 1 else "")
        if len(matches) != 1:
            cause = f"there is no file {name!r} in {finder.root}" if name else "the file is blank"
            cause = f"{name!r} could be any of {some_of(matches, 3)}" if matches else cause
            records.unmatched.append((table.row_numbers[row], cause))
            if (ambiguous_count := ambiguous_count + len(matches)) > _MAX_AMBIGUOUS_MATCHES:
                tables.raise_problems(path, records.unmatched)
    return columns


def _find_file_column(
    table: Table, finder: ImageFinder, options: Options, split: str | None
) -> int:
    if options.file_column:
        return table.find_column("file_column", options.file_column)
    usual = [i for i, heading in enumerate(table.headings) if heading in LABEL_COLUMNS["file"]]
    if "file" in table.headings:
        return table.headings.index("file")
    directory = str(table.path.parent)
    sample = table.select(range(0, len(table), len(table) // _SAMPLED_ROWS + 1))
    for index in usual:
        if all(finder.exact(cell, directory) for cell in sample.get_column(index)):
            return index
    matches = [
        [finder.search(cell, directory, split)[:1] for cell in sample.get_column(index)]
        for index in range(len(table.header))
    ]
    scores = [
        # A row number can equal an image's name by chance, so the column name has much weight.
        len({paths[0] for paths in column if paths})
        * (1 + (index in usual) + bool(tables.IMAGE_HEADING.search(table.headings[index])))
        for index, column in enumerate(matches)
    ]
    if not any(scores) and not usual:
        raise NoImagesError(
            f"No column of {table.path} names an image in {finder.root}. Give --data "
            "a directory that holds both the table and the images."
        )
    best = [i for i, score in enumerate(scores) if score == max(scores)] if any(scores) else usual
    if any(matches[index] != matches[best[0]] for index in best):
        raise table.make_ambiguity_error("file", best)
    return best[0]
