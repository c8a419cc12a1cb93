#!/usr/bin/env python3
"""Eight PyTorch workers serve one model from a shared buffer, and some are killed and restarted.

Run it with a Python that has membroker, PyTorch and safetensors 0.8, on a GPU that nothing else
uses. It prints a table, and exits 1 if an output differs or a goal is missed.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from processes import Broker, Child, private_daemon

import membroker

MIB = 1 << 20
WORKERS, RESTARTS = 8, 3
GOAL_MS, GOAL_RATIO = 100, 20
SAFETENSORS_BACKENDS = ("mmap", "pread")


def ask(workers: list[Child], command: str) -> list[Any]:
    """Has all the workers do it at once."""
    for worker in workers:
        worker.say(command)
    return [json.loads(worker.hear(time.monotonic() + 120)) for worker in workers]


def card_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"


class Trial:
    def __init__(self, broker: Broker, command: list[str], stack: contextlib.ExitStack) -> None:
        self.command, self.stack = command, stack
        self.environment = {"MEMBROKER_SOCKET": broker.command[-1]}
        self.missed: list[str] = []

    def start(self, count: int) -> list[Child]:
        """Returns once CUDA is up in all of them."""
        workers = [Child(self.command, sys.stderr, self.environment) for _ in range(count)]
        for worker in workers:
            self.stack.push(worker)
        ask(workers, "ready")
        return workers

    def row(self, what: str, figure: object, holds: bool = True) -> None:
        print(f"| {what} | {figure}{'' if holds else ', MISSED'} |", flush=True)
        if not holds:
            self.missed.append(what)

    def run(self) -> None:
        private, *others = self.start(1 + len(SAFETENSORS_BACKENDS) + WORKERS)
        readers, workers = others[:-WORKERS], others[-WORKERS:]
        [size], [expected] = ask([private], "create"), ask([private], "serve")
        self.row("The model, MiB", size // MIB, size >= 4096 * MIB)

        # The best of every way, in a new process and in one that has done it before.
        fastest = float("inf")
        for reader, backend in zip(readers, SAFETENSORS_BACKENDS, strict=True):
            times = [ask([reader], f"read {backend}")[0]["ms"] for _ in range(3)]
            self.row(f"safetensors with `{backend}`, ms", ", ".join(f"{t:.0f}" for t in times))
            fastest = min(fastest, *times)
        for done in (private, *readers):
            done.kill()

        contexts = card_mib()
        shares = ask(workers, "share")
        weights = card_mib() - contexts
        outputs = ask(workers, "serve")
        loads = sum(share["loaded"] for share in shares)
        self.row("Tensors", shares[0]["tensors"], all(share["tied"] for share in shares))
        self.row(f"Workers that loaded, of {WORKERS}", loads, loads == 1)
        self.row(
            "Outputs like the private copy's", outputs.count(expected), set(outputs) == {expected}
        )
        self.row("The card with the contexts, MiB", contexts)
        self.row("More with the weights, MiB", weights, 0.95 < weights * MIB / size < 1.05)
        activations = card_mib() - contexts - weights
        self.row("More after serving, MiB", activations, activations * MIB < size)

        for victim in workers[:RESTARTS]:
            victim.kill()
        restarted = self.start(RESTARTS)
        shares = [ask([worker], "share")[0] for worker in restarted]
        outputs = ask(restarted + workers[RESTARTS:], "serve")
        intact = set(outputs) == {expected} and not any(share["loaded"] for share in shares)
        self.row(f"The same outputs after {RESTARTS} restarts", outputs.count(expected), intact)
        times = [share["ms"] for share in shares]
        self.row("A restarted worker's `share`, ms", spread(times), max(times) < GOAL_MS)
        ratio = fastest / max(times)
        self.row(
            "The fastest safetensors over the slowest `share`", f"{ratio:.1f}", ratio >= GOAL_RATIO
        )
        self.row("`load_state_dict` after `share`, ms", spread([s["assign_ms"] for s in shares]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backing", choices=["auto", "ipc", "vmm"], default="auto")
    parser.add_argument("--layers", type=int, default=44, help="96 MiB each; default: %(default)s")
    parser.add_argument("--run", action="store_true", help="start the workers with membroker run")
    arguments = parser.parse_args()

    programs = Path(membroker.__file__).with_name("bin")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ["--backing", arguments.backing]
        broker = stack.enter_context(private_daemon(programs, sys.stderr, flags))
        command = [
            *(broker.run(["--quiet"]) if arguments.run else []),
            sys.executable,
            str(Path(__file__).with_name("weights_worker.py")),
            f"{folder}/model.safetensors",
            str(arguments.layers),
        ]
        print(f"| With the {arguments.backing} backing | |\n|---|---|")
        trial = Trial(broker, command, stack)
        trial.run()
    if trial.missed:
        sys.exit(f"missed: {'; '.join(trial.missed)}")


if __name__ == "__main__":
    main()
