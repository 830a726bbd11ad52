"""The ONNX graph and its int8 form, against the Flax module in XLA."""

import os
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from dct_flax.config import load_config, preprocessing_from_config
from dct_flax.inference import xla_runner
from dct_flax.inference.graph import to_onnx
from dct_flax.inference.heads import Outputs
from dct_flax.inference.openvino_runner import OpenVinoRunner
from dct_flax.inference.quantize import calibrate, quantize
from dct_flax.inference.runners import make_runner
from dct_flax.inference.xla_runner import XlaRunner, choose_batch_size
from dct_flax.models.build import build_model, input_shapes, logits_and_embedding, variable_shapes
from dct_flax.models.cpu.layers import CpuLayers
from dct_flax.models.layers import Layers
from dct_flax.models.variants import variant_from_config
from dct_flax.registry import MODELS
from tests.jaxpr_interpreter import interpret

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def tiny(name):
    depth = 1.0 if name.startswith("alexnet") else 0.1
    sizes = {"model": name, "variant.width": 0.125, "variant.depth": depth, "crop_size": 72}
    config = load_config(None, sizes)
    return variant_from_config(config), preprocessing_from_config(config)


def random_case(network, preprocessing):
    """Returns variables, a batch, and the plain layers' logits."""
    random, plain = np.random.default_rng(0), network.clone(layers=Layers())

    def draw(leaf):
        if leaf.ndim == 1:  # No scale, bias or statistic is at a value that could hide a slip.
            return random.uniform(0.5, 1.5, leaf.shape).astype("f4")
        return random.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype("f4")

    variables = jax.tree.map(draw, variable_shapes(plain, preprocessing))
    shapes = input_shapes(preprocessing, 3)
    batch = jax.tree.map(lambda x: random.integers(0, 30, x.shape).astype(x.dtype), shapes)
    return variables, batch, interpret(plain.apply)(variables, batch)


def logits_of(runner, batch):
    (result,) = runner.run(one for one in [batch])
    return result["logits"]


def in_onnx_runtime(graph, batch):
    return onnxruntime.InferenceSession(graph).run(["logits"], batch)[0]


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("dct_resnet50", "float32", 1e-4),
        ("lc_rfa_ccpp16", "float32", 1e-4),
        ("deconvolution_rfa", "bfloat16", 0.05),
        ("upsampling_rfa_la", "float32", 1e-4),
        ("dct_resnet_best", "float32", 1e-4),
        ("densenet121", "float32", 1e-4),
        ("alexnet_sketch_fc1", "float32", 1e-4),
        ("efficientnet_b0", "float32", 1e-4),
        ("mobilenetv3_large_front", "float32", 1e-4),
    ],
)
def test_two_runtimes_give_the_flax_modules_logits(name, dtype, tolerance):
    variant, preprocessing = tiny(name)
    network = build_model(variant, 5, dtype=dtype)
    variables, batch, expected = random_case(network, preprocessing)
    runner = make_runner(network, preprocessing, variables)
    assert_close(logits_of(runner, batch), expected, tolerance)
    assert_close(in_onnx_runtime(runner.graph, batch), expected)


class Researchers(nn.Module):
    """Layers whose names look like a pair to fold, Flax's own, and any `extra` function."""

    variant: object
    layers: Layers
    extra: object

    @nn.compact
    def __call__(self, batch):
        layers, x = self.layers, batch["y"].astype("float32")
        x = layers.normalized_conv("conv0", x, 16, relu=True)
        x = layers.conv("conv1", layers.norm("norm1", x, relu=True), 16, 3)
        x = layers.norm("norm2", nn.relu(layers.conv("conv2", x, 16)))
        x = nn.BatchNorm(True, epsilon=0.1, name="norm3")(nn.Conv(8, (3, 3), name="conv3")(x))
        x = self.extra(nn.LayerNorm()(nn.Dense(8)(x)))
        return layers.classify("classifier", x.mean((1, 2)), 5)


@pytest.mark.parametrize(
    ("extra", "kind"),
    [
        (lambda x: nn.gelu(nn.leaky_relu(x)) + jnp.log1p(abs(x)), OpenVinoRunner),
        (lambda x: nn.avg_pool(nn.gelu(x, False), (3, 3), (2, 2), "SAME"), OpenVinoRunner),
        (lambda x: jnp.pad(x, ((0, 0), (1, 2), (0, 1), (2, 0)), constant_values=3), OpenVinoRunner),
        (lambda x: jnp.sort(x), XlaRunner),
        (lambda x: x.astype("int32") / 2, XlaRunner),
        (lambda x: x - x.mean(0), XlaRunner),
    ],
)
def test_a_researchers_layers_run_as_onnx_or_else_in_xla(extra, kind):
    variant, preprocessing = tiny("upsampling_rfa_fbs16")
    network = Researchers(variant, CpuLayers(), extra)
    variables, batch, expected = random_case(network, preprocessing)
    runner = make_runner(network, preprocessing, variables)
    assert type(runner) is kind
    assert_close(logits_of(runner, batch), expected)


def test_xla_returns_only_what_a_head_selects():
    variant, preprocessing = tiny("upsampling_rfa_fbs16")
    network = Researchers(variant, Layers(), nn.relu)
    variables, batch, expected = random_case(network, preprocessing)
    probabilities = softmax(np.asarray(expected), axis=1)
    runner = make_runner(network, preprocessing, variables)
    (top,) = runner.run((one for one in [batch]), Outputs(top_k=2), min_rows=8)
    assert top.keys() - batch.keys() == {"top_probabilities", "top_indices"}
    np.testing.assert_array_equal(top["top_indices"], np.argsort(-probabilities)[:, :2])
    assert_close(top["top_probabilities"], -np.sort(-probabilities)[:, :2])


def test_an_accelerators_batch_size_follows_the_network_and_the_memory():
    def choose(name, free_gib, device_count=1):
        config = load_config(name)
        network = build_model(variant_from_config(config), 1000, dtype="bfloat16", plain=True)
        preprocessing = preprocessing_from_config(config)
        return choose_batch_size(network, preprocessing, int(free_gib * 2**30), device_count)

    assert [choose("resnet50_rgb", free_gib) for free_gib in (70, 4, 0)] == [512, 128, 1]
    assert choose("resnet50_rgb", 70, device_count=8) == 256  # The host's memory is the limit.
    assert choose("alexnet", 70) == 1024


def test_a_damaged_compiled_program_is_compiled_again(tmp_path):
    variant, preprocessing = tiny("upsampling_rfa_fbs16")
    network = Researchers(variant, Layers(), nn.relu)
    variables, batch, expected = random_case(network, preprocessing)
    graph = to_onnx(network, preprocessing, variables).SerializeToString()

    def check_logits(graph):
        runner = OpenVinoRunner(graph, preprocessing, "float32", tmp_path)
        assert_close(logits_of(runner, batch), expected)

    check_logits(graph)
    file = max(tmp_path.iterdir(), key=os.path.getmtime)  # The last compiled is the one that ran.
    data = file.read_bytes()
    for damaged in (b"", bytes(4), data[: len(data) // 2], data[:2000] + bytes(4000) + data[6000:]):
        file.write_bytes(damaged)
        check_logits(graph)
        check_logits(b"")  # The cache is whole again, so the graph is not read.


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv3_large"])
def test_int8_stays_close_in_two_runtimes(name):
    variant, preprocessing = tiny(name)
    network = build_model(variant, 5)
    variables, batch, expected = random_case(network, preprocessing)
    calibration = calibrate(to_onnx(network, preprocessing, variables), [batch | {"mask": [1] * 3}])
    runner = make_runner(network, preprocessing, variables, calibration)
    assert runner.graph.count(b"DequantizeLinear") > 20
    assert_close(logits_of(runner, batch), expected, 0.05)
    assert_close(in_onnx_runtime(runner.graph, batch), expected, 0.05)


class Sum(nn.Module):
    variant: object
    layers: Layers

    @nn.compact
    def __call__(self, batch):
        x = nn.relu(self.layers.conv("conv", batch["y"].astype("float32"), 16))
        return self.layers.classify("classifier", x.mean((1, 2)), 2)


def test_the_largest_bytes_times_the_largest_weights_do_not_saturate():
    """With 8-bit weights this gives half of the sum, on an x86 processor without VNNI."""
    variant, preprocessing = tiny("upsampling_rfa_fbs16")
    network = Sum(variant, Layers())
    ones = partial(jax.tree.map, lambda x: np.ones(x.shape, x.dtype))
    variables, batch = (
        ones(variable_shapes(network, preprocessing)),
        ones(input_shapes(preprocessing)),
    )
    graph = to_onnx(network, preprocessing, variables)
    graph = quantize(graph, calibrate(graph, [batch | {"mask": [True]}])).SerializeToString()
    assert_close(logits_of(OpenVinoRunner(graph, preprocessing, "int8"), batch), [[257, 257]], 0.01)


def test_every_model_has_an_embedding_and_takes_a_symbolic_batch():
    (images,) = jax.export.symbolic_shape("images")
    kinds = {
        (variant.family, *map(vars(variant).get, ("input", "reducer", "sketched_layers"))): name
        for name, variant in MODELS.items()
    }
    for name in kinds.values():
        variant, preprocessing = tiny(name)
        model = build_model(variant, 5, plain=True)
        variables = variable_shapes(model, preprocessing)
        logits, embedding = jax.eval_shape(
            partial(logits_and_embedding, model), variables, input_shapes(preprocessing, images)
        )
        width = variables["params"]["classifier"]["kernel"].shape[0]
        assert (logits.shape, embedding.shape) == ((images, 5), (images, width)), name


def test_xla_programs_span_only_local_devices(monkeypatch):
    """On GPUs, compiling a program that spans all hosts blocks until every host compiles it."""
    monkeypatch.setattr(jax, "pmap", lambda *_, devices=None, **__: devices)
    assert xla_runner._forward.__wrapped__(nn.Dense(1)) == jax.local_devices()
    assert xla_runner._compile_head.__wrapped__(Outputs()) == jax.local_devices()
