"""PyTorch's own ways to recompute, each as a function that returns the loss."""

import functools

import torch
import torch._functorch.config
from torch.utils import checkpoint

PEERS = {
    "eager": ("half", "selective", "blocks", "ratio 0.5", "ratio 0.2"),
    "inductor": ("blocks", "ratio 0.2"),
}


def _keep_products(context, op, *args, **kwargs):
    is_dear = op.__name__.partition(".")[0] in ("mm", "addmm", "bmm", "convolution")
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if is_dear or "attention" in op.__name__ else policy.PREFER_RECOMPUTE


def peer(work, name, backend):
    loss = functools.partial(type(work).loss, work)
    if backend == "inductor" or name.startswith("ratio"):
        compiler = "inductor" if backend == "inductor" else "aot_eager"
        loss = torch.compile(loss, backend=compiler, dynamic=False)
    if name.startswith("ratio"):
        return torch._functorch.config.patch(activation_memory_budget=float(name[6:]))(loss)

    options = {"use_reentrant": False}
    if name == "selective":
        contexts = checkpoint.create_selective_checkpoint_contexts
        options["context_fn"] = functools.partial(contexts, _keep_products)
    blocks = work.blocks[:: 2 if name == "half" else 1]
    wrapped = [functools.partial(checkpoint.checkpoint, it.forward, **options) for it in blocks]

    def checkpointed():
        for block, forward in zip(blocks, wrapped, strict=True):
            block.forward = forward
        try:
            return loss()
        finally:
            for block in blocks:
                del block.forward

    return checkpointed
