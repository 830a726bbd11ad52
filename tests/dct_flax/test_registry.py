"""Models, reducers, losses and optimizers from the user's own files."""

import json
import shutil
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax

import dct_flax
from dct_flax.registry import REGISTRIES
from dct_flax.runs import load_model
from input_pipeline.batches import make_batch
from input_pipeline.errors import UserError
from tests.colour_task import ROOT, contents, shade, tiny
from tests.runs import log_of
from tests.user_code import isolate_registries, isolated_registries, unregister_user_code  # noqa: F401

BLOCKS = """
import flax.linen as nn
import optax

import dct_flax


def activate(x):
    return nn.relu(x)


@dct_flax.register_model("small_net")
class SmallNet(nn.Module):
    num_classes: int
    hidden: int = 8

    def setup(self):
        self.norm, self.conv = nn.BatchNorm(momentum=0.9), nn.Conv(self.hidden, (1, 1))
        self.output = nn.Dense(self.num_classes)

    def __call__(self, batch, train=False):
        assert set(batch) == {"y", "cbcr"}
        x = activate(self.conv(self.norm(batch["cbcr"], not train)))
        return self.output(x.mean((1, 2)))


@dct_flax.register_reducer("gated")
class GatedProjection(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, x, layers):
        gate = nn.sigmoid(layers.conv("gate", x, self.channels, bias=True))
        return gate * layers.conv("value", x, self.channels)


@dct_flax.register_loss("halved")
def compute_loss(logits, targets):
    return 0.5 * optax.softmax_cross_entropy(logits, targets)


@dct_flax.register_optimizer("nesterov")
def build_optimizer(learning_rate, hparams):
    return optax.sgd(learning_rate, hparams.momentum, nesterov=True)
"""
CONFIG = """
import blocks
from dct_flax.config import load_config


def get_config():
    config = load_config(None, {"model": "small_net", "loss": "halved", "optimizer": "nesterov"})
    with config.unlocked():
        config.variant.hidden = 6
    return config
"""
FLAGS = [flag for flag in tiny() if not flag.startswith("--config.variant.")]
REDUCER_OPTIONS = {"variant.reducer": "gated", "variant.reducer_channels": 8, "variant.skip": 4}
IMAGES = [shade(0), shade(1)]


def write_config(directory, old="", new="", config=CONFIG):
    assert old in BLOCKS
    directory.mkdir(exist_ok=True)
    (directory / "blocks.py").write_text(BLOCKS.replace(old, new))
    (directory / "small.py").write_text(config)
    return directory / "small.py"


@pytest.fixture(scope="module")
def trained(run, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    config = f"--config={write_config(directory)}"
    with isolate_registries():
        result = run(config, *FLAGS, f"--data={data}", f"--workdir={directory / 'run'}")
    return result | {"config_flag": config, "model_flag": f"--model={result['workdir']}"}


def test_import_loads_neither_jax_nor_numba():
    code = "import sys, dct_flax; sys.exit(bool({'jax', 'numba'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_run_opens_only_with_its_code(trained, run, refusal, tmp_path):
    (tmp_path / "image.jpg").write_bytes(IMAGES[0])
    for command in ("eval",), ("cost",), ("predict", f"{tmp_path}/image.jpg"):
        message = refusal(*command, trained["model_flag"])
        assert "'small_net' is not registered" in message and "--config=FILE" in message
        assert not any(registry.user_code for registry in REGISTRIES)
    result = run("eval", trained["model_flag"], trained["config_flag"])
    assert result["top1"] == trained["top1"] == 1
    assert result["loss"] == pytest.approx(trained["loss"], rel=1e-4)


def test_cost_counts_each_submodule(trained, run):
    (cost,) = run("cost", trained["model_flag"], trained["config_flag"]).values()
    assert cost["parts"] == {
        "norm": {"macs": 0, "params": 2 * 128},
        "conv": {"macs": 2 * 2 * 128 * 6, "params": 128 * 6 + 6},
        "output": {"macs": 6 * 3, "params": 6 * 3 + 3},
    }


def test_benchmark_times_a_registered_model(trained, run, data):
    flags = "--runs=1", "--batches=1", "--config.crop_size=32", f"--data={data}"
    assert run("benchmark", trained["config_flag"], *flags)["small"]["network_ms"] > 0


def test_export_predicts_without_the_code(trained, run, tmp_path):
    run("export", trained["model_flag"], trained["config_flag"], f"--out={tmp_path / 'export'}")
    network, variables, preprocessing = dct_flax.create_model(trained["workdir"], pretrained=True)
    expected = softmax(network.apply(variables, make_batch(IMAGES, preprocessing)), axis=1)
    unregister_user_code()
    model = dct_flax.load(tmp_path / "export")
    np.testing.assert_allclose(model.predict(IMAGES), expected, atol=1e-4)
    assert model.embed(IMAGES).shape == (2, model.embedding_size) == (2, 6)


def test_registered_model_is_an_init(trained, run, data, tmp_path):
    flags = f"--config.init={trained['workdir']}", "--config.freeze_body=true", f"--data={data}"
    run(trained["config_flag"], *FLAGS, *flags, f"--workdir={tmp_path}")
    before, after = (
        load_model(path).variables["params"] for path in (trained["workdir"], tmp_path)
    )
    np.testing.assert_array_equal(before["conv"]["kernel"], after["conv"]["kernel"])
    assert not np.array_equal(before["output"]["kernel"], after["output"]["kernel"])


@pytest.mark.parametrize(
    ("old", "new", "subject"),
    [
        ("nn.relu", "nn.tanh", "model 'small_net'"),
        ("0.5 *", "0.7 *", "loss 'halved'"),
        ("nesterov=True", "nesterov=False", "optimizer 'nesterov'"),
    ],
)
def test_changed_code_is_refused_for_a_resume(old, new, subject, trained, refusal, data, tmp_path):
    workdir = shutil.copytree(trained["workdir"], tmp_path / "run")
    before = contents(workdir)
    flags = f"--data={data}", f"--workdir={workdir}", "--config.allow_changed_code=true"
    message = refusal(f"--config={write_config(tmp_path, old, new)}", *FLAGS, *flags)
    assert f"the source code of the {subject} has changed" in message
    assert contents(workdir) == before


def test_unrelated_edit_resumes(trained, run, data, tmp_path):
    workdir = shutil.copytree(trained["workdir"], tmp_path / "run")
    config = write_config(tmp_path, "nn.sigmoid", "nn.tanh")  # The run has no reducer.
    flags = f"--data={data}", f"--workdir={workdir}", "--config.num_steps=14"
    assert run(f"--config={config}", *FLAGS, *flags)["step"] == 14
    assert log_of(workdir)[:12] == log_of(trained["workdir"])


def test_changed_code_opens_weights_only_on_request(trained, run, refusal, tmp_path):
    allow = "--config.allow_changed_code=true"
    flags = "eval", trained["model_flag"]
    config = f"--config={write_config(tmp_path / 'a', 'nn.relu(x)', 'x.clip(0)')}"
    assert allow in refusal(*flags, config)
    assert run(*flags, config, allow)["loss"] == pytest.approx(trained["loss"], rel=1e-4)
    config = f"--config={write_config(tmp_path / 'b', '(1, 1)', '(3, 3)')}"
    assert "do not fit the changed code" in refusal(*flags, config, allow)


def test_registered_reducer_trains_and_evaluates(run, refusal, data, tmp_path):
    text = "import blocks\nfrom dct_flax.config import base_config as get_config"
    config, workdir = f"--config={write_config(tmp_path, config=text)}", tmp_path / "run"
    flags = *tiny(**REDUCER_OPTIONS), f"--data={data}", f"--workdir={workdir}"
    result = run(config, *flags)
    unregister_user_code()
    assert "reducer 'gated' is not registered" in refusal("eval", f"--model={workdir}")
    assert run("eval", f"--model={workdir}", config)["top1"] == result["top1"]

    # A run from before the registries has no digest. Its first resume records one.
    fields = json.loads((workdir / "run.json").read_text())
    del fields["variant"]["source_digest"]
    (workdir / "run.json").write_text(json.dumps(fields))
    assert run(config, *flags)["top1"] == result["top1"]
    config = f"--config={write_config(tmp_path / 'edited', 'nn.sigmoid', 'nn.tanh', text)}"
    assert "source code of the reducer 'gated' has changed" in refusal(config, *flags)


def test_two_definitions_of_one_name_are_refused_in_one_command(refusal, tmp_path):
    first, second = write_config(tmp_path / "a"), write_config(tmp_path / "b", "relu", "tanh")
    second = second.rename(second.with_name("other.py"))
    assert "its own name" in refusal("cost", str(first), str(second))


def test_registered_copy_trains_to_the_weights_of_the_built_in_network(run, data, tmp_path):
    all_stages = [flag for flag in tiny(kernels="xla", num_steps=6) if ".skip=" not in flag]
    flags = *all_stages, f"--data={data}"
    built_in, copy = (
        load_model(run(f"--config={config}", *flags, f"--workdir={tmp_path}/{index}")["workdir"])
        for index, config in enumerate(
            ["upsampling_rfa_fbs32", ROOT / "tests/registered_resnet.py"]
        )
    )
    assert (built_in.variant.family, copy.variant.family) == ("resnet", "custom")
    jax.tree.map(np.testing.assert_array_equal, built_in.variables, copy.variables)


class Head(nn.Module):
    num_classes: int
    width: float = 1.0
    dtype: object = None

    @nn.compact
    def __call__(self, batch, train=False):
        x = nn.Conv(int(8 * self.width), (4, 4), strides=4, dtype=self.dtype)(batch["image"] - 128)
        return nn.Conv(self.num_classes, (1, 1), dtype=self.dtype)(x).mean((1, 2))


def test_create_model_builds_a_registered_name_with_its_fields():
    dct_flax.register_model("convolutional", input="rgb")(Head)
    overrides = {"crop_size": 16, "variant.width": 0.5, "dtype": "bfloat16"}
    batch = {"image": np.zeros((2, 16, 16, 3), np.uint8)}
    network, variables, _ = dct_flax.create_model("convolutional", features_only=True, **overrides)
    (features,) = network.apply(variables, batch).values()
    assert (features.shape, features.dtype) == ((2, 4, 4, 4), "bfloat16")
    expected = -128 * variables["params"]["Conv_0"]["kernel"].sum((0, 1, 2))  # No uint8 overflow.
    network, variables, _ = dct_flax.create_model("convolutional", num_classes=0, **overrides)
    np.testing.assert_allclose(network.apply(variables, batch)[0], expected, atol=3)


class WrongShape(nn.Module):
    num_classes: int

    def __call__(self, batch, train=False):
        return batch["y"]


@pytest.mark.parametrize(
    ("module", "overrides", "message"),
    [
        (WrongShape, {}, r"must return logits of shape \(1, 1000\)"),
        (WrongShape, {"variant.width": 0.5}, "has no variant.width"),
        (nn.Dense, {}, "with a num_classes field"),
    ],
)
def test_invalid_model_is_refused(module, overrides, message):
    dct_flax.register_model("invalid")(module)
    with pytest.raises(UserError, match=message):
        dct_flax.create_model("invalid", **overrides)


@pytest.mark.parametrize(
    ("register", "name", "message"),
    [
        (dct_flax.register_model, "resnet50", "is a built-in model"),
        (dct_flax.register_reducer, "ccpp", "is a built-in reducer"),
        (dct_flax.register_loss, "cross_entropy", "is a built-in loss"),
        (dct_flax.register_optimizer, "sgd", "is a built-in optimizer"),
        (dct_flax.register_reducer, "none", "takes a name"),
        (dct_flax.register_model, "../net", "takes a name"),
        (dct_flax.register_model, Head, "takes a name"),  # The decorator without its call.
    ],
)
def test_invalid_name_is_refused(register, name, message):
    with pytest.raises(UserError, match=message):
        register(name)(Head)
