"""Fine-tunes pretrained SmolLM2 with LoRA in TRL's SFTTrainer, within a memory budget.

    python examples/sft_smollm2.py --budget 2GiB

It learns paragraphs of Python's own language reference, which every installation has. With
--limit the device is made that small, so `--budget none --limit SIZE` shows what TRL alone needs.
"""

import argparse
import pydoc_data.topics
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from memfit.integrations.transformers import MemfitCallback


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="2GiB", help='a size, "auto", or "none" for plain')
    parser.add_argument("--limit", help="the size that the device is given")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()

    paragraphs = dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n"))
    texts = [own for own in paragraphs if 400 < len(own) < 600 and own[0].isalpha()]
    budget = None if options.budget == "none" else options.budget
    callback = MemfitCallback(budget, record=True, limit=options.limit)
    with tempfile.TemporaryDirectory() as folder:
        has_gpu = torch.cuda.is_available()
        settings = SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not has_gpu,
            bf16=has_gpu,
        )
        torch.manual_seed(0)
        SFTTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            args=settings,
            train_dataset=Dataset.from_dict({"text": texts}),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
            callbacks=[callback],
        ).train()
    print(callback.plan or "")
    print(f"The peak was {callback.recording.peak_bytes:,} bytes.")


if __name__ == "__main__":
    main()
