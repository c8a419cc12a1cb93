"""The daemon's side of systemd's protocols, against a stand-in for systemd."""

import ctypes
import os
import signal
import socket
import sys
from collections.abc import Iterator

import pytest
from rig import DAEMON, MIB, PATIENCE, Node, domain, eventually, release

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207

# Puts the descriptors in a row from 3 on, names its own pid, and becomes the daemon.
HAND_OVER = """
import fcntl, os, sys
given = [int(word) for word in sys.argv[1].split()]
copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100) for fd in given]
for fd in given:
    os.close(fd)
for place, fd in enumerate(copies):
    os.dup2(fd, 3 + place)
os.environ["LISTEN_PID"] = os.environ["WATCHDOG_PID"] = str(os.getpid())
os.execv(sys.argv[2], sys.argv[2:])
"""


class Supervisor:
    """Keeps listening sockets and a descriptor store, and hears notifications, as systemd does."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.held: list[tuple[str, int]] = []
        self._news = node.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._news.bind(str(node.folder / "notify"))
        node.environment["NOTIFY_SOCKET"] = str(node.folder / "notify")

    def listen(self, path: object, kind: int = socket.SOCK_STREAM) -> None:
        listener = self.node.cleanup.enter_context(socket.socket(socket.AF_UNIX, kind))
        listener.bind(str(path))
        listener.listen()
        self.held.append(("membroker.socket", listener.fileno()))

    def listen_on_both(self) -> None:
        self.listen(self.node.socket)
        self.listen(f"{self.node.socket}.fd", socket.SOCK_SEQPACKET)

    def launch(self, name_the_socket: bool = True) -> None:
        fds = [fd for _, fd in self.held]
        passing = {"LISTEN_FDS": str(len(fds)), "LISTEN_FDNAMES": ":".join(n for n, _ in self.held)}
        self.node.launch(
            [sys.executable, "-S", "-c", HAND_OVER, " ".join(map(str, fds)), DAEMON]
            + (["--socket", self.node.socket] if name_the_socket else []),
            pass_fds=fds,
            env=self.node.environment | (passing if fds else {}),
        )

    def hear(self, patience: float = PATIENCE) -> dict[str, str]:
        self._news.settimeout(patience)
        text, fds, _, _ = socket.recv_fds(self._news, 4096, 16)
        news = dict(line.split("=", 1) for line in text.decode().splitlines())
        for fd in fds:
            self.node.cleanup.callback(os.close, fd)
            # A polled descriptor of a GPU's would be dropped.
            if news.get("FDSTORE") == "1" and news.get("FDPOLL") == "0":
                self.held.append((news["FDNAME"], fd))
        if "FDSTOREREMOVE" in news:
            self.held = [entry for entry in self.held if entry[0] != news["FDNAME"]]
        return news

    def expect(self, key: str) -> dict[str, str]:
        while key not in (news := self.hear()):
            pass
        return news


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


@pytest.fixture
def supervisor(node: Node) -> Supervisor:
    return Supervisor(node)


def test_it_is_ready_once_it_answers_and_says_when_it_stops(
    node: Node, supervisor: Supervisor
) -> None:
    supervisor.launch()
    assert supervisor.hear() == {"READY": "1", "STATUS": f"Serving {node.socket}"}
    assert node.socket.is_socket()
    release(node.hold("default", "2M"))
    node.daemon.terminate()
    assert supervisor.hear() == {"STOPPING": "1"}
    assert node.daemon.wait(PATIENCE) == 0


def test_a_daemon_that_cannot_start_is_never_ready(node: Node, supervisor: Supervisor) -> None:
    node.config.write_text(domain("a", min="9G"))
    supervisor.launch()
    assert node.daemon.wait(PATIENCE) == 2
    with pytest.raises(BlockingIOError):
        supervisor.hear(0)


def test_a_reload_is_announced_with_its_outcome(node: Node, supervisor: Supervisor) -> None:
    supervisor.launch()
    supervisor.expect("READY")
    node.reload('[daemon]\nbacking = "vmm"')
    assert supervisor.hear().keys() == {"RELOADING", "MONOTONIC_USEC"}
    assert "the last reload failed: backing" in supervisor.expect("READY")["STATUS"]
    node.reload("")
    assert supervisor.expect("READY")["STATUS"] == f"Serving {node.socket}"


def test_a_client_that_came_first_is_served_and_the_sockets_outlast_the_daemon(
    node: Node, supervisor: Supervisor
) -> None:
    supervisor.listen_on_both()
    inodes = {file: file.stat().st_ino for file in node.socket.parent.iterdir()}
    for _ in range(2):
        early = node.cleanup.enter_context(socket.socket(socket.AF_UNIX))
        early.connect(str(node.socket))
        supervisor.launch(name_the_socket=False)
        early.settimeout(PATIENCE)
        assert early.recv(9)[3] == 4, "HTTP/2 opens with a frame of settings"
        release(node.hold("default", "2M"))
        node.daemon.terminate()
        assert node.daemon.wait(PATIENCE) == 0
        assert {file: file.stat().st_ino for file in inodes} == inodes


def test_it_makes_the_second_socket_if_it_is_given_only_the_first(
    node: Node, supervisor: Supervisor
) -> None:
    supervisor.listen(node.socket)
    supervisor.launch()
    supervisor.expect("READY")
    release(node.hold("default", "2M"))


def test_a_socket_that_it_would_not_answer_is_refused(node: Node, supervisor: Supervisor) -> None:
    supervisor.listen(node.folder / "other.sock")
    supervisor.launch()
    assert node.daemon.wait(PATIENCE) == 2
    assert f"systemd listens on '{node.folder}/other.sock'" in node.log()


def test_the_watchdog_starves_when_the_cores_thread_alone_is_stuck(
    node: Node, supervisor: Supervisor
) -> None:
    node.environment["WATCHDOG_USEC"] = "200000"
    supervisor.launch()
    for _ in range(3):
        supervisor.expect("WATCHDOG")

    # The core runs on the first thread, and ptrace stops no other.
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(PTRACE_SEIZE, node.daemon.pid, None, None) != 0:
        pytest.skip("this machine forbids ptrace")
    assert ptrace(PTRACE_INTERRUPT, node.daemon.pid, None, None) == 0
    os.waitpid(node.daemon.pid, 0)
    try:
        # The socket may still have a few from before.
        with pytest.raises(TimeoutError):
            for _ in range(100):
                supervisor.hear(1)
    finally:
        ptrace(PTRACE_DETACH, node.daemon.pid, None, None)
    supervisor.expect("WATCHDOG")


def test_a_descriptor_that_a_user_hands_back_enters_the_store(
    node: Node, supervisor: Supervisor
) -> None:
    node.flags += ["--backing", "vmm"]
    table, copy = node.folder / "table", node.folder / "copy"
    table.write_bytes(os.urandom(MIB))
    supervisor.launch()
    supervisor.expect("READY")
    node.cli(f"buffer put table {table} --domain default")
    supervisor.expect("FDSTORE")
    # It has the buffer open while it waits for room in the pipe.
    user = node.begin("buffer get table -")
    assert user.stdout
    assert os.read(user.stdout.fileno(), 1)

    node.kill()
    supervisor.held.clear()
    supervisor.launch()
    supervisor.expect("FDSTORE")
    user.kill()
    user.wait()
    node.kill()
    supervisor.launch()
    supervisor.expect("READY")
    node.cli(f"buffer get table {copy}")
    assert copy.read_bytes() == table.read_bytes()


def test_the_descriptor_store_keeps_a_buffer_that_nobody_has_open(
    node: Node, supervisor: Supervisor
) -> None:
    node.flags += ["--backing", "vmm"]
    table, copy = node.folder / "table", node.folder / "copy"
    table.write_bytes(os.urandom(MIB))
    supervisor.listen_on_both()
    supervisor.launch()
    supervisor.expect("READY")
    node.cli(f"buffer put table {table} --domain default")
    supervisor.expect("FDSTORE")

    for ending in (signal.SIGKILL, signal.SIGTERM):
        node.daemon.send_signal(ending)
        node.daemon.wait(PATIENCE)
        supervisor.launch()
        supervisor.expect("READY")
        node.cli(f"buffer get table {copy}")
        assert copy.read_bytes() == table.read_bytes()
        copy.unlink()

    node.cli("buffer rm table")
    supervisor.expect("FDSTOREREMOVE")
    assert [name for name, _ in supervisor.held] == ["membroker.socket"] * 2
    assert eventually(lambda: node.device()["held_bytes"] == 0)


def test_the_supervisors_sockets_may_be_deleted(node: Node, supervisor: Supervisor) -> None:
    supervisor.listen_on_both()
    supervisor.launch()
    supervisor.expect("READY")
    holder = node.hold("default", "2M")
    node.socket.with_suffix(".sock.fd").unlink()
    node.socket.unlink()
    assert eventually(lambda: f"'{node.socket}' was deleted or replaced" in node.log())
    assert node.device()["held_bytes"] == 2 * MIB

    # The next daemon is handed the sockets that have no file any more.
    node.daemon.terminate()
    assert node.daemon.wait(PATIENCE) == 0
    supervisor.launch(name_the_socket=False)
    supervisor.expect("READY")
    assert node.device()["held_bytes"] == 2 * MIB
    release(holder)
