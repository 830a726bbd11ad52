"""Where dct-flax keeps what it can rebuild: compiled code, listings and indexes."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

from input_pipeline.support.atomic import can_write


def cache_root() -> Path:
    """Returns the user's cache, whether or not it can be written."""
    chosen = os.environ.get("DCT_FLAX_CACHE") or platformdirs.user_cache_dir("dct-flax")
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111  (Path's raises with no home.)


def cache_directory(purpose: str) -> Path:
    """Returns a writable folder for one kind of cached file. It may not exist yet."""
    folder = cache_root() / purpose
    return folder if can_write(folder) else Path(_stand_in_for(cache_root()).name, purpose)


@functools.cache
def _stand_in_for(root: Path) -> tempfile.TemporaryDirectory[str]:
    """Private, and gone at exit: at a fixed name, another user could plant compiled code."""
    logging.getLogger(__name__).warning(
        "%s cannot be written, so every start compiles again. "
        "Set DCT_FLAX_CACHE to a folder that can.",
        root,
    )
    return tempfile.TemporaryDirectory(prefix="dct-flax-", ignore_cleanup_errors=True)
