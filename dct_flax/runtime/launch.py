"""Finds this process's place among a run's hosts, from flags or from SLURM's variables.

JAX's own detection of SLURM keeps the address that it finds to itself, so the coordinator would
listen on every interface. It also gives each task one GPU, and all steps of a job one port.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from input_pipeline.errors import UserError

_PORTS = range(20_000, 30_000)  # Below those that Linux hands to outgoing connections.
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # From slurm.h.


@dataclass(frozen=True)
class Launch:
    coordinator: str  # HOST:PORT, where the first host listens.
    index: int
    count: int
    gpus: tuple[int, ...] | None = None  # Among those that the process sees; None is all of them.


def find_launch(
    coordinator: str | None, host: tuple[int, int] | None, environment: Mapping[str, str]
) -> Launch | None:
    """Returns None for a process that trains alone. `host` is its index and the count."""
    if coordinator:
        _check_address(coordinator)
    if host:
        if host[1] == 1:
            return None
        if not coordinator:
            raise UserError("--host needs --coordinator=HOST:PORT, the address of the first host.")
        return Launch(coordinator, *host)
    # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is one process.
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and not _typed_in_slurms_shell(environment):
        return Launch(
            coordinator or _slurm_coordinator(environment),
            int(environment["SLURM_PROCID"]),
            tasks,
            _slurm_gpus(environment),
        )
    if coordinator and "SLURM_STEP_NUM_TASKS" not in environment:
        raise UserError("--coordinator needs --host=I/N, with another I from 1 to N on each host.")
    return None


def _check_address(address: str) -> None:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d+)", address, re.ASCII)
    if not match or not 0 < int(match[1]) < 2**16:
        raise UserError(f"--coordinator is {address!r}; give HOST:PORT, such as node1:29500.")


def _typed_in_slurms_shell(environment: Mapping[str, str]) -> bool:
    """Tells a command in the shell of `salloc` or `srun --pty` from a task that the shell started.

    Both inherit SLURM_PTY_PORT, but SLURM detaches a task from that terminal.
    """
    if environment.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True


def _slurm_coordinator(environment: Mapping[str, str]) -> str:
    """Returns the first of nodes such as "gpu[07-09,12],big1", and a port of this step's own."""
    firsts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment["SLURM_STEP_NODELIST"])
    number = 31 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    return f"{firsts.split(',')[0]}:{_PORTS[number % len(_PORTS)]}"


def _slurm_gpus(environment: Mapping[str, str]) -> tuple[int, ...] | None:
    """Divides a node's GPUs among its tasks, unless SLURM has."""
    # "4(x2),3" is four tasks on each of two nodes, and three on the third.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    tasks = by_node[int(environment["SLURM_NODEID"])]
    # Since SLURM 23.11, --gpus-per-task shows only as in "cpu=8,gres/gpu=2".
    own_gpus = re.search(r"\bgres[/:]gpu\b", environment.get("SLURM_TRES_PER_TASK", ""))
    if tasks == 1 or own_gpus or "SLURM_GPUS_PER_TASK" in environment:
        return None
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    each = len(visible.split(",")) // tasks if visible else 1
    first = each * int(environment["SLURM_LOCALID"])
    return tuple(range(first, first + each)) or None  # Fewer than the tasks are this one's own.
