"""What recording and saving cost, beside PyTorch's two ways to see a step's memory."""

import argparse
import ctypes
import gc
import platform
import tempfile
import warnings
from pathlib import Path

import psutil
import torch
from timing import ratios_to_first
from torch.distributed._tools.mem_tracker import MemTracker
from workloads import MAKERS, tiny, workload

import memfit

_PEER_ROUNDS = 1
"""They are slow, and far apart."""


def contenders(work, steps, folder):
    def plain():
        for _ in range(steps):
            work.step()

    def recorded():
        with memfit.record() as recording:
            plain()
        recording.save(folder / "run.memfit")

    def exported():
        options = {"record_shapes": True, "profile_memory": True, "with_stack": True}
        with torch.profiler.profile(**options) as profile:
            plain()
        profile.export_memory_timeline(str(folder / "timeline.json"), str(work.device))

    def tracked():
        tracker = MemTracker()
        tracker.track_external(work.model, work.optimizer)
        with tracker:
            for _ in range(steps):
                work.step()
                tracker.reset_mod_stats()
        tracker.get_tracker_snapshot("peak")

    return {call.__name__: call for call in (plain, recorded, exported, tracked)}


def compare(name, work, steps, rounds):
    with tempfile.TemporaryDirectory() as folder:
        calls = contenders(work, steps, Path(folder))
        calls["recorded"]()
        ours = {key: calls[key] for key in ("plain", "recorded")}
        peers = {key: call for key, call in calls.items() if key != "recorded"}
        ratios = ratios_to_first(ours, rounds) | ratios_to_first(peers, _PEER_ROUNDS)
        del ratios["plain"]
        file_bytes = (Path(folder) / "run.memfit").stat().st_size
    cells = [
        name,
        str(steps),
        *(f"{ratio:.2f}x" for ratio in ratios.values()),
        f"{file_bytes / 1024:.0f} KiB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def own_memory():
    work, resident = tiny(), {}
    with memfit.record():
        for step in range(1, 1001):
            work.step()
            if step in (100, 1000):
                resident[step] = psutil.Process().memory_info().rss
    growth_bytes = resident[1000] - resident[100]
    print(f"Resident memory from step 100 to 1,000: {growth_bytes / 1024:+.0f} KiB\n")


def keep_freed_memory():
    """As a GPU's allocator does. Whether glibc trims its heap hangs on any small change."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MAKERS), help=", ".join(MAKERS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--steps", type=int, default=2, help="in each recording")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    own_memory()
    keep_freed_memory()
    print("| Model | Steps | memfit | `export_memory_timeline` | `MemTracker` | File |")
    print("|---|---|---|---|---|---|")
    for name in args.models:
        compare(name, workload(name), args.steps, args.rounds)
    gc.collect()
    compare("tiny", tiny(), 100, args.rounds)


if __name__ == "__main__":
    main()
