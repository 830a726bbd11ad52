"""Finds resized, re-encoded and converted duplicates by a perceptual hash of small thumbnails."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from input_pipeline.preprocessing import Preprocessing
from input_pipeline.sources.copies import UNKNOWN
from input_pipeline.sources.index_cache import map_cached, show_progress
from input_pipeline.sources.split import Split, scramble
from input_pipeline.support.threads import build_ahead, usable_cores

Images = tuple[Split, Path]  # With the root of their data set, which identifies it in the cache.

_LUMA_SIZE, _THUMBNAIL_SIZE = 256, 288  # 16x16 luma samples, then 4x4 of two colour differences.
_IMAGES_PER_TASK, _ROWS_PER_CHUNK = 64, 4096
# In 8-bit levels. Halving an Imagenette image, or saving it at JPEG quality 30, changes its
# thumbnail by a root mean square under 2; distinct ones differ by over 11.
MAX_RMS_DIFFERENCE, _MAX_DIFFERENCE, _MAX_RMS_PER_CONTRAST = 4, 20, 0.2
_HASH_COUNT, _NEIGHBOR_COUNT, _MAX_DIFFERING_BITS = 8, 4, 16
_MAX_VERSIONS = 10  # More distinct files than this are similar images, not versions of one.


def read_thumbnails(split: Split, root: Path) -> np.ndarray:
    """Returns a uint8 thumbnail of each upright image, with all zeros for an unreadable one."""

    def read_new(indices: np.ndarray) -> np.ndarray:
        tasks = np.split(indices, range(_IMAGES_PER_TASK, len(indices), _IMAGES_PER_TASK))
        chunks = build_ahead(lambda task: decode_thumbnails(split, task), tasks, usable_cores())
        return np.concatenate(list(show_progress(chunks, "Finding duplicates", len(tasks))))

    empty = np.zeros(_THUMBNAIL_SIZE, np.uint8)
    return map_cached("thumbnails", os.fsencode(root), split.content_ids(), read_new, empty)


def decode_thumbnails(split: Split, indices: np.ndarray) -> np.ndarray:
    from input_pipeline.batches import BatchBuilder  # These import Numba.
    from input_pipeline.jpeg.file_reader import locate_ranges

    def read_row(row: int) -> bytes:
        try:
            return split.get(indices[row])[0]
        except OSError:  # The loader reports it.
            return b""

    square = Preprocessing("rgb", resize_size=16, resize_mode="square", crop_size=(16, 16))
    builder, rows = BatchBuilder(square, len(indices), None), np.arange(len(indices))
    failures = builder.fill_rows(rows, locate_ranges(split.locate(indices)), read_row, threads=1)
    pixels = builder.finish_batch()["image"]
    luma = pixels @ np.array([0.299, 0.587, 0.114], np.float32)
    chroma = (pixels[..., ::2] - luma[..., None]).reshape(-1, 4, 4, 4, 4, 2).mean((2, 4))
    thumbnails = np.c_[luma.reshape(-1, _LUMA_SIZE), 128 + chroma.reshape(len(luma), -1) / 2]
    thumbnails[list(failures)] = 0
    return np.rint(thumbnails).astype(np.uint8)


def _split_rows(count: int) -> list[slice]:
    return [slice(start, start + _ROWS_PER_CHUNK) for start in range(0, count, _ROWS_PER_CHUNK)]


def _find_candidates(thumbnails: np.ndarray) -> np.ndarray:
    """Returns [2, pairs] indices of thumbnails that are adjacent when sorted by some SimHash."""
    bits = scramble(np.arange(_THUMBNAIL_SIZE * _HASH_COUNT * 64)) & 1
    planes = bits.reshape(_THUMBNAIL_SIZE, -1).astype(np.float32) * 2 - 1
    planes[1:_LUMA_SIZE:2] = -planes[:_LUMA_SIZE:2][::-1]  # So brightness does not dominate.
    # All integers, so that every host computes the same sums exactly.
    mean, count = np.rint(thumbnails.mean(axis=0)).astype(np.float32), len(thumbnails)
    signs = (((thumbnails[rows] - mean) @ planes) > 0 for rows in _split_rows(count))
    pairs = []
    for hashes in np.concatenate([np.packbits(each, axis=1) for each in signs]).view("<u8").T:
        order = np.argsort(hashes, kind="stable")
        for step in range(1, _NEIGHBOR_COUNT + 1):
            left, right = np.sort([order[:-step], order[step:]], axis=0)
            is_close = np.bitwise_count(hashes[left] ^ hashes[right]) <= _MAX_DIFFERING_BITS
            pairs.append((left * count + right)[is_close])
    return np.array(np.divmod(np.unique(np.concatenate(pairs)), count))


def _measure_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns root mean square differences, or infinity for thumbnails of distinct images."""
    difference = left.astype(np.float32) - right
    rms = np.sqrt(np.square(difference).mean(axis=1))
    # On a plain background, a small object is all of the contrast.
    contrast = left[:, :_LUMA_SIZE].std(axis=1, dtype=np.float32)
    is_close = rms < np.minimum(MAX_RMS_DIFFERENCE, _MAX_RMS_PER_CONTRAST * contrast)
    return np.where(is_close & (abs(difference).max(axis=1) <= _MAX_DIFFERENCE), rms, np.inf)


def _cluster_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the index of the first version of each thumbnail's image."""
    pairs = _find_candidates(thumbnails)
    distances = np.empty(pairs.shape[1])
    for rows in _split_rows(len(distances)):
        distances[rows] = _measure_distances(*thumbnails[pairs[:, rows]])
    is_linked = np.isfinite(distances)
    while True:
        clusters = _find_components(len(thumbnails), *pairs[:, is_linked])
        is_crowded = is_linked & (np.bincount(clusters)[clusters[pairs[0]]] > _MAX_VERSIONS)
        if not is_crowded.any():
            return clusters
        # Among similar images, only pairs that are much closer than the rest are duplicates.
        is_linked &= ~is_crowded | (distances < np.median(distances[is_crowded]) / 3)


def _find_components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the lowest node of each node's connected component, given the edges."""
    parents = np.arange(count)
    while (is_apart := parents[left] != parents[right]).any():
        low, high = np.sort([parents[left[is_apart]], parents[right[is_apart]]], axis=0)
        np.minimum.at(parents, high, low)
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
    return parents


def merge_groups(keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Merges groups of equal keys that share an id. Each takes the key of its first member."""
    first = [unique.indices[unique.inverse_indices] for unique in map(np.unique_all, (keys, ids))]
    return keys[_find_components(len(keys), *first)[first[0]]]


def find_duplicates(parts: Sequence[Images]) -> np.ndarray:
    """Returns an id for each image of `parts`, in order, that is equal for duplicates."""
    return _merge_ids(parts, [read_thumbnails(*part) for part in parts])


def _merge_ids(parts: Sequence[Images], thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    ids = np.unique_all(np.concatenate([split.content_ids() for split, _ in parts]))
    clusters = _cluster_thumbnails(np.concatenate(thumbnails)[ids.indices])
    return ids.values[clusters][ids.inverse_indices]


def count_duplicates(images: Images, reference: Images, compares_pixels: bool) -> int | None:
    """Counts `images` with a duplicate in `reference`. Returns None in place of an uncertain 0."""
    parts, count = (images, reference), len(images[0])
    if compares_pixels:
        thumbnails = [read_thumbnails(*part) for part in parts]
        if all(each.any() for each in thumbnails):  # Compressed copies in shards have none.
            ids = _merge_ids(parts, thumbnails)
            is_readable = thumbnails[0].any(axis=1)
            return int((np.isin(ids[:count], ids[count:]) & is_readable).sum())
    ids, known = (split.store.content_ids(split.positions) for split, _ in parts)
    return int(np.isin(ids, known[known != UNKNOWN]).sum()) or None
