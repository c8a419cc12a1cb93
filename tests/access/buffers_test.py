"""Shared buffers between real users, through the command line."""

import json
from pathlib import Path

from machine import ANN, BOB, ME, OLGA, Machine, User, needs_users

pytestmark = needs_users

CONFIGURATION = """
[daemon]
admin_group = "operators"
[[domain]]
name = "vision"
groups = ["vision"]
"""


def put(machine: Machine, user: User, text: str, *flags: str) -> None:
    file = machine.folder / f"{user.name}.txt"
    file.write_text(text)
    file.chmod(0o644)
    machine.output("buffer", "put", "llama-v1", file, *flags, user=user)


def get(machine: Machine, user: User, owner: User | None = None) -> tuple[int, str]:
    flags = ("--owner", owner.uid) if owner else ()
    return machine.cli("buffer", "get", "llama-v1", "-", *flags, user=user)


def listed(machine: Machine, user: User) -> list[tuple[str, bool]]:
    buffers = json.loads(machine.output("buffer", "list", "--json", user=user))["buffers"]
    return sorted((buffer["owner"], buffer["public"]) for buffer in buffers)


def test_a_name_is_its_users_own_and_the_buffer_is_private(machine: Machine) -> None:
    machine.start(CONFIGURATION, accounts=True)
    put(machine, ANN, "ann's weights")
    for code, text in (get(machine, BOB), get(machine, BOB, ANN), get(machine, OLGA)):
        assert code == 2 and "ann's" not in text and "'llama-v1'" in text
    assert listed(machine, BOB) == []
    assert machine.cli("buffer", "rm", "llama-v1", "--owner", ANN.uid, user=BOB)[0] == 2

    put(machine, BOB, "bob's weights")
    assert get(machine, ANN) == (0, "ann's weights")
    assert get(machine, BOB) == (0, "bob's weights")
    assert listed(machine, OLGA) == [("ann", False), ("bob", False)]

    machine.output("buffer", "rm", "llama-v1", "--owner", ANN.uid, user=OLGA)
    assert get(machine, ANN)[0] == 2
    assert get(machine, BOB) == (0, "bob's weights")


def test_sharing_takes_a_choice_by_the_maker_and_by_the_reader(machine: Machine) -> None:
    machine.start(CONFIGURATION, accounts=True)
    put(machine, ANN, "ann's weights", "--public")
    assert get(machine, BOB)[0] == 2
    assert get(machine, BOB, ANN) == (0, "ann's weights")
    assert listed(machine, BOB) == [("ann", True)]
    code, text = machine.cli("buffer", "rm", "llama-v1", "--owner", ANN.uid, user=BOB)
    assert code != 0 and "may not remove" in text


def test_a_public_buffer_is_for_the_users_of_its_domain(machine: Machine) -> None:
    machine.start(CONFIGURATION, accounts=True)
    put(machine, ANN, "ann's weights", "--public", "--domain", "vision")
    code, text = get(machine, BOB, ANN)
    assert code != 0 and "public only to the users of 'vision'" in text
    assert listed(machine, BOB) == []


def test_a_public_buffer_leaves_its_makers_own_domain_but_their_quota_does_not(
    machine: Machine,
) -> None:
    machine.start("[per_user]\nmax = '1G'", accounts=True)
    put(machine, ANN, "ann's weights", "--public")
    put(machine, BOB, "bob's weights")
    assert get(machine, BOB, ANN) == (0, "ann's weights")
    assert get(machine, ANN, BOB)[0] == 2
    code, text = machine.cli("hold", "--domain", "users/ann", "--size", "2M", user=BOB)
    assert code == 1 and "may not join" in text


def test_an_owner_is_a_name_or_a_uid(machine: Machine, tmp_path: Path) -> None:
    machine.start(CONFIGURATION, accounts=True)
    put(machine, ME, "root's", "--public")
    assert machine.output("buffer", "get", "llama-v1", "-", "--owner", "root", user=BOB) == "root's"
    for command in (("get", "llama-v1", tmp_path / "copy"), ("rm", "llama-v1")):
        code, text = machine.cli("buffer", *command, "--owner", "nonesuch")
        assert code == 2 and "no user 'nonesuch'" in text
    assert not (tmp_path / "copy").exists()
    assert get(machine, ME) == (0, "root's")
