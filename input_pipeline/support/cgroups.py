"""The limits that a container or a batch scheduler puts on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """Yields the folder of each control group whose limits bind this process, innermost first.

    Some do not exist: a container may see its own group mounted as the root.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            root, own = MOUNT / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (root / path for path in (own, *own.parents))


def cpu_quota() -> float:
    """Returns how many cores' worth of time this process may use: infinity without a quota."""
    quotas = [math.inf]
    for folder in folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period) if quota.isdigit() else math.inf)
    return min(quotas)
