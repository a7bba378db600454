"""Captures joint graphs with Dynamo and AOTAutograd. memfit then runs the graphs itself."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import fx, nn
from torch._C import DispatchKey
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

from memfit._torch.compile_hooks import Capture, watching
from memfit._torch.dynamo import ENTRY
from memfit._torch.origins import ModulePath, modules_of
from memfit._torch.patches import Patch


class NotCapturedError(Exception):
    """Raised for a graph that memfit cannot run itself. The message says why."""


@dataclass(frozen=True)
class Result:
    """Says what the caller must do with one forward output of a joint graph."""

    writes_input: int | None = None
    """The index of an input that was mutated. The output is its new content, and is not returned.
    """
    returned: bool = False
    view_of_input: int | None = None
    view_of_result: int | None = None
    requires_grad: bool = False
    keeps_version: bool = False
    """Whether eager code hides that change from autograd, as `.data` and batch norm do."""


@dataclass(frozen=True)
class Captured:
    """A functional joint graph (a forward and a backward pass) with symbolic sizes."""

    graph: fx.GraphModule
    inputs: tuple[fx.Node, ...]
    paths: tuple[tuple[int, tuple[str, ...]], ...]
    """For each input, the argument that it comes from, and the attributes that lead from there.

    A tensor subclass, such as a quantised weight, gives one input for each tensor inside it.
    """
    results: tuple[Result, ...]
    result_nodes: tuple[Any, ...]
    tangents: dict[int, fx.Node]
    """Maps the index of a result to the placeholder for its incoming gradient."""
    gradients: dict[int, fx.Node]
    """Maps the index of an input to the node that computes its gradient."""
    leaves_grad_enabled: bool | None
    """The grad mode that the traced code switches to, or None if it leaves the mode unchanged."""
    owner: ModulePath
    """The module whose method the graph comes from, if there is one."""
    capture: Capture


def break_reason(graph: fx.GraphModule) -> str | None:
    """Says why the graph is not the whole call, or returns None if it is. Call it in a backend.

    The reason is empty for a graph that starts in another frame and ends without a break.
    """
    ended: Any = graph.compile_subgraph_reason
    code = InstructionTranslator.current_tx().f_code
    if ended.graph_break:
        where = ended.user_stack[-1] if ended.user_stack else None
        return f"graph break at {where.filename}:{where.lineno}" if where else "graph break"
    return None if code.co_name.startswith(ENTRY) else ""


def is_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, copies := dict[fx.Node, fx.Node]()))
    for node in module.graph.find_nodes(op="placeholder"):
        vars(copies[node]).update({k: v for k, v in vars(node).items() if k == "_dynamo_source"})
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    return copy


def inputs_of_part(part: fx.GraphModule) -> list[Any]:
    """Returns fake inputs for a part of a graph from Dynamo. Call it inside a backend."""
    mode: Any = torch._guards.TracingContext.get().fake_mode
    examples = (node.meta["example_value"] for node in part.graph.find_nodes(op="placeholder"))
    return [mode.from_tensor(own) if isinstance(own, torch.Tensor) else own for own in examples]


def trace_joint(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Captured:
    """Traces the forward and backward pass of a graph from Dynamo.

    Call it inside a backend, so that Dynamo installs the guards that tracing adds.
    """
    seen: list[Any] = []
    try:
        # Training loops call backward() outside autocast.
        settings = torch._functorch.config.patch(backward_pass_autocast="off")
        # Otherwise a draw that nothing reads is dropped, and all later draws differ from eager's.
        draws = torch._inductor.config.patch(fallback_random=True)
        with settings, draws, _native_upsampling(), contextlib.ExitStack() as stack:
            stack.enter_context(watching(seen.append))
            joint = aot_export_joint_with_descriptors(stack, graph, tuple(example_inputs))
    except RestartAnalysis:
        raise
    except Exception as error:
        raise NotCapturedError(f"tracing failed with {type(error).__name__}") from error
    name = str(torch._guards.CompileContext.current_compile_id())
    own = (event for event in seen if isinstance(event, Capture) and event.name == name)
    metadata = joint._aot_state.fw_metadata
    return _describe(joint.graph_module, metadata, next(own, Capture(name)))


@contextlib.contextmanager
def _native_upsampling() -> Iterator[None]:
    """Keeps tracing from replacing upsampling by indexing, which is slower and rounds otherwise."""
    kinds = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")
    packets = [getattr(torch.ops.aten, f"upsample_{kind}") for kind in kinds]
    swapping = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)

    def without_swaps(kernels: dict[DispatchKey, Any]) -> dict[DispatchKey, Any]:
        return {key: kernel for key, kernel in kernels.items() if key not in swapping}

    with contextlib.ExitStack() as stack:
        for op in (op for packet in packets for op in (packet.default, packet.vec)):
            stack.enter_context(Patch.UPSAMPLING.applied(without_swaps, op))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield


def _describe(graph: Any, metadata: Any, capture: Capture) -> Captured:
    """Sorts a joint graph's inputs and outputs by the roles that AOTAutograd gives them."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    roles = [node.meta.get("desc") for node in placeholders]
    input_count = sum(not _is_tangent(role) for role in roles)
    paths = tuple(map(_path_of, roles[:input_count]))
    positions = {index: at for at, (index, inside) in enumerate(paths) if not inside}
    if not all(isinstance(role, descriptors.TangentAOTInput) for role in roles[input_count:]):
        raise NotCapturedError("an output is a tensor subclass or an effect")
    for info in metadata.input_info:
        if info.mutates_metadata or info.mutation_inductor_storage_resize:
            raise NotCapturedError("an input's shape or storage is changed in place")

    output = graph.graph.output_node()
    forward, gradients = {}, {}
    for role, node in zip(output.meta["desc"], output.args[0], strict=True):
        if isinstance(role, descriptors.GradAOTOutput):
            if node is not None:
                gradients[_position(role.grad_of.idx, positions)] = node  # type: ignore[attr-defined]
        elif role is not None:
            forward[role] = node
    _tag_backward_nodes(graph.graph, forward.values())
    order = list(forward)
    tangents = {order.index(node.meta["desc"].output): node for node in placeholders[input_count:]}
    return Captured(
        graph=graph,
        inputs=tuple(placeholders[:input_count]),
        paths=paths,
        results=tuple(_result(role, forward[role], metadata, positions) for role in order),
        result_nodes=tuple(forward.values()),
        tangents=tangents,
        gradients=gradients,
        leaves_grad_enabled=metadata.grad_enabled_mutation,
        owner=_frame_owner(),
        capture=capture,
    )


def _is_tangent(role: Any) -> bool:
    return role is not None and role.is_tangent()


def _path_of(role: Any) -> tuple[int, tuple[str, ...]]:
    if isinstance(role, descriptors.PlainAOTInput):
        return role.idx, ()
    if not isinstance(role, descriptors.SubclassGetAttrAOTInput):
        raise NotCapturedError("a tensor subclass changes size, or effects, or inputs that overlap")
    index, inside = _path_of(role.base)
    return index, (*inside, role.attr)


def _position(index: int, positions: Mapping[int, int]) -> int:
    if index not in positions:
        raise NotCapturedError("a tensor subclass is trained, changed or returned")
    return positions[index]


def _tag_backward_nodes(graph: fx.Graph, results: Iterable[Any]) -> None:
    """Tags as backward every untagged node that no forward result depends on.

    AOTAutograd traces the backward pass of a custom autograd function without a tag.
    """
    wanted = {result for result in results if isinstance(result, fx.Node)}
    for node in reversed(graph.nodes):
        if node in wanted:
            wanted.update(node.all_input_nodes)
        else:
            node.meta.setdefault("partitioner_tag", "is_backward")


def _result(role: Any, node: Any, metadata: Any, positions: Mapping[int, int]) -> Result:
    if isinstance(role, descriptors.InputMutationAOTOutput):
        index = role.mutated_input.idx  # type: ignore[attr-defined]
        info, index = metadata.input_info[index], _position(index, positions)
        seen_by_autograd = not (
            info.mutations_hidden_from_autograd or info.mutations_under_no_grad_or_inference_mode
        )
        is_through_data = seen_by_autograd and info.requires_grad and info.is_leaf
        if is_through_data or _is_running_statistic(node):
            return Result(writes_input=index, keeps_version=True)
        return Result(writes_input=index, requires_grad=info.requires_grad and seen_by_autograd)
    if isinstance(role, descriptors.IntermediateBaseAOTOutput):
        return Result(requires_grad=True)
    if not isinstance(role, descriptors.PlainAOTOutput):
        raise NotCapturedError("an output is a tensor subclass or an effect")
    info = metadata.output_info[role.idx]
    first_returned = len(metadata.mutated_inp_runtime_indices)
    base: dict[str, Any] = {}
    if info.output_type in (OutputType.alias_of_input, OutputType.is_input):
        base["view_of_input"] = _position(info.base_idx, positions)
    elif info.output_type is OutputType.alias_of_intermediate_base_is_user_output:
        base["view_of_result"] = first_returned + info.base_idx
    elif info.output_type in (
        OutputType.alias_of_intermediate,
        OutputType.alias_of_intermediate_save_as_output,
    ):
        base["view_of_result"] = first_returned + len(metadata.output_info) + info.base_idx
    return Result(returned=True, requires_grad=info.requires_grad, **base)


def _is_running_statistic(node: fx.Node) -> bool:
    if node.target is not operator.getitem:
        return False
    source, position = cast(tuple[fx.Node, int], node.args)
    return "batch_norm" in str(source.target) and position >= 3


def _frame_owner() -> ModulePath:
    owner = InstructionTranslator.current_tx().f_locals.get("self")
    return ((id(owner), type(owner).__name__),) if isinstance(owner, nn.Module) else ()


def module_ids_in(graph: fx.GraphModule) -> list[int]:
    """Lists the `id` of each module that the graph runs in, in the same order in every process."""
    graphs = (own.graph for own in graph.modules() if isinstance(own, fx.GraphModule))
    paths = (_frame_owner(), *(modules_of(node) for own in graphs for node in own.nodes))
    return [number for path in paths for number, _ in path]


def user_memory_ratio() -> float | None:
    """Returns PyTorch's `activation_memory_budget`, or None if that is at its default."""
    ratio = torch._functorch.config.activation_memory_budget
    return None if ratio == 1.0 else float(ratio)


def is_compiled_by_inductor(model: object) -> bool:
    """Whether it is a result of `torch.compile` or `Module.compile` with the default backend."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    compiled = getattr(model, "_compiled_call_impl", None) or model
    settings = getattr(compiled, "get_compiler_config", None)
    return settings is not None and settings() is not None


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the model inside any `torch.compile` and DDP wrappers."""
    while True:
        if isinstance(module, torch._dynamo.OptimizedModule):
            module = module._orig_mod
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        else:
            return module
