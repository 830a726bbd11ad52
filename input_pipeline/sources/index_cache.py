"""Caches what is slow to compute from a data set. Losing the cache costs only time."""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from tqdm import tqdm

from input_pipeline.support.cache import cache_directory

MIN_FILES_TO_CACHE = 1000
_PROGRESS_DELAY_SECONDS = 2


def show_progress[Item](items: Iterable[Item], title: str, total: int) -> Iterable[Item]:
    """Yields `items`, with a progress bar if that is slow and stderr is a terminal."""
    return tqdm(items, title, total, leave=False, delay=_PROGRESS_DELAY_SECONDS, disable=None)


def _get_path(purpose: str, key: bytes) -> Path:
    return cache_directory(purpose) / f"{hashlib.sha256(key).hexdigest()[:32]}.msgpack.zlib"


def load_index(purpose: str, key: bytes) -> Any:
    """Returns what was saved under this key, or None if it is missing or damaged."""
    try:
        packed = zlib.decompress(_get_path(purpose, key).read_bytes())
    except (OSError, zlib.error):
        return None
    return msgpack.unpackb(packed, unicode_errors="surrogatepass")


def save_index(purpose: str, key: bytes, index: object) -> None:
    try:
        (path := _get_path(purpose, key)).parent.mkdir(parents=True, exist_ok=True)
        # zlib's checksum reveals a partial write, which saves an fsync for each of many shards.
        path.write_bytes(zlib.compress(msgpack.packb(index, unicode_errors="surrogatepass"), 0))
    except OSError as error:
        message = "The next start will be no faster: %s. Set DCT_FLAX_CACHE."
        logging.getLogger(__name__).warning(message, error)


def map_cached(
    purpose: str,
    location: bytes,
    keys: np.ndarray,
    compute: Callable[[np.ndarray], np.ndarray],
    empty: np.ndarray,
    min_count: int = 0,
) -> np.ndarray:
    """Returns a value like `empty` for each uint64 key, calling `compute(indices)` for new keys.

    A value of all zeros marks a failure and is not cached. Nor are fewer than `min_count` keys.
    """
    stored = load_index(purpose, location) or (bytes(8), empty.tobytes())
    known_keys = np.frombuffer(stored[0], np.uint64)
    known_values = np.frombuffer(stored[1], empty.dtype).reshape(-1, *empty.shape)
    nearest = np.searchsorted(known_keys, keys).clip(max=len(known_keys) - 1)
    values, new = known_values[nearest], np.flatnonzero(known_keys[nearest] != keys)
    if len(new):
        values[new] = compute(new)
        new = new[values.reshape(len(keys), -1).any(axis=1)[new]]
    if len(new) and len(keys) >= min_count:
        merged, first = np.unique(np.r_[known_keys, keys[new]], return_index=True)
        merged_values = np.concatenate([known_values, values[new]])[first]
        save_index(purpose, location, (merged.tobytes(), merged_values.tobytes()))
    return values
