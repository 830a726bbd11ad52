"""Reads a table, as people, spreadsheets and scripts save it."""

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.errors import DataError
from input_pipeline.support.suggestions import did_you_mean, some_of

Headings = Mapping[str, Sequence[str]]  # For each column, the headings that it may have.
Problems = list[tuple[int, str]]  # A row's number, and what is wrong with it.

LABEL_COLUMNS = {
    "file": ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "img"),
    "label": ("label", "labels", "class", "classid", "classname", "category", "target"),
}
IMAGE_HEADING = re.compile(r"image|img|file|path|photo|picture|name|^id")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 100
_START_CHARACTERS = 100_000
_END = "\x03"
_PADDING = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"


class Header(NamedTuple):
    number: int
    separator: str


@dataclass
class Table:
    path: Path
    header: list[str]
    cells: list[Sequence[str]]  # By column, as typed.
    row_numbers: Sequence[int]  # As a spreadsheet shows them.
    # The columns that the format declares to hold class indices, with any class names.
    class_names: dict[str, Sequence[str]] = field(default_factory=dict)
    _trimmed: dict[int, list[str]] = field(default_factory=dict, init=False)
    _values: dict[int, set[str]] = field(default_factory=dict, init=False)

    @classmethod
    def from_rows(cls, path: Path, header: list[str], rows: Mapping[int, Sequence[str]]) -> "Table":
        cells = [[row[index] for row in rows.values()] for index in range(len(header))]
        return cls(path, header, list(cells), list(rows))

    @classmethod
    def from_objects(cls, path: Path, rows: Mapping[int, Mapping[str, Any]]) -> "Table":
        """Returns a table with a column for each key of the objects, given by row number."""
        header = list({key: None for row in rows.values() for key in row})
        cells = [[format_cell(row.get(key)) for row in rows.values()] for key in header]
        return cls(path, header, list(cells), list(rows))

    def __len__(self) -> int:
        return len(self.row_numbers)

    @functools.cached_property
    def headings(self) -> list[str]:
        return [plain_heading(cell) for cell in self.header]

    def get_column(self, index: int) -> list[str]:
        if index not in self._trimmed:
            self._trimmed[index] = [cell.strip(_PADDING) for cell in self.cells[index]]
        return self._trimmed[index]

    def get_values(self, index: int) -> set[str]:
        """Returns the distinct values of a column, without the blank one."""
        if index not in self._values:
            self._values[index] = set(self.get_column(index)) - {""}
        return self._values[index]

    def select(self, rows: Sequence[int]) -> "Table":
        cells: list[Sequence[str]] = [[column[row] for row in rows] for column in self.cells]
        return replace(self, cells=cells, row_numbers=[self.row_numbers[row] for row in rows])

    def find_column(self, config_key: str, name: str) -> int:
        """Returns the index of the column `name`, which is the value of `config_key`."""
        for expected, actual in ((name, self.header), (plain_heading(name), self.headings)):
            if expected in actual:
                return actual.index(expected)
        raise DataError(
            f"{config_key} is {name!r}, but the columns of {self.path} are "
            f"{some_of(map(repr, self.header), 20)}. {did_you_mean(name, self.header)}".rstrip()
        )

    def make_ambiguity_error(self, role: str, indices: Iterable[int], hint: str = "") -> DataError:
        names = some_of((repr(self.header[index]) for index in indices), 20)
        hint = hint or f"Set {role}_column to one of them."
        return DataError(f"{self.path}: the {role} could be in any of the columns {names}. {hint}")

    def drop_blank_rows(self, indices: Sequence[int]) -> "Table":
        """Returns the rows that have a value in any of these columns."""
        contents = list(map("".join, zip(*map(self.get_column, indices), strict=True)))
        for number, content in zip(self.row_numbers, contents, strict=True):
            if "\n" in content:
                raise DataError(f"{self.path}: row {number} has a line break or an unclosed quote.")
        if not any(contents):
            raise DataError(f"{self.path} has no rows under its header.")
        return self if all(contents) else self.select([i for i, x in enumerate(contents) if x])


def format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return "".join(map(format_cell, value))
    return "" if value is None else str(value)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f'{path}: line {line} is not UTF-8. Save it as "CSV UTF-8".') from None


def read_start(path: Path) -> str:
    """Returns enough of any file to tell whether it is a table of images."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_START_CHARACTERS).replace("\0", "")


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return enumerate(reader, 1)


def _first_rows(text: str) -> Iterator[tuple[str, list[tuple[int, list[str]]]]]:
    start = "\n".join(text[:_START_CHARACTERS].split("\n")[:_MAX_TITLE_ROWS])
    return ((separator, list(_rows(start, separator))) for separator in _SEPARATORS)


def header_with(text: str, required: Headings) -> Header | None:
    """Finds the first row that has a heading for every required column."""
    found = [
        Header(number, separator)
        for separator, rows in _first_rows(text)
        for number, cells in rows
        if all(set(names) & set(map(plain_heading, cells)) for names in required.values())
    ]
    return min(found, default=None)


def header_above(text: str, is_data: Callable[[str], bool]) -> Header | None:
    """Finds the header of rows that hold such a cell. Its number is 0 if they have none."""
    found = []
    for separator, rows in _first_rows(text):
        for number, cells in rows:
            if indices := [i for i, cell in enumerate(cells) if is_data(cell.strip(_PADDING))]:
                index = indices[-1]
                headers = [  # The rows in between may name images that are missing.
                    (bool(IMAGE_HEADING.search(plain_heading(headings[index]))), above)
                    for above, headings in rows[: number - 1]
                    if len(headings) > index
                    and sum(map(bool, headings)) >= max(1, sum(map(bool, cells)) - 1)
                    and not re.search(r"\d|\.\w{3,4}$", headings[index])
                ]
                above = max(headers)[1] if headers else 0
                found.append((len(cells), Header(above, separator)))
                break
    return max(found)[1] if found else None


def has_columns(path: Path, required: Headings) -> bool:
    return header_with(read_start(path), required) is not None


def missing_header(path: Path, required: Headings, hint: str = "") -> DataError:
    first_line = read_text(path).strip().partition("\n")[0][:100]
    return DataError(
        f"{path} needs a header row with the columns {' and '.join(map(repr, required))}, "
        f"but it starts with {first_line!r}. {hint}".rstrip()
    )


def read_csv(path: Path, found: Header) -> Table:
    """Returns the rows under the header, without empty ones and repeats of the header."""
    # An unclosed quote, even in a column of notes, would swallow every row below it, and this too.
    lines = _rows(f"{read_text(path)}\n{_END}", found.separator)
    header = next(cells for number, cells in lines if number == found.number)
    width = len(header)
    rows: dict[int, list[str]] = {}
    number = found.number
    try:
        for number, cells in lines:
            if cells == [_END]:
                return Table.from_rows(path, header, rows)
            if any(cell.strip(_PADDING) for cell in cells[width:]):
                raise DataError(
                    f"{path}: row {number} has more cells than the header. "
                    f"Put quotes around a cell that holds {found.separator!r}."
                )
            cells = cells[:width] + [""] * (width - len(cells))
            if cells != header and "".join(cells).strip(_PADDING):
                rows[number] = cells
    except csv.Error as error:
        raise DataError(f"{path}: row {number + 1} may have an unclosed quote: {error}.") from None
    raise DataError(f"{path}: row {number} has an unclosed quote.")


def read_json(path: Path) -> Table:
    """Reads an object on each line, a list of objects, or one object that maps file to label."""
    text, number = read_text(path), 0
    try:
        if path.suffix.lower() == ".json" and not re.match(r"\s*{.*}\s*\n\s*{", text):
            values = json.loads(text)
            if isinstance(values, dict):
                values = [
                    {"file": file} | (value if isinstance(value, dict) else {"label": value})
                    for file, value in values.items()
                ]
            records = list(enumerate(values if isinstance(values, list) else [values], 1))
        else:
            records = []
            for number, line in enumerate(text.split("\n")):
                if line.strip(_PADDING):
                    records.append((number + 1, json.loads(line.strip(_PADDING))))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}: line {number + error.lineno} is not JSON: {error.msg}.") from None
    problems = [(n, "it is not an object") for n, record in records if not isinstance(record, dict)]
    raise_problems(path, problems)
    return Table.from_objects(path, dict(records))


def read_table(path: Path, required: Headings) -> list[tuple[Any, ...]]:
    """Returns the row number and the `required` cells of each row of a CSV file."""
    if not (header := header_with(read_text(path), required)):
        raise missing_header(path, required)
    table, indices = read_csv(path, header), []
    for role, names in required.items():
        matches = [i for i, heading in enumerate(table.headings) if heading == role]
        matches = matches or [i for i, heading in enumerate(table.headings) if heading in names]
        if len(matches) > 1:
            raise table.make_ambiguity_error(role, matches, f"Name exactly one {role!r}.")
        indices += matches
    table = table.drop_blank_rows(indices)
    return list(zip(table.row_numbers, *map(table.get_column, indices), strict=True))


def raise_problems(
    path: Path, problems: Problems, name_row: Callable[[int], str] | None = None
) -> None:
    """Raises one error for all of a table's problems, if it has any."""
    if problems:
        name_row = name_row or "row {}".format
        lines = (f"{name_row(number)}: {problem}" for number, problem in sorted(problems))
        raise DataError(f"Correct these rows of {path}:\n  " + some_of(lines, 10, "\n  "))
