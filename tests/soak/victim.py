"""A private daemon that is there to be killed, for the soak and the GPU's restart check."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

PATIENCE = 60


def eventually(condition: Callable[[], object], seconds: float = PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Victim:
    def __init__(self, build: Path, folder: Path, options: Sequence[str]) -> None:
        self.socket = folder / "broker.sock"
        self.log = folder / "daemon.log"
        self.cli = build / "bin/membroker"
        # For its clients.
        self.environment = {k: v for k, v in os.environ.items() if k != "MEMBROKER_DOMAIN"}
        self.environment["MEMBROKER_SOCKET"] = str(self.socket)
        self._command = [str(build / "bin/membrokerd"), "--socket", str(self.socket), *options]
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.started = time.monotonic()
            self.process = subprocess.Popen(self._command, env=self.environment, stderr=log)

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait(PATIENCE)

    def connect(self) -> socket.socket | None:
        line = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            line.connect(str(self.socket))
            return line
        line.close()
        return None

    def await_socket(self) -> None:
        def listens() -> bool:
            self.check()
            if line := self.connect():
                line.close()
            return line is not None

        if not eventually(listens):
            raise RuntimeError("the daemon did not start listening")

    def check(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon exited by itself, with {self.process.returncode}")

    def ask(self, *arguments: str) -> str:
        """The output of `membroker`, which is empty if it fails."""
        command = [str(self.cli), *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout

    def device(self) -> dict[str, Any]:
        """The first device in `status --json`. Empty if there is no answer."""
        status = self.ask("status", "--json")
        return dict(json.loads(status)["devices"][0]) if status else {}

    def misgivings(self) -> list[str]:
        """The log's lines about state that a restart could not take over."""
        signs = ("set aside", "keep their old settings", "without its guarantee")
        return [line for line in self.log.read_text().splitlines() if any(s in line for s in signs)]

    def last_words(self) -> str:
        return "\n".join(self.log.read_text().splitlines()[-25:])
