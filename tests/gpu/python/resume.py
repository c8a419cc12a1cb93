"""A pytest plugin, with which a new process goes on after the test that ended the one before."""

import os
from pathlib import Path

import pytest

JOURNAL = Path(os.environ["MEMBROKER_CHECK_JOURNAL"])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    begun = JOURNAL.read_text().splitlines()
    items[:] = [item for item in items if item.nodeid not in begun]


def pytest_runtest_logstart(nodeid: str) -> None:
    with JOURNAL.open("a") as journal:
        print(nodeid, file=journal)
