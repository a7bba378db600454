"""Who holds a set of allocations."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from memfit.timeline.frames import model_line
from memfit.timeline.log import Category, Site

_STATE = (Category.PARAMETER, Category.BUFFER, Category.GRADIENT, Category.OPTIMIZER_STATE)
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Owner(NamedTuple):
    nbytes: int
    allocations: int
    category: Category
    module: str | None
    """With `*` for the numbers, where it stands for several layers."""
    operator: str | None
    """The one that made the most of it."""
    where: str | None


def by_category(allocations: np.ndarray) -> dict[Category, int]:
    sums = np.zeros(len(Category), np.int64)
    np.add.at(sums, allocations["category"], allocations["nbytes"])
    return {category: int(sums[category]) for category in Category}


def any_layer(module: str) -> str:
    return _NUMBER.sub("*", module)


def layer_of(module: str | None) -> str | None:
    """The path up to its first number, which is the block that a person would checkpoint."""
    number = _NUMBER.search(module or "")
    return module[: number.end()] if module and number else None


def operator_of(site: Site) -> str | None:
    return site.operator or site.node


def owners_of(allocations: np.ndarray, sites: list[Site]) -> list[Owner]:
    """From the largest. Layers that differ only in their number count as one."""
    sizes: Counter[tuple[int, int, int]] = Counter()
    counts: Counter[tuple[int, int, int]] = Counter()
    for nbytes, *key in allocations[["nbytes", "category", "site", "owner"]].tolist():
        sizes[tuple(key)] += nbytes
        counts[tuple(key)] += 1

    groups = defaultdict(list)
    for key, _ in sizes.most_common():
        category, site, module = Category(key[0]), sites[key[1]], sites[key[2]].module
        is_state = category in _STATE and module is not None
        line = None if is_state else model_line(site.stack)
        groups[category, module and any_layer(module), line].append(key)

    owners = []
    for (category, pattern, _), keys in groups.items():
        modules, site = {sites[owner].module for _, _, owner in keys}, sites[keys[0][1]]
        nbytes, count = sum(map(sizes.__getitem__, keys)), sum(map(counts.__getitem__, keys))
        module = modules.pop() if len(modules) == 1 else pattern
        owners.append(
            Owner(nbytes, count, category, module, operator_of(site), model_line(site.stack))
        )
    return sorted(owners, key=lambda owner: -owner.nbytes)
