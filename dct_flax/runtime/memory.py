"""The memory that this process has left, and the C allocator's reuse of what it frees."""

import contextlib
import ctypes
import functools
import os
import platform
from importlib.util import find_spec

import psutil

from input_pipeline.support import cgroups

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_is_keeping = False


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. Call it before JAX starts a backend, and with it threads.

    XLA allocates its scratch space, hundreds of megabytes, anew for every step. By default glibc
    maps and unmaps a block of that size each time, so every step faults all its pages in again.
    With an accelerator that space is not on the host, and many threads should not share one arena.
    """
    if not _has_glibc() or (find_spec("jax_plugins") and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    global _is_keeping
    _is_keeping, mallopt = True, ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas cannot hold a block over 64 MB.
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # Never. No other value reaches past 2 GB.


def stop_keeping_unless_room(scratch_bytes: int, room: int) -> None:
    """Has a step's scratch space unmapped as soon as it is freed. Call it before the first step.

    An aligned block does not always fit the hole that its twin left, so glibc would come to keep
    about three. Trimming between steps can miss one, since XLA frees it after the results are out.
    """
    if _is_keeping and 3 * scratch_bytes > room:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it takes.
        mallopt(_M_MMAP_MAX, 65536)  # Its default.


@functools.cache
def memory_limit() -> int:
    """Returns the machine's memory, or less inside a container or a scheduler's job."""
    limits = [psutil.virtual_memory().total]
    for folder in cgroups.folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def free_bytes(processes: int = 1) -> int:
    """Returns how much more this process can take, as one of so many alike on the machine."""
    under_limit = memory_limit() // processes - psutil.Process().memory_info().rss
    return min(under_limit, psutil.virtual_memory().available // processes)


def release_memory() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def release_memory_if_scarce() -> None:
    """Gives free pages back unless this process could double. Call it between steps."""
    if psutil.Process().memory_info().rss > free_bytes():
        release_memory()
