"""Runs a program, the arguments after `--`, for one check of spill_checks.sh, and judges it.

A program prints lines that start with `result`, the first of them before it uses the GPU.
"""

import argparse
import difflib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from job import GIB, MIB, eventually, expect, membroker, saw

PAUSE_SECONDS, LEAST_SPILLS = 0.05, 10
# A restore may take all of a pause. After this many without a result, one is ten times as long.
PATIENCE = 20


class Program:
    """A process whose output is collected as it comes."""

    def __init__(self, command: list[str], **env: str) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
        )
        self.job = ""
        self.results: list[str] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith("job "):
                self.job = line.split()[1]
            elif line.startswith("result"):
                self.results.append(line)
            else:
                print(line, end="")

    def running(self) -> bool:
        return self.process.poll() is None

    def wait_for_results(self, count: int) -> None:
        while len(self.results) < count and self._reader.is_alive():
            time.sleep(0.01)
        expect(len(self.results) >= count, f"{self.process.args!r} ended early")

    def go_on(self) -> None:
        assert self.process.stdin
        print(file=self.process.stdin, flush=True)

    def finish(self, title: str) -> list[str]:
        assert self.process.stdin
        self.process.stdin.close()
        code = self.process.wait()
        self._reader.join(5)
        expect(code == 0, f"{title} exited with {code} after {len(self.results)} results")
        return self.results


def as_job(options: argparse.Namespace, *command: str) -> list[str]:
    cap = ["--max", options.max] if options.max else []
    tell_name = ["sh", "-c", 'echo "job $MEMBROKER_DOMAIN"; exec "$@"', "sh"]
    return ["membroker", "run", *cap, "--", *tell_name, *command]


def clients(job: str) -> list[Any]:
    device = json.loads(membroker("status", "--json"))["devices"][0]
    return [client for client in device["clients"] if client["domain"] == job]


def spills(job: str) -> list[int]:
    lines = membroker("events", "--ring", "activity", "--domain", job, "--json").splitlines()
    return [e["bytes"] for e in map(json.loads, lines) if e["kind"] == "spill" and e["bytes"]]


def ask(verb: str, job: str) -> bool:
    done = subprocess.run(["membroker", verb, job], capture_output=True, text=True, timeout=30)
    if done.returncode:
        print(f"membroker {verb}: {done.stderr.strip()}")
    return done.returncode == 0


def force_spills(program: Program, staying: int) -> bool:
    """Until the program ends. Returns whether a process kept `staying` bytes while others left."""
    stayed, progress, stalled, cycles, refused = not staying, 0, 0, 0, 0
    while program.running():
        if not ask("suspend", program.job):
            refused += 1
        elif not stayed:
            stayed = any(
                client["spilled_bytes"] > 0 and client["unmovable_bytes"] >= staying
                for client in clients(program.job)
            )
        ask("resume", program.job)
        stalled = stalled + 1 if len(program.results) == progress else 0
        progress = len(program.results)
        cycles += 1
        if cycles % 50 == 0:
            print(f"{progress} results after {cycles} suspensions")
        time.sleep(PAUSE_SECONDS * (10 if stalled and stalled % PATIENCE == 0 else 1))
    saw(f"{refused} of {cycles} suspensions refused")
    return stayed


def spill(options: argparse.Namespace, command: list[str]) -> None:
    # JAX would take three quarters of the card from the other checks.
    alone = Program(command, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    spilled = Program(as_job(options, *command))
    try:
        spilled.wait_for_results(1)
        stayed = force_spills(spilled, options.stays_gib * GIB)
        sizes = spills(spilled.job)
        saw(f"{len(sizes)} spills of up to {max(sizes, default=0) // MIB} MiB")
        found, expected = spilled.finish("the job"), alone.finish("the program alone")
    finally:
        alone.process.terminate()
        spilled.process.terminate()
    difference = list(difflib.unified_diff(expected, found, "alone", "spilled", n=0))
    print("".join(difference[:200] or [*expected[:60], "...\n", expected[-1]]), end="")
    expect(not difference, "the results differ")
    expect(len(sizes) >= LEAST_SPILLS, f"only {len(sizes)} spills")
    expect(stayed, "the shared memory was never seen to stay while the rest moved")
    saw(f"{len(found)} identical results")


def count(command: list[str]) -> tuple[list[int], str]:
    """gate_counter.cu's totals over all processes, and what it names as missed."""
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    print(done.stderr, end="")
    expect(done.returncode == 0, f"it exited with {done.returncode}")
    pattern = r"gate totals: (\d+) calls, (\d+) outside; (\d+) operations, (\d+) outside"
    reports = re.findall(pattern, done.stderr)
    expect(reports, "the counter printed no totals")
    expect(len(reports) == done.stderr.count("gate counter started"), "a process gave no totals")
    totals = [sum(map(int, column)) for column in zip(*reports, strict=True)]
    expect(totals[0] and totals[2], f"CUPTI saw {totals[0]} calls and {totals[2]} operations")
    return totals, "; ".join(re.findall(r"gate missed: (.*)", done.stderr))


def counted(options: argparse.Namespace, command: list[str]) -> list[str]:
    return ["env", f"CUDA_INJECTION64_PATH={options.counter}", *command]


def gate(options: argparse.Namespace, command: list[str]) -> None:
    (calls, _, operations, _), missed = count(as_job(options, *counted(options, command)))
    expect(not missed, f"outside the gate: {missed}")
    saw(f"{calls} calls and {operations} operations on the device, all inside the gate")


def control(options: argparse.Namespace, command: list[str]) -> None:
    """Without `run` there is no gate, so a counter that works reports everything."""
    totals, missed = count(counted(options, command))
    expect(missed and totals[::2] == totals[1::2], f"the totals are {totals}")
    saw(f"without `run`, all {totals[0]} calls and {totals[2]} operations are reported")


def notebook(options: argparse.Namespace, command: list[str]) -> None:
    def away() -> int:
        return sum(client["spilled_bytes"] for client in clients(idle.job))

    idle = Program(as_job(options, *command, "hold", "50"))
    idle.wait_for_results(2)
    colleague = Program(as_job(options, *command, "hold", "45"))
    colleague.wait_for_results(1)
    began = time.monotonic()
    colleague.wait_for_results(2)
    seconds = time.monotonic() - began
    expect(eventually(lambda: away() > 0, 2), "both fitted, and nothing was spilled")
    saw(f"the colleague had 45 GiB after {seconds:.1f} s, with {away() / GIB:.1f} GiB spilled")
    for title, program in (("the colleague", colleague), ("the notebook", idle)):
        _, before, after = program.finish(title)
        expect(before == after, f"{title}'s digest went from {before.strip()} to {after.strip()}")
    saw("both digests are unchanged")


def captures(options: argparse.Namespace, command: list[str]) -> None:
    """Two programs fit together until both are in the middle of a capture."""
    programs = [Program(as_job(options, *command, "capture")) for _ in range(2)]
    for program in programs:
        program.wait_for_results(2)
    for program in programs:
        program.go_on()
    for program in programs:
        expect(program.finish("a program")[-1].split()[1] == "True", "a graph's results are wrong")
    saw("both captured and replayed their graphs")


def full(options: argparse.Namespace, command: list[str]) -> None:
    """A program outside the broker fills the device before each step of full_device.cu."""

    def away() -> int:
        return sum(client["spilled_bytes"] for idle in idlers for client in clients(idle.job))

    def fill() -> int:
        """Returns how much is spilled. A spill for a job's start may free more after a fill."""
        before, fills = away(), len(filler.results)
        filler.go_on()
        filler.wait_for_results(fills + 1)
        return fill() if eventually(lambda: away() != before, 0.5) else before

    def take(step: str) -> None:
        job = Program(as_job(options, steps, step))
        job.wait_for_results(2)
        before = fill()
        job.go_on()
        code = job.process.wait()
        spilled = eventually(lambda: away() > before, 2)
        saw(f"{step} {(away() - before) // MIB} MiB" if code == 0 else f"{step} FAILED")
        if code != 0 or not spilled:
            problems.append(f"{step} exited with {code}" if code else f"{step} needed no room")

    steps, *holder = command
    problems: list[str] = []
    # Two, so that either can come back however much of the device the filler keeps.
    idlers = [Program(as_job(options, *holder, "hold", "25")) for _ in range(2)]
    for idle in idlers:
        idle.wait_for_results(2)
    filler = Program([steps, "fill"])
    filler.wait_for_results(2)
    for step in ("launch", "attributes", "stack", "limit", "graph", "absurd"):
        take(step)
    filler.finish("the filler")
    for idle in idlers:
        _, first, last = idle.finish("an idle job")
        expect(first == last, "an idle job's digest has changed")
    expect(not problems, "; ".join(problems))


def ipc(options: argparse.Namespace, command: list[str]) -> None:
    maker = Program(as_job(options, *command))
    maker.wait_for_results(2)
    _, pid, handle = maker.results[1].split()
    expect(bytes.fromhex(handle).startswith(b"membroker"), "the handle is the driver's own")
    can_unshare = subprocess.run("unshare -n true", shell=True).returncode == 0
    elsewhere = ["unshare", "-n"] if can_unshare else []
    os.kill(int(pid), signal.SIGSTOP)
    try:
        Program(as_job(options, *elsewhere, *command, handle)).finish("the importer")
    finally:
        os.kill(int(pid), signal.SIGCONT)
    maker.finish("the exporter")
    namespace = "another" if can_unshare else "the same"
    saw(f"opened from {namespace} network namespace while the exporter was stopped")


def main() -> None:
    checks = {
        check.__name__: check for check in (spill, gate, control, notebook, captures, full, ipc)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--counter", help="the library built from gate_counter.cu")
    parser.add_argument("--max", help="the job's cap")
    parser.add_argument("--stays-gib", type=int, default=0, help="what the program shares")
    split = sys.argv.index("--")
    options = parser.parse_args(sys.argv[1:split])
    checks[options.check](options, sys.argv[split + 1 :])


if __name__ == "__main__":
    main()
