"""Limits, times and lists of devices read the same in every command."""

from collections.abc import Iterator

import pytest
from rig import PATIENCE, Node, eventually, release


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


def test_a_small_limit_without_a_unit_is_refused_and_a_size_to_hold_is_bytes(node: Node) -> None:
    node.start()
    refusals = {
        "domain set a --max 8192": "8192M",
        "domain set a --min 30": "30G or 30%",
        "domain set a --max-cached-bytes 512": "512M",
        "domain set a --reclaim-at 0.5": "0.5G or 50%",
        "run --max 1.0 -- true": "1.0G or 100%",
        "run --peak 30 -- true": "30G or 30%",
        "run --min 2 -- true": "2G or 2%",
        "hold --domain default --size 1 --peak 30": "30G or 30%",
    }
    for command, suggestion in refusals.items():
        assert suggestion in node.cli(command, code=2), command
    assert list(node.domains()) == ["default"]
    assert node.cli("hold --domain default --size 30 --for 0").startswith("held 30 B")


@pytest.mark.parametrize("time", ["1h30m", "5min", "1d", "unlimited"])
def test_every_form_of_a_time_waits(node: Node, time: str) -> None:
    node.flags += ["--exit-when-idle", time]
    node.start(f'[daemon]\nstall_time = "{time}"\ndriver_timeout = "{time}"')
    holder = node.hold("default", "8G")
    waiters = [
        node.begin(f"hold --domain default --size 1G --wait {time} --for 0"),
        node.begin(f"run --min 1G --wait {time} -- true"),
    ]
    assert eventually(lambda: node.device()["waiters"] == 2)
    release(holder)
    assert [waiter.wait(PATIENCE) for waiter in waiters] == [0, 0]
    assert f"MEMBROKER_WAIT={time}" in node.cli(f"env --wait {time}").replace("'", "")
    assert "default" in node.cli(f"events --ring activity --after {time}")


def test_all_means_every_device_wherever_several_may_be_meant(node: Node) -> None:
    node.flags[node.flags.index("--host-devices") + 1] = "8G,8G"
    node.start('[[domain]]\nname = "a"\ndevices = "all"')
    assert node.domains()["a"]["devices"] is None
    assert node.cli("run --device all -- printenv CUDA_VISIBLE_DEVICES") == "HOST-0,HOST-1\n"
    assert len(node.cli("top --once --device ALL")) > len(node.cli("top --once --device 0"))
    node.cli("hold --domain a --size 1T --device 1", code=3)
    assert node.cli("events --device all") == node.cli("events") != ""
