"""The host's time for each operator where kernels are tiny, as a fast GPU's look to Python."""

import argparse
import statistics
import time

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import memfit


class Counter(TorchDispatchMode):
    """Counts the operators that are not views."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=16,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def checkpointed():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def step_seconds(model, tokens):
    start = time.process_time()
    model(input_ids=tokens, labels=tokens).loss.backward()
    model.zero_grad()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    tokens = torch.randint(64, (2, 32))
    models = {
        "Plain": llama(),
        "Each block checkpointed": checkpointed(),
        "memfit, captured": memfit.fit(llama(), 0.3, optimizer=[]),
        "memfit, the fallback": memfit.fit(llama(), 0.3, optimizer=[], capture=False),
    }
    with Counter() as forward:
        models["Plain"](input_ids=tokens, labels=tokens)
    print(f"{forward.count} forward operators")
    seconds = {name: [] for name in models}
    for _ in range(5 + rounds):
        for name, model in models.items():
            seconds[name].append(step_seconds(model, tokens))
    print("| Contender | Step, for each forward operator | Of plain |\n|---|---|---|")
    medians = {name: statistics.median(own[5:]) for name, own in seconds.items()}
    for name, median in medians.items():
        each = 1e6 * median / forward.count
        print(f"| {name} | {each:.0f} µs | {median / medians['Plain']:.1f}x |")


if __name__ == "__main__":
    main()
