"""Fine-tunes pretrained DistilGPT2 on a text file, within a memory budget.

    python examples/finetune_distilgpt2.py --budget 1.6GiB

Without --text it learns Python's own language reference, which every installation has.
"""

import argparse
import pydoc_data.topics
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memfit

NAME = "distilbert/distilgpt2"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="1.6GiB", help='a size, "auto", or "none" for plain')
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=384)
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text("utf-8") if args.text else "".join(pydoc_data.topics.topics.values())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    if len(tokens) < args.length:
        sys.exit(f"The text has only {len(tokens)} tokens. Lower --length, or give a longer one.")

    model = AutoModelForCausalLM.from_pretrained(NAME).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    if args.budget != "none":
        memfit.fit(model, args.budget, optimizer=optimizer, backend=args.backend)

    for step in range(args.steps):
        starts = torch.randint(len(tokens) - args.length + 1, (args.batch,)).tolist()
        batch = torch.tensor([tokens[at : at + args.length] for at in starts], device=device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

    if args.budget != "none":
        print(memfit.plan_of(model))


if __name__ == "__main__":
    try:
        main()
    except memfit.BudgetError as error:
        sys.exit(str(error))
