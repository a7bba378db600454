"""Small files in other tools' formats, written as those tools write them."""

import itertools
import json
import pickle
import random

MIB = 2**20
SITE = "/venv/lib/python3.12/site-packages"


def frames(*calls):
    """From the outermost, as (file, line, function)."""
    return [{"filename": file, "line": line, "name": name} for file, line, name in calls[::-1]]


def in_model(line):
    call = (f"{SITE}/torch/nn/modules/module.py", 1, "_call_impl")
    return frames(("train.py", 9, "<module>"), call, ("model.py", line, "forward"))


IN_BACKWARD = frames(
    ("??", 0, "torch::autograd::Engine::evaluate_function(std::shared_ptr<GraphTask>&)"),
    ("??", 0, "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)"),
    ("??", 0, "at::_ops::mm::call(at::Tensor const&, at::Tensor const&)"),
)
IN_OPTIMIZER = frames(
    ("train.py", 12, "<module>"), (f"{SITE}/torch/optim/optimizer.py", 1, "wrapper")
)
NEW_STATE = frames((f"{SITE}/torch/optim/adam.py", 1, "_init_group")) + IN_OPTIMIZER
MOVING = frames(("train.py", 3, "<module>"), (f"{SITE}/torch/nn/modules/module.py", 2, "_apply"))


class Device:
    """The test places segments and blocks itself."""

    def __init__(self, index=0, **settings):
        self.index, self.settings = index, settings
        self.trace, self.segments, self.blocks = [], {}, {}
        self._clock = itertools.count(10**15, 10)

    def log(self, action, **entry):
        self.trace.append({"action": action, "stream": 0, "time_us": next(self._clock)} | entry)

    def reserve(self, size, action="segment_alloc"):
        address = 2**40 + 2**36 * len(self.segments)
        self.segments[address] = size
        self.log(action, addr=address, size=size, frames=[])
        return address

    def alloc(self, address, size, stack=()):
        self.blocks[address] = size, list(stack)
        self.log("alloc", addr=address, size=size, frames=list(stack))
        return address

    def own(self, size, stack=()):
        return self.alloc(self.reserve(size), size, stack)

    def free(self, address):
        size, stack = self.blocks.pop(address)
        for action in ("free_requested", "free_completed"):
            self.log(action, addr=address, size=size, frames=stack)

    def snapshot(self):
        segments = []
        for start, total in self.segments.items():
            blocks, at = [], start
            for address in [*sorted(it for it in self.blocks if 0 <= it - start < total), None]:
                if gap := (address or start + total) - at:
                    blocks.append(
                        {"address": at, "size": gap, "requested_size": 7, "state": "inactive"}
                    )
                if address:
                    size, stack = self.blocks[address]
                    sizes = {"size": size, "requested_size": size, "frames": stack}
                    blocks.append({"address": address, "state": "active_allocated"} | sizes)
                    at = address + size
            place = {"device": self.index, "address": start, "total_size": total, "stream": 0}
            segments.append(place | {"segment_type": "large", "blocks": blocks})
        traces = [[]] * self.index + [self.trace]
        return {"segments": segments, "device_traces": traces, "allocator_settings": self.settings}


def training(steps=3, index=0, activation_bytes=40 * MIB):
    """Peaks in the backward pass, from step 2 on at 12 + 24 + 2 activations + 12 MiB."""
    device = Device(index)
    device.own(12 * MIB, MOVING)
    first, second = device.reserve(activation_bytes), device.reserve(activation_bytes)
    gradient = device.reserve(12 * MIB)
    for step in range(steps):
        device.alloc(first, activation_bytes, in_model(20))
        device.alloc(second, activation_bytes, in_model(21))
        device.alloc(gradient, 12 * MIB, IN_BACKWARD)
        device.free(second)
        device.free(first)
        if not step:
            device.own(24 * MIB, NEW_STATE)
        device.free(device.alloc(first, 12 * MIB, IN_OPTIMIZER))
        device.free(gradient)
    return device


def fragmented(**settings):
    """Four segments of 400 MiB are each pinned by 2 MiB, and 500 MiB cannot be had."""
    device = Device(**settings)
    for address in [device.own(400 * MIB, in_model(20)) for _ in range(4)][::-1]:
        device.free(address)
        device.alloc(address, 2 * MIB, in_model(30))
        device.alloc(address + 2 * MIB, 398 * MIB, in_model(20))
    for address in device.segments:
        device.free(address + 2 * MIB)
    device.log("oom", size=500 * MIB, device_free=100 * MIB, frames=in_model(40))
    return device


def saved(path, device, protocol=4):
    path.write_bytes(pickle.dumps(device.snapshot(), protocol))
    return path


def trace(count=20, seed=0, noise=1):
    """Memory events with totals, in no order, among others. Also gives the peak."""
    chance, events, live = random.Random(seed), [], {999: 512}
    total = peak = 5000
    for time in range(10, 10 * count + 10, 10):
        if live and chance.random() < 0.45:
            address = chance.choice(list(live))
            nbytes = -live.pop(address)
        else:
            address = 2**40 + time
            nbytes = live[address] = 512 * chance.randint(1, 99)
        total += nbytes
        peak = max(peak, total)
        args = {"Device Type": 1, "Device Id": 2, "Addr": address, "Bytes": nbytes}
        args |= {"Total Allocated": total, "Total Reserved": 2**30}
        thread = {"pid": 1, "tid": 1}
        events.append({"ph": "i", "name": "[memory]", "ts": time + 0.5, "args": args} | thread)
        events.append(
            {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": time, "dur": 2} | thread
        )
        events += [{"ph": "X", "cat": "kernel", "name": 'k}, {"', "pid": 0, "ts": time}] * noise
    chance.shuffle(events)
    return {"traceEvents": events, "deviceProperties": [{"id": 2, "totalGlobalMem": 2**34}]}, peak


def trace_bytes(**options):
    return json.dumps(trace(**options)[0]).encode()
