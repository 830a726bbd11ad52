"""Compiles the real steps for eight H100s, which takes CUDA's libraries but no GPU."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

from dct_flax.config import load_config, preprocessing_from_config
from dct_flax.hyperparameters import Hyperparameters
from dct_flax.inference import xla_runner
from dct_flax.models.build import input_shapes, variable_shapes
from dct_flax.models.variants import variant_from_config
from dct_flax.registry import MODELS
from dct_flax.runtime.devices import AXIS
from dct_flax.training.classification import training_model
from dct_flax.training.step import StepInputs, build_step, initial_state

pytestmark = pytest.mark.gpu_compile

GPUS, TRAINED, SCORED, CLASSES = 8, 128, 64, 1000  # The images are those of one GPU.
OTHER_COLLECTIVES = "all-gather|all-to-all|reduce-scatter|collective-permute"
CONFIGS = (
    *("upsampling_rfa_fbs32", "upsampling_rfa_ccpp_skip2", "deconvolution_rfa", "dct_resnet50"),
    *("resnet50", "alexnet", "densenet121", "mobilenetv3_large"),
)


@pytest.fixture(autouse=True)
def mesh(monkeypatch):
    """Puts the H100s in place of this machine's devices."""
    h100 = Path(__file__).with_name("h100.txtpb").read_text()
    gpus = topologies.get_topology_desc(platform="cuda", target_config=h100, topology=f"1x1x{GPUS}")
    pmap, override = jax.pmap, {"devices": gpus.devices}
    monkeypatch.setattr(jax, "pmap", lambda *args, **kwargs: pmap(*args, **kwargs | override))
    monkeypatch.setattr(jax, "device_count", lambda: GPUS)
    return jax.sharding.Mesh(np.array(gpus.devices), (AXIS,))


def placed(tree, mesh, sharded=False):
    sharding = jax.NamedSharding(mesh, jax.P(AXIS) if sharded else jax.P())
    devices = (GPUS,) * sharded
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(devices + x.shape, x.dtype, sharding=sharding), tree
    )


def check_and_count(step, *arguments, donates=False):
    """Fails on what would slow a GPU down. A donated state is the first argument."""
    traced = step.trace(*arguments)
    assert not re.search(r"(_callback|debug_print)\[", str(traced.jaxpr)), "a host callback"
    lowered = traced.lower()
    for line in re.findall(r"stablehlo\.convolution.*", lowered.as_text()):
        # Those that read raw coefficients ask for full precision.
        assert "xf32>," not in line or "HIGHEST" in line, f"a float32 convolution: {line}"
    compiled = lowered.compile(compiler_options={"xla_gpu_autotune_level": 0})
    memory, text = compiled.memory_analysis(), compiled.as_text()
    if donates:
        state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments[0]))
        assert memory.alias_size_in_bytes >= state, "state that is not donated"
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "GiB": round((held + memory.temp_size_in_bytes) / 2**30, 1),
        "all-reduces": len(re.findall(r" all-reduce(?:-start)?\(", text)),
        "other collectives": len(re.findall(rf" (?:{OTHER_COLLECTIVES})(?:-start)?\(", text)),
        "convolutions": text.count("convolution_kind="),
    }


def steps_of(name, mesh, **overrides):
    """Yields the counts of the training step, and then of the evaluation step."""
    settings = {"dtype": "bfloat16", "kernels": "xla", "batch_size": GPUS * TRAINED}
    config = load_config(name, settings | overrides)
    hparams, preprocessing = Hyperparameters.of(config), preprocessing_from_config(config)
    model = training_model(variant_from_config(config), CLASSES, hparams)
    variables = variable_shapes(model, preprocessing)
    state = jax.eval_shape(functools.partial(initial_state, hparams), variables)
    batch = input_shapes(preprocessing, TRAINED) | {"label": np.zeros(TRAINED, np.int32)}
    inputs = placed(state, mesh), placed(batch, mesh, True), placed(StepInputs.of(0, 0, 0), mesh)
    yield check_and_count(build_step(model, hparams), *inputs, donates=True)
    inputs = placed(variables, mesh), placed(input_shapes(preprocessing, SCORED), mesh, True)
    yield check_and_count(jax.jit(lambda *given: xla_runner._forward(model)(*given)), *inputs)


def test_every_family_is_compiled():
    assert {variant_from_config(load_config(name)).family for name in CONFIGS} == {
        variant.family for variant in MODELS.values()
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_a_network_trains_and_scores(name, mesh):
    training, scoring = steps_of(name, mesh)
    print(f"\n{name}\n  training: {training}\n  scoring:  {scoring}")
    assert training["convolutions"] > scoring["convolutions"] > 0
    assert training["other collectives"] == scoring["other collectives"] == 0
    assert scoring["all-reduces"] == 0 < training["all-reduces"] <= 5


def test_synchronized_batch_norm_adds_all_reduces(mesh):
    training = next(steps_of(CONFIGS[0], mesh, batch_norm="synchronized"))
    print(f"\n{CONFIGS[0]}, with synchronized batch norm\n  training: {training}")
    assert training["all-reduces"] > 50


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("host callback", lambda x: jax.pure_callback(np.sin, x, x)),
        ("float32 convolution", lambda x: jax.lax.conv(x, x, (1, 1), "SAME")),
        ("not donated", jnp.sin),
    ],
)
def test_each_check_can_fail(fault, step, mesh):
    with pytest.raises(AssertionError, match=fault):
        x = placed(np.zeros((4, 4, 3, 3), np.float32), mesh)
        check_and_count(jax.jit(step), x, donates=True)
