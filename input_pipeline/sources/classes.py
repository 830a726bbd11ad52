"""Matches one list of class names to another, by name or by WordNet id."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from input_pipeline.errors import DataError
from input_pipeline.sources.names import plain_name
from input_pipeline.support.suggestions import some_of


@functools.cache
def imagenet_classes() -> dict[str, str]:
    """Returns the name of each ILSVRC 2012 wnid, in the usual order. Two names occur twice."""
    table = resources.files(__package__).joinpath("imagenet_classes.tsv").read_text("utf-8")
    return {wnid: name for _, wnid, name in (line.split("\t") for line in table.splitlines())}


def _as_wnids(names: Sequence[str]) -> Sequence[str]:
    """The Hub lists ImageNet's classes in order, with synonyms: "tench, Tinca tinca"."""
    usual = imagenet_classes()
    pairs = zip(names, usual.values(), strict=False)
    match_count = sum(plain_name(a.partition(",")[0]) == plain_name(b) for a, b in pairs)
    if len(names) == len(usual) and match_count > 0.9 * len(usual):
        return list(usual)
    return [name[:9] if re.match(r"n\d{8}[-_ ]", name) else name for name in names]


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Returns the index in `known` of each name, or -1 where it has none."""
    name_of_wnid = {wnid: plain_name(name) for wnid, name in imagenet_classes().items()}
    exact, plain, translated = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, name in enumerate(known):
        exact[name].append(index)
        plain[plain_name(name)].append(index)
        translated[name_of_wnid.get(name)].append(index)
    if list(known) == list(imagenet_classes().values()):  # Here a position tells crane from crane.
        exact.update({wnid: [index] for index, wnid in enumerate(imagenet_classes())})

    def find(name: str, wnid: str) -> int:
        matches = (
            exact[name]
            or plain[plain_name(name)]
            or exact[wnid]
            or translated[plain_name(name)]
            or (plain[name_of_wnid[wnid]] if wnid in name_of_wnid else [])
        )
        if len(matches) > 1:
            raise DataError(
                f"The class {name!r} could be any of "
                f"{some_of(f'{known[index]!r} (class {index})' for index in matches)}. "
                "Give it a name that fits only one; for an ImageNet class, use its wnid."
            )
        return matches[0] if matches else -1

    return list(map(find, names, _as_wnids(names)))
