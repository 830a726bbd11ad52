"""The built-in and the registered losses and optimizers, and gradient clipping."""

import shutil

import jax
import numpy as np
import optax
import pytest

import dct_flax
from dct_flax.hyperparameters import Hyperparameters
from dct_flax.registry import OPTIMIZERS
from dct_flax.runs.checkpoints import Checkpoints
from tests.colour_task import STEPS, contents
from tests.runs import SMALL_CONFIG, assert_same_run, log_of, small_flags
from tests.user_code import isolated_registries  # noqa: F401


def compute_updates(params, gradients, **settings):
    hparams = Hyperparameters(**settings)
    optimizer = OPTIMIZERS[hparams.optimizer](0.1, hparams)
    return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]


def test_adamw_decays_only_kernels():
    params = {"kernel": np.float32(2), "bias": np.float32(2)}
    updates = compute_updates(params, params, optimizer="adamw", weight_decay=0.5)
    assert jax.tree.map(float, updates) == pytest.approx({"kernel": -0.2, "bias": -0.1}, rel=1e-4)


def test_muon_orthogonalizes_convolution_kernels_and_gives_the_rest_to_adam():
    random = np.random.default_rng(0)
    shapes = {"conv": (3, 3, 4, 8), "depthwise": (3, 3, 1, 8), "dense": (8, 3)}
    gradients = {name: {"kernel": random.normal(size=shape)} for name, shape in shapes.items()}
    updates = compute_updates(optax.tree.zeros_like(gradients), gradients, optimizer="muon")

    left, _, right = np.linalg.svd(gradients["conv"]["kernel"].reshape(36, 8), full_matrices=False)
    # Five Newton-Schulz steps keep the singular vectors, and bring each value near 1.
    rotated = left.T @ updates["conv"]["kernel"].reshape(36, 8) @ right.T / -0.1
    np.testing.assert_allclose(rotated, np.eye(8), atol=0.35)
    np.testing.assert_allclose(rotated, np.diag(np.diag(rotated)), atol=1e-3)
    for name in ("depthwise", "dense"):
        ratios = updates[name]["kernel"] / np.sign(gradients[name]["kernel"])
        assert np.ptp(ratios) < 1e-5 and -0.02 < ratios.mean() < -0.009


@pytest.mark.parametrize(("optimizer", "learning_rate"), [("adamw", 0.02), ("muon", 0.1)])
def test_an_optimizer_learns_and_resumes_to_the_same_bits(
    optimizer, learning_rate, run, data, tmp_path
):
    flags = small_flags(optimizer=optimizer, learning_rate=learning_rate, decay_every=1)
    assert run(*flags, f"--data={data}", f"--workdir={tmp_path / 'whole'}")["top1"] == 1
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / f"checkpoints/{STEPS}")
    run(*flags, f"--data={data}", f"--workdir={resumed}")
    assert_same_run(resumed, tmp_path / "whole")


def test_clipping_bounds_the_gradient_norm(run, data, tmp_path):
    flags = small_flags(num_steps=1, clip_gradient_norm=0.01, weight_decay=0)
    run(*flags, f"--data={data}", f"--workdir={tmp_path}")
    momentum = Checkpoints(tmp_path).restore(1, "optimizer")  # After one step, the gradient.
    assert optax.tree.norm(momentum) == pytest.approx(0.01, rel=1e-4)


USER_CONFIG = """
import optax
import dct_flax
from dct_flax.config import load_config

@dct_flax.register_loss("scaled")
def compute_scaled_loss(logits, target_probabilities):
    return {scale} * optax.softmax_cross_entropy(logits, target_probabilities)

@dct_flax.register_optimizer("halved")
def build_halved_sgd(learning_rate, hparams):
    return optax.sgd(learning_rate / 2, hparams.momentum)

def get_config():
    return load_config("{config}", dict(loss="scaled", optimizer="halved"))
"""


def test_a_registered_loss_and_optimizer_train_and_changed_code_is_refused(
    run, refusal, data, small_run, tmp_path
):
    file, workdir = tmp_path / "user.py", tmp_path / "run"
    flags = [*small_flags(), f"--config={file}", f"--data={data}", f"--workdir={workdir}"]
    file.write_text(USER_CONFIG.format(scale=2, config=SMALL_CONFIG))
    run(*flags)
    actual, reference = (
        [row["loss"] for row in log_of(w)] for w in (workdir, small_run["workdir"])
    )
    assert actual == pytest.approx(2 * np.array(reference), rel=1e-3)

    before = contents(workdir)
    file.write_text(USER_CONFIG.format(scale=30, config=SMALL_CONFIG))
    assert "loss" in refusal(*flags)
    assert contents(workdir) == before


def test_a_loss_must_return_a_value_for_each_image(refusal, data, tmp_path):
    dct_flax.register_loss("mean")(lambda logits, targets: (logits * targets).mean())
    flags = *small_flags(loss="mean"), f"--data={data}", f"--workdir={tmp_path}"
    assert "returned shape (); it must return one value for each image" in refusal(*flags)
