"""Captures a model block by block, so that equal blocks are traced, lowered and sliced once.

The module that calls the blocks runs uncaptured, and so builds its masks as in eager code. Its
other modules are captured one by one. What lies around it, such as a language model's head and
loss, is captured as usual.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from memfit._torch.checkpoints import checkpointed
from memfit._torch.dynamo import Capturer
from memfit._torch.hooks import count_module_hooks
from memfit._torch.modes import tree_leaves
from memfit._torch.module_tree import ModuleTree
from memfit._torch.tensors import is_fake
from memfit.execution import dynamo_backend, interceptor
from memfit.training.blocks import Stack

Forward = Callable[..., Any]
_CALLS = ("__call__", "_wrapped_call_impl")
_DEEP = 12


class BlockCapturer:
    """Stands in for the `forward` of each block and of its caller, during one forward pass."""

    def __init__(self, outer: Capturer, expects_other_lengths: bool = True) -> None:
        """A graph for one length alone is quicker to trace."""
        self._outer, self._expects_other_lengths = outer, expects_other_lengths
        self._backend = dynamo_backend.SharingBackend()
        self._inner = Capturer(self._backend.compile, is_for_blocks=True)
        self._stand_ins = weakref.WeakKeyDictionary[nn.Module, Forward]()
        """They stay the same from pass to pass, since Dynamo may guard on them."""
        self._forwards: dict[nn.Module, Forward] = {}
        self._blocks: set[nn.Module] = set()
        self._firsts: set[nn.Module] = set()
        self._is_trained = True
        self._entry: nn.Module | None = None
        """The module at which the capture of what lies around the blocks starts."""
        self._signature: object = None

    def __call__(
        self,
        stacks: Sequence[Stack],
        root: nn.Module | None,
        function: Forward,
        args: Any,
        kwargs: Any,
        signature: object,
    ) -> Any:
        """`function` is the `forward` of `root`, or else a function of its own."""
        callers = {caller for stack in stacks if (caller := stack.caller()) is not None}
        blocks = (own for stack in stacks for own in (*stack.blocks, *stack.others))
        self._blocks = {block for block in blocks if _is_method(block.forward, block)}
        entry = None if root is None else _behind_wrappers(root, callers)
        self._entry = None if entry in callers else entry
        self._is_trained = torch.is_grad_enabled()
        firsts = map(_odd_first, stacks if self._is_trained else ())
        self._firsts = {first for first in firsts if first is not None}
        self._signature, self._inner.callees = signature, max(len(self._blocks), 1)
        length = sequence_length(args, kwargs) if self._expects_other_lengths else None
        self._inner.length = self._outer.length = length
        with contextlib.ExitStack() as exits:
            exits.callback(self._end)
            if active := interceptor.active():
                exits.callback(setattr, active, "takes_over", active.takes_over)
                active.takes_over = self._calls_block
            exits.enter_context(self._inner.settings())
            for module in (self._blocks | callers | {entry}) - {root, None}:
                exits.enter_context(self._standing_in(module))
            if entry in callers or entry is not root:
                return function(*args, **kwargs)
            return self._outer(function, args, kwargs, signature)

    def _calls_block(self, function: Any) -> bool:
        while isinstance(function, functools.partial):
            function = function.func
        owner = getattr(function, "__self__", function)
        is_call = owner is function or getattr(function, "__name__", "") in _CALLS
        is_block = isinstance(owner, nn.Module) and owner in self._blocks
        return (is_block and is_call) or function in map(self._stand_ins.get, self._blocks)

    def _end(self) -> None:
        self._entry = None
        self._backend.forget()  # Settings may change before the next pass.
        self._forwards, self._blocks, self._firsts, self._outer.length = {}, set(), set(), None

    @contextlib.contextmanager
    def _standing_in(self, module: Any) -> Iterator[None]:
        attributes, self._forwards[module] = vars(module), module.forward
        if module not in self._stand_ins:
            self._stand_ins[module] = self._stand_in_for(module)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}
        attributes["forward"] = self._stand_ins[module]
        try:
            yield
        finally:
            del attributes["forward"]
            attributes.update(own)

    def _stand_in_for(self, module: nn.Module) -> Forward:
        ref = weakref.ref(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._call(ref(), args, kwargs)

        with contextlib.suppress(ValueError):  # The caller may read it, and a builtin has none.
            vars(forward)["__signature__"] = inspect.signature(module.forward)
        return torch.compiler.disable(forward)

    def _call(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Another thread may get here too, even after the pass has ended."""
        forward, active = self._forwards.get(module) or module.forward, interceptor.active()
        if active and module is self._entry:
            return self._outer(forward, args, kwargs, self._signature)
        is_captured = module in self._blocks and torch.is_grad_enabled() == self._is_trained
        # Under the program's own checkpoint, a block must run as it will when that repeats it.
        if active and is_captured and active.gets_saved_tensors():
            if module in self._firsts and args:
                with active.paused():
                    args = _asking_for_gradient(args[0]), *args[1:]
            if active.is_in_checkpoint:
                args, kwargs = (forward.__func__, args, kwargs), {}  # type: ignore[union-attr]
                forward = types.MethodType(checkpointed, module)
            return self._inner(forward, args, kwargs, (self._signature, id(module)))
        return forward(*args, **kwargs)


def _behind_wrappers(module: nn.Module, callers: set[nn.Module]) -> nn.Module:
    """Skips modules that only pass a call on, as PEFT's do, and that Dynamo is slow to trace."""
    children, own = list(module.children()), list(module.parameters(recurse=False))
    if module in callers or own or len(children) != 1:
        return module
    kinds = {own.kind for own in inspect.signature(module.forward).parameters.values()}
    passes_on = inspect.Parameter.VAR_KEYWORD in kinds
    return _behind_wrappers(children[0], callers) if passes_on else module


def _odd_first(stack: Stack) -> nn.Module | None:
    """Returns the first block, if it should be given an input that asks for a gradient.

    Behind frozen embeddings it is the only one whose input does not, and would be traced by itself.
    In a deep stack the needless gradient costs well under 1% of a step.
    """
    blocks = list(stack.blocks)
    tree = ModuleTree.of(blocks[:1])
    is_trained = any(parameter.requires_grad for parameter in tree.parameters)
    is_unseen = not count_module_hooks(tree.modules[1:])
    return blocks[0] if len(blocks) >= _DEEP and is_trained and is_unseen else None


def _asking_for_gradient(given: Any) -> Any:
    is_tensor = type(given) is torch.Tensor or is_fake(given)
    if not is_tensor or given.requires_grad or not given.is_floating_point():
        return given
    return _DropsGradient.apply(torch.empty(0, requires_grad=True), [given])


class _DropsGradient(torch.autograd.Function):
    """Returns an alias of a tensor that asks for a gradient, and passes it on to nothing."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None]:
        return None, None


def sequence_length(args: Any, kwargs: Any) -> int | None:
    """The length of a batch of tokens, which the next batch is likely to change."""
    tensors = (own for own in tree_leaves((args, kwargs)) if type(own) is torch.Tensor)
    tokens = (own for own in tensors if own.dim() == 2 and own.dtype is torch.int64)
    return next((own.shape[1] for own in tokens if not own.is_nested), None)


def _is_method(function: Any, module: nn.Module) -> bool:
    return isinstance(function, types.MethodType) and function.__self__ is module
