"""What a message offers a user: the name or path that was probably meant, or a short list."""

import difflib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

_MOST_FILES_COMPARED = 5000  # A folder may hold millions.


def did_you_mean(typed: str, names: Iterable[str], otherwise: str = "") -> str:
    """Returns a sentence that offers the closest name, or `otherwise` if none is close."""
    meant = closest(typed, names)
    return f"Did you mean {meant}?" if meant else otherwise


def did_you_mean_path(typed: str | Path, otherwise: str = "") -> str:
    """As `did_you_mean`, for a path of which any part may be mistyped."""
    found = Path()
    for part in Path(typed).parts:
        meant = part if os.path.lexists(found / part) else closest(part, _names_in(found))
        if not meant:
            return otherwise
        found /= meant
    return f"Did you mean {found}?" if found != Path(typed) else otherwise


def closest(typed: str, names: Iterable[str]) -> str | None:
    folded = {name.casefold(): name for name in names}
    matches = difflib.get_close_matches(typed.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def some_of(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Lists items for a message, with a count in place of all but the first few."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - most:,} more"] if len(texts) > most else []
    return separator.join(texts[:most] + rest)


def _names_in(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, _MOST_FILES_COMPARED)]
    except OSError:
        return []
    return [name for name in names if name.isprintable()]
