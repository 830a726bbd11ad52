"""The exit code and the one line that a user gets in place of a traceback."""

from typing import NamedTuple

from input_pipeline.errors import UserError


class Failure(NamedTuple):
    code: int
    message: str


def explain(error: BaseException, host: str = "") -> Failure | None:
    """Returns None for a bug, which keeps its traceback. `host` says which of several failed."""
    if isinstance(error, KeyboardInterrupt):
        return Failure(130, f"Interrupted on {host}." if host else "Interrupted.")
    if isinstance(error, OSError) and error.filename:  # Without the "[Errno 13]".
        cause = f"{error.filename}: {error.strerror}."
    elif isinstance(error, UserError | OSError):
        cause = str(error).rstrip()
    elif isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):  # XLA's words.
        cause = "Out of memory. Try a smaller batch_size or crop_size."
    else:
        return None
    return Failure(1, f"error: On {host}: {cause}" if host else f"error: {cause}")
