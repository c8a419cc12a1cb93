"""Runs each test that takes an `installation` once for each form that the command line names."""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from installations import FORMS, Installation
from locations import PORTABLE_BUILD
from outcomes import execute, wait_until


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--form", action="append", choices=FORMS, help="a form of installation")
    parser.addoption("--portable", action="store_true", help="use the portable stand-in driver")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: needs what only ./dev check-compat installs")
    config.addinivalue_line("markers", "forms(*names): applies only to these forms")
    config.addinivalue_line("markers", "daemon_flags(*flags): needs a daemon with these")
    if config.getoption("--portable"):
        os.environ["LD_LIBRARY_PATH"] = str(PORTABLE_BUILD / "tests/fake_cuda")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "installation" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("forms")
        chosen = metafunc.config.getoption("--form") or ["build"]
        forms = [form for form in chosen if not marker or form in marker.args]
        metafunc.parametrize("installation", forms, indirect=True)


@pytest.fixture(scope="session")
def install() -> Iterator[Callable[..., Installation]]:
    """Installs a form and starts its daemon, the first time that it is asked for."""
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def start(form: str, *daemon_flags: str) -> Installation:
            made = FORMS[form](Path(tempfile.mkdtemp(prefix=f"{form}-")))
            made.socket = Path(tempfile.mkdtemp(), "broker.sock")
            command = [str(made.programs / "membrokerd"), "--socket", str(made.socket)]
            daemon = cleanup.enter_context(subprocess.Popen([*command, *daemon_flags]))
            cleanup.callback(daemon.terminate)
            wait_until(
                lambda: daemon.poll() is not None or execute([*made.cli, "status"]).returncode == 0
            )
            assert daemon.poll() is None, "the daemon does not start"
            made.configure_daemon()
            return made

        yield start


@pytest.fixture
def installation(
    request: pytest.FixtureRequest, install: Callable[..., Installation]
) -> Installation:
    marker = request.node.get_closest_marker("daemon_flags")
    return install(request.param, *(marker.args if marker else ()))
