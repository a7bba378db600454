"""The planner on random graphs, against the verifier and against brute force."""

import dataclasses
import heapq
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memfit.errors import InvalidScheduleError
from memfit.planner.frontier import Frontier
from memfit.planner.graph import Graph, Operator, Rerun, Schedule
from memfit.planner.verify import verify

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@st.composite
def graphs(draw, most_operators):
    """A forward pass, and a backward pass that reads it in reverse."""
    sizes, operators = [], []
    count = draw(st.integers(2, most_operators // 2))
    for index in range(2 * count):
        inputs = set(operators[-1].outputs[:1] if operators else ())
        if index >= count:
            inputs.add(draw(st.sampled_from(operators[2 * count - 1 - index].outputs)))
        if sizes:
            inputs |= draw(st.sets(st.integers(0, len(sizes) - 1), max_size=1))
        outputs = tuple(range(len(sizes), len(sizes) + draw(st.sampled_from([1, 1, 1, 2]))))
        sizes += [draw(st.sampled_from([1, 4, 4, 8, 20])) for _ in outputs]
        alike = [s for s in sorted(inputs) if sizes[s] == sizes[outputs[0]]]
        operators.append(
            Operator(
                name=f"op{index}",
                inputs=tuple(sorted(inputs)),
                outputs=outputs,
                cost_seconds=draw(st.integers(1, 9)),
                workspace_bytes=draw(st.sampled_from([0, 0, 5])),
                rerun=draw(st.sampled_from([Rerun.FREELY] * 5 + list(Rerun))),
                overwrites=tuple(alike) if draw(st.booleans()) else (),
            )
        )
    return Graph(tuple(sizes), tuple(operators))


def cheapest_extra_seconds(graph, budget_bytes):
    """Dijkstra over every (operators done, storages held). None if nothing fits."""
    ops, size = graph.operators, graph.storage_bytes
    anchored = [k for k, op in enumerate(ops) if op.rerun is not Rerun.FREELY]
    order, queue, seen = itertools.count(), [(0, 0, frozenset(), frozenset())], set()
    while queue:
        seconds, _, done, held = heapq.heappop(queue)
        if len(done) == len(ops):
            return seconds
        if (done, held) in seen:
            continue
        seen.add((done, held))
        moves = [(0, done, held - {storage}) for storage in held]
        for k, op in enumerate(ops):
            is_early = k in anchored and not done.issuperset(anchored[: anchored.index(k)])
            if (
                is_early
                or not held.issuperset(op.inputs)
                or (k in done and op.rerun is Rerun.NEVER)
            ):
                continue
            for lost in (None, *op.overwrites):
                after = (held - {lost}) | set(op.outputs)
                if sum(size[s] for s in after) + op.workspace_bytes <= budget_bytes:
                    moves.append((op.cost_seconds * (k in done), done | {k}, after))
        for extra, *state in moves:
            heapq.heappush(queue, (seconds + extra, next(order), *state))
    return None


@seeded
@given(graphs(60))
def test_every_threshold_has_a_valid_schedule_within_it(graph):
    frontier = Frontier(graph)
    points = frontier.points()
    for point in points:
        schedule = frontier.schedule(point.peak_bytes)
        assert max(moment.peak_bytes for moment in verify(graph, schedule)) <= point.peak_bytes
        assert schedule.extra_seconds == point.extra_seconds
    for higher, lower in itertools.pairwise(points):
        assert higher.peak_bytes > lower.peak_bytes
        assert higher.extra_seconds < lower.extra_seconds
    assert points[0].extra_seconds == 0
    assert frontier.schedule(points[-1].peak_bytes - 1) is None
    assert Frontier(graph).points() == points


@settings(seeded, max_examples=120)
@given(graphs(8))
def test_no_schedule_is_cheaper_than_brute_force(graph):
    for point in Frontier(graph).points():
        best = cheapest_extra_seconds(graph, point.peak_bytes)
        assert best is not None
        assert point.extra_seconds >= best


def chain(length, size=10):
    forward = [Operator(f"f{k}", (k - 1,) if k else (), (k,), 1.0) for k in range(length)]
    backward = [
        Operator(
            f"b{k}", tuple({length + k - 1, length - 1 - k}), (length + k,), 2.0, rerun=Rerun.NEVER
        )
        for k in range(length)
    ]
    return Graph((size,) * 2 * length, (*forward, *backward))


def test_a_short_chain_is_planned_as_brute_force_plans_it():
    graph = chain(5)
    points = Frontier(graph).points()
    assert [point.peak_bytes for point in points] == [60, 50, 40, 30]
    for point in points:
        assert point.extra_seconds == cheapest_extra_seconds(graph, point.peak_bytes)


def test_a_value_is_recomputed_more_than_once_where_that_is_needed():
    schedule = Frontier(chain(30)).schedule(60)
    assert max(map(schedule.order.count, schedule.order)) > 2


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"order": (0, 1, 2)}, "every operator"),
        ({"order": (1, 0, 2, 3)}, "before that is written"),
        ({"order": (0, 1, 2, 2, 3)}, "2 times"),
        ({"order": (0, 1, 3, 2)}, "reorders"),
        ({"peak_bytes": 29}, "peaks at 30"),
        ({"extra_seconds": 1.0}, "does not cost"),
    ],
)
def test_the_verifier_refuses(change, complaint):
    good = Schedule((0, 1, 2, 3), 30, 0.0)
    assert len(verify(chain(2), good)) == 4
    with pytest.raises(InvalidScheduleError, match=complaint):
        verify(chain(2), dataclasses.replace(good, **change))


@pytest.mark.parametrize(
    "operators",
    [
        (Operator("a", (0,), (1,)),),
        (Operator("a", (), (0,)), Operator("b", (), (0,))),
        (Operator("a", (), (0,)), Operator("b", (0,), (1,), overwrites=(0,))),
    ],
)
def test_a_malformed_graph_is_refused(operators):
    with pytest.raises(ValueError, match=operators[-1].name):
        Graph((1, 2), operators)
