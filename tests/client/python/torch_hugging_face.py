"""Tiny models of real Hugging Face architectures, and comparing shared ones with private copies.

As a program, it is a worker that opens the checkpoints in a folder and never reads their weights.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import membroker.torch
from membroker._torch.tensor_store import is_shared


class Architecture(NamedTuple):
    model_class: Any
    config: Any
    options: dict[str, Any]  # Of `from_pretrained`.


_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

ARCHITECTURES = {
    # The checkpoint is float32, so the weights are converted while the rotary tables are not.
    "llama": Architecture(
        transformers.AutoModelForCausalLM,
        transformers.LlamaConfig(**_SIZES, **_TOKENS, num_key_value_heads=1),
        {"dtype": torch.bfloat16},
    ),
    "qwen2": Architecture(
        transformers.AutoModelForCausalLM,
        transformers.Qwen2Config(
            **_SIZES, **_TOKENS, num_key_value_heads=1, tie_word_embeddings=True
        ),
        {"attn_implementation": "eager"},
    ),
    "bert": Architecture(transformers.BertForMaskedLM, transformers.BertConfig(**_SIZES), {}),
    "gpt2": Architecture(
        transformers.AutoModelForCausalLM,
        transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, **_TOKENS),
        {"layer_norm_epsilon": 0.1},
    ),
    "resnet": Architecture(
        transformers.AutoModelForImageClassification,
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        {},
    ),
}
NEW_TOKENS = 5


def build(name: str) -> Any:
    model_class, config, _ = ARCHITECTURES[name]
    return getattr(model_class, "from_config", model_class)(copy.deepcopy(config))


def save(name: str, folder: Path, seed: int = 0) -> None:
    """Writes a checkpoint whose statistics and generation configuration are not the defaults."""
    torch.manual_seed(seed)
    model = build(name)
    model.train()(inputs(name, "cpu"))
    if model.can_generate():
        model.generation_config.update(
            max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, repetition_penalty=3.0
        )
    model.save_pretrained(folder / name)


def private(name: str, folder: Path, device: str) -> Any:
    model_class, _, options = ARCHITECTURES[name]
    model = model_class.from_pretrained(folder / name, **options)
    # A mapped file's tensors may be unaligned, and then other kernels round differently.
    return copy.deepcopy(model).to(device).requires_grad_(False)


def shared(name: str, folder: Path) -> Any:
    model_class, _, options = ARCHITECTURES[name]
    return membroker.torch.share_pretrained(model_class, folder / name, **options)


def inputs(name: str, device: str) -> Any:
    random = torch.Generator().manual_seed(1)
    if name == "resnet":
        return torch.randn(2, 3, 16, 16, generator=random).to(device)
    return torch.randint(3, 64, (2, 8), generator=random).to(device)


def faults(name: str, model: Any, original: Any, device: str) -> list[str]:
    """The ways in which the shared `model` falls short of the `original`."""
    given = inputs(name, device)
    logits, expected = model(given).logits, original(given).logits
    checks = {
        "telling logits": bool(expected.isfinite().all() and expected.float().std() > 0),
        "equal logits": logits.dtype == expected.dtype and torch.equal(logits, expected),
        "class": type(model) is type(original),
        "dtype": model.config.dtype == original.config.dtype,
        "ties": list(dict(model.named_parameters())) == list(dict(original.named_parameters())),
        "shared parameters": all(map(is_shared, model.parameters())),
        "private buffers": not any(t.is_meta or is_shared(t) for t in model.buffers()),
        "eval mode": not any(module.training for module in model.modules()),
        "no gradients": not logits.requires_grad,
    }
    if original.can_generate():
        tokens = model.generate(given)
        checks["generation configuration"] = tokens.shape[1] == given.shape[1] + NEW_TOKENS
        checks["equal tokens"] = torch.equal(tokens, original.generate(given))
    return [check for check, holds in checks.items() if not holds]


def main(folder: Path, device: str) -> None:
    found = {}
    for name, architecture in ARCHITECTURES.items():
        refuse = AssertionError("the weights were read again")
        with mock.patch.object(architecture.model_class, "from_pretrained", side_effect=refuse):
            model = shared(name, folder)
        found[name] = faults(name, model, private(name, folder, device), device)
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
