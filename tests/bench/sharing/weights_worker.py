"""One process of weights.py. It answers each line of its input, a command, with a line of JSON."""

import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import membroker.torch

WIDTH, VOCABULARY, BATCHES = 2048, 32_000, 4


class Model(torch.nn.Module):  # type: ignore[misc]
    """A transformer of 96 MiB a layer, whose output is tied to its embedding."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        kind = {"dtype": torch.bfloat16}
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH, **kind)
        self.layers = torch.nn.Sequential(
            *(
                torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True, **kind)
                for _ in range(layers)
            )
        )
        self.output = torch.nn.Linear(WIDTH, VOCABULARY, bias=False, **kind)
        self.output.weight = self.embedding.weight
        self.eval()

    def forward(self, tokens: Any) -> Any:
        return self.output(self.layers(self.embedding(tokens)))


class Worker:
    def __init__(self, file: Path, layers: int) -> None:
        self.file, self.layers, self.loaded = file, layers, False
        with torch.device("meta"):
            self.model = Model(layers)
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()

    def ready(self) -> bool:
        return True

    def create(self) -> int:
        """Makes a private copy, and writes the file."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = Model(self.layers)
        state = self.model.state_dict()
        del state["output.weight"]
        safetensors.torch.save_file(state, self.file)
        return sum(tensor.nbytes for tensor in state.values())

    def _read(self, backend: str | None = None) -> Any:
        options = {} if backend is None else {"backend": backend}
        state = safetensors.torch.load_file(self.file, device="cuda", **options)
        self.loaded = True
        return state | {"output.weight": state["embedding.weight"]}

    def _timed(self, get: Any) -> dict[str, Any]:
        start = time.perf_counter()
        state = get()
        torch.cuda.synchronize()
        middle = time.perf_counter()
        self.model.load_state_dict(state, assign=True)
        times = {"ms": 1e3 * (middle - start), "assign_ms": 1e3 * (time.perf_counter() - middle)}
        return times | {"loaded": self.loaded, "tensors": len(state)}

    def read(self, backend: str) -> dict[str, Any]:
        return self._timed(lambda: self._read(backend))

    def share(self) -> dict[str, Any]:
        result = self._timed(lambda: membroker.torch.share("model", self._read))
        return result | {"tied": self.model.output.weight is self.model.embedding.weight}

    def serve(self) -> str:
        """A digest of the outputs for some fixed inputs."""
        digest = hashlib.sha256()
        tokens = torch.randint(VOCABULARY, (BATCHES, 2, 64), generator=torch.manual_seed(1))
        with torch.inference_mode():
            for batch in tokens.cuda():
                logits = self.model(batch)
                if not (logits.isfinite().all() and logits.std() > 0):
                    raise ArithmeticError("the outputs would compare equal whatever the weights")
                digest.update(logits.view(torch.int16).cpu().numpy().tobytes())
        return digest.hexdigest()


if __name__ == "__main__":
    worker = Worker(Path(sys.argv[1]), int(sys.argv[2]))
    for line in sys.stdin:
        command, *arguments = line.split()
        print(json.dumps(getattr(worker, command)(*arguments)), flush=True)
