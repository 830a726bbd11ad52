from types import SimpleNamespace

import jax
import pytest

from dct_flax.models.build import fastest_dtype


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "8.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "12.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx90a"}, "float32"),
        ({"platform": "tpu"}, "bfloat16"),
        ({"platform": "METAL"}, "float32"),
    ],
)
def test_every_accelerator_gets_a_type(device, dtype, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(**device)])
    assert fastest_dtype() == dtype
