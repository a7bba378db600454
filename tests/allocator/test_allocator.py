"""The model of the caching allocator, its replays, and what they advise."""

import json
import random

import pytest
import torch
from support import samples, snapshots
from support.models import Stack, rows
from support.recorded import held_before
from support.snapshots import MIB, Device, fragmented, saved, training

import memfit
from memfit.allocator.model import Allocator, Settings
from memfit.timeline.segments import Segments


@pytest.fixture
def replayed(run):
    def replayed(*arguments):
        status, out, err = run("replay", *arguments, "--json")
        assert status in (0, 1), err
        assert status == json.loads(out)["fails"]
        return json.loads(out)

    return replayed


@pytest.mark.parametrize(
    ("nbytes", "segment_mib"),
    [(1, 2), (MIB, 2), (MIB + 1, 20), (10 * MIB - 512, 20), (10 * MIB, 10), (10 * MIB + 1, 12)],
)
def test_the_size_of_a_new_segment(nbytes, segment_mib):
    allocator = Allocator(Settings())
    allocator.allocate(nbytes)
    assert allocator.reserved_bytes == segment_mib * MIB


def test_the_smallest_block_that_will_do_is_taken_and_streams_do_not_share():
    allocator = Allocator(Settings())
    blocks = [allocator.allocate(size * MIB) for size in (40, 20, 30)]
    addresses = [block.address for block in blocks]
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(22 * MIB).address == addresses[2]
    assert allocator.allocate(7 * MIB).nbytes == 8 * MIB, "a rest of 1 MiB is not split off"
    assert allocator.reserved_bytes == 90 * MIB
    allocator.allocate(20 * MIB, stream=1)
    assert allocator.reserved_bytes == 110 * MIB


@pytest.mark.parametrize(
    "options", [{}, {"expandable_segments": True}, {"max_split_bytes": 32 * MIB}]
)
@pytest.mark.parametrize("seed", range(3))
def test_blocks_never_overlap_or_leave_reserved_memory_and_all_comes_back(options, seed):
    chance, held, live = random.Random(seed), Segments(), []
    allocator = Allocator(Settings(400 * MIB, **options))
    allocator.on_change = lambda grows, segment: (held.add if grows else held.remove)(segment)
    for _ in range(1500):
        if live and chance.random() < 0.48:
            allocator.free(live.pop(chance.randrange(len(live))))
        elif block := allocator.allocate(size := int(2 ** chance.uniform(15, 27))):
            end = block.address + block.nbytes
            assert block.nbytes >= size
            assert any(it.address <= block.address and end <= it.end for it in held.all)
            assert not any(
                it.address < end and block.address < it.address + it.nbytes for it in live
            )
            live.append(block)
        assert sum(it.nbytes for it in held.all) == allocator.reserved_bytes <= 400 * MIB
    assert allocator.retries
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0


@pytest.mark.parametrize("name", samples.named("202[56]*.pickle"))
def test_a_replay_gives_every_address_and_the_reserved_peak_of_a_real_run(name, replayed):
    result = replayed(samples.FOLDER / name)
    assert result["addresses_matched"] == result["allocations"] > 0
    assert result["peak_reserved_bytes"] == samples.EXPECTED[name]["cuda:0"]["peak_reserved_bytes"]


def test_a_replay_says_where_a_smaller_device_fails(tmp_path, replayed, run):
    saved(tmp_path / "s", training())
    assert not replayed("s", "--capacity", "160MiB")["fails"]
    failure = replayed("s", "--capacity", "90MiB")["failure"]
    assert (failure["where"], failure["step"]) == ("model.py:21", 1)
    assert (failure["requested_bytes"], failure["live_bytes"]) == (40 * MIB, 52 * MIB)
    assert "It fails. Asked for 40.0 MiB" in run("replay", "s", "--capacity", "90MiB")[1]


def test_a_replay_repeats_a_failure_and_shows_what_settings_do(tmp_path, replayed):
    saved(tmp_path / "s", fragmented())
    same = replayed("s")
    assert (same["capacity_bytes"], same["failure"]["where"]) == (1700 * MIB, "model.py:40")
    assert not replayed("s", "--capacity", "none")["fails"]
    assert not replayed("s", "--expandable-segments")["fails"]
    assert not replayed("s", "--max-split-size-mb", 128)["fails"]


def test_a_cpu_recording_is_replayed(tmp_path, replayed):
    before = held_before().total()
    with memfit.record(tmp_path / "r"):
        for size in (300, 400, 500):
            torch.empty(size * MIB, dtype=torch.uint8)
    options = ([], ["--expandable-segments"])
    plain, expandable = (replayed("r", *it)["peak_reserved_bytes"] - before for it in options)
    assert (plain // (100 * MIB), expandable // (100 * MIB)) == (12, 5)
    assert replayed("r", "--capacity", "700MiB")["retries"] >= 1


def failure_in(tmp_path, device):
    recording = memfit.load(saved(tmp_path / "s", device))
    return recording.summary()["devices"]["cuda:0"]["ooms"][0], " ".join(str(recording).split())


def test_fragmentation_is_told_with_its_pins_and_a_replays_word(tmp_path):
    device = fragmented()
    for address in list(device.blocks):  # The moment counts, and not what came after.
        device.free(address)
    failure, text = failure_in(tmp_path, device)
    assert (failure["cause"], failure["live_bytes"]) == ("fragmented", 8 * MIB)
    assert (failure["largest_free_bytes"], failure["pinned_bytes"]) == (398 * MIB, 1592 * MIB)
    assert [(it["where"], it["allocations"]) for it in failure["pins"]] == [("model.py:30", 4)]
    assert [it["name"] for it in failure["remedies"][:2]] == [
        "expandable_segments",
        "max_split_size_mb",
    ]
    assert "expandable_segments:True`. A replay with it gets past this request" in text


def test_a_setting_is_only_a_guess_where_the_model_does_not_match_the_run(tmp_path):
    for gap_bytes in (0, 512):
        device = Device()
        starts = [device.own(400 * MIB) for _ in range(4)]
        for start in starts:
            device.free(start)
            device.alloc(start + gap_bytes, 300 * MIB, snapshots.in_model(1))
        device.free(starts[0] + gap_bytes)
        device.log("oom", size=500 * MIB, device_free=100 * MIB, frames=snapshots.in_model(2))
        _, text = failure_in(tmp_path, device)
        assert "expandable_segments:True" in text
        assert ("only a guess" in text) == bool(gap_bytes)


@pytest.mark.parametrize(
    ("settings", "absent"),
    [
        ({"expandable_segments": True}, "PYTORCH_CUDA_ALLOC_CONF"),
        ({"max_split_size": 512 * MIB}, "max_split_size_mb:"),
    ],
)
def test_a_setting_that_is_on_is_not_advised(tmp_path, settings, absent):
    failure, text = failure_in(tmp_path, fragmented(**settings))
    assert failure["cause"] == "fragmented"
    assert absent not in text


@pytest.mark.parametrize(
    ("free_mib", "cause", "remedy"),
    [(30, "full", "recompute"), (9000, "capped", "memory_fraction")],
)
def test_a_full_or_capped_device_gets_no_advice_on_settings(tmp_path, free_mib, cause, remedy):
    device = Device()
    for line in range(8):
        device.own(100 * MIB, snapshots.in_model(line))
    device.log("oom", size=100 * MIB, device_free=free_mib * MIB, frames=snapshots.in_model(9))
    failure, text = failure_in(tmp_path, device)
    assert (failure["cause"], failure["remedies"][0]["name"]) == (cause, remedy)
    assert "PYTORCH_CUDA_ALLOC_CONF" not in text


def test_auto_stays_within_the_limit_of_a_recording():
    model = Stack()
    optimizer = torch.optim.SGD(model.parameters())
    limit = held_before().total() + 5 * MIB
    with memfit.record(limit=limit, device="cpu") as recording:
        memfit.fit(model, "auto", optimizer=optimizer)(*rows()).backward()
    assert memfit.plan_of(model).recomputed
    assert recording.summary()["devices"]["cpu"]["ooms"] == []


@pytest.mark.parametrize("settings", [[], ["--expandable-segments"]])
def test_a_replay_of_another_allocators_run_does_not_promise_that_it_fits(settings, run, tmp_path):
    for name, gap_bytes in (("cuda", 0), ("other", 512)):
        device = Device()
        start = device.reserve(20 * MIB)
        for at in range(8):
            device.alloc(start + at * (2 * MIB + gap_bytes), 2 * MIB, snapshots.in_model(at))
        saved(tmp_path / name, device)
    known, other = (
        run("replay", it, "--capacity", "1GiB", *settings)[1] for it in ("cuda", "other")
    )
    assert ("It fits." in known, "Warning" in known) == (True, False)
    assert "It fits" not in other
    assert "only 1 of 8 addresses" in " ".join(other.split())


@pytest.mark.cuda
@pytest.mark.fresh_process
def test_a_replay_chooses_between_equal_blocks_as_this_allocator_does(replayed, tmp_path):
    def block():
        return torch.empty(MIB, dtype=torch.uint8, device="cuda")

    with memfit.record() as recording:
        blocks = [block() for _ in range(24)]
        del blocks[::2]
        blocks += [block() for _ in range(12)]
    assert replayed(recording.save(tmp_path / "run.memfit"))["addresses_matched"] == 36
