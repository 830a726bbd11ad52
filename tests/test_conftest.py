import os
import subprocess
import sys

from tests.colour_task import ROOT


def test_the_suite_stays_on_the_cpu_beside_a_gpu():
    script = "import tests.conftest, jax; print(jax.config.jax_platforms, jax.default_backend())"
    with_gpu = os.environ | {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": "0"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=with_gpu)
    assert said.split() == [b"cpu", b"cpu"]
