"""Defines memfit's own operators, and says which operators can be rerun or run in place."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memfit._torch import op_traits
from memfit._torch.layout import Layout
from memfit._torch.op_traits import Trait
from memfit._torch.tensors import (
    batch_norm_backward_with_library,
    batch_norm_with_library,
    is_operator,
    name_of,
    named_arguments,
    overload_of,
)
from memfit.compiler.bindings import BINDINGS
from memfit.compiler.foreign import Foreign
from memfit.compiler.ir import Op, Ref, Value
from memfit.planner.graph import Rerun

aten = torch.ops.aten
_forms = weakref.WeakKeyDictionary[Op, dict[int, Callable[..., Any]]]()


def relayout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns a copy with the given layout, on a storage of its own."""
    return layout.empty().copy_(tensor)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with exactly the same strides, even if they leave gaps or overlap."""
    layout = Layout.of(tensor)
    return tensor.as_strided((layout.span,), (1,)).clone().as_strided(layout.shape, layout.stride)


def zeros(layout: Layout) -> torch.Tensor:
    return layout.empty().zero_()


def ones(layout: Layout) -> torch.Tensor:
    return layout.empty().fill_(1)


def scaled(tensor: torch.Tensor, factor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return _scale_in_place(relayout(tensor, layout), factor, layout)


def _scale_in_place(tensor: torch.Tensor, factor: torch.Tensor, _: Layout) -> torch.Tensor:
    # On a GPU a scalar would first be rounded to the tensor's dtype, and so bias every gradient.
    return tensor.mul_(factor if tensor.is_cpu or not tensor.dim() else factor.view(1))


def label_weight(
    labels: torch.Tensor, weight: torch.Tensor | None, ignored: int, layout: Layout
) -> torch.Tensor:
    """Returns what `nll_loss` divides by to give a mean."""
    is_counted = labels != ignored
    terms = is_counted if weight is None else weight[labels * is_counted] * is_counted
    return terms.sum(dtype=torch.promote_types(layout.dtype, torch.float32)).to(layout.dtype)


def cross_entropy_gradient(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Returns the gradient for the logits. `_cross_entropy_in_place` names the arguments."""
    return _cross_entropy_in_place(log_probs.clone(), *rest)


def _cross_entropy_in_place(
    log_probs: torch.Tensor,
    gradient: torch.Tensor,
    labels: torch.Tensor,
    divisor: torch.Tensor | None,
    ignored: int,
    _: Layout,
) -> torch.Tensor:
    factors = row_factors(gradient, labels, divisor, ignored)
    # An ignored row has the factor 0, so any column will do for it.
    columns = labels.long().clamp(0, log_probs.shape[1] - 1)[:, None]
    result = log_probs.exp_().mul_(factors)
    return result.scatter_(1, columns, result.gather(1, columns).sub_(factors))


def row_factors(
    gradient: torch.Tensor, labels: torch.Tensor, divisor: torch.Tensor | None, ignored: int
) -> torch.Tensor:
    """Returns, as a column, the gradient that reaches each row's loss."""
    each = gradient if divisor is None else gradient / divisor
    return torch.where(labels != ignored, each, 0)[:, None]


def bernoulli(
    probability: float, layout: Layout, generator: torch.Generator | None = None
) -> torch.Tensor:
    return layout.empty().bernoulli_(probability, generator=generator)


def apply_mask(
    tensor: torch.Tensor, mask: torch.Tensor, keep: float, layout: Layout
) -> torch.Tensor:
    """Applies a dropout mask and its scale, with the same bits as eager dropout on the CPU."""
    # Converting uint8 to a float is several times as fast as converting bool.
    numbers = mask.view(torch.uint8) if mask.dtype is torch.bool else mask
    return layout.empty().copy_(numbers).div_(keep).mul_(tensor)


def library_batch_norm(*args: Any) -> tuple[torch.Tensor, ...]:
    """Runs the batch norm kernel of eager code, without changing its inputs.

    It updates copies of the running statistics, and returns them as its last two results.
    """
    tensor, weight, bias, *running, is_training, momentum, eps = args
    running = [stat.clone() if is_training and stat is not None else stat for stat in running]
    arguments = tensor, weight, bias, *running, is_training, momentum, eps
    return *batch_norm_with_library(*arguments, True)[:4], *running


def library_batch_norm_backward(
    library: int, reserve: torch.Tensor, gradient: torch.Tensor, tensor: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, ...]:
    """Runs the backward kernel of `library_batch_norm`.

    The arguments after `reserve` are those of `native_batch_norm_backward`.
    """
    layout = Layout.of(tensor)
    is_channels_last = not layout.is_contiguous and layout.stride[1] == 1 and tensor.dim() > 3
    channels_last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    order = channels_last if is_channels_last else torch.contiguous_format
    tensor, gradient = (given.contiguous(memory_format=order) for given in (tensor, gradient))
    return batch_norm_backward_with_library(library, tensor, gradient, *rest, reserve)


def is_custom_op(target: Any) -> bool:
    """Whether the operator is not one of PyTorch's own, so that its side effects are unknown."""
    if isinstance(target, Foreign):
        return True
    return is_operator(target) and target.namespace not in ("aten", "prims")


def classify(target: Any, args: Any, kwargs: Any) -> tuple[Rerun, bool]:
    """Returns how an operator may be rerun, and whether it draws from a default generator."""
    name = name_of(target)
    if is_custom_op(target):
        return Rerun.NEVER, False
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return Rerun.NEVER if op_traits.has(name, Trait.SELECTS) else Rerun.FREELY, False
    given = named_arguments(target, args, kwargs)
    if "attention" in name and not given.get("dropout_p"):
        return Rerun.FREELY, False
    if given.get("generator") is not None:
        return Rerun.NEVER, False
    # These RNN kernels keep their dropout state in a tensor, so the generator cannot replay them.
    own_state = name in ("_cudnn_rnn", "miopen_rnn") and given["dropout"] > 0
    runs_once = own_state or op_traits.has(name, Trait.SELECTS)
    return Rerun.NEVER if runs_once else Rerun.AFTER_FIRST, True


def why_once(op: Op) -> str:
    """Tells the user why an operator that is marked `Rerun.NEVER` cannot be recomputed."""
    if op.target is snapshot:
        return "it copies an input that may be changed in place before the backward pass"
    if is_custom_op(op.target):
        return "it is a custom operator that is random, or may have effects"
    if op_traits.has(name_of(op.target), Trait.SELECTS):
        return "it could break a tie in another way"
    if not is_operator(op.target) or classify(op.target, op.args, op.kwargs)[0] is not Rerun.NEVER:
        return "it follows from an input that may be changed in place before the backward pass"
    return "its random numbers come from a generator or a state of its own"


def in_place_forms(op: Op, values: Sequence[Value]) -> dict[int, Callable[..., Any]]:
    """Maps each input that `op` could overwrite with its output to a function that does so."""
    if (forms := _forms.get(op)) is None:
        forms = _forms[op] = _find_in_place_forms(op, values)
    return forms


def _find_in_place_forms(op: Op, values: Sequence[Value]) -> dict[int, Callable[..., Any]]:
    if len(op.outputs) != 1 or op.outputs[0] is None:
        return {}
    if op.target not in (relayout, scaled, cross_entropy_gradient) and not is_operator(op.target):
        return {}
    output = values[op.outputs[0]]
    forms = {}
    for position, ref in enumerate(op.args):
        if (
            isinstance(ref, Ref)
            and (form := _in_place_form(op.target, position))
            and ref.layout.same_as(output.layout)
            and ref.layout.dense_bytes == values[ref.value].nbytes == output.nbytes
            and ref.layout.is_dense
            and all(other == ref for other in op.refs if other.value == ref.value)
        ):
            forms[ref.value] = form
    return forms


@functools.cache
def _in_place_form(target: Any, position: int) -> Callable[..., Any] | None:
    """Returns a form of the operator that writes into the argument at `position`, or None."""
    if target is relayout:
        return lambda tensor, _: tensor
    if target is scaled:
        return _scale_in_place if position == 0 else None
    if target is cross_entropy_gradient:
        return _cross_entropy_in_place if position == 0 else None
    name = name_of(target)
    if not op_traits.has(name, Trait.IN_PLACE):
        return None
    overload = overload_of(target)
    if name.endswith("_backward"):
        into = getattr(aten, name).grad_input
        return lambda *args, **kwargs: into(*args, **kwargs, grad_input=args[position])
    if position == 0:
        overload = {"Tensor_Scalar": "Scalar", "Tensor_Tensor": "Tensor"}.get(overload, overload)
        return getattr(getattr(aten, f"{name}_"), overload, None)
    if position == 1 and overload == "Tensor" and name in ("add", "sub", "mul", "div"):
        into = BINDINGS[getattr(aten, name).out]
        return lambda *args, **kwargs: into(*args, **kwargs, out=args[1])
    return None
