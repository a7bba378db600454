"""Gives attention the kernel that it has in eager code.

Transformers builds a mask under Dynamo where its eager code passes `is_causal`, since it cannot
look at values there. With a mask it also copies grouped keys and values, and CUDA cannot use flash
attention. Where such a mask follows from sizes alone, it is worked out here, and dropped if it is
the causal one or hides nothing.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from memfit._torch.modes import without_modes

_MAKER = "masking_utils.py"
_WIDEST_GROUPED_HEAD = 256
_BAND_ELEMENTS, _LEAST_BAND_ROWS = 2**16, 8
_POINTWISE = frozenset("abs add and_ eq expand ge gt invert le lt ne or_ sub to".split())  # noqa: SIM905

Sizes = Mapping[Any, int] | None
"""A value for each symbol. None stands for those that the graph was traced with."""


@dataclass(frozen=True)
class DroppedMask:
    steps: Sequence[fx.Node]
    """What makes it, the mask last."""
    is_causal: bool

    def holds(self, sizes: Sizes) -> bool:
        """Other sizes may give another mask, as a sliding window does."""
        try:
            with without_modes(), torch.no_grad():
                return all(self._matches(*band) for band in _bands(self.steps, sizes))
        except RuntimeError:  # The host is out of memory, or the steps need the device.
            return False

    def _matches(self, band: torch.Tensor, rows: range, width: int) -> bool:
        if not self.is_causal:
            return bool(band.all())
        wanted = torch.arange(width) <= torch.arange(rows.start, rows.stop)[:, None]
        return torch.equal(*torch.broadcast_tensors(band, wanted))


def with_eager_attention(module: fx.GraphModule) -> tuple[fx.GraphModule, list[DroppedMask]]:
    """A changed copy, or the module itself; and what the change relies on."""
    dropped: dict[fx.Node, DroppedMask | None] = {}
    for node in filter(_is_masked_attention, module.graph.nodes):
        if node.kwargs["attn_mask"] not in dropped:
            dropped[node.kwargs["attn_mask"]] = _dropped(node.kwargs["attn_mask"])
    if not any(dropped.values()):
        return module, []
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for node in filter(_is_masked_attention, module.graph.nodes):
        if mask := dropped[node.kwargs["attn_mask"]]:
            _unmask(copies[node], mask.is_causal)
    changed = fx.GraphModule(module, graph)
    changed.meta.update(module.meta)
    return changed, list(filter(None, dropped.values()))


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_masked_attention(node: fx.Node) -> bool:
    mask = node.kwargs.get("attn_mask")
    return (
        node.target is torch.nn.functional.scaled_dot_product_attention
        and len(node.args) == 3
        and isinstance(mask, fx.Node)
        and not node.kwargs.get("is_causal")
        and _MAKER in (mask.meta.get("stack_trace") or "")
        and _example(mask).dtype is torch.bool
        and _is_same(_example(mask).shape[-2:], [_example(it).shape[-2] for it in node.args[:2]])
    )


def _is_same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """For all values of the symbols, and without adding a guard."""
    return list(map(str, sizes)) == list(map(str, others))


def _dropped(mask: Any) -> DroppedMask | None:
    needed, queue = set(), [mask]
    while queue:
        node = queue.pop()
        example = _example(node)
        if node in needed:
            continue
        needed.add(node)
        if isinstance(example, torch.SymInt):
            continue
        is_drawn = any(word in str(node.target) for word in ("rand", "bernoulli", "empty"))
        is_changed = isinstance(example, torch.Tensor) and example._version
        if node.op not in ("call_function", "call_method") or is_drawn or is_changed:
            return None
        queue += node.all_input_nodes
    steps = sorted(needed)
    guesses = (DroppedMask(steps, is_causal) for is_causal in (False, True))
    return next((guess for guess in guesses if guess.holds(None)), None)


def _bands(steps: Sequence[fx.Node], sizes: Sizes) -> Iterator[tuple[torch.Tensor, range, int]]:
    """The mask, some rows at a time, since at long lengths all of it takes gigabytes."""
    height, width = (_number(size, sizes) for size in _example(steps[-1]).shape[-2:])
    last = _pointwise_end(steps)
    before = _evaluated([node for node in steps if node not in last], sizes, {})
    read = {it for node in last for it in node.all_input_nodes} if last else {steps[-1]}
    before = {node: _distinct(before[node]) for node in before if node in read}
    count = max(_BAND_ELEMENTS // width, _LEAST_BAND_ROWS) if last else height
    for start in range(0, height, count):
        rows = range(start, min(start + count, height))
        given = {node: _rows_of(before[node], rows, height) for node in before}
        for node in last:
            if node.target == "expand":
                given[node] = given[node.args[0]]  # type: ignore[index]
            else:
                _evaluated([node], sizes, given)
        yield given[steps[-1]], rows, width


def _pointwise_end(steps: Sequence[fx.Node]) -> list[fx.Node]:
    """The steps as large as the mask that each row can take by itself, and that only such read."""
    shape = _example(steps[-1]).shape[-2:]
    found: list[fx.Node] = []
    for node in reversed(steps):
        name, own = (
            getattr(node.target, "__name__", node.target),
            getattr(_example(node), "shape", ()),
        )
        if name in _POINTWISE and _is_same(own[-2:], shape):
            found += [node] * all(user in found for user in node.users if user in steps)
    return found[::-1]


def _distinct(value: Any) -> Any:
    """The first of a batch stands for all, where they are equal."""
    is_batch = isinstance(value, torch.Tensor) and value.dim() == 4
    return value[:1] if is_batch and torch.equal(value, value[:1].expand_as(value)) else value


def _rows_of(value: Any, rows: range, height: int) -> Any:
    has_rows = isinstance(value, torch.Tensor) and value.dim() > 1 and value.shape[-2] == height
    return value[..., rows.start : rows.stop, :] if has_rows else value


def _number(size: Any, sizes: Sizes) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.hint if sizes is None else size.node.expr.subs(sizes))


def _evaluated(
    steps: Sequence[fx.Node], sizes: Sizes, results: dict[fx.Node, Any]
) -> dict[fx.Node, Any]:
    """Adds to `results`. On the host, so that it takes nothing from a GPU."""

    def concrete(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        return results[argument] if isinstance(argument, fx.Node) else argument

    for node in steps:
        if isinstance(size := _example(node), torch.SymInt):
            results[node] = _number(size, sizes)
            continue
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), concrete)
        if isinstance(node.target, str):
            results[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            results[node] = node.target(*args, **kwargs)
    return results


def _unmask(node: fx.Node, is_causal: bool) -> None:
    node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": is_causal}
    key, value = map(_before_repeating, node.args[1:])
    if key and value and _is_same(_example(key).shape, _example(value).shape):
        width = _example(key).shape[-1]
        if isinstance(width, int) and width <= _WIDEST_GROUPED_HEAD:
            node.args = (node.args[0], key, value)
            node.kwargs = {**node.kwargs, "enable_gqa": True}


def _before_repeating(node: Any) -> fx.Node | None:
    """`x`, if this is `x[:, :, None].expand(...).reshape(...)` with each head repeated."""
    chain = [node]
    for target in ("reshape", "expand", operator.getitem):
        if chain[-1].target != target:
            return None
        chain.append(chain[-1].args[0])
    whole, wide, _, narrow = (_example(it).shape for it in chain)
    index = chain[2].args[1]
    is_new_axis = isinstance(index, tuple) and index[:3] == (slice(None), slice(None), None)
    if not is_new_axis or (len(whole), len(wide), len(narrow)) != (4, 5, 4):
        return None
    is_repeat = _is_same((*wide[:2], *wide[3:]), narrow)
    is_merged = _is_same((whole[0], *whole[2:]), (narrow[0], *narrow[2:]))
    return chain[-1] if is_repeat and is_merged and not _example(node)._version else None
