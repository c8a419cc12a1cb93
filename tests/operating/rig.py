"""A private daemon on the host backend, as an operator handles it."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

MIB = 1 << 20
GIB = 1 << 30
PATIENCE = 60
BUILD = Path(os.environ.get("MEMBROKER_BUILD_DIR", Path(__file__).parents[2] / "build"))
DAEMON = BUILD / "bin/membrokerd"
CLI = BUILD / "bin/membroker"
HOST = ("--backend", "host", "--host-devices", "8GiB")


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def slow_to_open(path: Path) -> Iterator[Callable[[], bool]]:
    """Blocks whoever opens the file, as a dead NFS server would. Yields whether somebody waits."""
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with path.open("a") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
    finally:
        signal.signal(signal.SIGIO, previous)


class Node:
    """A folder for a daemon. The end of a `with` kills what was started, and removes it."""

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        # pytest's own folders have names too long for a socket.
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.socket = self.folder / "run/broker.sock"
        self.socket.parent.mkdir()
        self.config = self.folder / "membroker.toml"
        self.config.touch()
        self.state = self.folder / "state/broker.sock.state"
        self.flags: list[object] = [*HOST, "--config", self.config]
        self.flags += ["--state-dir", self.state.parent]
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        # Whatever goes wrong, nothing falls back to the system's socket.
        self.environment["MEMBROKER_SOCKET"] = str(self.folder / "unused.sock")
        self.environment |= {k: v for k, v in os.environ.items() if k.endswith("SAN_OPTIONS")}
        self._log = self.folder / "log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup.close()

    def spawn(self, command: Sequence[object], **options: Any) -> subprocess.Popen[str]:
        options.setdefault("env", self.environment)
        process = subprocess.Popen(list(map(str, command)), text=True, **options)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def launch(self, program: Sequence[object] = (), **options: Any) -> None:
        command = [*(program or [DAEMON, "--socket", self.socket]), *self.flags]
        with self._log.open("w") as log:
            self.daemon = self.spawn(command, stderr=log, **options)

    def start(self, config: str | None = None) -> None:
        if config is not None:
            self.config.write_text(config)
        self.launch()
        assert eventually(lambda: ") serves " in self.log() or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.log()

    def fail_to_start(self, code: int) -> str:
        """Returns the log of a daemon that must exit with `code`."""
        self.launch()
        assert self.daemon.wait(PATIENCE) == code, self.log()
        return self.log()

    def kill(self) -> None:
        self.daemon.kill()
        self.daemon.wait()

    def reboot(self, config: str | None = None) -> None:
        """Starts again with nothing left beside the socket."""
        self.kill()
        for file in self.socket.parent.iterdir():
            if not file.is_dir():
                file.unlink()
        self.start(config)

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8")

    def reloads(self) -> list[str]:
        return [line for line in self.log().splitlines() if "reloaded" in line]

    def reload(self, config: str) -> str:
        """Returns the log's line about the outcome."""
        earlier = len(self.reloads())
        self.config.write_text(config)
        self.daemon.send_signal(signal.SIGHUP)
        assert eventually(lambda: len(self.reloads()) > earlier), self.log()
        return self.reloads()[-1]

    def begin(self, arguments: str) -> subprocess.Popen[str]:
        command = [CLI, "--socket", self.socket, *arguments.split()]
        return self.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def cli(self, arguments: str, code: int = 0) -> str:
        """Runs `membroker`, and returns its output, or its errors if it is to fail."""
        process = self.begin(arguments)
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == code, (out, err, self.log())
        return err if code else out

    def hold(self, domain: str, size: str) -> subprocess.Popen[str]:
        process = self.begin(f"hold --domain {domain} --size {size}")
        assert process.stdout
        assert process.stdout.readline().startswith("held"), process.communicate()
        return process

    def domains(self) -> dict[str, Any]:
        listed = json.loads(self.cli("domain list --json"))["domains"]
        return {domain["name"]: domain for domain in listed}

    def device(self) -> Any:
        return json.loads(self.cli("status --json"))["devices"][0]


def release(holder: subprocess.Popen[str]) -> None:
    """Ends a `membroker hold`, which first verifies its pattern."""
    holder.terminate()
    assert holder.wait(PATIENCE) == 0, holder.communicate()


def domain(name: str, **settings: object) -> str:
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"name": name, **settings}.items()]
    return "\n".join(["[[domain]]", *lines, ""])
