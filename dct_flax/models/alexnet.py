"""AlexNet as in TF-Slim's `alexnet_v2`, with the sketched dense layers of localized compression."""

from collections.abc import Mapping
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dct_flax.models.layers import Layers
from dct_flax.models.options import AlexNetVariant
from input_pipeline.localized.matrices import sparse_random_matrix


def standardize(image: Array, period: int) -> Array:
    """Gives each image a mean of 0 and a deviation near 1, whatever made its values.

    AlexNet has no batch norm to absorb the scale and offsets of its input. Compression puts
    a different statistic, with a mean of its own, at each position of a block, so each position
    of a `period` x `period` tile is centred separately. Plain pixels have alike means.
    """
    x = image.astype(jnp.float32)
    images, height, width, _ = x.shape
    rows, columns = height // period, width // period
    tiles = x[:, : rows * period, : columns * period]
    means = tiles.reshape(images, rows, period, columns, period, -1).mean((1, 3, 5))
    x -= jnp.tile(means, (1, rows + 1, columns + 1))[:, :height, :width, None]
    # One level of variance keeps a flat image finite.
    return x / jnp.sqrt(jnp.square(x).mean((1, 2, 3), keepdims=True) + 1)


class Sketch(nn.Module):
    """Reads features as rows of `columns` and halves the rows with a fixed random matrix."""

    columns: int
    seed: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(x.shape[0], -1, self.columns)
        rows = x.shape[1]
        matrix = self.variable(
            "constants",
            "matrix",
            lambda: jnp.asarray(sparse_random_matrix((rows + 1) // 2, rows, self.seed), "float32"),
        )
        return jnp.einsum("kr,nrc->nkc", matrix.value.astype(x.dtype), x).reshape(x.shape[0], -1)


def dropout(x: Array, key: Array, slots: Array) -> Array:
    """Drops half. An image's mask follows from its slot in the batch, whichever device has it."""
    kept = jax.vmap(
        lambda slot: jax.random.bernoulli(jax.random.fold_in(key, slot), 0.5, x[0].shape)
    )
    return jnp.where(kept(slots), 2 * x, 0)


class AlexNet(nn.Module):
    variant: AlexNetVariant
    num_classes: int
    layers: Layers

    @nn.compact
    def __call__(self, batch: Mapping[str, Array], train: bool = False) -> Array:
        variant, layers = self.variant, replace(self.layers, train=train)
        scaled = variant.scale_channels

        x = standardize(batch["image"], variant.first_stride)
        x = layers.conv("conv1", x, scaled(64), 11, variant.first_stride, "valid", bias=True)
        x = nn.relu(layers.max_pool(x, "valid"))  # The same as ReLU first, on fewer values.
        x = layers.conv("conv2", x, scaled(192), 5, bias=True)
        x = nn.relu(layers.max_pool(x, "valid"))
        for name, channels in (("conv3", 384), ("conv4", 384), ("conv5", 256)):
            x = nn.relu(layers.conv(name, x, scaled(channels), 3, bias=True))
        if min(x.shape[1:3]) >= 3:
            x = layers.max_pool(x, "valid")
        x = x.reshape(x.shape[0], -1)

        def sketch(layer: int, x: Array) -> Array:
            if layer > variant.sketched_layers:
                return x
            return Sketch(scaled(256), seed=layer, name=f"sketch{layer}")(x)

        for layer in (1, 2):
            x = nn.relu(layers.dense(f"fc{layer}", sketch(layer, x), scaled(variant.nodes)))
            if train:
                x = dropout(x, self.make_rng("dropout"), batch.get("slot", jnp.arange(len(x))))
        return layers.classify("classifier", sketch(3, x), self.num_classes)
