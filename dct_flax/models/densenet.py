"""DenseNet-121."""

from collections.abc import Mapping
from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dct_flax.models.layers import Layers, Stem
from dct_flax.models.options import DenseNetVariant

GROWTH = 32
LAYERS_PER_GROUP = (6, 12, 24, 16)


class DenseGroup(nn.Module):
    """Layers that each append `growth` channels, then the norm and ReLU that follow them all."""

    depth: int
    growth: int

    @nn.compact
    def __call__(self, x: Array, layers: Layers) -> Array:
        for index in range(self.depth):
            name = f"layer{index}"
            y = layers.norm(f"{name}_norm1", x, relu=True)
            y = layers.conv(f"{name}_conv1", y, 4 * self.growth)
            y = layers.norm(f"{name}_norm2", y, relu=True)
            y = layers.conv(f"{name}_conv2", y, self.growth, 3)
            x = jnp.concatenate([x, y], axis=-1)
        return layers.norm("norm", x, relu=True)


def average_pool(x: Array) -> Array:
    """2x2 with a stride of 2. An odd last row or column is dropped."""
    images, height, width, _ = x.shape
    rows, columns = height // 2, width // 2
    return x[:, : 2 * rows, : 2 * columns].reshape(images, rows, 2, columns, 2, -1).mean((2, 4))


class DenseNet(nn.Module):
    variant: DenseNetVariant
    num_classes: int
    layers: Layers

    @nn.compact
    def __call__(self, batch: Mapping[str, Array], train: bool = False) -> Array:
        layers = replace(self.layers, train=train)
        growth = self.variant.scale_channels(GROWTH)
        x = Stem(2 * growth, name="stem")(batch["image"], layers)
        for group, depth in enumerate(LAYERS_PER_GROUP, start=1):
            depth = self.variant.scale_blocks(depth)
            x = DenseGroup(depth, growth, name=f"group{group}")(x, layers)
            if group < len(LAYERS_PER_GROUP):
                x = average_pool(layers.conv(f"transition{group}", x, x.shape[-1] // 2))
        return layers.classify("classifier", x.mean((1, 2), jnp.float32), self.num_classes)
