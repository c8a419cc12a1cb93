"""A private daemon, and processes of real, different users around it.

The tests get its fixtures through `pytest -p machine`.
"""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

MIB = 1 << 20
GIB = 1 << 30
PATIENCE = 60
HERE = Path(__file__).parent
PROGRAMS = Path(os.environ["MEMBROKER_TEST_PROGRAMS"])
Reply = dict[str, Any]


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    groups: tuple[int, ...] = ()


VISION, OPERATORS = 62001, 62002
ME = User("me", os.getuid())
ANN = User("ann", 61001, (62000, VISION))
BOB = User("bob", 61002)
OLGA = User("olga", 61003, (OPERATORS,))
NAMELESS = User("61004", 61004)
SERVICE = User("service", 61005)
PASSWD = "root:x:0:0::/:/bin/sh\n" + "".join(
    f"{user.name}:x:{user.uid}:{user.uid}::/:/bin/sh\n" for user in (ANN, BOB, OLGA, SERVICE)
)
# Bob is listed but has not got the group, so only a process's real groups can tell him from Ann.
GROUP = f"root:x:0:\nvision:x:{VISION}:bob\noperators:x:{OPERATORS}:bob\n"


def _can_be_others() -> bool:
    if os.getuid() != 0:
        return False
    tries = (["unshare", "--mount", "true"], [*as_user(ANN), "test", "-x", f"{PROGRAMS}/membroker"])
    return all(subprocess.run(command, capture_output=True).returncode == 0 for command in tries)


def as_user(user: User) -> list[str]:
    if user == ME:
        return []
    groups = f"--groups={','.join(map(str, user.groups))}" if user.groups else "--clear-groups"
    return ["setpriv", f"--reuid={user.uid}", f"--regid={user.uid}", groups]


needs_users = pytest.mark.skipif(
    not _can_be_others(), reason="needs root, a mount namespace and programs that others may run"
)


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@pytest.fixture(scope="session")
def stubs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("stubs")
    protos = HERE.parents[1] / "proto"
    files = sorted(protos.glob("membroker/v1/*.proto"))
    subprocess.run(["protoc", f"-I{protos}", f"--python_out={folder}", *files], check=True)
    return folder


def fails(reply: Reply, code: str, *parts: str) -> bool:
    return reply.get("code") == code and all(part in reply["message"] for part in parts)


class Peer:
    """A wire_actor.py. An error comes back as a reply with `code` and `message`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.client: Reply = {}

    def do(self, *command: object) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def call(self, method: str, **request: object) -> Reply:
        return self.next(self.do("start", method, request))

    def next(self, call: int) -> Reply:
        return dict(self.do("next", call))

    def attach(self, domain: str = "", **request: object) -> str:
        reply = self.call("Attach", domain=domain, **request)
        assert "code" not in reply, reply
        self.client = {"client_id": reply["client_id"]}
        return str(reply["domain"])

    def ask(self, method: str, **request: object) -> Reply:
        """A call of its latest client."""
        return self.call(method, **self.client, **request)

    def hold(self, size: int, **request: object) -> str:
        return str(self.ask("Allocate", size_bytes=size, **request)["grant"]["segments"][0]["id"])

    def refusal(self, size: int) -> str:
        return str(self.ask("Allocate", size_bytes=size)["refusal"]["message"])

    def publish(self, name: str, size: int = 2 * MIB, **options: object) -> None:
        use = self.ask("OpenShared", name=name, mode="SHARED_MODE_CREATE")["use_id"]
        segment = self.hold(size, to_share=True)
        assert "id" in self.ask(
            "SealShared", use_id=use, segment_id=segment, size_bytes=size, **options
        )

    def buffers(self) -> list[str]:
        return [buffer["name"] for buffer in self.call("ListShared").get("buffers", [])]

    def follow(self, method: str, **request: object) -> int:
        """Opens a stream, and takes the message that confirms it."""
        stream = int(self.do("start", method, request))
        assert "code" not in self.next(stream)
        return stream


class Machine:
    def __init__(self, folder: Path, stubs: Path, processes: ExitStack) -> None:
        self.folder, self._stubs, self._processes = folder, stubs, processes
        self.socket = folder / "run" / "broker.sock"
        self.config = folder / "config.toml"
        self.cli_prefix: list[str] = []  # A command that `membroker` runs under.
        self.socket.parent.mkdir()
        for each in (folder, self.socket.parent):
            each.chmod(0o755)
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("MEMBROKER_")
        } | {"STATE_DIRECTORY": str(self.socket.parent / "state")}

    def spawn(self, *command: object, **options: Any) -> "subprocess.Popen[str]":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        words = list(map(str, command))
        process = subprocess.Popen(words, text=True, env=self._environment, cwd="/", **pipes)
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        return process

    def daemon_command(self, accounts: bool, user: User = ME) -> list[object]:
        """With `accounts`, it sees this file's users and groups in place of the machine's."""
        command: list[object] = [*as_user(user), PROGRAMS / "membrokerd", "--backend", "host"]
        command += ["--socket", self.socket, "--config", self.config]
        if not accounts:
            return command
        for name, text in (("passwd", PASSWD), ("group", GROUP)):
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)
        script = 'for f in passwd group; do mount --bind "$0/$f" "/etc/$f" || exit; done; exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, self.folder, *command]

    def start(
        self, config: str = "", accounts: bool = False, user: User = ME, under: Sequence[str] = ()
    ) -> None:
        self.config.write_text(config)
        self.config.chmod(0o644)
        os.chown(self.socket.parent, user.uid, -1)
        with (self.folder / "log").open("a") as log:
            self.daemon = self.spawn(*under, *self.daemon_command(accounts, user), stderr=log)
        assert eventually(lambda: self.daemon.poll() is not None or self.cli("status")[0] == 0)
        assert self.daemon.poll() is None, self.log()

    def reload(self, config: str) -> bool:
        """Whether the daemon took it."""
        before = len(self.log())
        self.config.write_text(config)
        self.daemon.send_signal(signal.SIGHUP)
        assert eventually(lambda: "reloaded" in self.log()[before:])
        return "not reloaded" not in self.log()[before:]

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def peer(self, user: User = ME, socket: Path | None = None) -> Peer:
        actor = ["/usr/bin/python3", "-B", HERE / "wire_actor.py", self._stubs]
        return Peer(self.spawn(*actor, socket or self.socket, user.uid, *user.groups))

    def cli_command(self, user: User = ME, socket: Path | None = None) -> list[object]:
        program = [*self.cli_prefix, *as_user(user), PROGRAMS / "membroker"]
        return [*program, "--socket", socket or self.socket]

    def cli(self, *words: object, user: User = ME, socket: Path | None = None) -> tuple[int, str]:
        """The exit code, and both outputs."""
        process = self.spawn(*self.cli_command(user, socket), *words, stderr=subprocess.STDOUT)
        text = process.communicate(timeout=PATIENCE)[0]
        return process.returncode, text

    def output(self, *words: object, user: User = ME, socket: Path | None = None) -> str:
        code, text = self.cli(*words, user=user, socket=socket)
        assert code == 0, text
        return text

    def device(self) -> Reply:
        return dict(json.loads(self.output("status", "--json"))["devices"][0])

    def serves(self, user: User = ME, socket: Path | None = None, domain: str = "default") -> bool:
        """Whether a new client gets memory, maps it and frees it."""
        hold = ["hold", "--domain", domain, "--size", "2MiB", "--for", "0s"]
        return self.output(*hold, user=user, socket=socket).startswith("held")


@pytest.fixture
def machine(stubs: Path) -> Iterator[Machine]:
    # pytest's own folders have names too long for a socket, and are closed to other users.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        yield Machine(Path(folder), stubs, processes)
