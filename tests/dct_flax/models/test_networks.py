import dataclasses
from functools import cache

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from dct_flax.config import config_names, load_config, preprocessing_from_config
from dct_flax.models.build import (
    build_model,
    init_variables,
    input_shapes,
    stage_outputs,
    variable_shapes,
)
from dct_flax.models.variants import variant_from_config
from tests.jaxpr_interpreter import interpret

CLASSES = 5


def tiny(name, overrides=None, **building):
    small = {"variant.width": 0.125, "crop_size": 140 if name.endswith("_64") else 40}
    if not name.startswith("alexnet"):
        small["variant.depth"] = 0.1
    config = load_config(name, small | (overrides or {}))
    model = build_model(variant_from_config(config), CLASSES, **building)
    return model, preprocessing_from_config(config)


def make_random_batch(shapes):
    random = np.random.default_rng(0)
    return {
        name: random.integers(0, 256, array.shape).astype(array.dtype)
        for name, array in shapes.items()
    }


def make_gradient_function(model, variables, batch):
    def compute_loss(params):
        logits, _ = model.apply(
            variables | {"params": params},
            batch,
            train=True,
            rngs={"dropout": jax.random.key(0)},
            mutable=["batch_stats"],
        )
        assert (logits.shape, logits.dtype) == ((4, CLASSES), np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(4)).mean()

    return jax.value_and_grad(compute_loss)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(name, {}) for name in config_names()]
    + [
        ("upsampling_rfa_la", {"variant.skip": 2, "variant.frequencies": 10}),
        ("lc_rfa_ccpp16", {"variant.reducer": "la", "variant.depth": 0.3}),
        ("lc_rfa_ccpp16", {"variant.magnitudes": "all", "variant.band_weighting": 0.5}),
        ("lc_rfa_y", {"variant.magnitudes": "all", "variant.band_weighting": 0.5}),
        ("upsampling_rfa_la", {"variant.magnitudes": "luma"}),
        ("mobilenetv3_large_front", {"variant.magnitudes": "luma", "variant.band_weighting": 1}),
    ],
)
def test_a_training_step_reaches_every_parameter(name, overrides):
    model, preprocessing = tiny(name, overrides)
    unnamed = model.clone(variant=dataclasses.replace(model.variant, name=""))
    check_training_step(unnamed, tuple(input_shapes(preprocessing, 4).items()))


@cache  # Several configs have the same network.
def check_training_step(model, shapes):
    batch = make_random_batch(dict(shapes))
    variables = interpret(model.init)(jax.random.key(0), batch)
    compute_gradients = interpret(make_gradient_function(model, variables, batch))
    params = variables["params"]

    # A residual block's last scale starts at zero, and lets gradients in after one update.
    before, gradients = compute_gradients(params)
    params = jax.tree.map(lambda value, slope: value - 1e-3 * slope, params, gradients)
    after, gradients = compute_gradients(params)

    assert after < before
    for path, values in flatten_dict(gradients).items():
        assert np.isfinite(values).all() and values.any(), path


@pytest.mark.parametrize("name", ["resnet50", "lc_rfa_ccpp16", "alexnet_sketch_fc1"])
def test_every_way_of_computing_gives_the_same_loss_and_gradients(name):
    plain, preprocessing = tiny(name, plain=True)
    batch = make_random_batch(input_shapes(preprocessing, 4))
    variables = interpret(plain.init)(jax.random.key(0), batch)
    params = jax.tree.map(lambda x: x + 0.5 * (x.ndim == 1), variables["params"])

    def run(transform, **building):
        model, _ = tiny(name, **building)
        loss, gradients = transform(make_gradient_function(model, variables, batch))(params)
        return float(loss), np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])

    loss, gradients = run(interpret, plain=True)
    for transform, building, tolerance in [
        (interpret, {}, 1e-3),
        (jax.jit, {"dtype": "bfloat16", "plain": True}, 0.3),  # NumPy would sum in bfloat16.
    ]:
        other_loss, other_gradients = run(transform, **building)
        assert other_loss == pytest.approx(loss, rel=tolerance / 10)
        assert np.linalg.norm(other_gradients - gradients) < tolerance * np.linalg.norm(gradients)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *(("upsampling_rfa", {"subsampling": s, "crop_size": 56}) for s in ("4:2:2", "4:4:4")),
        *(
            (name, {"crop_size": crop})
            for name in ("resnet50", "upsampling_rfa", "deconvolution_rfa", "lc_rfa")
            for crop in (1, 28, (56, 113))
        ),
        ("lc_rfa_y", {"subsampling": "4:4:4"}),
        ("alexnet", {"crop_size": (35, 201)}),
        ("densenet121", {"crop_size": (29, 75)}),
    ],
)
def test_any_crop_and_subsampling_gives_logits(name, overrides):
    model, preprocessing = tiny(name, overrides)
    variables = variable_shapes(model, preprocessing)
    assert jax.eval_shape(model.apply, variables, input_shapes(preprocessing)).shape == (1, CLASSES)


@pytest.mark.parametrize(("m", "side"), [(8, 2), (7, 2), (6, 1), (5, 1), (4, 2), (3, 3)])
def test_alexnet_drops_its_last_pool_only_under_three_by_three(m, side):
    model, preprocessing = tiny("alexnet_64", {"crop_size": 224, "compression.m": m})
    kernel = variable_shapes(model, preprocessing)["params"]["fc1"]["kernel"]
    assert kernel.shape[0] == side * side * 32


def test_stage_outputs_are_reachable_by_name():
    model, preprocessing = tiny("upsampling_rfa_fbs32", {"crop_size": 224})
    arrays = variable_shapes(model, preprocessing), input_shapes(preprocessing)
    outputs = jax.eval_shape(lambda *arrays: stage_outputs(model, *arrays), *arrays)
    assert outputs["stage3"].shape == (1, 28, 28, 64)
    assert outputs["stage5"].shape == (1, 7, 7, 256)


def test_weights_are_he_initialised_from_the_seed_and_sketches_are_constants():
    model, preprocessing = tiny("alexnet_sketch_fc12")
    first, again, other = (init_variables(model, preprocessing, seed) for seed in (1, 1, 2))
    kernel = np.asarray(first["params"]["conv4"]["kernel"])
    assert kernel.std() == pytest.approx((2 / (3 * 3 * 48)) ** 0.5, rel=0.03)
    assert np.array_equal(kernel, again["params"]["conv4"]["kernel"])
    assert not np.array_equal(kernel, other["params"]["conv4"]["kernel"])
    assert set(first["constants"]) == {"sketch1", "sketch2"}
    assert not set(first["constants"]) & set(first["params"])
