"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight tensor's gradients.

A front has a million weights and every step costs billions of products, so the rotations are
cheap beside the steps that they save.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

MOMENTUM = 0.95
SQUARES_DECAY = 0.99
REFRESH_EVERY = 40  # Steps between eigendecompositions, once the first few have passed.

Moments = dict[str, Any]


def scale_by_soap() -> optax.GradientTransformation:
    """Returns updates of about unit size. The state is plain dicts and lists, for checkpoints."""

    def init(params: Any) -> dict[str, Any]:
        return {"count": jnp.zeros((), int), "moments": list(map(_start, jax.tree.leaves(params)))}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, dict[str, Any]]:
        leaves, structure = jax.tree.flatten(gradients)
        count = state["count"] + 1
        tensors = [leaf.reshape(_axes(leaf)) for leaf in leaves]
        moments = list(map(_accumulate, tensors, state["moments"]))
        is_power_of_two = count & (count - 1) == 0
        due = jnp.where(count < REFRESH_EVERY, is_power_of_two, count % REFRESH_EVERY == 0)
        moments = lax.cond(due, lambda old: list(map(_refresh, old)), lambda old: old, moments)
        steps = [_step(*pair, count) for pair in zip(tensors, moments, strict=True)]
        updates = [step.reshape(leaf.shape) for (step, _), leaf in zip(steps, leaves, strict=True)]
        state = {"count": count, "moments": [new for _, new in steps]}
        return jax.tree.unflatten(structure, updates), state

    return optax.GradientTransformation(init, update)


def _axes(leaf: Array) -> tuple[int, ...]:
    """A kernel's taps make one axis, and its inputs and outputs one each."""
    if leaf.ndim < 3:
        return leaf.shape
    taps = leaf.size // (leaf.shape[-2] * leaf.shape[-1])
    return leaf.shape[-2:] if taps == 1 else (taps, *leaf.shape[-2:])


def _start(leaf: Array) -> Moments:
    shape = _axes(leaf)
    rotated = shape if len(shape) > 1 else ()  # Vectors get plain Adam.
    return {
        "mean": jnp.zeros(shape),
        "squares": jnp.zeros(shape),
        "covariances": [jnp.zeros((side, side)) for side in rotated],
        "bases": [jnp.eye(side) for side in rotated],
    }


def _rotate(tensor: Array, matrices: list[Array]) -> Array:
    for matrix in reversed(matrices):
        rows = _product(tensor.reshape(-1, len(matrix)), matrix)
        tensor = jnp.moveaxis(rows.reshape(tensor.shape), -1, 0)
    return tensor


def _product(left: Array, right: Array) -> Array:
    """Without the barriers XLA folds transposes into the product, tenfold slower on a CPU."""
    return lax.optimization_barrier(lax.optimization_barrier(left) @ right)


def _accumulate(gradient: Array, moments: Moments) -> Moments:
    covariances = []
    for axis, old in enumerate(moments["covariances"]):
        rows = jnp.moveaxis(gradient, axis, 0).reshape(len(old), -1)
        covariances.append(SQUARES_DECAY * old + _product(rows, rows.T))
    mean = MOMENTUM * moments["mean"] + (1 - MOMENTUM) * gradient
    return moments | {"mean": mean, "covariances": covariances}


def _refresh(moments: Moments) -> Moments:
    bases = [jnp.linalg.eigh(covariance)[1] for covariance in moments["covariances"]]
    # Variances of independent directions carry over by the squared cosines between old and new.
    overlaps = [_product(old.T, new) ** 2 for old, new in zip(moments["bases"], bases, strict=True)]
    return moments | {"bases": bases, "squares": _rotate(moments["squares"], overlaps)}


def _step(gradient: Array, moments: Moments, count: Array) -> tuple[Array, Moments]:
    bases = moments["bases"]
    squares = SQUARES_DECAY * moments["squares"]
    squares += (1 - SQUARES_DECAY) * _rotate(gradient, bases) ** 2
    mean = _rotate(moments["mean"], bases) / (1 - MOMENTUM**count)
    step = mean / (jnp.sqrt(squares / (1 - SQUARES_DECAY**count)) + 1e-10)
    return _rotate(step, [basis.T for basis in bases]), moments | {"squares": squares}
