"""The daemon's files are deleted or replaced while it runs."""

import contextlib
import fcntl
import os
import shutil
import signal
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from rig import CLI, DAEMON, GIB, HOST, MIB, PATIENCE, Node, domain, eventually, release

CONFIG = domain("serving") + '[[listener]]\ndomain = "serving"\n'
FILES = [
    "broker.sock",
    "broker.sock.fd",
    "broker.sock.lock",
    "broker.sock.journal",
    "failures-0.ring",
    "activity-0.ring",
    "listeners/serving/broker.sock",
    "listeners/serving/broker.sock.fd",
    "listeners/serving/broker.sock.lock",
]


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


@contextlib.contextmanager
def paused(node: Node) -> Iterator[None]:
    """Keeps the daemon from noticing anything until the block ends."""
    node.daemon.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, node.daemon.pid, os.WSTOPPED)
    try:
        yield
    finally:
        node.daemon.send_signal(signal.SIGCONT)


def await_repair(node: Node, *names: str) -> None:
    lines = [f"'{node.socket.parent / name}' was deleted or replaced" for name in names]
    assert eventually(lambda: all(line in node.log() for line in lines)), node.log()


def second_daemon(node: Node) -> tuple[int, str]:
    command = [DAEMON, "--socket", node.socket, *node.flags]
    daemon = node.spawn(command, stderr=subprocess.PIPE)
    errors = daemon.communicate(timeout=PATIENCE)[1]
    return daemon.returncode, errors


def check_service_and_ledger(node: Node, holder: subprocess.Popen[str]) -> None:
    """`holder` has 2 MiB, and one request has been refused."""
    for socket in (node.socket, node.socket.parent / "listeners/serving/broker.sock"):
        command = f"--socket {socket} hold --domain serving --size 2M --for 0s"
        assert node.spawn([CLI, *command.split()]).wait(PATIENCE) == 0
    ring = node.socket.parent / "failures-0.ring"
    assert len(node.cli(f"events --file {ring} --json").splitlines()) == 1
    code, errors = second_daemon(node)
    assert code == 1 and f"pid {node.daemon.pid}" in errors
    assert eventually(lambda: node.device()["held_bytes"] == 2 * MIB)
    node.kill()
    node.start()
    assert node.device()["held_bytes"] == 2 * MIB
    release(holder)


@pytest.mark.parametrize("replace", [False, True], ids=["deleted", "replaced"])
@pytest.mark.parametrize("name", FILES)
def test_each_file_is_made_again(node: Node, name: str, replace: bool) -> None:
    node.start(CONFIG)
    holder = node.hold("default", "2M")
    node.cli("hold --domain default --size 9G", 3)
    path = node.socket.parent / name
    with paused(node):
        path.unlink()
        if replace:
            path.write_text("notes")
    await_repair(node, name)
    if replace and path.suffix != ".lock":
        assert Path(f"{path}.old-1").read_text() == "notes"
    check_service_and_ledger(node, holder)


@pytest.mark.parametrize("moved", [False, True], ids=["deleted", "moved"])
def test_the_whole_folder_is_made_again_with_its_mode(node: Node, moved: bool) -> None:
    node.flags = [*HOST, "--config", node.config]  # The stored domains are then in that folder.
    node.start(CONFIG)
    node.socket.parent.chmod(0o750)
    node.cli("domain set kept --max 1G")
    holder = node.hold("default", "2M")
    node.cli("hold --domain default --size 9G", 3)
    with paused(node):
        if moved:
            node.socket.parent.rename(node.folder / "elsewhere")
        else:
            shutil.rmtree(node.socket.parent)
    await_repair(node, "", "broker.sock.state", *FILES)
    assert stat.S_IMODE(node.socket.parent.stat().st_mode) == 0o750
    assert stat.S_IMODE((node.socket.parent / "listeners").stat().st_mode) == 0o700
    check_service_and_ledger(node, holder)
    assert "kept" in node.domains()


def test_a_journal_that_is_emptied_is_written_again(node: Node) -> None:
    node.start(CONFIG)
    holder = node.hold("default", "2M")
    node.cli("hold --domain default --size 9G", 3)
    os.truncate(f"{node.socket}.journal", 0)
    await_repair(node, "broker.sock.journal")
    check_service_and_ledger(node, holder)


def test_a_journal_that_is_deleted_just_before_a_shutdown_reaches_the_successor(node: Node) -> None:
    node.start()
    holder = node.hold("default", "2M")
    with paused(node):
        Path(f"{node.socket}.journal").unlink()
        node.daemon.terminate()
    assert node.daemon.wait(PATIENCE) == 0
    node.start()
    assert node.device()["held_bytes"] == 2 * MIB
    release(holder)


def test_a_second_daemon_is_refused_before_the_first_has_noticed(node: Node) -> None:
    node.start()
    holder = node.hold("default", "6G")
    with paused(node):
        shutil.rmtree(node.socket.parent)
        node.socket.parent.mkdir()
        code, errors = second_daemon(node)
        assert code == 1 and f"(pid {node.daemon.pid}) already serves" in errors
        assert not list(node.socket.parent.iterdir())
    await_repair(node, "broker.sock")
    assert node.device()["held_bytes"] == 6 * GIB
    node.cli("hold --domain default --size 6G", 3)
    holder.kill()


def test_a_daemon_whose_lock_is_taken_grants_and_writes_nothing_more(node: Node) -> None:
    node.start()
    holder = node.hold("default", "6G")
    waiter = node.begin("hold --domain default --size 6G --wait 1h")
    assert eventually(lambda: node.device()["waiters"])
    with contextlib.ExitStack() as files:
        # This process plays a daemon that could not see the first, as from another PID namespace.
        with paused(node):
            shutil.rmtree(node.socket.parent)
            node.socket.parent.mkdir()
            lock = files.enter_context(Path(f"{node.socket}.lock").open("w"))
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Path(f"{node.socket}.journal").write_text("the other daemon's")
            holder.kill()
            holder.wait()
        assert node.daemon.wait(PATIENCE) == 1
        assert f"(pid {os.getpid()}) serves that socket now" in node.log()
        waiter.kill()
        assert "held" not in waiter.communicate()[0]
    assert {path.name: path.read_text() for path in node.socket.parent.iterdir()} == {
        "broker.sock.lock": "",
        "broker.sock.journal": "the other daemon's",
    }


def test_connected_clients_are_served_until_the_folder_can_be_made_again(node: Node) -> None:
    node.socket = node.folder / "session/run/broker.sock"
    node.socket.parent.mkdir(parents=True)
    node.start()
    holder = node.hold("default", "6G")
    stays = node.hold("default", "2M")
    (node.folder / "session").rename(node.folder / "away")
    assert eventually(lambda: "the daemon's files are lost" in node.log())
    holder.kill()

    # Its old files can still be reached under their new name.
    away = [CLI, "--socket", node.folder / "away/run/broker.sock"]
    later = node.spawn([*away, *"hold --domain default --size 4M".split()], stdout=subprocess.PIPE)
    assert later.stdout and later.stdout.readline().startswith("held")

    (node.folder / "session").mkdir()
    await_repair(node, "broker.sock", "broker.sock.journal")
    node.kill()
    node.start()
    assert node.device()["held_bytes"] == 6 * MIB
    release(stays)


def test_a_read_lock_on_the_lock_file_keeps_no_daemon_from_starting(node: Node) -> None:
    node.start()
    node.kill()
    with Path(f"{node.socket}.lock").open() as lock:
        fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        node.start()
        release(node.hold("default", "2M"))
        assert second_daemon(node)[0] == 1
