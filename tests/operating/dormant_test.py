"""Settings that cannot apply are kept, are shown as dormant, and return with their device."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE
from typing import Any

import pytest
from rig import DAEMON, GIB, PATIENCE, Node, domain, eventually, release

FIXTURES = Path(__file__).parents[1] / "upgrade/fixtures"


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


def use_devices(node: Node, sizes: str) -> None:
    node.flags[node.flags.index("--host-devices") + 1] = sizes


def settings(node: Node) -> dict[str, Any]:
    return {name: {**each, "id": None} for name, each in node.domains().items()}


def dormant(node: Node, name: str) -> dict[str, str]:
    return {each["key"]: each["value"] for each in node.domains()[name]["dormant"]}


def row(node: Node, name: str) -> str:
    lines = node.cli("domain list").splitlines()
    return next(line for line in lines if line.startswith(f"{name} "))


@pytest.mark.parametrize("second", ["1", "HOST-1"])
@pytest.mark.parametrize("in_file", [False, True])
def test_guarantees_on_two_devices_outlast_a_start_without_the_second(
    node: Node, in_file: bool, second: str
) -> None:
    use_devices(node, "8G,8G")
    if in_file:
        node.start(domain("a", min="6G", devices=0) + domain("b", min="6G", devices=second))
    else:
        node.start()
        node.cli("domain set a --min 6G --devices 0")
        node.cli(f"domain set b --min 6G --devices {second}")
    node.cli("domain set b/child")
    before = settings(node)

    use_devices(node, "8G")
    node.reboot()
    absent = second if in_file else "HOST-1"
    assert {each["name"]: each["min_bytes"] for each in node.device()["domains"]} == {
        "a": 6 * GIB,
        "default": 0,
    }
    assert dormant(node, "a") == {}
    assert dormant(node, "b") == {"devices": absent, "min": "6 GiB"}
    assert f"dormant devices {absent} (the device is absent)" in row(node, "b")
    assert f"in domain 'b', devices = '{absent}' is dormant" in node.log()
    for name in ("b", "b/child"):
        refusal = node.cli(f"hold --domain {name} --size 2M", code=3)
        assert f"its own device '{absent}' is absent" in refusal and "--devices all" not in refusal
        assert "'b' is dormant" in node.cli(f"run --domain {name} -- true", code=1)
    assert "reloaded the configuration" in node.reload(node.config.read_text())

    use_devices(node, "8G,8G")
    node.reboot()
    assert settings(node) == before


def test_changes_to_a_domain_outlast_the_absence_of_the_device_that_its_entry_names(
    node: Node,
) -> None:
    use_devices(node, "8G,8G")
    node.start(domain("moved", devices=1) + domain("removed", devices=1))
    node.cli("domain set moved --devices 0")
    node.cli("domain rm removed")
    for sizes in ("8G", "8G,8G"):
        use_devices(node, sizes)
        node.reboot()
        assert node.domains()["moved"]["devices"] == ["0"]
        assert "removed" not in node.domains()


def test_a_domain_goes_on_with_those_of_its_devices_that_are_there(node: Node) -> None:
    use_devices(node, "8G,8G,8G")
    node.start()
    node.cli("domain set a --min 1G --devices 1,2")
    use_devices(node, "8G,8G")
    node.reboot()
    assert node.domains()["a"]["devices"] == ["1", "HOST-2"]
    assert dormant(node, "a") == {"devices": "HOST-2"}
    node.cli("hold --domain a --size 2M --device 1 --for 0")
    node.cli("hold --domain a --size 2M --device 0", code=3)


def test_a_guarantee_that_a_smaller_device_cannot_hold_returns_with_the_larger(node: Node) -> None:
    node.start()
    node.cli("domain set a --min 6G --max 7G")
    use_devices(node, "4G")
    node.reboot()
    assert (node.domains()["a"]["min_bytes"], node.domains()["a"]["max_bytes"]) == (0, 7 * GIB)
    assert "dormant min 6 GiB" in row(node, "a") and "budget of 4 GiB" in row(node, "a")
    node.cli("domain set a --priority 1")
    release(node.hold("default", "4G"))

    use_devices(node, "8G")
    node.reboot()
    assert (node.domains()["a"]["min_bytes"], dormant(node, "a")) == (6 * GIB, {})


def test_the_budget_of_an_absent_device_is_a_warning_in_the_log_and_the_check(node: Node) -> None:
    node.start('[[device]]\nid = 1\nbudget = "2G"')
    check = node.spawn([DAEMON, "--socket", node.socket, *node.flags, "--check"], stdout=PIPE)
    for text in (check.communicate(timeout=PATIENCE)[0], node.log()):
        assert "membroker.toml:2: id = 1: the daemon has no device '1'" in text
    assert (check.returncode, node.device()["budget_bytes"]) == (0, 8 * GIB)


def test_a_state_file_of_version_1_opens_whole(node: Node) -> None:
    node.state.parent.mkdir()
    shutil.copy(FIXTURES / "stored-domains-with-devices.state", node.state)
    assert node.state.read_text().startswith("membroker-state 1 ")
    use_devices(node, "8G,8G")
    node.start((FIXTURES / "stored-domains-with-devices.toml").read_text())
    keys = ("min_bytes", "max_bytes", "devices", "admits")
    expected = {
        "default": [0, None, None, "anyone"],
        "first": [6 * GIB, None, ["0"], "anyone"],
        "second": [6 * GIB, None, ["1"], "anyone"],
        # Version 1 took numbers without a unit as bytes, and an empty list as anyone.
        "serving": [0, 4 * GIB, ["0", "1"], "anyone"],
        "tiny": [30, 8192, None, "anyone"],
    }
    assert {n: [d[key] for key in keys] for n, d in node.domains().items()} == expected
    assert eventually(lambda: node.state.read_text().startswith("membroker-state 2 "))
    for sizes in ("8G", "8G,8G"):
        use_devices(node, sizes)
        node.reboot()
    assert {n: [d[key] for key in keys] for n, d in node.domains().items()} == expected
