"""Planning problems."""

import random

from hypothesis import settings
from hypothesis import strategies as st

from memfit.planner.graph import Graph, Operator, Rerun

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)


@st.composite
def graphs(draw, most_operators, has_parts=False):
    """A forward pass, and a backward pass that reads it in reverse."""
    sizes, operators, part = [], [], 0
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
                part=part,
            )
        )
        if has_parts and operators[-1].rerun is not Rerun.FREELY:
            part = draw(st.integers(0, 1))
    return Graph(tuple(sizes), tuple(operators))


def chain(length, size=10):
    forward = [Operator(f"f{k}", (k - 1,) if k else (), (k,), 1.0) for k in range(length)]
    backward = [
        Operator(
            f"b{k}", tuple({length + k - 1, length - 1 - k}), (length + k,), 2.0, rerun=Rerun.NEVER
        )
        for k in range(length)
    ]
    return Graph((size,) * 2 * length, (*forward, *backward))


def layers(count):
    """Equal residual blocks, whose values differ in size and in cost."""
    draw = random.Random(0)
    block = [(draw.choice([10, 10, 40]), draw.choice([1.0, 1.0, 12.0])) for _ in range(12)]
    forward = [Operator("start", (), (0,), rerun=Rerun.NEVER)]
    sizes = [10]
    for _ in range(count):
        entrance = len(sizes) - 1
        for place, (size, seconds) in enumerate([*block, (10, 1.0)]):
            inputs = (len(sizes) - 1, entrance)[: 1 + (place == len(block))]
            forward.append(Operator(f"f{place}", inputs, (len(sizes),), seconds))
            sizes.append(size)
    backward = []
    for op in reversed(forward[1:]):
        inputs, seconds = (len(sizes) - 1, op.inputs[0]), 2 * op.cost_seconds
        backward.append(Operator(f"d{op.name}", inputs, (len(sizes),), seconds, rerun=Rerun.NEVER))
        sizes.append(sizes[op.inputs[0]])
    return Graph(tuple(sizes), (*forward, *backward))


def branches(count):
    """Each branch widens and narrows again. The given order widens all of them first."""
    wide = [Operator("widen", (0,), (1 + k,), 1.0) for k in range(count)]
    narrow = [Operator("narrow", (1 + k,), (1 + count + k,), 1.0) for k in range(count)]
    join = Operator("join", tuple(op.outputs[0] for op in narrow), (1 + 2 * count,))
    sizes = (1, *[100] * count, *[1] * count, 1)
    return Graph(sizes, (Operator("start", (), (0,)), *wide, *narrow, join))
