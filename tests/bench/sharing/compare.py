#!/usr/bin/env python3
"""Six bursty PyTorch tenants on one 80 GB card, with and without `membroker run`, and its overhead.

Prints Markdown tables, and writes results.json, timeline.svg and compare.log to --out.
It needs PyTorch and transformers, and the first visible GPU to itself.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import overhead
import timeline
from processes import Broker, Child, private_daemon
from report import Results, Run, markdown, run_row, slowest
from tenants import SEEDS, SETUPS, launchers, run_together

PARTS = [*SETUPS, "step", "start-up"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def default_programs() -> Path:
    """The folder of membroker's programs, in a bundle or else in a checkout."""
    root = Path(__file__).resolve().parents[3]
    return root / "bin" if (root / "bin").is_dir() else root / "build/bin"


def parse_arguments() -> argparse.Namespace:
    programs = default_programs()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("comparison"), help="default: %(default)s")
    add("--only", nargs="*", choices=PARTS, default=PARTS, help="what to measure; default: all")
    add("--runs", type=positive, help="of each shared setup; default: 5 of peak, 1 of the others")
    add("--turns", type=positive, default=10, help="of each overhead measurement; default: 10")
    add("--alone-at-a-time", type=int, choices=[1, 2], default=1, help="2 saves time")
    add("--limit", type=positive, default=120, help="seconds before a run counts as hung")
    add("--add", type=Path, nargs="+", default=[], help="earlier results.json files to include")
    add("--bin", type=Path, default=programs, help="membroker's folder; default: %(default)s")
    return parser.parse_args()


class Comparison:
    """Saves its results after each run, so that an interruption loses only that run."""

    def __init__(self, arguments: argparse.Namespace, log: IO[str]) -> None:
        self.arguments = arguments
        self.log = log
        self.results = Results(runs=[], overhead={}, problems=[])
        for path in arguments.add:
            earlier: Results = json.loads(path.read_text())
            self.results["runs"] += earlier["runs"]
            self.results["overhead"] |= earlier["overhead"]
            self.results["problems"] += earlier["problems"]

    def save(self) -> None:
        (self.arguments.out / "results.json").write_text(json.dumps(self.results))
        # The picture is of the middle run, not the best.
        runs = sorted((r for r in self.results["runs"] if r["setup"] == "peak"), key=slowest)
        if runs:
            run = runs[len(runs) // 2]
            picture = timeline.draw(run["tracks"], run["budget_bytes"])
            (self.arguments.out / "timeline.svg").write_text(picture)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A part that fails or hangs is reported, and the others go on."""
        print(f"==== {name}", file=self.log, flush=True)
        try:
            yield
        except (TimeoutError, ChildProcessError, BrokenPipeError) as error:
            self.results["problems"].append(f"{name}: {error}; see {self.log.name}")
        self.save()

    def measure(self, name: str, children: list[Child], broker: Broker | None) -> None:
        at_a_time = self.arguments.alone_at_a_time if name == "alone" else len(SEEDS)
        setup = SETUPS[name]
        for _ in range(1 if name == "alone" else self.arguments.runs or setup.runs):
            run = Run(setup=name, at_a_time=at_a_time, tenants=[], tracks=[], budget_bytes=0)
            for first in SEEDS[::at_a_time]:
                seeds = SEEDS[first : first + at_a_time]
                began, outcomes = run_together(children, seeds, setup, self.arguments.limit)
                run["tenants"] += outcomes
            if broker:
                events = broker.activity()
                run["tracks"] = [timeline.track(events, t["pid"], began) for t in run["tenants"]]
                run["budget_bytes"] = broker.device()["budget_bytes"]
            self.results["runs"].append(run)
            print(run_row(run, None), file=sys.stderr, flush=True)
            self.save()

    def measure_setups(self, names: list[str]) -> None:
        baselines = [name for name in names if not SETUPS[name].run_flags]
        with self.part("setups"), contextlib.ExitStack() as stack:
            # Started first, so that their imports overlap with those of the first jobs.
            bare = (
                stack.enter_context(launchers(SETUPS["plain"], None, self.log)) if baselines else []
            )
            for name in (name for name in names if name not in baselines):
                with (
                    self.part(name),
                    private_daemon(self.arguments.bin, self.log) as broker,
                    launchers(SETUPS[name], broker, self.log) as children,
                ):
                    self.measure(name, children, broker)
            for name in baselines:
                self.measure(name, bare, None)

    def measure_all(self) -> None:
        chosen = self.arguments.only
        self.measure_setups([name for name in chosen if name in SETUPS])
        timings, turns = self.results["overhead"], self.arguments.turns
        if "step" in chosen:
            with self.part("step"), private_daemon(self.arguments.bin, self.log) as broker:
                timings["Training step"] = overhead.training_step(broker, self.log, turns)
        if "start-up" in chosen:
            with self.part("start-up"), private_daemon(self.arguments.bin, self.log) as broker:
                for title, program in overhead.FIRST_ALLOCATION.items():
                    timings[title] = overhead.start_up(broker, self.log, turns, program)


def interrupt(*_: object) -> None:
    """A second signal, such as `timeout` sends, must not cut the clearing up short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    arguments = parse_arguments()
    if arguments.only and not (arguments.bin / "membroker").is_file():
        sys.exit(f"{arguments.bin} has no membroker; run ./dev build, or give --bin")
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    signal.signal(signal.SIGTERM, interrupt)
    with (arguments.out / "compare.log").open("a") as log:
        comparison = Comparison(arguments, log)
        try:
            comparison.measure_all()
        except KeyboardInterrupt:
            comparison.results["problems"].append("Interrupted before the end.")
        comparison.save()
    print(markdown(comparison.results))
    return 1 if comparison.results["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
