"""A CUDA device. ROCm builds of PyTorch use the same name and the same caching allocator."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from memfit._torch import cuda_history, meter
from memfit._torch.modes import without_autocast, without_modes
from memfit._torch.patches import Shared
from memfit.allocator.model import Allocator, Settings
from memfit.allocator.replay import allocator_like
from memfit.allocator.rounding import Rounding
from memfit.device.base import DeviceBackend, T, Usage
from memfit.device.cards import Card, card_named
from memfit.device.cuda_kernels import USUAL_CARD, CudaKernels
from memfit.formats.snapshot_file import log_of
from memfit.timeline.timeline import timelines_of

KEPT_FROM_PYTORCH = 0.02
"""The share of a card that kernels, NCCL and the driver may take outside PyTorch's allocator."""
_LOST_IN_SEGMENTS, _LOST_IN_PAGES = 0.25, 0.03
"""The share of free memory that a step which is not replayed is taken to lose in gaps.

The second is for expandable segments, which give back all but the pages that are partly used.
"""


class Backend(DeviceBackend):
    has_profiler_events = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        card = card_of(torch.cuda.get_device_properties(device))
        self.kernels = CudaKernels(card)
        self.link_bytes_per_second = 1e9 * card.link_gigabytes_per_second
        self._read_allocator_settings()

    def allocated_bytes(self) -> int:
        return self._counter("allocated_bytes")

    def _counter(self, name: str, which: str = "current") -> int:
        """`torch.cuda.memory_allocated` and its like first flatten and sort all the counters."""
        counters = torch.cuda.memory_stats_as_nested_dict(self.device)
        return counters[name]["all"][which] if counters else 0

    def free_bytes(self, allocated_bytes: int) -> int:
        return self._capacity_bytes() - allocated_bytes

    def safe_peak_bytes(self, allocated_bytes: int) -> int:
        """The gaps between live blocks do not count, since they may be too small for anything."""
        gap_bytes = self._counter("inactive_split_bytes")
        free_bytes = self._usable_capacity_bytes() - allocated_bytes - gap_bytes
        lost = _LOST_IN_PAGES if self._rounding.expandable_segments else _LOST_IN_SEGMENTS
        return allocated_bytes + int(free_bytes * (1 - lost))

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def block_bytes(self, nbytes: int) -> int:
        return self._block_bytes(nbytes)

    def requested_bytes(self, block_bytes: int) -> int:
        return self._rounding.requested_bytes(block_bytes)

    def allocator_model(self, freed: Iterable[int]) -> Callable[[], Allocator] | None:
        if not _has_caching_allocator():
            return None
        snapshot = cuda_history.snapshot()
        segments = [
            segment for segment in snapshot["segments"] if segment["device"] == self.device.index
        ]
        addresses = set(freed)
        for block in (block for segment in segments for block in segment["blocks"]):
            if block["address"] in addresses:
                block["state"] = "inactive"
        capacity_bytes = self._usable_capacity_bytes()
        if not segments:
            return lambda: Allocator(Settings(capacity_bytes))
        state = {"segments": segments, "allocator_settings": snapshot.get("allocator_settings")}
        [timeline] = timelines_of({"": log_of(state, 2**62)})
        return functools.partial(allocator_like, timeline, capacity_bytes)

    def measure(self, call: Callable[[], T]) -> tuple[T, Usage | None]:
        """The profiler's events give the exact peak. The counters give a bound if it is busy."""
        profiled = functools.partial(meter.allocations_of, call, self.bytes_of_event)
        (result, threads), bound = super().measure(profiled)
        is_exact = threads is not None and _has_caching_allocator()
        return result, self.usage_from(threads or []) if is_exact else bound

    def seconds_of(self, call: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self.device):
            start.record()
            call()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def bytes_of_event(self, event: Any) -> int:
        return event.cuda_memory_usage()

    def highest_bytes(self) -> int:
        return self._counter("allocated_bytes", "peak")

    def cache_key(self) -> list[object]:
        cudnn = torch.backends.cudnn
        return [
            *super().cache_key(),
            cudnn.enabled and cudnn.version(),
            cudnn.deterministic,
            cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            torch.backends.cuda.matmul.fp32_precision,
            self._rounding,
        ]

    def pin(self, whole: torch.Tensor) -> bool:
        """PyTorch's own pinned memory is rounded up to a power of two, and is never given back."""
        with torch.cuda.device(self.device):
            if not int(torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), whole.nbytes, 0)):
                return True
        with contextlib.suppress(RuntimeError):  # The next kernel would raise the same error.
            torch.zeros(1, device=self.device).add_(1)
        return False

    def unpin(self, whole: torch.Tensor) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.cudart().cudaHostUnregister(whole.data_ptr())

    def check_can_run(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A fitted model cannot be captured in a CUDA graph, whose memory pool keeps the "
                "whole step's peak. Capture the plain model, or run the fitted one without."
            )

    def start_libraries(self) -> None:
        """cuBLAS takes a workspace for each thread and stream at its first product there."""
        self._read_allocator_settings()
        with without_modes(), without_autocast(), torch.enable_grad():
            leaf = torch.zeros(16, 16, dtype=torch.float32, device=self.device, requires_grad=True)
            torch.autograd.grad(_ProductsOnBothThreads.apply(leaf), leaf, leaf.detach())

    @property
    def has_predictable_kernels(self) -> bool:
        return not torch.backends.cudnn.benchmark

    def predictable_kernels(self) -> contextlib.AbstractContextManager[Any]:
        return _without_benchmark.held()

    def _capacity_bytes(self) -> int:
        """The most that the caching allocator could reserve now."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return min(free + self._counter("reserved_bytes"), int(allowed))

    def _usable_capacity_bytes(self) -> int:
        return int(self._capacity_bytes() * (1 - KEPT_FROM_PYTORCH))

    def _read_allocator_settings(self) -> None:
        snapshot = cuda_history.snapshot() if _has_caching_allocator() else {}
        self._rounding = Rounding.from_snapshot(snapshot.get("allocator_settings", {}))
        self._block_bytes = functools.lru_cache(2**12)(self._rounding.block_bytes)


def card_of(gpu: Any) -> Card:
    """The card with these device properties. One that is not in the table gets typical rates."""
    card = card_named(gpu.name) or USUAL_CARD
    capability = gpu.major, gpu.minor
    return card._replace(capability=capability, multiprocessors=gpu.multi_processor_count)


def _has_caching_allocator() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


class _ProductsOnBothThreads(torch.autograd.Function):
    """Calls cuBLAS and cuBLASLt on the caller's thread, and then on autograd's."""

    @staticmethod
    def forward(ctx: Any, square: torch.Tensor) -> torch.Tensor:
        return torch.addmm(square[0], square, square @ square)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> torch.Tensor:
        return _ProductsOnBothThreads.forward(ctx, *gradients)


@contextlib.contextmanager
def _benchmark_off() -> Iterator[None]:
    """With `cudnn.benchmark`, cuDNN tries the largest workspace that free memory allows.

    It does so once on each thread, and may settle on another algorithm each time. No budget could
    allow for that.
    """
    was_on, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark |= was_on


_without_benchmark = Shared(_benchmark_off)
