"""Finds the columns of a table that hold the label, the split and the group, and reads them."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from input_pipeline.errors import DataError
from input_pipeline.sources.names import SPLIT_NAMES, plain_name, split_in
from input_pipeline.sources.records import Options, Records
from input_pipeline.sources.resolver import values
from input_pipeline.sources.table import LABEL_COLUMNS, Problems, Table, plain_heading
from input_pipeline.support.suggestions import some_of

_LIKELY_LABELS = ("cls", "diagnosis", "dx", "breed", "species", "y", "labelid", "labelname")
LABEL_WORD = re.compile("label|class|cls|category|target|diagnosis|breed|species")
_LIKELY_SPLIT = re.compile(r".*(split|partition).*|usage|phase|dataset")
_SPLIT_VALUES = {
    **SPLIT_NAMES,
    **dict.fromkeys(("tr", "trn"), "train"),
    **dict.fromkeys(("va", "publictest"), "validation"),
    **dict.fromkeys(("te", "tst", "privatetest"), "test"),
}
_SPLIT_FILLER = re.compile(r"[\W_]|(data)?set$|data$")
GROUP_HEADINGS = ("group", "groupid")
# Where two groupings cross, the earlier one decides.
_GROUP_ENTITIES = (
    "patient|participant|subject|person|individual|donor|case|study|series|exam|visit|slide|lesion"
    "|specimen|video|clip|sequence|track|scene|session|recording|writer|user"
)
_LIKELY_GROUP = re.compile(
    rf"({_GROUP_ENTITIES})(instance)?(u?u?id|number|num|no|nr|name|code|key)?"
)
_VERSION_2_GROUPS = "patientid subjectid lesionid studyid videoid patient"
_NO_LABEL = re.compile(
    r"|unnamed\d+|index|idx|row|no|key|(image|img|file|photo|sample)?(id|name|path|url|size)"
    r"|(original|image)?(width|height)|[xy](min|max|[12])|notes?|comments?|remarks?|description"
    r"|caption|text|licen[cs]e|source|author|photographer|annotator|date|time(stamp)?|md5|sha\d+"
    r"|hash|k?fold|folder|dir(ectory)?|batch|part|format|channels|predictionstring"
)
_MARKS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
_LABEL_HINT = "Set label_column to the one that holds the class."


def restrict_options(options: Options, table: Table, all_headings: Collection[str]) -> Options:
    """Unsets the keys whose column only other tables have, as test.csv lacks the label."""
    unset: dict[str, Any] = {}
    for key in ("label_column", "file_column", "split_column", "group_column"):
        heading = plain_heading((name := getattr(options, key) or "").split(",")[0])
        if name and heading not in table.headings and heading in all_headings:
            unset[key] = None
    return replace(options, **unset)


class Columns:
    """The roles of a table's columns, by index, apart from the one that names the images."""

    def __init__(self, records: Records, options: Options, has_path_labels: bool = False) -> None:
        """With `has_path_labels`, the table need not have a label column."""
        self.records, self.table = records, records.table
        self.options, self.has_path_labels = options, has_path_labels

    def _find_requested(self, config_key: str) -> list[int]:
        name = getattr(self.options, config_key)
        is_column = name in self.table.header and not self.has_path_labels
        if name in (None, "none") or (name == "folder" and not is_column):
            return []
        names = [name] if name in self.table.header else name.split(",")
        return [self.table.find_column(config_key, name) for name in names]

    @functools.cached_property
    def free(self) -> list[int]:
        """The columns that no config key has assigned."""
        keys = ("label_column", "split_column", "group_column")
        assigned = {self.records.file_index}.union(*map(self._find_requested, keys))
        return [index for index in range(len(self.table.header)) if index not in assigned]

    def _find_named(self, *tiers: Sequence[str]) -> list[int]:
        """Returns the free columns whose names are in the first tier that has any."""
        matches = ([i for i in self.free if self.table.headings[i] in tier] for tier in tiers)
        return next(filter(None, matches), [])

    def has_repeats(self, index: int) -> bool:
        return 1 < len(self.table.get_values(index)) <= max(2, 0.8 * len(self.table))

    def _is_binary(self, index: int) -> bool:
        """A few other values are then errors, which are reported by row."""
        if len(self.table.get_values(index)) > 10:
            return False
        counts = Counter(self.table.get_column(index))
        marks = sum(count for value, count in counts.items() if _parse_mark(value) is not None)
        return marks >= 0.75 * len(self.table)

    @functools.cached_property
    def named_labels(self) -> list[int]:
        """The columns that `label_column`, their names or the format declare to hold the label."""
        if requested := self._find_requested("label_column"):
            return requested
        table = self.table
        named = self._find_named(["label"], LABEL_COLUMNS["label"], _LIKELY_LABELS)
        declared = [i for i in self.free if table.header[i] in table.class_names]
        declared = [i for i in declared if not _LIKELY_SPLIT.fullmatch(table.headings[i])]
        if self.options.version < 3 and len(declared) == 1:
            return declared
        if not declared or not named or set(named) & set(declared):
            return [i for i in named if i in declared] or named or declared
        if table.headings[named[0]] == "label":  # It outranks a feature such as the camera.
            declared = [i for i in declared if LABEL_WORD.search(table.headings[i])]
        is_alias = len(declared) == 1 and all(
            is_one_to_one(set(zip(*map(table.get_column, (declared[0], i)), strict=True)))
            for i in named
        )
        return declared if is_alias else named + declared

    def _get_split_values(self, index: int) -> dict[str, str]:
        """Returns the text of each value of a column, whose class indices may stand for text."""
        names = self.table.class_names.get(self.table.header[index], ())
        text_of = {str(number): name for number, name in enumerate(names)}
        return {value: text_of.get(value, value) for value in self.table.get_values(index)}

    @functools.cached_property
    def _likely_splits(self) -> list[int]:
        indices = [i for i in self._find_named(["split"]) if self.table.get_values(i)]
        indices = indices or list(filter(self._parse_splits, self._find_named(["subset", "set"])))
        if not indices and self.options.version > 1:
            indices = [i for i in self.free if i not in self.named_labels and self._has_splits(i)]
        return indices

    @functools.cached_property
    def split(self) -> int | None:
        is_requested = self.options.split_column
        indices = self._find_requested("split_column") if is_requested else self._likely_splits
        if len(indices) > 1:
            raise self.table.make_ambiguity_error("split", indices)
        return indices[0] if indices else None

    def _parse_splits(self, index: int) -> set[str]:
        return set(map(_parse_split, self._get_split_values(index).values())) - {""}

    def _find_flagged_split(self, index: int) -> str | None:
        """Returns the split that a column such as is_valid marks with true."""
        words = re.sub(r"^(is|in|(use)?for)|flag$", "", self.table.headings[index])
        split = split_in(_parse_split(words))
        return split if split and self._is_binary(index) else None

    def _has_splits(self, index: int) -> bool:
        heading, found = self.table.headings[index], self.table.get_values(index)
        if not found or len(found) > 20:
            return False
        if self._find_flagged_split(index):
            # A bare "train" may be one of the columns that mark the class.
            binary_count = sum(map(self._is_binary, self.free))
            return not _parse_split(heading) or bool(self.named_labels) or binary_count == 1
        splits = self._parse_splits(index)
        if _LIKELY_SPLIT.fullmatch(heading):
            coded = heading not in ("phase", "dataset") and all(map(str.isdecimal, found))
            return bool(splits) or (len(found) > 1 and (coded or "split" in heading))
        return len(set(map(split_in, splits))) > 1 and 2 * len(splits) >= len(found)

    @functools.cached_property
    def _likely_groups(self) -> list[int]:
        matches = {i: _LIKELY_GROUP.fullmatch(self.table.headings[i]) for i in self.free}
        ranks = {i: _GROUP_ENTITIES.index(match[1]) for i, match in matches.items() if match}
        likely = sorted(ranks, key=ranks.__getitem__)
        if (version := self.options.version) < 3:
            names = _VERSION_2_GROUPS.split() + ["subject"] * bool(self.named_labels)
            likely = self._find_named(*([name] for name in names if version == 2))[:1]
        return self._find_named(["group"], GROUP_HEADINGS) or likely

    @functools.cached_property
    def named_groups(self) -> list[int]:
        """The columns that `group_column` or their names declare to hold a group."""
        is_requested = self.options.group_column
        return self._find_requested("group_column") if is_requested else self._likely_groups

    @functools.cached_property
    def candidates(self) -> list[int]:
        """The columns that may hold the label."""
        if self.named_labels:
            return self.named_labels
        headings = self.table.headings
        others = [i for i in self.free if i not in self._likely_splits and self.table.get_values(i)]
        likely = [i for i in others if not _NO_LABEL.fullmatch(headings[i])]
        if self.has_path_labels or set(likely) - set(self._likely_groups):
            likely = [i for i in likely if i not in self._likely_groups]
        else:  # With no other column, "subject" or "scene" is the class.
            likely = [i for i in likely if not headings[i].endswith(("id", "group", "patient"))]
        # Beside an image's name, a repeated id is the class, such as the individual whale.
        return likely or [i for i in others if headings[i] == "id" and self.has_repeats(i)]

    @functools.cached_property
    def is_one_hot(self) -> bool:
        """Whether there is a column for each class, with a 1 in each of its rows."""
        is_allowed = self.options.label_column or not self.named_labels
        has_several = bool(is_allowed) and len(self.candidates) > 1
        return has_several and all(map(self._is_binary, self.candidates))

    @functools.cached_property
    def label(self) -> int:
        indices = self.candidates
        if not self.named_labels:
            indices = [
                index for index in indices if len(self.table.get_values(index)) > 1
            ] or indices
        if len(indices) > 1:
            raise self.table.make_ambiguity_error("label", indices)
        if not indices:
            names = some_of(map(repr, self.table.header), 20)
            raise DataError(
                f"{self.table.path} has no labels in its columns: {names}. {_LABEL_HINT}"
            )
        return indices[0]

    def read_labels(self, problems: Problems) -> list[str]:
        """Returns each row's label, and adds to `problems` those that are not a class."""
        if self.is_one_hot:
            return self._read_one_hot(problems)
        table, name = self.table, self.table.header[self.label]
        labels = table.get_column(self.label)
        if not all(map(str.isascii, self.table.get_values(self.label))):
            labels = [unicodedata.normalize("NFC", x).replace("\xa0", " ") for x in labels]
        counts, version = Counter(labels), self.options.version
        if class_names := table.class_names.get(name):
            unknown = counts.keys() - map(str, range(len(class_names)))
            causes = {
                x: f"the label {x} is not among the {len(class_names)} classes" for x in unknown
            }
        else:
            is_literal = version == 1 or name in table.class_names
            causes = values.label_problems(counts, table.headings[self.label], is_literal)
            if not (causes or self.named_labels or self.has_repeats(self.label) or len(table) < 10):
                raise DataError(
                    f"{table.path}: the column {name!r} has {len(counts):,} different values in "
                    f"{len(table):,} rows, so it is not a label. {_LABEL_HINT}"
                )
            causes |= values.find_misspellings(counts, labels, table.row_numbers, version == 1)
        self.add_problems(problems, labels, causes)
        return labels

    def add_problems(self, problems: Problems, column: list[str], causes: dict[str, str]) -> None:
        """Adds each row whose value in `column` is a key of `causes`."""
        if causes:
            rows = zip(self.table.row_numbers, column, strict=True)
            problems += [(number, causes[value]) for number, value in rows if value in causes]

    def _read_one_hot(self, problems: Problems) -> list[str]:
        marked: list[list[str]] = [[] for _ in self.table.row_numbers]
        for index in self.candidates:
            column, name = self.table.get_column(index), self.table.header[index].strip()
            marks = {value: _parse_mark(value) for value in set(column)}
            causes = {x: f"{name!r} is {x!r}, not 0 or 1" for x in marks if marks[x] is None}
            self.add_problems(problems, column, causes)
            for names, value in zip(marked, column, strict=True):
                if marks[value]:
                    names.append(unicodedata.normalize("NFC", name))
        hint = "an image has one class; keep one, or set label_column to one column"
        problems += [
            (number, f"it marks several labels ({some_of(names)}), but {hint}")
            for number, names in zip(self.table.row_numbers, marked, strict=True)
            if len(names) > 1
        ]
        return [names[0] if names else "" for names in marked]

    def read_splits(self, problems: Problems, path_splits: Sequence[str] = ()) -> list[str]:
        """Returns each row's split. A false flag keeps the row's other split in `path_splits`."""
        if (index := self.split) is None:
            return [""] * len(self.table)
        column, name = self.table.get_column(index), self.table.header[index]
        texts = self._get_split_values(index)
        is_requested = bool(self.options.split_column)  # Then any text names a split.
        known = set(texts.values() if is_requested else path_splits)
        meaning = {x: _parse_split(text) or text * (text in known) for x, text in texts.items()}
        if flagged := self._find_flagged_split(index):
            sides = {True: flagged, False: "test" if flagged == "train" else "train", None: ""}
            meaning = {value: sides[_parse_mark(value)] for value in texts}
        splits = [meaning.get(value, "") for value in column]
        if flagged == "validation" and 2 * splits.count(flagged) > len(splits) and not is_requested:
            raise DataError(
                f"{self.table.path}: {name!r} is true in most rows, so it may not mark the "
                f"validation split. Set split_column to none, or to {name!r} if it does."
            )
        hint = f"not train, val or test, in column {name!r} (split_column=none ignores it)"
        causes = {x: f"the split is {x!r}, {hint}" for x in set(column) if not meaning.get(x)}
        self.add_problems(problems, column, causes)
        for row, path_split in enumerate(path_splits if flagged else ()):
            if path_split and flagged not in (splits[row], split_in(path_split)):
                splits[row] = path_split if path_split != "train" else splits[row]
        return splits


def is_one_to_one(pairs: Collection[tuple[str, ...]]) -> bool:
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def _parse_mark(value: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except ValueError:
        return _MARKS.get(value.lower())


def _parse_split(value: str) -> str:
    """Returns the standard name for "Training", `value` for "test_hard", and otherwise ""."""
    word = _SPLIT_FILLER.sub("", plain_name(value))
    standard = _SPLIT_VALUES.get(word) or (split_in(word) if word.isalpha() else None)
    return standard or (value if split_in(value) and " " not in value.rstrip("0123456789 ") else "")
