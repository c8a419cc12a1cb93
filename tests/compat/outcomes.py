"""Running a program alone and under a cap, and comparing what happens."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Command = Sequence[object]

PATIENCE = 60
# What programs/use_cuda.h prints without a cap.
UNCAPPED = "cuInit: 0\ncontext: 0\nwithin the cap: granted\nbeyond the cap: granted\n"


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    errors: str = ""  # Without membroker's own lines.

    def with_cap(self) -> "Outcome":
        """The same, but for the one line that a cap must change."""
        output = self.output.replace("beyond the cap: granted", "beyond the cap: refused")
        return Outcome(self.status, output, self.errors)


def execute(command: Command, **variables: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def output_of(*command: object, **variables: object) -> str:
    result = execute(command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def without_our_lines(text: str) -> str:
    print(text)  # pytest shows it if the test fails.
    return "".join(line for line in text.splitlines(True) if not line.startswith("membroker: "))


def outcome_of(command: Command, **variables: object) -> Outcome:
    result = execute(command, **variables)
    return Outcome(result.returncode, result.stdout, without_our_lines(result.stderr))


def assert_only_the_cap_differs(alone: Outcome, capped: Outcome) -> None:
    assert alone.status == 0 and UNCAPPED in alone.output, f"it fails even alone: {alone}"
    assert capped == alone.with_cap()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
