"""A language model whose logits make the peak: memfit's slices beside PyTorch's chunked losses."""

import argparse
import functools

import torch
import transformers
from fit import warmed_up
from peers import peer
from timing import ratios_to_first
from torch._inductor import metrics
from torch.nn import functional as F
from workloads import Workload

import memfit


def workload():
    torch.manual_seed(0)
    device, scale = ("cuda", 16) if torch.cuda.is_available() else ("cpu", 1)
    config = transformers.LlamaConfig(
        vocab_size=30_000,
        hidden_size=160,
        intermediate_size=640,
        num_attention_heads=5,
        num_hidden_layers=4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(config.vocab_size, (8 * scale, 256), device=device)
    return Workload(model, {"input_ids": tokens, "labels": tokens}, list(model.model.layers))


def hand_chunked(work, **options):
    """The model has to be taken apart for it."""

    def loss():
        hidden = work.model.model(work.batch["input_ids"]).last_hidden_state.flatten(0, 1)
        labels = F.pad(work.batch["labels"][:, 1:], (0, 1), value=-100).flatten()
        chunks = torch.nn.LinearCrossEntropyOptions(**options)
        return F.linear_cross_entropy(hidden, work.model.lm_head.weight, labels, options=chunks)

    return loss


def auto_chunked(work):
    """Without the cache, on a hit in which nothing would say that the chunker had run."""
    options = {"auto_chunker.enable": True, "fx_graph_cache": False}
    return torch.compile(work.loss, dynamic=False, options=options)


def with_logits(work, budget, backend):
    """The function returns the logits too, as the model does, and the loop drops them."""
    fitted = memfit.fit(
        lambda: work.model(**work.batch), budget, optimizer=work.optimizer, backend=backend
    )
    return lambda: fitted().loss


def contenders(work, plain_bytes):
    fit = functools.partial(memfit.fit, work.loss, optimizer=work.optimizer)
    yield "Each block checkpointed", "eager", peer(work, "blocks", "eager")
    yield "`linear_cross_entropy`", "eager", hand_chunked(work)
    yield (
        "The same, 256 rows at once",
        "eager",
        hand_chunked(work, batch_chunk_size=256, chunking_method=None),
    )
    yield "`torch.compile`", "inductor", torch.compile(work.loss, dynamic=False)
    yield "`auto_chunker`", "inductor", auto_chunked(work)
    assert metrics.num_auto_chunking, "the chunker found nothing to do"
    for backend in ("eager", "inductor"):
        yield (
            "memfit at 50%, logits returned",
            backend,
            with_logits(work, plain_bytes // 2, backend),
        )
        yield "memfit at 30%", backend, fit(int(0.3 * plain_bytes), backend=backend)
    yield "memfit at its floor", "eager", fit(0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    work = workload()
    plain, plain_bytes, _ = warmed_up(work, work.loss)
    print("| Contender | Kernels | Peak | Of plain | Time |\n|---|---|---|---|---|")
    print(f"| Plain | eager | {plain_bytes / 2**20:.0f} MiB | 100% | 1.00x |")
    for name, backend, loss in contenders(work, plain_bytes):
        torch.compiler.reset()
        step, peak_bytes, _ = warmed_up(work, loss)
        torch.testing.assert_close(loss().item(), work.loss().item(), rtol=1e-4, atol=0)
        ratio = ratios_to_first({"plain": plain, name: step}, rounds)[name]
        cells = f"{peak_bytes / 2**20:.0f} MiB | {peak_bytes / plain_bytes:.0%} | {ratio:.2f}x"
        print(f"| {name} | {backend} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
