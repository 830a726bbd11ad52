from dataclasses import field, make_dataclass, replace

import jax
import pytest

from dct_flax.inference.fingerprint import fingerprint
from dct_flax.runs import load_model


@pytest.mark.parametrize("part", ["variant", "preprocessing"])
def test_a_new_field_counts_only_away_from_its_default(part, finished):
    saved = load_model(finished["workdir"])
    old = getattr(saved, part)
    new_fields = [(name, int, field(default=0)) for name in "ab"]
    grown = make_dataclass(type(old).__name__, new_fields, bases=(type(old),), frozen=True)
    names = [
        fingerprint(replace(saved, **{part: value}), "float32", [])
        for value in (old, *(grown(**vars(old), **new) for new in ({}, {"a": 1}, {"b": 1})))
    ]
    assert names[0] == names[1] and len(set(names)) == 3


def test_every_weight_counts(finished):
    saved = load_model(finished["workdir"])
    leaves, tree = jax.tree.flatten(saved.variables)
    changed = ([x + (at == n) for n, x in enumerate(leaves)] for at in range(-1, len(leaves)))
    names = {fingerprint(replace(saved, variables=tree.unflatten(x)), "", []) for x in changed}
    assert len(names) == len(leaves) + 1
