"""The layers of `dct_flax.models.layers`, with the same weights, on this package's kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dct_flax.models.cpu.convolution import convolve, pad_channels
from dct_flax.models.cpu.depthwise import convolve_depthwise
from dct_flax.models.cpu.norm import batch_norm
from dct_flax.models.cpu.pooling import max_pool
from dct_flax.models.layers import (
    BATCH_NORM_MOMENTUM,
    Layers,
    Padding,
    window_padding,
)


@partial(jax.jit, static_argnums=(4, 5))
def _batch_norm(
    x: Array, scale: Array, bias: Array, shortcut: Array | None, relu: bool, axis_name: str | None
) -> Any:
    if shortcut is not None:
        shortcut = jnp.broadcast_to(shortcut, x.shape).astype(x.dtype)
    arrays = x, scale.astype(jnp.float32), bias.astype(jnp.float32), shortcut
    x, padded_scale, bias, shortcut = jax.tree.map(pad_channels, arrays)
    results = batch_norm(x, padded_scale, bias, shortcut, relu, axis_name)
    return [result[..., : len(scale)] for result in results]


class TrainingNorm(nn.Module):
    """Keeps the variables that Flax's BatchNorm does."""

    initial_scale: float
    axis_name: str | None
    momentum: float = BATCH_NORM_MOMENTUM

    @nn.compact
    def __call__(self, x: Array, shortcut: Array | None, relu: bool) -> Array:
        channels = x.shape[-1:]
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        axis_name = None if self.is_initializing() else self.axis_name
        y, mean, variance = _batch_norm(x, scale, bias, shortcut, relu, axis_name)
        for name, start, current in (("mean", jnp.zeros, mean), ("var", jnp.ones, variance)):
            running = self.variable("batch_stats", name, start, channels)
            if not self.is_initializing():
                running.value = self.momentum * running.value + (1 - self.momentum) * current
        return y


@dataclass(frozen=True)
class CpuLayers(Layers):
    def multiply(self, x: Array, kernel: Array) -> Array:
        """Dense layers stay in float32, where XLA's own product is fast in every direction."""
        return x.astype(jnp.float32) @ kernel

    def convolve(self, x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
        x, kernel, channels = x.astype(self.dtype), kernel.astype(jnp.float32), x.shape[-1]
        if kernel.shape[2:] == (1, channels):
            y = convolve_depthwise(pad_channels(x), pad_channels(kernel), stride, padding)
            return y[..., :channels]
        return convolve(x, kernel, stride, padding)

    def norm(
        self,
        name: str,
        x: Array,
        initial_scale: float = 1.0,
        shortcut: Array | None = None,
        relu: bool = False,
    ) -> Array:
        if not self.train:
            return super().norm(name, x, initial_scale, shortcut, relu)
        return TrainingNorm(initial_scale, self.axis_name, name=name)(x, shortcut, relu)

    def max_pool(self, x: Array, padding: str) -> Array:
        return max_pool(pad_channels(x), window_padding(x, 3, 2, padding))[..., : x.shape[-1]]
