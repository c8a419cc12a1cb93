"""Daemons and other processes for the tests of the Python package."""

import importlib
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

import membroker

MIB = 1 << 20
GIB = 1 << 30
PATIENCE = 60
PROGRAMS = Path(membroker.__file__).with_name("bin")

# Domains of 1 GiB: `capped` keeps no idle segments, `pooled` does, and `shelf` is a cache.
DOMAINS = """
[[domain]]
name = "capped"
max = "1GiB"
max_cached_bytes = "0"

[[domain]]
name = "pooled"
max = "1GiB"

[[domain]]
name = "shelf"
kind = "cache"
max = "1GiB"
"""

HOST = ("--backend", "host", "--host-devices", "4GiB,4GiB")


def import_torch(name: str = "torch") -> Any:
    """Skips the caller's module without the package, unless MEMBROKER_TEST_TORCH is `required`."""
    if os.environ.get("MEMBROKER_TEST_TORCH") == "required":
        return importlib.import_module(name)
    return pytest.importorskip(name, reason="set MEMBROKER_TEST_TORCH=required to install it")


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Daemon:
    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        self.socket = folder / "broker.sock"
        (folder / "config.toml").write_text(DOMAINS)
        command = ["--socket", str(self.socket), "--config", str(folder / "config.toml"), *options]
        self._command = [str(PROGRAMS / "membrokerd"), *command]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command)
        assert eventually(self._answers)

    def _answers(self) -> bool:
        assert self.process.poll() is None
        try:
            membroker.connect(socket=self.socket).close()
        except membroker.NoDaemonError:
            return False
        return True

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def device(self) -> membroker.DeviceStatus:
        return membroker.status(self.socket).devices[0]

    def held(self, domain: str = "capped") -> int:
        return int(self.device().domain(domain).held_bytes)


class Script:
    """Another Python process, started by the command `under`. The end of a `with` kills it."""

    def __init__(
        self,
        code: str,
        *arguments: object,
        under: Sequence[object] = (),
        imports: str = "membroker, sys",
    ) -> None:
        # A shell starts its background jobs with Ctrl-C ignored, which a child inherits.
        interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        program = f"{interruptible}; import {imports}\n" + textwrap.dedent(code)
        command = [*under, sys.executable, "-u", "-X", "faulthandler", "-c", program, *arguments]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )

    def __enter__(self) -> "Script":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()

    def line(self) -> str:
        assert self.process.stdout
        line = self.process.stdout.readline()
        assert line, self.process.communicate(timeout=PATIENCE)[1]
        return str(line).strip()

    def finish(self) -> str:
        """Closes its input, expects a clean exit, and returns the rest of its output."""
        out, err = self.process.communicate(timeout=PATIENCE)
        assert (self.process.returncode, err) == (0, "")
        return str(out).strip()


def run(code: str, *arguments: object, **options: Any) -> str:
    with Script(code, *arguments, **options) as script:
        return script.finish()
