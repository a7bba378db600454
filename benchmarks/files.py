"""Time and memory of `memfit show` on large generated files, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMFIT = [sys.executable, "-m", "memfit"]
UNPICKLE = [sys.executable, "-c", "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"]
_LAYERS, _STACKS = 300, 200


def stacks(depth, chance):
    """As in real files, a few hundred frames are shared, and every entry has a list of its own."""
    frames = [{"name": f"f{k}", "filename": f"model{k % 9}.py", "line": k} for k in range(500)]
    markers = (("forward", "model.py"), ("Engine::evaluate_function", "??"))
    return [
        [
            [{"name": name, "filename": file, "line": 1}, *chance.sample(frames, depth)]
            for _ in range(_STACKS)
        ]
        for name, file in markers
    ]


def history(depth):
    """Training steps without end: (action, address, size, frames)."""
    chance = random.Random(0)
    forward, backward = stacks(depth, chance)
    sizes = [512 * chance.randint(1, 8000) for _ in range(_LAYERS)]
    while True:
        for k, size in enumerate(sizes):
            yield "alloc", 2**40 + 2**23 * k, size, forward[k % _STACKS]
        for k, size in reversed(list(enumerate(sizes))):
            scratch = 2**40 + 2**23 * _LAYERS
            yield "alloc", scratch, size, backward[k % _STACKS]
            for address in (2**40 + 2**23 * k, scratch):
                for action in ("free_requested", "free_completed"):
                    yield action, address, size, backward[k % _STACKS]


def write_snapshot(path, count, depth):
    trace = [
        {"action": action, "addr": address, "size": size, "stream": 0, "time_us": 10**15 + at}
        | {"frames": list(frames) if depth else []}
        for at, (action, address, size, frames) in zip(range(count), history(depth), strict=False)
    ]
    size = 2**23 * (_LAYERS + 1)
    segment = {"device": 0, "address": 2**40, "total_size": size, "blocks": []}
    with path.open("wb") as file:
        pickle.dump({"segments": [segment], "device_traces": [trace]}, file, 4)


def write_trace(path, count, others):
    """`others` events that do not bear on memory, for each that does."""
    changes, total = (it for it in history(0) if it[0] != "free_requested"), 0
    with path.open("w") as file:
        file.write('{"traceEvents": [{}')
        for at, (action, address, size, _) in zip(range(count), changes, strict=False):
            total += (size := size if action == "alloc" else -size)
            args = {"Device Type": 1, "Addr": address, "Bytes": size, "Total Allocated": total}
            when = {"pid": 1, "tid": 1, "ts": 10 * at}
            other = {"ph": "X", "cat": "cpu_op", "name": "aten::view", "dur": 1} | when
            other |= {"ts": 10 * at + 3, "args": {"Input Dims": [[64, 512, 768]] * 4}}
            file.write(f",\n{json.dumps({'name': '[memory]', 'args': args} | when)}")
            file.write(f",\n{json.dumps(other)}" * others)
        file.write("]}")


def aside(write, *arguments):
    """A child's peak memory starts at its parent's, which must therefore stay small."""
    process = multiprocessing.Process(target=write, args=arguments)
    process.start()
    process.join()


def measure(commands, rounds):
    """For each command the median seconds and MiB. They take turns."""
    runs = [[] for _ in commands]
    for _ in range(rounds):
        for command, own in zip(commands, runs, strict=True):
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            own.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    return [tuple(map(statistics.median, zip(*own, strict=True))) for own in runs]


def cell(seconds, mib):
    return f"{seconds:.2f} s, {mib:.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ["MEMFIT_PROGRESS"] = "0"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as folder:
        file, own = Path(folder) / "input", Path(folder) / "run.memfit"
        print("| Events | Frames | File | Unpickling | `show` | Ratios | As `.memfit` | `--help` |")
        print("|---|---|---|---|---|---|---|---|")
        for depth, count in ((40, 10**5), (40, 10**6), (0, 10**5), (0, 10**6)):
            aside(write_snapshot, file, count, depth)
            subprocess.run([*MEMFIT, "export", file, "-o", own], check=True, capture_output=True)
            commands = [[*UNPICKLE, file], [*MEMFIT, "show", file], [*MEMFIT, "show", own]]
            bare, shown, converted, helped = measure([*commands, [*MEMFIT, "--help"]], rounds)
            cells = [f"{count:,}", depth, f"{file.stat().st_size / 2**20:.0f} MiB", cell(*bare)]
            cells += [cell(*shown), f"{shown[0] / bare[0]:.2f}x, {shown[1] / bare[1]:.2f}x"]
            cells += [f"{converted[0]:.2f} s", f"{helped[0]:.2f} s"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)

        print("\n| Memory events | Trace | `show` |\n|---|---|---|")
        for count, others in ((20_000, 10), (20_000, 200), (200_000, 20)):
            aside(write_trace, file, count, others)
            [shown] = measure([[*MEMFIT, "show", file]], 1)
            print(
                f"| {count:,} | {file.stat().st_size / 2**20:.0f} MiB | {cell(*shown)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
