import functools
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest

from dct_flax.models.layers import Layers
from dct_flax.models.options import ResNetVariant
from dct_flax.models.resnet import Blocks
from dct_flax.models.stages import Stage
from dct_flax.runs import read_run
from dct_flax.training import fitting_memory
from dct_flax.training.rematerialization import rematerialize_blocks
from tests.colour_task import tiny
from tests.runs import assert_same_run, small_flags

pytestmark = pytest.mark.usefixtures("small_model")


@pytest.fixture
def scarce(monkeypatch):
    """The step does not fit at the first attempt, and does from then on."""
    free = iter([0])
    monkeypatch.setattr(fitting_memory, "free_bytes_per_device", lambda _: next(free, 2**40))


def test_rematerialization_saves_what_it_is_asked_to():
    blocks = Blocks(ResNetVariant("stage"), Stage("stage", 8, 32, blocks=6))
    x, layers = jax.ShapeDtypeStruct((64, 16, 16, 32), np.float32), Layers(train=True)
    variables = jax.eval_shape(lambda x: blocks.init(jax.random.key(0), x, layers), x)

    def scratch_bytes(spared):
        def loss(variables, x):
            with rematerialize_blocks(spared):
                return blocks.apply(variables, x, layers, mutable="batch_stats")[0].std()

        compiled = jax.jit(jax.grad(loss)).lower(variables, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    whole = scratch_bytes(0)
    assert scratch_bytes(whole // 3) < 0.75 * whole


class FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        y = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(nn.Dense(8)(x)))
        return x + nn.relu(y)


class FlaxBlocks(nn.Module):
    @nn.compact
    def __call__(self, x):
        return FlaxBlock()(FlaxBlock()(x, train=True), train=True)


def test_any_block_is_rematerialized_with_the_same_statistics_and_dropout():
    x, key = np.random.default_rng(0).random((4, 8), "f4"), jax.random.key(0)
    variables = jax.jit(FlaxBlocks().init)(key, x)

    def trace(bytes_to_save):
        def compute_loss(variables):
            with rematerialize_blocks(bytes_to_save):
                y, statistics = FlaxBlocks().apply(variables, x, rngs=key, mutable="batch_stats")
            return y.std(), statistics

        return jax.jit(jax.grad(compute_loss, has_aux=True))

    counts = [str(trace(n).trace(variables).jaxpr).count("prevent_cse") for n in (0, 1, 10**6)]
    assert counts == [0, 1, 2]
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6)
    jax.tree.map(assert_close, trace(10**6)(variables), trace(0)(variables))


@pytest.mark.parametrize(("preallocate", "free"), [("true", 45), ("false", 81)])
def test_a_gpu_counts_only_the_pool_that_it_has_reserved(preallocate, free, monkeypatch):
    stats = {"bytes_limit": 100, "pool_bytes": 60, "bytes_in_use": 10}
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=stats.copy)])
    assert fitting_memory.free_bytes_per_device(0) == free


@pytest.mark.optimized  # Without optimization, the two programs differ in the last bit.
def test_rematerialization_changes_no_weight(scarce, run, data, tmp_path, capsys):
    for name, is_rematerialized in (("actual", True), ("reference", False)):
        run(*tiny(), f"--data={data}", f"--workdir={tmp_path / name}")
        assert ("computed twice" in capsys.readouterr().out) == is_rematerialized
    assert_same_run(tmp_path / "actual", tmp_path / "reference")


def test_accumulation_is_announced_recorded_and_kept(scarce, run, data, tmp_path, capsys):
    places = f"--data={data}", f"--workdir={tmp_path}"
    run(*small_flags(batch_size=16, num_steps=1), *places)
    assert "accumulation_steps=2 and keeps it. Batch norm is then over 8" in capsys.readouterr().out
    assert read_run(tmp_path).config.accumulation_steps == 2
    assert run(*small_flags(batch_size=16, num_steps=2), *places)["step"] == 2
    assert "batch 16, batch norm over 8," in capsys.readouterr().out
