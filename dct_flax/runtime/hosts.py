"""What the hosts of a run tell each other. A host is one process, and one alone works too.

Every host must make the same calls of `gather` and `from_first`, in the same order.
"""

import contextlib
import functools
import itertools
import json
import os
import socket
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from flax import serialization
from jax._src import distributed
from jax.experimental import multihost_utils

from input_pipeline.support.threads import usable_cores

# A dead host is found by its heartbeat. This only bounds the wait for a slow one.
_PATIENCE_MS = 24 * 3600 * 1000
_rounds = itertools.count()


class AgreedExit(SystemExit):
    """An exit that all hosts raise at the same point, so none has to be told."""


def is_first() -> bool:
    """Tells whether this is the host that reads and writes the run directory."""
    return jax.process_index() == 0


def part() -> tuple[int, int]:
    return jax.process_index(), jax.process_count()


def coordinator() -> Any:
    """Returns the client of JAX's key-value store, which has no public name."""
    return distributed.global_state.client


def gather(value: Any = None) -> list[Any]:
    """Waits for all hosts, and returns the value of each, which must be fit for JSON.

    It passes through the coordinator, so it neither compiles nor waits for a busy device.
    """
    index, count = part()
    if count == 1:
        return [value]
    folder = f"dct-flax/{next(_rounds)}/"
    if value is not None:  # The usual value of every step, which thus leaves nothing behind.
        coordinator().key_value_set(f"{folder}{index}", json.dumps(value))
    coordinator().wait_at_barrier("dct-flax/gather", _PATIENCE_MS)
    given = dict(coordinator().key_value_dir_get(folder))
    return [json.loads(given.get(f"{folder}{host}", "null")) for host in range(count)]


@functools.cache
def on_this_machine() -> int:
    """Counts the hosts that divide this machine's memory."""
    return gather(socket.gethostname()).count(socket.gethostname())


@functools.cache
def own_cores() -> int:
    """Returns this host's slice of the cores, which the tasks on a node may all be free to use."""
    cores = getattr(psutil.Process(), "cpu_affinity", lambda: [*range(os.cpu_count() or 1)])()
    place = [socket.gethostname(), cores]
    own = len(cores) // gather(place).count(place)
    if "SLURM_STEP_ID" in os.environ:  # The tasks of a sweep know nothing of each other.
        own = min(own, int(os.environ.get("SLURM_CPUS_PER_TASK", own)))
    return max(1, min(own, usable_cores()))


def drop_compilation_cache_unless_shared() -> None:
    """Makes sure that all hosts compile the step, or none does.

    JAX fills the cache on the first host alone. On GPUs the hosts divide XLA's tuning of kernels
    among them, so those that compile would wait for the part of one that had no need to.
    """
    if jax.process_count() == 1:
        return
    cache = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    programs = cache and sum(zlib.crc32(file.name.encode()) for file in Path(cache).glob("*-cache"))
    if len(set(gather(programs))) > 1:
        jax.config.update("jax_enable_compilation_cache", False)


def from_first(make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Calls `make` on the first host alone, and returns its nested dicts of arrays on all."""
    if jax.process_count() == 1:
        return make()
    packed = serialization.msgpack_serialize(jax.device_get(make())) if is_first() else b""
    size = gather(len(packed))[0]
    # Straight after a gather, a sum connects all the devices. Gloo allows 30 s for that, and the
    # hosts would reach their first step further apart, since each compiles at its own pace.
    uses_gloo = jax.default_backend() == "cpu"  # NCCL prints its errors in the same way.
    with _without_gloos_greeting() if uses_gloo else contextlib.nullcontext():
        received = multihost_utils.broadcast_one_to_all(np.frombuffer(packed.ljust(size), np.uint8))
        total = jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")
        total(np.ones(jax.local_device_count())).block_until_ready()
    return serialization.msgpack_restore(received.tobytes())


@contextlib.contextmanager
def _without_gloos_greeting() -> Iterator[None]:
    """Gloo prints a line for each device that it connects, past Python and at any log level."""
    print(end="", flush=True)
    with os.fdopen(os.dup(1), "wb") as stdout, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
