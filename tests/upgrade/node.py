"""One socket on which the daemons of two builds take turns, with clients of either build."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FIXTURES = HERE / "fixtures"
PATIENCE = 60
SYSTEM_PYTHON = "/usr/bin/python3"


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def ask(process: subprocess.Popen[str], line: str) -> str:
    """Gives a client a line, and returns its next one."""
    assert process.stdin and process.stdout
    print(line, file=process.stdin, flush=True)
    return str(process.stdout.readline().strip())


class Node:
    """The end of `stack` kills every process. A `build` is a build folder."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self.socket = folder / "broker.sock"
        self.log = folder / "daemon.log"

    def spawn(
        self, build: Path, *command: object, socket: Path | None = None, **options: Any
    ) -> subprocess.Popen[str]:
        environment = {k: v for k, v in os.environ.items() if k != "MEMBROKER_DOMAIN"}
        environment["MEMBROKER_SOCKET"] = str(socket or self.socket)
        environment["PYTHONPATH"] = str(build / "python")
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        # The journal stores command lines, and a fixture must not show where it was made.
        program, *arguments = map(str, command)
        name = Path(program).name if Path(program).is_relative_to(build) else program
        process = subprocess.Popen(
            [name, *arguments], executable=program, cwd=HERE, env=environment, text=True, **options
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start(self, build: Path, *flags: object) -> None:
        """Starts that build's daemon. Until the next start, `cli` is that build's too."""
        self._build = build
        with self.log.open("a") as log:
            daemon = self.spawn(build, build / "bin/membrokerd", *flags, stderr=log)
        self._daemon = daemon

        def answers() -> bool:
            assert daemon.poll() is None, self.log.read_text()
            status = self.spawn(build, build / "bin/membroker", "status", stderr=subprocess.STDOUT)
            status.communicate()
            return status.returncode == 0

        wait_until(answers)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self._daemon.send_signal(how)
        self._daemon.wait(PATIENCE)

    def cli(self, *words: object) -> str:
        process = self.spawn(self._build, self._build / "bin/membroker", *words)
        output = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0, words
        return output

    def json(self, *words: object) -> Any:
        return json.loads(self.cli(*words, "--json"))

    def holder(self, build: Path, domain: str, socket: Path | None = None) -> subprocess.Popen[str]:
        """A holder.py, whose data depends on its domain."""
        command = (SYSTEM_PYTHON, "-B", "holder.py", domain, domain)
        return self.spawn(build, *command, socket=socket)
