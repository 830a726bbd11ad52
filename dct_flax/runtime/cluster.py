"""Joins the hosts of a run, and ends them all when one of them cannot go on."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import jax

from dct_flax.runtime import hosts
from dct_flax.runtime.failures import Failure, explain
from dct_flax.runtime.launch import Launch
from input_pipeline.errors import UserError

JOIN_SECONDS = 300
_LAST_WORDS = "dct-flax/last-words/"
_POLL_SECONDS = 0.5
_FAREWELL_MS = 4000
# In the words of the coordinator, Gloo and NCCL. Their other errors recur at every start.
_SIGNS_OF_A_LOST_HOST = ("UNAVAILABLE", "by peer", "Broken pipe", "remote process exited")
_ending = threading.Lock()


@contextlib.contextmanager
def joined(launch: Launch) -> Iterator[None]:
    """Runs the body as one of several hosts. Enter it before JAX computes anything.

    If the body raises on any host, every process prints the cause and exits. They cannot unwind,
    since they may be inside a collective that waits for that host.
    """
    _connect(launch)
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(launch, finished), daemon=True)
    watcher.start()
    try:
        jax.devices()  # The hosts exchange these within two minutes, and listing data takes longer.
        with contextlib.redirect_stdout(None if launch.index else sys.stdout):  # The first speaks.
            yield
        hosts.gather()
    except hosts.AgreedExit:
        hosts.gather()
        raise
    except BaseException as error:
        failure = _last_words(error, f"host {launch.index + 1} of {launch.count}")
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The coordinator may be gone.
            hosts.coordinator().key_value_set(f"{_LAST_WORDS}{launch.index}", json.dumps(failure))
        _end(launch, *failure)
    finally:
        finished.set()
        watcher.join()


def _connect(launch: Launch) -> None:
    # The coordinator takes orders from anyone, and by default would listen on every interface.
    listen_at = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", launch.coordinator)
    if launch.index == 0:
        _check_can_listen(listen_at)
    # Many clusters set a web proxy, and gRPC would look for the coordinator behind it.
    os.environ["no_grpc_proxy"] = launch.coordinator.rpartition(":")[0].strip("[]")  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    # Or JAX would take SIGTERM for itself, and no Python handler would hear of it.
    jax.config.update("jax_enable_preemption_service", False)
    if launch.index == 0:
        print(f"Waiting at {launch.coordinator} for all {launch.count} hosts.", flush=True)
    # On a thread, since JAX is deaf to Ctrl-C while it waits, and aborts when its time is up.
    attempt = ThreadPoolExecutor(1).submit(
        jax.distributed.initialize,
        launch.coordinator,
        launch.count,
        launch.index,
        launch.gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=listen_at,
        initialization_timeout=2 * JOIN_SECONDS,
    )
    try:
        attempt.result(JOIN_SECONDS)
    except TimeoutError:
        _exit(
            1,
            f"error: The {launch.count} hosts did not all meet at {launch.coordinator} within "
            f"{JOIN_SECONDS} s. Check that each was started, with its own --host, and can reach "
            "that address.",
        )
    except BaseException as error:
        _exit(*_last_words(error, f"host {launch.index + 1} before all had met"))


def _check_can_listen(address: str) -> None:
    """JAX crashes on an address that it cannot bind."""
    name, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise UserError(
            f"The first host cannot listen at {address} ({error.strerror}). Give --coordinator "
            "that host's own name or address, and a free port."
        ) from None


def _last_words(error: BaseException, host: str) -> Failure:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return Failure(error.code, f"Stopped by {host}. The same command resumes the run.")
    if failure := explain(error, host):
        return failure
    cause = str(error).partition("\n")[0]
    if any(sign in cause for sign in _SIGNS_OF_A_LOST_HOST):
        advice = "Lost contact with another host. The same command resumes."
        return Failure(1, f"error: {advice} {cause}")
    if "NCCL" in cause or "Gloo" in cause:
        advice = "Check the network and the drivers; for GPUs, NCCL_DEBUG=INFO says more."
        return Failure(1, f"error: On {host}, the devices cannot communicate. {advice} {error}")
    traceback.print_exception(error)
    return Failure(1, f"error: On {host}: {type(error).__name__}: {cause}")


def _watch(launch: Launch, finished: threading.Event) -> None:
    while not finished.wait(_POLL_SECONDS):
        try:
            said = hosts.coordinator().key_value_dir_get(_LAST_WORDS)
        except jax.errors.JaxRuntimeError:
            _exit(1, "error: Lost contact with the first host. The same command resumes.")
        if said:
            _end(launch, *json.loads(said[0][1]))


def _end(launch: Launch, code: int, message: str) -> NoReturn:
    _ending.acquire()  # The main thread and the watcher may both get here.
    print(message, file=sys.stderr, flush=True)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        hosts.coordinator().wait_at_barrier("dct-flax/farewell", _FAREWELL_MS)
    if launch.index == 0:
        time.sleep(2 * _POLL_SECONDS)  # JAX aborts any host that outlives the coordinator.
    os._exit(code)


def _exit(code: int, message: str) -> NoReturn:
    """Skips JAX's exit handler, which would wait for the missing hosts."""
    print(message, file=sys.stderr, flush=True)
    os._exit(code)
