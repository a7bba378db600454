"""Plans on disk: a restart reads them, and nothing that happens to the files does harm."""

import dataclasses
import os
import subprocess
import sys

import pytest
from support.graphs import layers
from support.paths import TESTS

from memfit.planner.frontier import Frontier


@pytest.fixture(autouse=True)
def plans(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMFIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "plans"


def planned(graph):
    """The leanest schedule, and whether it was searched for."""
    reports = []
    return Frontier(graph).leanest(reports.append), bool(reports)


def test_a_second_start_does_not_search():
    schedule, has_searched = planned(layers(3))
    assert has_searched
    assert planned(layers(3)) == (schedule, False)


def test_another_cost_is_another_plan():
    graph = layers(3)
    planned(graph)
    dearer = dataclasses.replace(graph.operators[1], cost_seconds=99.0)
    operators = (graph.operators[0], dearer, *graph.operators[2:])
    assert planned(dataclasses.replace(graph, operators=operators))[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-9],
        lambda data, other: data[:50] + bytes([data[50] ^ 1]) + data[51:],
        lambda data, other: other,
    ],
    ids=["empty", "cut short", "one bit", "another graph's"],
)
def test_a_damaged_file_is_replaced(plans, damage):
    planned(layers(2))
    [other] = plans.iterdir()
    schedule, _ = planned(layers(3))
    [file] = set(plans.iterdir()) - {other}
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    assert planned(layers(3)) == (schedule, True)
    assert planned(layers(3)) == (schedule, False)


def test_a_folder_that_cannot_be_made_only_means_planning_again(plans):
    plans.write_text("in the way")
    assert planned(layers(2)) == planned(layers(2))
    assert plans.read_text() == "in the way"


def test_the_files_that_were_used_longest_ago_make_room(plans, monkeypatch):
    planned(layers(4))
    [old] = plans.iterdir()
    os.utime(old, (0, 0))
    monkeypatch.setattr("memfit.files._MOST_CACHED_BYTES", old.stat().st_size + 1)
    planned(layers(2))
    assert len(list(plans.iterdir())) == 1
    assert not old.exists()


def test_ranks_that_plan_at_once_share_one_file(plans):
    code = (
        "from support.graphs import layers; from memfit.planner.frontier import Frontier;"
        "print(Frontier(layers(3)).leanest())"
    )
    command, folder = [sys.executable, "-c", code], TESTS
    ranks = [subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) for _ in range(2)]
    printed = {rank.communicate()[0].decode().strip() for rank in ranks}
    schedule, has_searched = planned(layers(3))
    assert printed == {str(schedule)}
    assert not has_searched
    assert len(list(plans.iterdir())) == 1
