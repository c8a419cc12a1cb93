#!/usr/bin/env python3
"""Has a release write the files in fixtures/, which every later version must open.

usage: with_stand_in .deps/python/bin/python make_fixtures.py RELEASE_BUILD_FOLDER

The files are committed, so this is needed only to add one.
"""

import contextlib
import importlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from node import FIXTURES, HERE, SYSTEM_PYTHON, Node, ask

RECORD_A_TRACE = """
import membroker, sys
with membroker.connect("serving").heap() as heap, heap.recording(sys.argv[1]):
    first, second = heap.allocate(4096), heap.allocate(3 << 20)
    first.close()
    heap.allocate(512).close()
"""


def write_daemon_files(node: Node, release: Path) -> None:
    node.start(release, "--config", FIXTURES / "membroker.toml")
    node.cli("domain", "set", "pod", "--min", "64MiB", "--max", "25%", "--users", "root,61001")
    node.cli("domain", "set", "serving", "--priority", "7")
    node.cli("domain", "set", "paused", "--kind", "cache")
    node.cli("domain", "freeze", "paused")
    listener = Path(node.cli("listener", "add", "pod").strip())
    for holder in (node.holder(release, "serving"), node.holder(release, "pod", listener)):
        for order in ("grow", "reserve", "share", "overreach"):
            assert ask(holder, order)
    recorder = node.spawn(release, SYSTEM_PYTHON, "-c", RECORD_A_TRACE, "fixtures/trace.csv")
    assert recorder.wait() == 0
    run = (
        release / "bin/membroker",
        "run",
        "--domain",
        "serving",
        "--min",
        "32M",
        "--peak",
        "128M",
    )
    assert ask(node.spawn(release, *run, "--", "cat"), "started") == "started"
    for ring in ("failures", "activity"):
        (FIXTURES / f"{ring}.jsonl").write_text(node.cli("events", "--ring", ring, "--json"))
    node.stop(signal.SIGKILL)
    for name in ("broker.sock.journal", "broker.sock.state", "failures-0.ring", "activity-0.ring"):
        shutil.copyfile(node.folder / name, FIXTURES / name)


def write_leases(release: Path) -> None:
    os.environ["MEMBROKER_BUILD_DIR"] = str(release)
    sys.path.append(str(HERE.parent / "daemon/kubelet"))
    worker_node = importlib.import_module("worker_node")
    with worker_node.Node() as node:
        node.kubelet.run("a", 3)
        node.kubelet.run("b", 2)
        worker_node.wait_until(lambda: len(node.shares()) == 2)
        node.outlast_grace()
        name = "device-plugin.leases"
        shutil.copyfile(node.socket.with_name(name), FIXTURES / name)


def main() -> None:
    release = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_daemon_files(Node(Path(folder), stack), release)
    write_leases(release)


if __name__ == "__main__":
    main()
