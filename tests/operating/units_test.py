"""What systemd's own tools make of the units. They read files, and talk to no systemd."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from rig import DAEMON, PATIENCE, Node

SOURCES = Path(__file__).parents[2] / "systemd"


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


def analyze(node: Node, *arguments: object) -> subprocess.CompletedProcess[str]:
    if shutil.which("systemd-analyze") is None:
        pytest.skip("needs systemd-analyze")
    return subprocess.run(
        ["systemd-analyze", *map(str, arguments)],
        env=node.environment | {"XDG_RUNTIME_DIR": str(node.folder)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.mark.parametrize("scope", ["system", "user"])
def test_verify_finds_nothing(node: Node, scope: str) -> None:
    units = []
    for source in (SOURCES / scope).iterdir():
        units.append(node.folder / source.name)
        units[-1].write_text(source.read_text().replace("=membrokerd ", f'="{DAEMON}" '))
    verdict = analyze(node, f"--{scope}", "verify", "--man=no", *units)
    # An unknown key is only a warning, and other units of the machine may have their own.
    complaints = [line for line in verdict.stderr.splitlines() if "membroker" in line]
    assert (verdict.returncode, complaints) == (0, [])


def test_security_rates_the_service_ok_or_better(node: Node) -> None:
    verdict = analyze(node, "security", "--offline=true", SOURCES / "system/membroker.service")
    assert re.search(r"exposure level for membroker.service: \S+ (OK|SAFE|PERFECT)", verdict.stdout)


def test_the_sample_configuration_is_valid_with_its_comments_switched_on(node: Node) -> None:
    # The package makes the group.
    sample = (SOURCES / "membroker.toml").read_text().replace('group = "membroker"', "group = 0")
    for text, verdict in [(sample, "0 domains"), (re.sub(r"(?m)^#(?=\S)", "", sample), "1 domain")]:
        node.config.write_text(text)
        command = [DAEMON, "--socket", node.socket, *node.flags, "--check"]
        out, _ = node.spawn(command, stdout=subprocess.PIPE).communicate(timeout=PATIENCE)
        assert f"is valid, with {verdict}" in out
