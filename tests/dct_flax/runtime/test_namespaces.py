"""Two hosts in network namespaces of their own, which a virtual cable joins to nothing else."""

import signal
import subprocess

import pytest

from input_pipeline.support.cache import cache_directory
from tests.colour_task import STEPS, tiny
from tests.runs import log_of, start_python

ADDRESSES = ("192.0.2.1", "192.0.2.2")
# Gloo listens wherever the host's name resolves to, so each host is named after its address.
ON_A_HOST = """
import ctypes, os, signal, socket, sys, time
for kind in ("net", "uts"):
    assert ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/{{kind}}", os.O_RDONLY), 0) == 0
socket.sethostname("{address}")
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Or Gloo spins on a shared core.

from dct_flax import cli
from dct_flax.training.classification import Classification

def take_step(self, state, batch, step, real=Classification.take_step):
    if step == {killed_at}:
        while not os.path.exists("{workdir}/checkpoints/6"):  # It is written in the background.
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, state, batch, step)

Classification.take_step = take_step
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def namespaces():
    """Yields the ids of two processes that hold them."""
    if subprocess.run("unshare --net --uts ip link", shell=True, capture_output=True).returncode:
        pytest.skip("Making network namespaces takes root and iproute2.")
    hold = ["unshare", "--net", "--uts", "sh", "-c", "echo; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(hold, **pipes) as first, subprocess.Popen(hold, **pipes) as second:

        def ip(holder, words):
            subprocess.run(["nsenter", f"-t{holder.pid}", "-n", "ip", *words.split()], check=True)

        assert first.stdout.readline() and second.stdout.readline()
        ip(first, f"link add cable type veth peer name cable netns {second.pid}")
        for holder, address in zip((first, second), ADDRESSES, strict=True):
            ip(holder, f"address add {address}/30 dev cable")
            ip(holder, "link set cable up")
            ip(holder, "link set lo up")
        yield first.pid, second.pid


def test_hosts_train_over_a_network_and_resume_after_a_kill(
    namespaces, data, finished, tmp_path, monkeypatch
):
    # The hosts would disable a cache that another test writes to while they list it.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache_directory("xla-namespaces")))

    def train(killed_at=None):
        words = [*tiny(), f"--data={data}", f"--workdir={tmp_path}"]
        processes = [
            start_python(
                ON_A_HOST.format(pid=pid, address=address, killed_at=step, workdir=tmp_path),
                *words,
                f"--coordinator={ADDRESSES[0]}:29500",
                f"--host={number}/2",
            )
            for number, pid, address, step in zip(
                (1, 2), namespaces, ADDRESSES, (None, killed_at), strict=True
            )
        ]
        try:
            outputs = [process.communicate(timeout=600)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        return [process.returncode for process in processes], outputs[0]

    codes, output = train(killed_at=8)
    assert codes == [1, -signal.SIGKILL] and "Lost contact" in output, output
    codes, output = train()
    assert codes == [0, 0] and f"steps 7 to {STEPS}" in output, output
    ours, alone = ([row["loss"] for row in log_of(run)] for run in (tmp_path, finished["workdir"]))
    assert ours == pytest.approx(alone, rel=1e-3)
