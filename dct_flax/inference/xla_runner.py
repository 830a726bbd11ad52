"""Runs a network in JAX: on accelerators, and wherever it cannot be written as ONNX."""

import functools
import math
import os
from collections.abc import Callable, Generator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from dct_flax.cost import count_macs
from dct_flax.inference.heads import Head
from dct_flax.inference.loop import FORKED, Batch, Batches, Runner, pad_rows
from dct_flax.models.build import input_shapes, logits_and_embedding, variable_shapes
from dct_flax.runtime.devices import (
    AXIS,
    describe_devices,
    free_bytes_per_device,
    on_local_devices,
    replicate,
)
from input_pipeline.errors import UserError
from input_pipeline.preprocessing import Preprocessing
from input_pipeline.support.threads import build_ahead

_CPU_BATCH_SIZES = (16, 4, 1)
_SMALL_BATCH_SIZES = (64, 8, 1)
_MAX_BATCH_SIZE = 1024  # Of one device.
_MACS_PER_CALL = 2.2e12  # 512 images of ResNet-50, beside which a call's overhead is negligible.
_LIVE_ACTIVATIONS = 8  # Bounds scratch memory and queued inputs, in units of the largest array.
_MAX_HOST_BATCH_BYTES = 512 * 2**20  # Up to eight batches are in flight.


def _map_over_local_devices(function: Callable[..., Any], in_axes: Any = 0) -> Any:
    """By default pmap spans all hosts, and on GPUs its compilation waits until all compile it.

    A probe's features are computed on the first host alone.
    """
    return jax.pmap(function, AXIS, in_axes=in_axes, devices=jax.local_devices())


@functools.lru_cache(maxsize=16)
def _forward(network: nn.Module) -> Any:
    """Is cached, so that a run's later weights compile nothing."""
    return _map_over_local_devices(functools.partial(logits_and_embedding, network), (None, 0))


@functools.lru_cache(maxsize=16)
def _compile_head(head: Head) -> Any:
    """A separate program, so that another head does not compile the network again."""
    return _map_over_local_devices(lambda *arguments: head(*arguments))


@functools.lru_cache(maxsize=16)
def _measure_network(network: nn.Module, preprocessing: Preprocessing) -> tuple[int, int, int]:
    """Returns the multiply-adds, the input bytes and the largest array's bytes, for one image."""
    image_count = 1009  # A prime, which identifies the arrays that have a batch axis.
    inputs = input_shapes(preprocessing, image_count)
    program = jax.make_jaxpr(network.apply)(variable_shapes(network, preprocessing), inputs)
    input_bytes = sum(x.size * x.dtype.itemsize for x in inputs.values())
    arrays: list[Any] = [var.aval for equation in program.eqns for var in equation.outvars]
    largest = max(x.size * x.dtype.itemsize for x in arrays if x.size % image_count == 0)
    totals = sum(map(count_macs, program.eqns)), input_bytes, max(largest, input_bytes)
    return totals[0] // image_count, totals[1] // image_count, totals[2] // image_count


def choose_batch_size(
    network: nn.Module, preprocessing: Preprocessing, free_bytes: int, device_count: int
) -> int:
    """Returns the batch size of one accelerator that has `free_bytes`: a power of two."""
    macs, input_bytes, largest_bytes = _measure_network(network, preprocessing)
    limit = min(
        _MAX_BATCH_SIZE,
        _MACS_PER_CALL / max(macs, 1),
        free_bytes / (_LIVE_ACTIVATIONS * largest_bytes),
        _MAX_HOST_BATCH_BYTES / (device_count * input_bytes),
    )
    return 2 ** int(math.log2(max(limit, 1)))


class XlaRunner(Runner):
    def __init__(
        self, network: nn.Module, preprocessing: Preprocessing, variables: Any, one_device: bool
    ) -> None:
        self._forward, self._process = _forward(network), os.getpid()
        self._variables = (jax.device_put if one_device else replicate)(variables)
        self._device_count = 1 if one_device else jax.local_device_count()
        self._sharding = None if one_device else on_local_devices(AXIS)
        sizes: tuple[int, ...] = _CPU_BATCH_SIZES
        if jax.default_backend() != "cpu":
            free_bytes = free_bytes_per_device(0)
            largest = choose_batch_size(network, preprocessing, free_bytes, self._device_count)
            sizes = (largest, *(size for size in _SMALL_BATCH_SIZES if size < largest))
        super().__init__(preprocessing, tuple(size * self._device_count for size in sizes))

    def __str__(self) -> str:
        return f"XLA on {describe_devices()}"

    def place(self, batch: Batch, min_rows: int = 0) -> Batch:
        if os.getpid() != self._process:
            raise UserError(FORKED)
        shards = {name: self._shard_rows(batch[name], min_rows) for name in self._layout}
        return jax.device_put(shards, self._sharding)

    def start(self, inputs: Batch) -> Any:
        return self._forward(self._variables, inputs)

    def wait(self, started: Any) -> list[np.ndarray]:
        return jax.tree.map(np.concatenate, jax.device_get(list(started)))

    def _place_batches(self, batches: Batches, min_rows: int) -> Generator[Any, None, None]:
        """A thread copies the next batches to the devices while the network runs."""
        return build_ahead(lambda batch: (batch, self.place(batch, min_rows)), batches, 1)

    def _start_head(self, started: Any, head: Head, batch: Batch) -> Callable[[], Batch]:
        labels, row_count = batch.get("label"), math.prod(started[0].shape[:2])
        labels = None if labels is None else self._shard_rows(labels, row_count)
        results = jax.copy_to_host_async(_compile_head(head)(*started, labels))
        return lambda: jax.tree.map(np.concatenate, jax.device_get(results))

    def _shard_rows(self, array: np.ndarray, min_rows: int) -> np.ndarray:
        padded = pad_rows(array, min_rows or self._device_count)
        return padded.reshape(self._device_count, -1, *array.shape[1:])
