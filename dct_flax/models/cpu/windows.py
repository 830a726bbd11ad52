"""Tables of the pixel that each tap of a sliding window meets. XLA shares them between layers."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from dct_flax.models.cpu.vectors import ROWS
from dct_flax.models.layers import Padding

_MAX_SMALL_MAP = 14 * 14

Pair = tuple[int, ...]  # For rows and then columns.


@dataclass(frozen=True)
class Windows:
    images: int
    sides: Pair  # Of the map that they slide over.
    size: Pair
    stride: int
    padding: Padding  # What is negative is cut off.
    spacing: int = 1  # Between the map's pixels. Padding fills the gaps.

    @property
    def shape(self) -> tuple[int, ...]:
        """The output's images, height and width."""
        places = (
            ((side - 1) * self.spacing + 1 + sum(pads) - taps) // self.stride + 1
            for side, taps, pads in zip(self.sides, self.size, self.padding, strict=True)
        )
        return self.images, *places

    def reversed(self) -> "Windows":
        """Returns the windows that, with a mirrored kernel, carry gradients back to the map."""
        axes = zip(self.sides, self.shape[1:], self.size, self.padding, strict=True)
        padding = tuple(
            (taps - 1 - before, side + before - (places - 1) * self.stride - 1)
            for side, places, taps, (before, _) in axes
        )
        return Windows(self.images, self.shape[1:], self.size, 1, padding, self.stride)


@partial(jax.jit, static_argnums=0)
def window_sources(windows: Windows) -> Array:
    """Returns [taps, output pixels]: the number of the pixel that is met, or -1 for padding."""
    shape = windows.images, *windows.sides
    numbers = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    edges = [(0, 0, 0), *((*pads, windows.spacing - 1) for pads in windows.padding)]
    padded = lax.pad(numbers, jnp.int32(-1), edges)
    _, height, width = windows.shape
    taps = [
        padded[:, row :: windows.stride, column :: windows.stride][:, :height, :width].ravel()
        for row in range(windows.size[0])
        for column in range(windows.size[1])
    ]
    return jnp.stack(taps)


@partial(jax.jit, static_argnums=0)
def window_tiles(windows: Windows) -> tuple[Array, Array]:
    """Returns the sources as [tiles, taps, ROWS], and their output pixels as [tiles, ROWS]."""
    images, height, width = windows.shape
    # A tile of one place in several images can skip the taps that meet padding there. On a 7x7
    # map that is 18% of them, and in the gradient of a stride of 2, three quarters.
    is_small = windows.size != (1, 1) and height * width <= _MAX_SMALL_MAP
    together = math.gcd(images, ROWS) if is_small or windows.spacing > 1 else 1

    def in_tiles(table: Array) -> Array:
        taps = len(table)
        rows = table.reshape(taps, -1, together, height * width).swapaxes(2, 3).reshape(taps, -1)
        rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % ROWS)), constant_values=-1)
        return rows.reshape(taps, -1, ROWS).swapaxes(0, 1)

    targets = jnp.arange(images * height * width, dtype=jnp.int32)
    return in_tiles(window_sources(windows)), in_tiles(targets[None])[:, 0]
