"""Gives traced results the strides that they have in eager code, where fake kernels differ.

Strides decide the order in which a later dropout draws its mask. A few real kernels pack a
transposed input first, whereas their fake kernels keep its order. So the graph packs it too.
"""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from memfit._torch.capture import copy_of
from memfit._torch.layout import Layout
from memfit._torch.symbolic import dynamo_example_of, hint_of
from memfit._torch.tensors import batch_norm_library
from memfit.compiler.batch_norm import BATCH_NORM_TENSORS
from memfit.device.lookup import is_host

_BATCH_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training")


def with_eager_strides(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a changed copy of a graph from Dynamo, or the graph itself."""
    if not any(map(_packs_input, module.graph.nodes)):
        return module
    module = copy_of(module)
    for node in list(filter(_packs_input, module.graph.nodes)):
        given = node.all_input_nodes[0]
        with module.graph.inserting_before(node):
            packed = module.graph.call_method("contiguous", (given,))
        packed.meta = dict(node.meta)
        node.replace_input_with(given, packed)
    module.recompile()
    return module


def _packs_input(node: fx.Node) -> bool:
    if node.target not in (functional.batch_norm, functional.logsigmoid):
        return False
    given = dict(zip(_BATCH_NORM, node.args, strict=False)) | dict(node.kwargs)
    layout = _layout(given["input"])
    if layout is None or layout.densified().is_contiguous:
        return False
    is_on_cpu = is_host(layout.device)
    if node.target is functional.logsigmoid:
        return is_on_cpu
    if len(layout.shape) > 3 and layout.densified().same_strides(layout.channels_last().stride):
        return False
    tensors = [_layout(given.get(name)) for name in BATCH_NORM_TENSORS]
    return is_on_cpu or bool(batch_norm_library(tensors, bool(given.get("training")), 1e-5))


def _layout(node: Any) -> Layout | None:
    """Returns the layout at the traced sizes, or None for no tensor or unknown sizes."""
    if not isinstance(node, fx.Node):
        return None
    layout = Layout.of(dynamo_example_of(node))
    shape, stride = (
        tuple(hint_of(size) if isinstance(size, torch.SymInt) else size for size in sizes)
        for sizes in (layout.shape, layout.stride)
    )
    return None if None in (*shape, *stride) else layout._replace(shape=shape, stride=stride)
