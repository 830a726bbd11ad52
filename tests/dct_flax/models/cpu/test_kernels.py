"""Our kernels against XLA's own operations, which run on the same numbers in float32."""

import os
import subprocess
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dct_flax.models.cpu import winograd
from dct_flax.models.cpu.layers import CpuLayers
from dct_flax.models.cpu.windows import Windows
from dct_flax.models.layers import Layers, window_padding

both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def random_array(*shape, seed=0):
    """Both types hold these exactly."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def values_and_gradients(function, *arrays):
    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back(random_array(*result.shape, seed=1).astype(result.dtype))

    return jax.jit(both)(*arrays)


def assert_close(found, expected, dtype):
    """A bfloat16 result may be rounded, to 8 bits, but may not have been summed in them."""
    relative = 2**-8 if dtype == "bfloat16" else 0
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        noise = 2e-5 * np.abs(theirs).max()
        np.testing.assert_allclose(np.float32(ours), theirs, rtol=relative, atol=noise)


CONVOLUTIONS = {
    "pointwise": ((3, 5, 7, 64), 96, 1, 1, "same"),
    "strided pointwise": ((4, 5, 6, 32), 32, 1, 2, "same"),
    "one pixel": ((1, 1, 1, 8), 8, 2, 1, "same"),
    "small map": ((16, 2, 2, 32), 32, 3, 1, "same"),
    "odd channels": ((2, 4, 3, 7), 33, 5, 1, "same"),
    "strided": ((6, 7, 8, 16), 16, 3, 2, "symmetric"),
    "unread edge": ((2, 9, 11, 6), 4, 3, 4, "valid"),
    "several blocks": ((1, 4, 5, 300), 530, 3, 1, "same"),
    "several parts": ((3, 33, 31, 32), 32, 3, 1, "same"),
    "winograd": ((5, 19, 22, 64), 96, 3, 1, "same"),
    "stem": ((2, 21, 18, 3), 16, 7, 2, "symmetric"),
    "alexnet's stem": ((2, 23, 20, 3), 8, 11, 4, "valid"),
    "grey": ((3, 6, 5, 1), 8, 1, 1, "same"),
}


@both_types
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution_and_gradients(case, dtype):
    shape, outputs, size, stride, mode = CONVOLUTIONS[case]
    x, kernel = random_array(*shape), random_array(size, size, shape[-1], outputs)
    padding = window_padding(x, size, stride, mode)
    found, expected = (
        values_and_gradients(partial(layers.convolve, stride=stride, padding=padding), x, kernel)
        for layers in (CpuLayers(dtype), Layers())
    )
    assert_close(found, expected, dtype)


@both_types
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2)])
def test_depthwise_convolution_and_gradients(size, stride, dtype):
    x, kernel = random_array(2, 7, 8, 6), random_array(size, size, 1, 6)
    padding = window_padding(x, size, stride, "symmetric")
    found, expected = (
        values_and_gradients(partial(layers.convolve, stride=stride, padding=padding), x, kernel)
        for layers in (CpuLayers(dtype), Layers())
    )
    assert_close(found, expected, dtype)


def test_winograd_is_chosen_for_its_case():
    shape, outputs, *_ = CONVOLUTIONS["winograd"]
    windows = Windows(shape[0], shape[1:3], (3, 3), 1, ((1, 1), (1, 1)))
    assert winograd.pays_off(random_array(*shape), outputs, windows)


class Norm(nn.Module):
    layers: Layers
    relu: bool

    @nn.compact
    def __call__(self, x, shortcut):
        return self.layers.norm("norm", x.astype(self.layers.dtype), 1.0, shortcut, self.relu)


@both_types
@pytest.mark.parametrize(
    ("shape", "has_shortcut", "relu", "devices"),
    [
        ((4, 3, 5, 40), True, True, 1),
        ((6, 30, 31, 64), False, True, 3),
        ((5, 1, 1, 3), True, False, 1),
    ],
)
def test_batch_norm_statistics_and_gradients(shape, has_shortcut, relu, devices, dtype):
    x, channels = random_array(*shape), shape[-1]
    shortcut = random_array(*shape, seed=2) if has_shortcut else None
    params = {"scale": random_array(channels, seed=3), "bias": random_array(channels, seed=4)}
    statistics = {"mean": random_array(channels), "var": np.full(channels, 2, np.float32)}

    def on_device(layers, x, shortcut, gradient):
        def apply(params, x, shortcut):
            variables = {"params": {"norm": params}, "batch_stats": {"norm": statistics}}
            return Norm(layers, relu).apply(variables, x, shortcut, mutable="batch_stats")

        y, pull_back, changed = jax.vjp(apply, params, x, shortcut, has_aux=True)
        to_params, *to_arrays = pull_back(gradient.astype(y.dtype))
        return (y, to_arrays), (changed, jax.lax.psum(to_params, "devices"))

    def run(layers, devices):
        """vmap stands in for the devices."""
        arrays = x, shortcut, random_array(*shape, seed=1)
        shares = jax.tree.map(lambda array: array.reshape(devices, -1, *shape[1:]), arrays)
        own, shared = jax.jit(jax.vmap(partial(on_device, layers), axis_name="devices"))(*shares)
        return jax.tree.map(np.ravel, own), jax.tree.map(lambda leaf: leaf[-1], shared)

    found = run(CpuLayers(dtype, "devices", train=True), devices)
    assert_close(found, run(Layers(train=True), 1), dtype)


@both_types
@pytest.mark.parametrize("mode", ["same", "symmetric", "valid"])
def test_max_pool_and_its_gradient_with_ties(mode, dtype):
    x = np.round(random_array(2, 7, 8, 35)) - 5  # Negative, so that padding with zeros would show.
    found = values_and_gradients(lambda x: CpuLayers().max_pool(x.astype(dtype), mode), x)
    expected = values_and_gradients(partial(Layers().max_pool, padding=mode), x)
    np.testing.assert_array_equal(np.float32(found[0]), expected[0])
    np.testing.assert_allclose(found[1], expected[1], atol=0.03 if dtype == "bfloat16" else 1e-6)


@both_types
def test_relu_and_pooling_keep_what_is_not_a_number(dtype):
    x = jnp.full((1, 1, 1, 8), np.nan, dtype)
    y, _ = Norm(CpuLayers(dtype, train=True), True).init_with_output(jax.random.key(0), x, None)
    assert np.isnan(np.float32(y)).all()
    centre = jnp.zeros((1, 3, 3, 1), dtype).at[:, 1, 1].set(np.nan)
    assert np.isnan(np.float32(CpuLayers().max_pool(centre, "valid"))).all()


def test_batch_norm_keeps_a_small_variance_around_a_large_mean():
    x = 1000 + 2 * random_array(8, 28, 28, 32)
    norm = Norm(CpuLayers(axis_name="not bound yet", train=True), relu=False)
    y, _ = norm.init_with_output(jax.random.key(0), x, None)
    np.testing.assert_allclose(np.std(np.float64(y), (0, 1, 2)), 1, atol=1e-3)


def test_shapes_that_would_overrun_an_array_are_refused():
    x, no_padding = np.zeros((1, 4, 4, 8), np.float32), ((0, 0),) * 2
    with pytest.raises(ValueError, match="other inputs"):
        CpuLayers().convolve(x, np.zeros((1, 1, 64, 8), np.float32), 1, no_padding)
    with pytest.raises(ValueError, match="empty"):
        CpuLayers().convolve(x[:0], np.zeros((1, 1, 8, 8), np.float32), 1, no_padding)


def test_a_processor_without_avx512():
    """It has smaller tiles, and makes bfloat16 products out of float32 ones."""
    older = {"NUMBA_CPU_NAME": "generic"}
    chosen = "several or odd or winograd or (norm and shape0) or (pool and same)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    done = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
