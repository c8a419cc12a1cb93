"""Sharing real Hugging Face architectures. The GPU checks run this file too."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from support import import_torch

import membroker
from membroker import Client

torch = import_torch()
transformers = import_torch("transformers")
models: Any = importlib.import_module("torch_hugging_face")


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    made = tmp_path_factory.mktemp("checkpoints")
    for name in models.ARCHITECTURES:
        models.save(name, made)
    return made


def test_every_architecture_equals_a_private_copy_in_two_processes(
    client: Client, device: str, folder: Path
) -> None:
    faultless: dict[str, list[str]] = {name: [] for name in models.ARCHITECTURES}
    found = {
        name: models.faults(
            name, models.shared(name, folder), models.private(name, folder, device), device
        )
        for name in models.ARCHITECTURES
    }
    assert found == faultless

    command = [sys.executable, models.__file__, str(folder), device]
    worker = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert worker.returncode == 0, worker.stderr[-3000:]
    assert json.loads(worker.stdout.splitlines()[-1]) == faultless
    assert len(client.list_shared()) == len(faultless)


def test_other_options_or_a_rewritten_checkpoint_get_a_buffer_of_their_own(
    client: Client, device: str, tmp_path: Path
) -> None:
    def share(**options: Any) -> Any:
        return membroker.torch.share_pretrained(
            transformers.AutoModel, tmp_path / "bert", add_pooling_layer=False, **options
        )

    models.save("bert", tmp_path)
    first = share()
    assert first.pooler is None
    assert share(local_files_only=True).dtype == torch.float32 and len(client.list_shared()) == 1
    assert share(dtype="float16").dtype == torch.float16
    times = {file: file.stat().st_mtime_ns for file in (tmp_path / "bert").iterdir()}
    models.save("bert", tmp_path, seed=1)
    for file, time in times.items():
        os.utime(file, ns=(time, time))
    words = "embeddings.word_embeddings.weight"
    assert not torch.equal(share().get_parameter(words), first.get_parameter(words))
    assert len(client.list_shared()) == 3


def test_a_model_that_rescales_its_weights_in_its_first_pass_works(
    client: Client, device: str, tmp_path: Path
) -> None:
    config = transformers.RwkvConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=2, rescale_every=1
    )
    original = transformers.RwkvForCausalLM(config).eval()
    original.save_pretrained(tmp_path)
    given = models.inputs("rwkv", device)
    expected = original.to(device).requires_grad_(False)(given).logits
    for _ in range(2):
        model = membroker.torch.share_pretrained(transformers.AutoModelForCausalLM, tmp_path)
        assert torch.equal(model(given).logits, expected)


def test_a_model_takes_the_dtype_of_what_was_loaded(device: str, folder: Path) -> None:
    original = models.private("llama", folder, device)
    model = membroker.torch.share_model("llama", lambda: models.build("llama"), lambda: original)
    assert models.faults("llama", model, original, device) == []


def test_another_configuration_is_refused_although_its_tensors_fit(
    client: Client, folder: Path
) -> None:
    with pytest.raises(membroker.InvalidArgumentError, match='implementation "sdpa", not "eager"'):
        membroker.torch.share_model(
            "qwen2", lambda: models.build("qwen2"), lambda: models.private("qwen2", folder, "cpu")
        )
    assert client.list_shared() == []


@pytest.mark.parametrize("as_dict", [False, True], ids=["module", "dict"])
@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("llama", "rotary_emb.inv_freq"),
        ("qwen2", "rotary_emb.inv_freq"),
        ("bert", r"embeddings.\w+_ids"),
        ("gpt2", None),
        ("resnet", None),
    ],
)
def test_a_shared_state_dict_gives_equal_outputs_or_names_what_it_lacks(
    device: str, name: str, missing: str | None, as_dict: bool
) -> None:
    original = models.build(name).eval().requires_grad_(False).to(device)
    state = membroker.torch.share(name, original.state_dict if as_dict else lambda: original)
    with torch.device("meta"):
        model = models.build(name)
    model.load_state_dict(state, assign=True)
    model.eval().requires_grad_(False)
    given = models.inputs(name, device)
    if missing is not None:
        with pytest.raises(membroker.StateError, match=f"{missing}' .* no data.*share_model"):
            model(given)
        # A program may also make the missing buffers itself.
        for key, buffer in list(model.named_buffers()):
            if buffer.is_meta and "original" not in key:
                module, _, attribute = key.rpartition(".")
                setattr(model.get_submodule(module), attribute, original.get_buffer(key))
    assert torch.equal(model(given).logits, original(given).logits)
