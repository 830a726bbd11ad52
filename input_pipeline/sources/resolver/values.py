"""Tells a column of classes from missing values, quantities and lists of tags."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from input_pipeline.sources.names import plain_name

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|NAME\?|[A-Z/0]+!)|Err:\d{3}")
# As pandas, R, SQL, Python and people write it. A class can be called "none" or "unknown".
_MISSING = re.compile(
    r"None|NA|na|NaT|(?i:nan|n/a|n\.a\.|<na>|[(<\[]?null[)>\]]?|[(<\[](none|blank|empty)[)>\]]"
    r"|\\N|tbd|todo|undefined|unlabell?ed|(no|not)[-_ ]label(l?ed)?|-9{2,})"
)
_DASH_OR_QUERY = re.compile(r"[-?._*\u2013\u2014]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_NUMBER = re.compile(r"(?P<unit>[$€£¥₹] ?)?[-+]?\d[\d,.]*(e[-+]?\d+)?(?P<sign> ?[%$€£¥₹])?", re.I)
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(\.0+)?")
_QUANTITY = re.compile(r"price|cost|amount|salary|weight|distance|angle|count$|^(bone)?age$")
_LIST = re.compile(r".+[;|].+|[\[({].*,.*[\])}]|\[.* .*\]|\{.*\}|\d+([ ,]+\d+)+")
_MAX_GRADES = 20  # A quantity in so few whole steps can well be a scale of classes.


def marks_missing(value: str) -> bool:
    return any(mark.fullmatch(value) for mark in (_SPREADSHEET_ERROR, _MISSING, _DASH_OR_QUERY))


def label_problems(counts: Mapping[str, int], heading: str, literal: bool) -> dict[str, str]:
    """Returns why a label is no class, for each that is none, given how often each occurs."""
    problems = {} if literal else _missing(counts)
    for label in counts:
        if _SPREADSHEET_ERROR.fullmatch(label):
            problems[label] = f"the label is the error {label}"
        elif _CONTROL_CHARACTER.search(label):
            problems[label] = f"the label {label!r} holds a control character"
    if literal:
        return problems
    labels = [label for label in counts if label and label not in problems]
    return problems | (_quantities(labels, counts, heading) or _several(labels))


def find_misspellings(
    counts: Counter[str], labels: list[str], row_numbers: Sequence[int], literal: bool
) -> dict[str, str]:
    """Returns the cause for each label that differs only in spelling from a more common one."""
    usual: dict[str, str] = {}
    twins = {}
    for label, _ in counts.most_common():
        plain = plain_name(label).replace(" ", "")
        plain = plain if literal else plain.rstrip(".,") or plain
        if (twin := usual.setdefault(plain, label)) != label:
            twins[label] = twin
    first_row = dict(zip(labels[::-1], row_numbers[::-1], strict=True)) if twins else {}
    hint = "make them the same, or clearly different"
    return {
        label: f"the label {label!r} is nearly {twin!r} of row {first_row[twin]}; {hint}"
        for label, twin in twins.items()
    }


def _missing(labels: Collection[str]) -> dict[str, str]:
    marks = [label for label in labels if _MISSING.fullmatch(label)]
    dashes = [label for label in labels if _DASH_OR_QUERY.fullmatch(label)]
    signs = [label for label in labels if len(label) == 1 and not label.isalnum()]
    if set(signs) <= set(dashes):  # Beside + and =, a minus is a character to be recognised.
        marks += dashes
    if negative := [label for label in labels if label in ("-1", "-1.0")]:
        others = set(labels) - set(negative)
        if others - {"1", "+1", "1.0"} and not any(label.startswith("-") for label in others):
            marks += negative
    hint = "delete the row, or rename the class (to none, say) if it is one"
    return {mark: f"the label {mark} marks a missing value; {hint}" for mark in marks}


def _quantities(labels: list[str], counts: Mapping[str, int], heading: str) -> dict[str, str]:
    numbers = [label for label in labels if _NUMBER.fullmatch(label)]
    if 2 * len(numbers) <= len(labels):
        return {}
    odd = [label for label in numbers if not _WHOLE_NUMBER.fullmatch(label)]
    if not odd:
        values = [float(label) for label in numbers]
        seldom_repeated = 2 * len(numbers) > sum(counts[label] for label in numbers)
        scattered = len(numbers) > 4 and max(values) - min(values) > 5 * len(numbers)
        is_quantity = _QUANTITY.search(heading)
        if (seldom_repeated and (scattered or is_quantity)) or (
            is_quantity and (scattered or len(numbers) > _MAX_GRADES)
        ):
            odd = numbers
    hint = "sort such values into named classes, or put a letter before each if they are classes"
    return {label: f"the label {label} looks like a quantity, not a class; {hint}" for label in odd}


def _several(labels: list[str]) -> dict[str, str]:
    """Names hold commas and spaces too, so those count only where the pieces are labels."""
    known = set(labels)
    pieces = {label: set(re.split(r"\s*(?:[,+/&]| and )\s*", label)) for label in labels}
    words = {label: label.split() for label in labels}
    several = [
        label
        for label in labels
        if _LIST.fullmatch(label) or (len(pieces[label]) > 1 and pieces[label] <= known)
    ]
    uses = Counter(piece for found in pieces.values() for piece in found)
    suspects = [
        label
        for label in labels
        if (len(pieces[label]) > 1 and pieces[label] & known and "" not in pieces[label])
        or ("," in label and all(uses[piece] > 1 for piece in pieces[label]))
        or (len(words[label]) > 1 and known.issuperset(words[label]))
    ]
    if 20 * len(suspects) >= len(labels):  # Among many names, a few fit by chance.
        several += suspects
    vocabulary = {word for found in words.values() for word in found}
    if len(labels) > 1.5 * len(vocabulary) and len(set(map(len, words.values()))) > 2:
        several += [label for label in labels if len(words[label]) > 1]
    hint = "an image has one class, so keep one, or join them with _ if that is a class"
    return {label: f"{label!r} looks like several labels; {hint}" for label in several}
