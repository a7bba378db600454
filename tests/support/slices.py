"""Runs every way of slicing a captured graph, and not just the one that a plan would take."""

import copy
import itertools
import math

import pytest
import torch

import memfit
from memfit._torch.tensors import name_of
from memfit.compiler.execute import CallState, assemble, resolve
from memfit.compiler.ir import Ref
from memfit.compiler.slicing import groups, rewrite
from memfit.compiler.slicing.loop import Loop
from memfit.execution.graph_call import GraphRun


def captured_calls(function, *args):
    calls, compute = [], GraphRun.compute

    def noting(run, given):
        calls.append(
            (run.joint, [copy.deepcopy(it.detach()) if torch.is_tensor(it) else it for it in given])
        )
        compute(run, given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GraphRun, "compute", noting)
        memfit.fit(function, 2**40, optimizer=[])(*args)
    return calls


def outcome(joint, backward, passes, args):
    """The results, and the gradients for seeded tangents."""
    torch.manual_seed(0)
    state = CallState(
        {v: joint.values[v].layout.densified().empty() for v in backward.tangents.values()}
    )
    for tangent in state.tensors.values():
        tangent.normal_()
    state.tensors |= {value: args[k] for k, value in joint.inputs.items()} | joint.constants
    keep = joint.result_values.union(backward.gradients.values())
    with torch.no_grad():
        for run in assemble([*passes.forward, *passes.backward], joint.values, keep, joint.shared)[
            0
        ]:
            run(state)
    refs = (ref for ref in joint.result_refs if isinstance(ref, Ref))
    gradients = [state.tensors[value] for value in backward.gradients.values()]
    return [resolve(ref, state.tensors[ref.value]) for ref in refs] + gradients


def rewrites(joint, backward):
    """The first candidate of each segment, then the second, and so on, at two sizes."""
    whole = rewrite.passes_of(joint, backward, None, is_redone=False)
    widest = max((joint.values[v].nbytes for op in joint.forward for v in op.writes), default=0)
    every = groups.GroupFinder.candidates
    for divisor, number in itertools.product((3, 16), range(6)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rewrite, "_WORTH_IT", math.inf)
            patch.setattr(
                groups.GroupFinder,
                "candidates",
                lambda it, k=number: itertools.islice(every(it), k, k + 1),
            )
            job = rewrite.Rewrite(joint, frozenset(backward.gradients.values()), widest // divisor)
            passes = job.run(whole, joint.result_values)
        if loops_in(passes):
            yield passes


def loops_in(passes):
    return [op.target for ops in passes for op in ops if isinstance(op.target, Loop)]


def assert_views_lead_to_their_layout(loop):
    for body in loop.bodies:
        for ref in (ref for run in body.runs for ref in run.op.refs if ref.views):
            layout = body.joint.values[ref.value].layout
            whole = torch.arange(layout.numel).as_strided(layout.shape, layout.stride)
            seen = whole
            for view in ref.views:
                seen = view.target(seen, *view.args, **view.kwargs)
            offset = ref.offset_bytes // layout.dtype.itemsize
            assert torch.equal(seen, whole.as_strided(ref.layout.shape, ref.layout.stride, offset))


def check_every_slicing(function, *args, tolerance=1e-9):
    """Gives the names of the operators that ran in slices."""
    sliced = set()
    for joint, given in captured_calls(function, *args):
        backward = joint.backward(joint.tangents)
        want = outcome(joint, backward, rewrite.passes_of(joint, backward, None, False), given)
        scale = max((it.double().norm().item() for it in want if it.is_floating_point()), default=0)
        for passes in rewrites(joint, backward):
            for got, expected in zip(outcome(joint, backward, passes, given), want, strict=True):
                allowed = tolerance * (expected.double().norm() + 1e-3 * scale)
                assert got.dtype is expected.dtype
                assert (got.double() - expected.double()).norm() <= allowed
            for loop in loops_in(passes):
                assert_views_lead_to_their_layout(loop)
                sliced.update(name_of(op.target) for op in loop.ops)
    return sliced
