"""What a log shows about one moment of a run, as far as it decides which remedies can work."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from memfit.timeline.frames import is_in, is_plumbing, model_line
from memfit.timeline.log import Category, Frame, Kind, Site, StepNeeds
from memfit.timeline.timeline import Timeline

OF_A_PASS = (Category.ACTIVATION, Category.RECOMPUTED, Category.TEMPORARY, Category.AUTOGRAD_DETAIL)

_REFUSED_BY_FIT = re.compile(
    r"(^|/)(auto_gptq|gptqmodel|awq|hqq|quanto|deepspeed|megatron)/"
    r"|fully_sharded_data_parallel\.py|nn/parallel/(data_parallel|parallel_apply)\.py"
)
"""In a file that does not say what `fit` refuses, the frames of these libraries show it."""
_TRAINING_FUNCTIONS = ("_aot_autograd/runtime_wrappers.py", "torch/utils/checkpoint.py")
_NOT_FOR_ADAFACTOR = ("_adafactor.py", "sparse_adam.py")
_READS_GRADIENTS = ("torch/nn/utils/clip_grad.py", "torch/amp/grad_scaler.py", "torch/optim/lbfgs")


@dataclass(frozen=True, eq=False)
class Situation:
    """The allocations that are alive at one tick, and what the program was doing."""

    timeline: Timeline
    tick: int
    alive: np.ndarray
    requested_bytes: int
    """The size of the request that failed at this tick, or 0."""

    @property
    def sites(self) -> list[Site]:
        return self.timeline.log.sites

    @property
    def site(self) -> Site:
        return self.sites[self.timeline.log.events["site"][self.tick]]

    @property
    def needed_bytes(self) -> int:
        return total(self.alive) + self.requested_bytes

    @functools.cached_property
    def step_start(self) -> int:
        return self._step_start(self.tick)

    def of(self, *categories: Category) -> np.ndarray:
        """Returns what is alive of these categories, except workspace, which no remedy frees."""
        is_chosen = np.isin(self.alive["category"], categories)
        return self.alive[is_chosen & ~self.alive["is_library_workspace"]]

    def fresh(self, *categories: Category) -> np.ndarray:
        """Returns the part that this step has made."""
        rows = self.of(*categories)
        return rows[(rows["birth"] > self.step_start) & ~rows["is_older"]]

    def stale(self, *categories: Category) -> np.ndarray:
        """Returns the part that is left from before this step."""
        rows = self.of(*categories)
        return rows[(rows["birth"] <= self.step_start) | rows["is_older"]]

    def sites_of(self, rows: np.ndarray) -> list[Site]:
        return [self.sites[number] for number in np.unique(rows["site"]).tolist()]

    def marks(self, kind: Kind) -> np.ndarray:
        """Returns the ticks of this kind of event, before this moment."""
        return np.flatnonzero(self.timeline.log.events["kind"][: self.tick] == kind)

    @functools.cached_property
    def _pass_sites(self) -> list[Site]:
        return [self.site, *self.sites_of(self.fresh(Category.ACTIVATION, Category.RECOMPUTED))]

    def runs_through(self, file: str) -> bool:
        """Whether the current pass has a frame in this file."""
        return any(is_in(frame, file) for frame in _frames(self._pass_sites))

    @functools.cached_property
    def can_fit(self) -> bool:
        """Whether `memfit.fit` accepts the model that is running."""
        refused = self.timeline.log.about.refused_by_fit
        if refused is None:
            files = {frame.file.replace("\\", "/") for frame in _frames(self.sites)}
            return not any(map(_REFUSED_BY_FIT.search, files))
        if self.site.phase == "optimizer":
            return not refused
        return _models(self._pass_sites).isdisjoint(refused)

    @functools.cached_property
    def is_differentiated_twice(self) -> bool:
        """Whether a backward pass through the running model builds a graph of its own.

        That graph saves the activations again, so recomputing them frees nothing.
        """
        twice = _models(it for it in self.sites if it.phase == "backward" and it.tracks_grad)
        return not twice.isdisjoint(_models(self._pass_sites))

    @functools.cached_property
    def is_tracked(self) -> bool:
        """Whether the current pass runs under autograd."""
        if any(site.tracks_grad or site.node for site in self._pass_sites):
            return True
        # These run a forward pass inside an autograd function, where operators record nothing.
        forwards = (it for it in _frames(self._pass_sites) if it.function == "forward")
        return any(is_in(frame, file) for frame in forwards for file in _TRAINING_FUNCTIONS)

    @property
    def is_inference(self) -> bool:
        """Whether no backward pass belongs to the current forward pass."""
        log = self.timeline.log
        if not self.timeline.steps.has_backward and not self.timeline.failures:
            return log.about.is_complete
        # The last call from the same line ended well, had no backward pass, and kept nothing.
        calls = self.marks(Kind.FORWARD)
        calls = calls[log.events["site"][calls] == log.events["site"][calls[-1:]].sum()]
        if len(calls) < 2 or self.site.phase != "forward":
            return False
        between = log.events["kind"][calls[-2] : calls[-1]]
        rows = self.of(Category.ACTIVATION)
        kept = rows[(calls[-2] < rows["birth"]) & (rows["birth"] < calls[-1])]
        backward_count = len(self.marks(Kind.BACKWARD))
        is_over = not np.isin(between, (Kind.BACKWARD, Kind.FAILURE)).any()
        return is_over and (4 * total(kept) < total(rows) or len(calls) > 3 + backward_count)

    @property
    def has_one_row(self) -> bool:
        """Whether the batch is known to have a single row, so that it cannot be halved."""
        rows = self.of(Category.INPUT)
        shapes = [self.sites[number].shape or "" for number in np.unique(rows["shape"]).tolist()]
        sizes = [found[1] for shape in shapes if (found := re.search(r"\[(\d+),", shape))]
        return bool(sizes) and set(sizes) == {"1"}

    @functools.cached_property
    def optimizer_files(self) -> set[str]:
        """The files of the optimizers that have run, as in "adam.py". "" is for any foreign one."""
        files = set()
        for site in (it for it in self.sites if it.phase == "optimizer"):
            is_torchs = [is_in(frame, "torch/optim/") for frame in site.stack]
            inside = site.stack[is_torchs.index(True) :] if any(is_torchs) else ()
            files |= {re.split(r"[/\\]", it.file)[-1] * is_plumbing(it.file) for it in inside}
        return files

    @property
    def can_change_optimizer(self) -> bool:
        """Whether Adafactor could take over. It needs dense gradients, from a backward pass."""
        state = self.of(Category.OPTIMIZER_STATE)
        is_handmade = (state["is_inferred"] & ~state["is_older"]).any()
        if is_handmade and not self.timeline.steps.has_backward:
            return False
        is_sparse = any("sparse" in (site.operator or "") for site in self.sites)
        return not is_sparse and self.optimizer_files.isdisjoint(_NOT_FOR_ADAFACTOR)

    @property
    def can_step_in_backward(self) -> bool:
        """It needs one rank, one of PyTorch's optimizers, and no accumulation or clipping."""
        passes = self.timeline.steps.at(self.marks(Kind.BACKWARD))
        if not len(self.marks(Kind.OPTIMIZER)):
            passes = np.zeros_like(passes)  # Steps are not known yet, so all may be one.
        reads = any(is_in(it, file) for it in _frames(self.sites) for file in _READS_GRADIENTS)
        does_already = any(site.phase == "optimizer" and site.node for site in self.sites)
        is_plain = self.timeline.log.about.rank is None and "" not in self.optimizer_files
        accumulates = bool((np.diff(passes) == 0).any())
        return self.can_fit and is_plain and not (reads or accumulates or does_already)

    @functools.cached_property
    def unaffordable(self) -> StepNeeds | None:
        """What the first step was going to need, if that exceeds the device with no activations."""
        capacity_bytes = self.timeline.device.capacity_bytes
        if not self.requested_bytes or capacity_bytes is None or len(self.marks(Kind.OPTIMIZER)):
            return None
        own = (it for it in self.timeline.log.about.needs if it.device == self.timeline.device.name)
        return next((it for it in own if self.training_bytes(it) > capacity_bytes), None)

    def training_bytes(self, needs: StepNeeds) -> int:
        weight_bytes = total(self.of(Category.PARAMETER, Category.BUFFER))
        return weight_bytes + needs.gradient_bytes + needs.state_bytes

    def held_by_failed_attempts(self) -> np.ndarray:
        """Returns what is left of a pass that ran out, after the program has started it again.

        The exception's traceback holds the frames of that pass, and they hold its graph. A library
        that catches a failure and goes on, as cuDNN does, does not start the pass again.
        """
        rows = self.of(*OF_A_PASS)
        is_held = np.zeros(len(rows), bool)
        earlier = [it.tick for it in self.timeline.failures if it.tick < self.tick]
        for failed in earlier[-8:]:
            is_own = (self._step_start(failed) <= rows["birth"]) & (rows["birth"] < failed)
            is_own &= ~rows["is_older"]
            if is_own.any() and self._is_repeated(np.sort(rows[is_own], order="birth")[0], failed):
                is_held |= is_own
        return rows[is_held]

    def _is_repeated(self, first: np.void, failed: int) -> bool:
        """Whether the work that made `first` is done again after the failure, in a new call."""
        events, own = (
            self.timeline.log.events[failed + 1 : self.tick + 1],
            self.sites[first["site"]],
        )
        is_new_call = (events["kind"] == Kind.FORWARD).any()
        is_request = np.isin(events["kind"], (Kind.ALLOCATE, Kind.FAILURE))
        later = (self.sites[number] for number in np.unique(events["site"][is_request]).tolist())
        return any(_work(it) == _work(own) and (is_new_call or it != own) for it in later)

    def _step_start(self, tick: int) -> int:
        ends = self.timeline.steps.ends
        return int(np.append(-1, ends)[np.searchsorted(ends, tick)])


def total(rows: np.ndarray) -> int:
    return int(rows["nbytes"].sum())


def _models(sites: Iterable[Site]) -> set[str]:
    """Returns the names of the outermost modules."""
    return {site.module.partition(".")[0] for site in sites if site.module}


def _frames(sites: Iterable[Site]) -> Iterator[Frame]:
    return iter({frame for site in sites for frame in site.stack})


def _work(site: Site) -> tuple[object, ...]:
    return site.phase, site.module, site.operator, model_line(site.stack)
