"""Hugging Face architectures with random weights, at sizes that one CPU core steps in a second."""

import types
from dataclasses import dataclass

import torch
import transformers

transformers.logging.set_verbosity_error()


@dataclass
class Workload:
    model: torch.nn.Module
    batch: dict
    blocks: list
    """What a person would checkpoint by hand."""

    def __post_init__(self):
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), lr=1e-6)
        self.device = next(self.model.parameters()).device

    def loss(self):
        return self.model(**self.batch).loss

    def step(self, loss=None):
        (loss or self.loss)().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def _text(scale):
    tokens = torch.randint(2000, (8 * scale, 256))
    return {"input_ids": tokens, "labels": tokens}


def _pictures(scale):
    count = 16 * scale
    return {"pixel_values": torch.randn(count, 3, 160, 160), "labels": torch.randint(2, (count,))}


_ENCODER = {"hidden_size": 160, "intermediate_size": 640, "num_attention_heads": 5}


def _llama(scale, layers=10):
    config = transformers.LlamaConfig(
        vocab_size=2000, num_hidden_layers=layers, use_cache=False, **_ENCODER
    )
    model = transformers.LlamaForCausalLM(config)
    return model, _text(scale), "LlamaDecoderLayer"


def _bert(scale):
    config = transformers.BertConfig(vocab_size=2000, num_hidden_layers=6, **_ENCODER)
    return transformers.BertForMaskedLM(config), _text(scale), "BertLayer"


def _vit(scale):
    config = transformers.ViTConfig(image_size=160, patch_size=10, num_hidden_layers=6, **_ENCODER)
    return transformers.ViTForImageClassification(config), _pictures(scale), "ViTLayer"


def _resnet(scale):
    config = transformers.ResNetConfig(embedding_size=24, hidden_sizes=[96, 192, 384, 768])
    model = transformers.ResNetForImageClassification(config)
    return model, _pictures(scale), "ResNetBottleNeckLayer"


MAKERS = {"llama": _llama, "bert": _bert, "vit": _vit, "resnet": _resnet}


def workload(name, *layers):
    """On a GPU, if there is one, with a batch that keeps it busy."""
    torch.manual_seed(0)
    device, scale = ("cuda", 32) if torch.cuda.is_available() else ("cpu", 1)
    model, batch, block = MAKERS[name](scale, *layers)
    blocks = [module for module in model.modules() if type(module).__name__ == block]
    return Workload(model.to(device), {k: v.to(device) for k, v in batch.items()}, blocks)


class _Tiny(torch.nn.Sequential):
    def forward(self, x):
        return types.SimpleNamespace(loss=super().forward(x).square().mean())


def tiny():
    """So small that a step is all overhead."""
    layers = (layer for _ in range(4) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU()))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Workload(_Tiny(*layers).to(device), {"x": torch.randn(8, 16, device=device)}, [])
