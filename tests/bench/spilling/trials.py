"""The measurements with model servers. Each adds its samples to a list as they come."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from processes import Broker, Child

HERE = Path(__file__).resolve().parent
IMPORT_SECONDS, ANSWER_SECONDS = 120, 45
# A process reports a move to the daemon after it has ended.
REPORT_SECONDS = 0.3

Sample = dict[str, float]


class Server(Child):
    """A model_server.py that does its imports at once, and touches the GPU only at `load`."""

    def __init__(self, run: Sequence[str], arguments: Sequence[str], log: IO[str]) -> None:
        super().__init__([*run, sys.executable, str(HERE / "on_cue.py"), *arguments], log)
        self.pid = 0
        self._first: float | None = None

    def wait_for_imports(self) -> None:
        self.pid = self.pid or int(self.hear(time.monotonic() + IMPORT_SECONDS))

    def load(self) -> None:
        self.wait_for_imports()
        self.say("load")
        while self.hear(time.monotonic() + ANSWER_SECONDS) != "ready":
            pass

    def ask(self) -> Sample:
        """Always the same question, which must always get the same answer."""
        self.say("1")
        answer: Sample = json.loads(self.hear(time.monotonic() + ANSWER_SECONDS))
        result = answer.pop("result")
        if self._first is None:
            self._first = result
        if result != self._first:
            raise ArithmeticError(f"pid {self.pid} answered {result}, and at first {self._first}")
        return answer


def add(samples: list[Sample], sample: Sample) -> None:
    samples.append(sample)
    print(*(f"{key}={value:.4g}" for key, value in sample.items()), file=sys.stderr, flush=True)


def driver_timing(*arguments: str) -> Sample:
    command = [sys.executable, str(HERE / "driver_timings.py"), *arguments]
    return dict(json.loads(subprocess.check_output(command, timeout=ANSWER_SECONDS)))


def duration_seconds(move: dict[str, Any]) -> float:
    clocks = ("monotonic_ns", "wall_ns")
    keys = [key for key in move if key.endswith("_ns") and key not in clocks]
    return float(move["duration_ns" if "duration_ns" in keys else keys[0]]) / 1e9


def moves(events: Sequence[Any], kind: str, pid: int, since_ns: int) -> Sample:
    """The total of one process's spills or restores."""
    found = [
        event
        for event in events
        if event["kind"] == kind and event.get("pid") == pid and event["monotonic_ns"] >= since_ns
    ]
    return {
        f"{kind}_bytes": sum(event["bytes"] for event in found),
        f"{kind}_seconds": sum(map(duration_seconds, found)),
    }


def in_turn(servers: Sequence[Server], broker: Broker, rounds: int, samples: list[Sample]) -> None:
    """The samples of round 0 are the first server's answers while it has the GPU to itself."""
    for server in servers:
        server.load()
        server.ask()
        if server is servers[0]:
            for _ in range(7):
                add(samples, {"round": 0, **server.ask()})
    for number in range(1, rounds + 1):
        began = time.monotonic_ns()
        answers = [server.ask() for server in servers]
        time.sleep(REPORT_SECONDS)
        events = broker.activity()
        for server, answer in zip(servers, answers, strict=True):
            restored = moves(events, "restore", server.pid, began)
            spilled = moves(events, "spill", server.pid, began)
            add(samples, {"round": number, "seconds": answer["seconds"], **restored, **spilled})


def suspensions(server: Server, broker: Broker, samples: list[Sample]) -> None:
    """The first is into fresh host memory. In the others the weights have not changed."""
    server.load()
    server.ask()
    for _ in range(4):
        began = time.monotonic_ns()
        for verb in ("suspend", "resume"):
            command = [*broker.command, verb, str(server.pid)]
            subprocess.run(command, check=True, stdout=sys.stderr, timeout=ANSWER_SECONDS)
        commands_seconds = (time.monotonic_ns() - began) / 1e9
        answer = server.ask()
        time.sleep(REPORT_SECONDS)
        spilled = moves(broker.activity(), "spill", server.pid, began)
        if not spilled["spill_bytes"]:
            raise LookupError("the activity ring has no spill after `suspend`")
        add(samples, {**spilled, "commands_seconds": commands_seconds, **answer})


def offloads(server: Server, count: int, samples: list[Sample]) -> None:
    server.load()
    for _ in range(count):
        add(samples, server.ask())


def checkpoints(server: Server, count: int, samples: list[Sample]) -> None:
    server.load()
    server.ask()
    for _ in range(count):
        timing = driver_timing("checkpoint", str(server.pid))
        add(samples, {**timing, "seconds": server.ask()["seconds"]})
