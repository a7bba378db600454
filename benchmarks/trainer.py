"""Pretrained DistilGPT2 in Hugging Face's Trainer, on padded text of varying length.

It trains plain, then plain under a limit, where it must fail, and then fitted under that limit.
The text is Python's own language reference. The model is downloaded.
"""

import argparse
import gc
import pydoc_data.topics
import tempfile

import torch
import transformers

from memfit.integrations.transformers import MemfitCallback

NAME = "distilbert/distilgpt2"


def train(steps, callback):
    gc.collect()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = (it for text in pydoc_data.topics.topics.values() for it in text.split("\n\n"))
    texts = [tokenizer(it, truncation=True, max_length=192) for it in paragraphs if len(it) > 200]
    collate, lengths = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False), set()

    def pad(rows):
        batch = collate(rows)
        lengths.add(batch["input_ids"].shape[1])
        return batch

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=2, **quiet
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        trainer = transformers.Trainer(model, arguments, pad, texts, callbacks=[callback])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [it["loss"] for it in trainer.state.log_history if "loss" in it], len(lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--limit", default="1500MiB")
    args = parser.parse_args()
    wanted, lengths = train(args.steps, plain := MemfitCallback(record=True))
    print(f"Plain: {plain.recording.peak_bytes / 2**20:.0f} MiB, {lengths} lengths", flush=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            train(args.steps, MemfitCallback(record=f"{folder}/failed.memfit", limit=args.limit))
        raise SystemExit(f"The plain run fits in {args.limit}. Give a lower --limit.")
    except torch.OutOfMemoryError:
        print(f"Plain under {args.limit}: out of memory", flush=True)
    losses, _ = train(args.steps, fitted := MemfitCallback(args.limit, limit=args.limit))
    error = max(abs(got / loss - 1) for got, loss in zip(losses, wanted, strict=True))
    print(f"Fitted: {fitted.recording.peak_bytes / 2**20:.0f} MiB, {len(losses)} steps")
    print(f"Loss from {wanted[0]:.3f} to {wanted[-1]:.3f}; largest relative difference {error:.1e}")


if __name__ == "__main__":
    main()
