"""A digest of all that decides a model's predictions. Stored rows hold it, so it never changes."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from dct_flax.models.options import Variant
from dct_flax.runs import SavedModel
from dct_flax.runs.identity import named_fields


def fingerprint(saved: SavedModel, dtype: str, class_names: list[str]) -> str:
    preprocessing = saved.preprocessing
    # Version 1 hashed the default route, yet took the other.
    if preprocessing.output == "rgb" and preprocessing.legacy_pixels:
        preprocessing = dataclasses.replace(preprocessing, route="coefficients")
    settings = [_values(saved.variant), _values(preprocessing), dtype, class_names]
    digest = hashlib.sha256(ascii(settings).encode())
    for _, array in sorted(_folded_weights(saved).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _values(settings: Any) -> Any:
    """Version 1 hashed its fields by position. A later one counts by name."""
    if not dataclasses.is_dataclass(settings):
        return settings
    kind: Any = type(settings)
    first = named_fields(kind(settings.name) if isinstance(settings, Variant) else kind())
    return tuple(
        _values(getattr(settings, name)) if name in first else (name, value)
        for name, value in named_fields(settings).items()
    )


def _folded_weights(saved: SavedModel) -> dict[str, np.ndarray]:
    """Version 1 hashed batch norms in this form. No network computes with it."""
    weights = flatten_dict(saved.variables)
    for norm in {path[1:-1] for path in weights if path[0] == "batch_stats"}:
        scale, bias = (("params", *norm, leaf) for leaf in ("scale", "bias"))
        if scale in weights and bias in weights:
            mean, variance = (weights.pop(("batch_stats", *norm, leaf)) for leaf in ("mean", "var"))
            weights[scale] = weights[scale] / np.sqrt(variance + np.float32(1e-5))
            weights[bias] = weights[bias] - mean * weights[scale]
            kernel = ("params", *norm[:-1], norm[-1].replace("norm", "conv"), "kernel")
            if saved.variant.family == "resnet" and np.shape(weights.get(kernel))[3:] == mean.shape:
                weights[kernel] = weights[kernel] * weights.pop(scale)
    return {"/".join(path): array for path, array in weights.items()}
