"""Limits and times, as a Python program states them."""

import re
from typing import Any

import pytest
from support import MIB

import membroker
from membroker import Client


@pytest.mark.parametrize(
    ("size", "suggestion"),
    [
        (30, "'30G' or '30%'"),
        (" 30", "'30G' or '30%'"),
        (1.0, "'1G' or '100%'"),
        (0.5, "'0.5G' or '50%'"),
        ("8192", "'8192M'"),
        (2 * MIB - 1, "'2097151M'"),
    ],
)
def test_a_small_limit_without_a_unit_is_refused(
    client: Client, size: Any, suggestion: str
) -> None:
    for name in ("min", "max", "peak"):
        with pytest.raises(membroker.InvalidArgumentError, match=re.escape(suggestion)):
            client.start_job(**{name: size})


@pytest.mark.parametrize(("size", "expected"), [(0, 0), (2 * MIB, 2 * MIB), ("30B", 30)])
def test_other_limits_mean_what_they_say(client: Client, size: Any, expected: int) -> None:
    with client.start_job(max=size) as job:
        assert job.usage().limit_bytes == expected


@pytest.mark.parametrize("wait", ["1h30m", "5min", "1d", "unlimited"])
def test_every_form_of_a_time_is_a_wait(client: Client, wait: str) -> None:
    assert client.allocate(30, wait=wait).size == 30


@pytest.mark.parametrize("devices", ["all", "0", " 0 ", ["0"], [0]])
def test_a_device_list_may_be_text(client: Client, devices: Any) -> None:
    with membroker.connect(job=membroker.Job(), devices=devices) as job:
        assert job.allocate("2MiB").size == 2 << 20
    with client.start_job(devices=devices) as job:
        assert job.allocate("2MiB").size == 2 << 20


def test_a_device_list_with_other_text_is_refused_by_name(client: Client) -> None:
    with pytest.raises(membroker.InvalidArgumentError, match="'first'"):
        membroker.connect(job=membroker.Job(), devices="first")
