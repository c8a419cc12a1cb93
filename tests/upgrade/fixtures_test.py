"""Today's programs open the files that release 0.1.0 wrote. make_fixtures.py says what is in them.

journal_test.cc opens the journal, and the Python package's tests the shared state dict.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from node import FIXTURES, HERE, Node

sys.path.append(str(HERE.parent / "daemon/kubelet"))
import worker_node

BUILD = Path(os.environ["MEMBROKER_BUILD_DIR"])
MIB = 1 << 20
GIB = 1 << 30


@pytest.fixture
def node() -> Iterator[Node]:
    """Today's daemon, on the release's configuration, stored domains and rings."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for name in ("broker.sock.state", "failures-0.ring", "activity-0.ring"):
            Path(shutil.copyfile(FIXTURES / name, Path(folder, name))).chmod(0o600)
        started = Node(Path(folder), stack)
        started.start(BUILD, "--config", FIXTURES / "membroker.toml")
        yield started
        assert not list(Path(folder).glob("*.old-*")), started.log.read_text()


def test_the_configuration_and_the_stored_domains_apply(node: Node) -> None:
    device = node.json("status")["devices"][0]
    assert device["budget_bytes"] == 6 * GIB
    limits = {d["name"]: (d["min_bytes"], d["max_bytes"], d["priority"]) for d in device["domains"]}
    assert limits["serving"] == (256 * MIB, GIB, 7)
    assert limits["pod"] == (64 * MIB, 2 * GIB, 0)

    domains = {domain["name"]: domain for domain in node.json("domain", "list")["domains"]}
    assert domains["pod"]["users"] == domains["serving"]["users"] == ["root", "61001"]
    assert domains["paused"]["frozen"]
    assert domains["paused"]["kind"] == domains["serving/cache"]["kind"] == "cache"
    listeners = node.json("listener", "list")["listeners"]
    assert sorted(listener["domain"] for listener in listeners) == ["pod", "serving/cache"]


@pytest.mark.parametrize("ring", ["failures", "activity"])
def test_a_ring_keeps_every_record_and_goes_on(node: Node, ring: str) -> None:
    def read(*source: object) -> list[dict[str, object]]:
        return list(map(json.loads, node.cli("events", *source, "--json").splitlines()))

    written = list(map(json.loads, (FIXTURES / f"{ring}.jsonl").read_text().splitlines()))
    hold = (BUILD / "bin/membroker", "hold", "--domain", "pod", "--for", "0s", "--size")
    assert [node.spawn(BUILD, *hold, size).wait() for size in ("2M", "3G")] == [0, 3]
    from_file, from_daemon = read("--file", FIXTURES / f"{ring}-0.ring"), read("--ring", ring)
    assert len(from_file) == len(written) < len(from_daemon)
    for old, *today in zip(written, from_file, from_daemon, strict=False):
        assert [{key: record[key] for key in old} for record in today] == [old, old]


def test_a_trace_replays(node: Node) -> None:
    result = node.json("replay", FIXTURES / "trace.csv", "--domain", "pod")
    assert result["peak_live_bytes"] == 3 * MIB + 4096


def test_the_plugins_leases_keep_their_containers_domains() -> None:
    with worker_node.Node("--grace", "1h") as worker:
        worker_node.kill(worker.plugin)
        shutil.copy(FIXTURES / "device-plugin.leases", worker.socket.parent)
        worker.start_plugin()
        worker_node.wait_until(lambda: len(worker.shares()) == 2)
        assert worker.shares() == {"default_a_c0": (0, 3), "default_b_c0": (0, 2)}
