import os

import jax
import pytest

from dct_flax.commands import COMMANDS
from dct_flax.commands.process import set_up_libraries
from tests.colour_task import tiny


@pytest.fixture
def platforms():
    """Sets JAX's choice. Its backends are running by then, so they stay as they are."""
    jax.devices()
    before = jax.config.jax_platforms
    yield lambda chosen: jax.config.update("jax_platforms", chosen)
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("chosen", "kept"), [("cuda", "cuda,cpu"), ("cpu,cuda", "cpu,cuda"), ("", "")]
)
def test_the_cpu_is_kept_beside_the_chosen_platform(chosen, kept, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", chosen)
    set_up_libraries()
    assert os.environ["JAX_PLATFORMS"] == kept


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_gpu_is_not_replaced_by_the_cpu(
    command, platforms, refusal, data, tmp_path, monkeypatch
):
    platforms("cuda,cpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.chdir(tmp_path)
    needed = {"train": tiny(), "reproduce": ["lc-1"], "prepare": ["--out=a"]}
    words = (needed | {"show": ["a.jpg", "--out=a.png"]}).get(command, [])
    assert "asks for cuda" in refusal(command, *words, f"--data={data}")
