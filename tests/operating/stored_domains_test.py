"""Domains that are made or changed at run time outlast the daemon."""

import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

import pytest
from rig import (
    CLI,
    DAEMON,
    GIB,
    HOST,
    MIB,
    PATIENCE,
    Node,
    domain,
    eventually,
    release,
    slow_to_open,
)


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


def settings(node: Node) -> dict[str, Any]:
    return {name: {**d, "id": None} for name, d in node.domains().items()}


def test_set_rm_freeze_and_thaw_survive_a_reboot(node: Node) -> None:
    node.start(domain("serving", max="4G") + domain("old"))
    node.cli(
        "domain set vision/train --min 1G --max 50% --priority -2 --kind cache --devices 0 --pool "
        "direct --max-cached-bytes 6M --max-cached-buffers 7 --max-size-buckets 8 --reclaim-at 1G"
    )
    for change in ["set serving --max 2G", "rm old", "set gone", "rm gone", "freeze vision"]:
        node.cli(f"domain {change}")
    node.cli("domain freeze serving")
    node.cli("domain thaw serving")
    node.cli("domain set vision --groups 3000 --as-default")
    before = settings(node)

    node.reboot()
    assert settings(node) == before
    assert list(before) == ["default", "serving", "vision", "vision/train"]
    assert (before["serving"]["max_bytes"], before["vision"]["frozen"]) == (2 * GIB, True)
    assert "override the configuration of old, serving" in node.log()


def test_a_kill_at_any_instant_loses_no_answered_change(node: Node) -> None:
    answered: list[str] = []
    numbers = itertools.count()

    def change_until_it_dies() -> None:
        while True:
            name = f"d{next(numbers)}"
            command = [str(CLI), "--socket", str(node.socket), "domain", "set", name, "--max", "2M"]
            if subprocess.run(command, capture_output=True, env=node.environment).returncode != 0:
                return
            answered.append(name)

    def kill_soon_after_a_change(delay: float) -> None:
        earlier = len(answered)
        writers = [threading.Thread(target=change_until_it_dies) for _ in range(3)]
        for writer in writers:
            writer.start()
        eventually(lambda: len(answered) > earlier)
        time.sleep(delay)
        node.kill()
        for writer in writers:
            writer.join()

    node.start()
    for turn in range(6):
        kill_soon_after_a_change(turn * 0.003)
        node.reboot()
        domains = node.domains()
        assert [name for name in answered if domains[name]["max_bytes"] != 2 * MIB] == []
        assert "error" not in node.log()
    assert len(answered) >= 6


def test_half_a_draft_is_ignored_and_replaced(node: Node) -> None:
    node.start()
    node.cli("domain set a")
    node.state.with_suffix(".state.new").write_bytes(node.state.read_bytes()[:20])
    node.reboot()
    node.cli("domain set b")
    node.reboot()
    assert list(node.domains()) == ["a", "b", "default"]


def test_a_slow_disk_delays_the_answer_and_nobody_else(node: Node) -> None:
    node.start()
    node.state.parent.mkdir()
    with slow_to_open(node.state.with_suffix(".state.lock")) as is_waited_for:
        change = node.begin("domain set a")
        assert eventually(is_waited_for)
        release(node.hold("default", "2M"))
        assert (change.poll(), node.state.exists()) == (None, False)
    assert change.wait(PATIENCE) == 0
    assert "domain a" in node.state.read_text()


def test_a_change_that_cannot_be_stored_says_so_and_is_stored_later(node: Node) -> None:
    node.state.parent.touch()
    node.start()
    error = node.cli("domain set a --max 1G", code=1)
    assert "in force, but would be lost in a restart" in error
    assert str(node.state.parent) in error
    assert node.domains()["a"]["max_bytes"] == GIB

    node.state.parent.unlink()
    node.reload("")
    node.reboot()
    assert node.domains()["a"]["max_bytes"] == GIB


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1073741824", "2073741824", "its checksum is wrong"),
        ("membroker-state 2", "membroker-state 3", "its format is version 3"),
        ("membroker-state", "\0\0\0", "is damaged"),
    ],
)
def test_a_damaged_or_newer_file_stops_the_start_until_it_is_moved_away(
    node: Node, old: str, new: str, cause: str
) -> None:
    node.start(domain("serving"))
    node.cli("domain set a --max 1G")
    node.kill()
    spoiled = node.state.read_text().replace(old, new)
    node.state.write_text(spoiled)

    for _ in range(2):
        log = node.fail_to_start(code=1)
        assert str(node.state) in log and cause in log and "move it away" in log
        assert node.state.read_text() == spoiled
    node.state.rename(node.folder / "spoiled")
    node.start()
    assert list(node.domains()) == ["default", "serving"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file to another user")
def test_a_strangers_file_is_not_trusted(node: Node) -> None:
    node.start()
    node.cli("domain set a")
    os.chown(node.state, 61001, 61001)
    node.kill()
    assert "belongs to another user" in node.fail_to_start(code=1)


def test_a_second_daemon_applies_the_file_of_the_first_and_never_writes_it(node: Node) -> None:
    node.start()
    node.cli("domain set first --max 64M")
    with Node() as other:
        other.flags = node.flags
        other.start()
        assert other.domains()["first"]["max_bytes"] == 64 << 20
        assert "--state-dir" in other.cli("domain set second", code=1)
        node.kill()
        assert "is kept" in other.cli("domain set second", code=1)
    node.start()
    assert list(node.domains()) == ["default", "first"]


def test_a_daemon_never_replaces_a_file_that_another_has_made_since_its_start(node: Node) -> None:
    node.start()
    with Node() as other:
        other.flags = node.flags
        other.start()
        node.cli("domain set first")
        assert "--state-dir" in other.cli("domain set second", code=1)
        node.kill()
        assert "is kept" in other.cli("domain set second", code=1)
    node.start()
    assert list(node.domains()) == ["default", "first"]


def test_the_folder_is_the_flags_the_files_the_supervisors_or_the_sockets(node: Node) -> None:
    def check(folder: str) -> None:
        node.start()
        node.cli(f"domain set {folder.replace('/', '-')}")
        assert len(node.domains()) == 2
        assert (node.folder / folder / "broker.sock.state").exists()
        node.kill()

    node.flags = [*HOST, "--config", node.config]
    node.environment["XDG_STATE_HOME"] = f"{node.folder}/xdg"
    check("run")
    node.environment["XDG_RUNTIME_DIR"] = str(node.folder)
    node.socket = node.folder / "membroker/broker.sock"
    node.socket.parent.mkdir()
    check("xdg/membroker")
    del node.environment["XDG_STATE_HOME"]
    check(".local/state/membroker")
    node.environment["STATE_DIRECTORY"] = f"{node.folder}/first:{node.folder}/second"
    check("first")
    node.config.write_text(f'[daemon]\nstate_dir = "{node.folder}/key"')
    check("key")
    node.flags += ["--state-dir", node.folder / "flag"]
    check("flag")


def test_a_daemon_without_limits_writes_no_state(node: Node) -> None:
    node.start("version = 1")
    node.cli("run -- true")
    node.daemon.send_signal(signal.SIGTERM)
    assert node.daemon.wait(PATIENCE) == 0
    node.spawn([DAEMON, "--socket", node.socket, *node.flags, "--check"]).wait(PATIENCE)
    assert not node.state.parent.exists()
