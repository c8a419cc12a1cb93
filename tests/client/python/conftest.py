"""A private daemon for each test. The package under test is whichever `import membroker` finds."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import HOST, Daemon

import membroker


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--backing", choices=["auto", "ipc", "vmm"], help="use the cuda backend, with this"
    )


@pytest.fixture
def daemon(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Daemon]:
    backing = request.config.getoption("--backing")
    options = HOST if backing is None else ("--backend", "cuda", "--backing", backing)
    # pytest's own folders have names too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), options) as running:
        monkeypatch.setenv("MEMBROKER_SOCKET", str(running.socket))
        monkeypatch.delenv("MEMBROKER_DOMAIN", raising=False)
        yield running


@pytest.fixture
def client(daemon: Daemon) -> Iterator[membroker.Client]:
    with membroker.connect("capped") as connected:
        yield connected


@pytest.fixture
def device(client: membroker.Client) -> str:
    """PyTorch's name for the memory that the daemon serves."""
    return "cuda" if client.device_info().backend == "cuda" else "cpu"
