"""MobileNetV3 and EfficientNet, on pixels or behind a front for coefficients.

Stages have the names of ResNet-50's on the same grid, so that `transfer` serves both.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from dct_flax.models.coefficient_input import CoefficientInput
from dct_flax.models.layers import Layers, normalize_pixels, spatial_mean
from dct_flax.models.options import InvertedResidualVariant


class Spec(NamedTuple):
    """A block widens its input, filters each channel alone, and projects to `channels`."""

    channels: int
    expansion: float
    size: int = 3
    stride: int = 1
    gated: bool = True  # By squeeze and excitation.
    relu: bool = False  # In place of the network's own activation.


def _group(first: Spec, *expansions: float) -> tuple[Spec, ...]:
    return first, *(first._replace(expansion=each, stride=1) for each in expansions)


# The groups of blocks in each stage.
LAYOUTS = {
    "mobilenetv3_large": {
        "stage2": (
            _group(Spec(16, 1, gated=False, relu=True)),
            _group(Spec(24, 4, stride=2, gated=False, relu=True), 3),
        ),
        "stage3": (_group(Spec(40, 3, 5, stride=2, relu=True), 3, 3),),
        "stage4": (
            _group(Spec(80, 6, stride=2, gated=False), 2.5, 2.3, 2.3),
            _group(Spec(112, 6), 6),
        ),
        "stage5": (_group(Spec(160, 6, 5, stride=2), 6, 6),),
    },
    "efficientnet_b0": {
        "stage2": (_group(Spec(16, 1)), _group(Spec(24, 6, stride=2), 6)),
        "stage3": (_group(Spec(40, 6, 5, stride=2), 6),),
        "stage4": (_group(Spec(80, 6, stride=2), 6, 6), _group(Spec(112, 6, 5), 6, 6)),
        "stage5": (_group(Spec(192, 6, 5, stride=2), 6, 6, 6), _group(Spec(320, 6))),
    },
}
_FRONT_CHANNELS = 64


def groups_of(variant: InvertedResidualVariant) -> dict[str, list[list[Spec]]]:
    """Returns the layout at the variant's depth and width."""

    def scaled(group: tuple[Spec, ...]) -> list[Spec]:
        specs = (group[min(n, len(group) - 1)] for n in range(variant.scale_blocks(len(group))))
        first, *rest = (s._replace(channels=variant.scale_channels(s.channels)) for s in specs)
        return [first, *(spec._replace(stride=1) for spec in rest)]

    return {name: list(map(scaled, stage)) for name, stage in LAYOUTS[variant.layout].items()}


def _to_eights(channels: float) -> int:
    """MobileNet's rounding: to the nearest multiple of 8, but never down by a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels)


def _activate(variant: InvertedResidualVariant, x: Array) -> Array:
    return nn.hard_swish(x) if variant.is_mobilenet else nn.silu(x)


class Block(nn.Module):
    variant: InvertedResidualVariant
    spec: Spec
    project: bool = False  # Its shortcut is a convolution.

    @nn.compact
    def __call__(self, x: Array, layers: Layers) -> Array:
        spec, conv, inputs = self.spec, layers.normalized_conv, x.shape[-1]

        def activate(y: Array) -> Array:
            return y if spec.relu else _activate(self.variant, y)  # A ReLU is part of the norm.

        y = x
        if spec.expansion != 1:
            y = activate(conv("conv1", y, _to_eights(inputs * spec.expansion), relu=spec.relu))
        window = spec.size, spec.stride, "symmetric"
        y = activate(conv("conv2", y, y.shape[-1], *window, depthwise=True, relu=spec.relu))
        if spec.gated:
            y = y * self._gate(spatial_mean(y), inputs, layers).astype(y.dtype)
        if self.project:
            x = conv("shortcut_conv", x, spec.channels)
        if spec.stride > 1 or x.shape[-1] != spec.channels:
            return conv("conv3", y, spec.channels)
        return conv("conv3", y, spec.channels, initial_scale=0.0, shortcut=x)

    def _gate(self, means: Array, inputs: int, layers: Layers) -> Array:
        channels = means.shape[-1]
        if self.variant.is_mobilenet:
            squeezed, activate, gate = _to_eights(channels / 4), nn.relu, nn.hard_sigmoid
        else:
            squeezed, activate, gate = max(1, round(inputs / 4)), nn.silu, nn.sigmoid
        y = activate(layers.conv("squeeze", means, squeezed, bias=True))
        return gate(layers.conv("excite", y, channels, bias=True))


class Blocks(nn.Module):
    variant: InvertedResidualVariant
    specs: tuple[Spec, ...]
    project: bool = False  # In the first block.

    @nn.compact
    def __call__(self, x: Array, layers: Layers) -> Array:
        for index, spec in enumerate(self.specs):
            project = self.project and index == 0
            x = Block(self.variant, spec, project, name=f"block{index}")(x, layers)
        return x


class Stem(nn.Module):
    variant: InvertedResidualVariant

    @nn.compact
    def __call__(self, image: Array, layers: Layers) -> Array:
        channels = self.variant.scale_channels(self.variant.stem_channels)
        x = layers.normalized_conv("conv", normalize_pixels(image), channels, 3, 2, "symmetric")
        return _activate(self.variant, x)


class Head(nn.Module):
    """From the last stage to the features that the classifier reads."""

    variant: InvertedResidualVariant

    @nn.compact
    def __call__(self, x: Array, layers: Layers) -> Array:
        variant, scaled = self.variant, self.variant.scale_channels
        channels = scaled(960 if variant.is_mobilenet else 1280)
        x = spatial_mean(_activate(variant, layers.normalized_conv("conv", x, channels)))
        if variant.is_mobilenet:
            x = _activate(variant, layers.conv("hidden", x, scaled(1280), bias=True))
        return x[:, 0, 0]


class InvertedResidualNet(nn.Module):
    variant: InvertedResidualVariant
    num_classes: int
    layers: Layers

    @nn.compact
    def __call__(self, batch: Mapping[str, Array], train: bool = False) -> Array:
        variant, layers = self.variant, replace(self.layers, train=train)
        stages = {name: sum(groups, []) for name, groups in groups_of(variant).items()}  # noqa: RUF017
        if variant.has_stem:
            x = Stem(variant, name="stem")(batch["image"], layers)
        else:
            # JPEG's blocks lie on stage 3's grid already, so nothing strides before stage 4.
            front = CoefficientInput(variant, variant.scale_channels(_FRONT_CHANNELS), name="input")
            x = front(batch["y"], batch["cbcr"], layers)
            stages["stage2"] = [Spec(x.shape[-1], 2, gated=False, relu=True)]
            stages["stage3"][0] = stages["stage3"][0]._replace(expansion=2, size=3, stride=1)
        for name, specs in stages.items():
            project = name == "stage3" and not variant.has_stem
            x = Blocks(variant, tuple(specs), project, name=name)(x, layers)
        return layers.classify(
            "classifier", Head(variant, name="head")(x, layers), self.num_classes
        )
