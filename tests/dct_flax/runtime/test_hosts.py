import psutil
import pytest
from jax._src.lib import _jax

from dct_flax.runtime import hosts


def test_jaxs_private_client_is_still_there():
    assert hosts.coordinator() is None  # Until hosts have joined.
    used = {"key_value_set", "key_value_dir_get", "wait_at_barrier"}
    assert used <= set(dir(_jax.DistributedRuntimeClient))


@pytest.mark.parametrize(
    ("neighbour", "slurm", "cores"),
    [
        (lambda name, cores: [name, cores], {}, 8),
        (lambda name, cores: [name, [16, 17]], {}, 16),
        (lambda name, cores: ["another node", cores], {}, 16),
        (lambda *_: None, {"SLURM_STEP_ID": "0", "SLURM_CPUS_PER_TASK": "4"}, 4),
    ],
)
def test_tasks_that_may_use_the_same_cores_divide_them(neighbour, slurm, cores, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [*range(16)], raising=False)
    monkeypatch.setattr(hosts, "usable_cores", lambda: 16)
    monkeypatch.setattr(hosts, "gather", lambda place: [place, neighbour(*place)])
    monkeypatch.setattr(hosts.os, "environ", slurm)
    assert hosts.own_cores.__wrapped__() == cores
