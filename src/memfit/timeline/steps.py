"""Cuts a run into steps, by the best evidence that it has."""

from dataclasses import dataclass

import numpy as np

from memfit.timeline.log import Kind, Log


@dataclass(frozen=True, eq=False)
class Steps:
    ends: np.ndarray
    """Ticks at the same point of successive steps. The last step may have none."""
    count: int
    has_backward: bool

    def at(self, ticks: np.ndarray | int) -> np.ndarray:
        """Steps count from 1. Setting up belongs to the first, and clearing up to the last."""
        return np.minimum(np.searchsorted(self.ends, ticks) + 1, self.count)


def find_steps(log: Log) -> Steps:
    """A step ends with its optimizers, or else with its backward pass, or else with its model."""
    kinds, sites = log.events["kind"], log.events["site"]
    forward, backward, optimizer = (
        np.flatnonzero(kinds == kind) for kind in (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER)
    )
    in_model = np.array([bool(site.stack) for site in log.sites])[sites[forward]]
    if in_model.any():
        forward = forward[in_model]
    if any(site.phase == "optimizer" and not site.node for site in log.sites):
        ends = np.append(optimizer[_new_rounds(sites[optimizer]) - 1], optimizer[-1:])
    elif len(backward):
        ends = forward[np.diff(np.searchsorted(backward, forward), prepend=0) > 0]
    else:
        ends = forward[_new_rounds(sites[forward])]
    last_end = ends[-1] if len(ends) else -1
    goes_on = (forward >= last_end).any() or (backward > last_end).any()
    return Steps(ends, len(ends) + bool(goes_on), bool(len(backward) or len(optimizer)))


def _new_rounds(sites: np.ndarray) -> np.ndarray:
    """Where a site comes up that has had its turn."""
    starts: list[int] = []
    seen: set[int] = set()
    for at, site in enumerate(sites.tolist()):
        if site in seen:
            starts.append(at)
            seen.clear()
        seen.add(site)
    return np.array(starts, np.int64)
