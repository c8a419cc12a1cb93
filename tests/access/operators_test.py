"""What operators decide holds against real users: priorities, guarantees, lists and quotas."""

import json

import pytest
from machine import ANN, BOB, GIB, ME, MIB, OLGA, PASSWD, Machine, User, fails, needs_users

pytestmark = needs_users

OPERATORS = '[daemon]\nadmin_group = "operators"\n'
QUOTA = '[per_user]\nmax = "2G"\n'


def joins(machine: Machine, user: User, domain: str) -> bool:
    reply = machine.peer(user).call("Attach", domain=domain)
    assert "client_id" in reply or fails(reply, "PERMISSION_DENIED", user.name), reply
    return "client_id" in reply


def who_may_join(machine: Machine, user: User = ME) -> dict[str, str]:
    """That column of `domain list`, by domain."""
    title, *rows = machine.output("domain", "list", user=user).splitlines()
    column = slice(title.index("WHO MAY JOIN"), title.index("NOTES"))
    return {row.split()[0]: row[column].strip() for row in rows}


@pytest.mark.parametrize(
    ("config", "highest"), [("", 0), (QUOTA, 0), (QUOTA + "max_priority = 3", 3)]
)
def test_only_operators_raise_a_priority_above_the_parents_unless_per_user_allows_it(
    machine: Machine, config: str, highest: int
) -> None:
    machine.start(OPERATORS + config, accounts=True)
    machine.output("domain", "set", "urgent", "--priority", 7, "--max", "1G")
    for parent, limit in (([], highest), (["--domain", "urgent"], 7)):
        for priority in (limit, -5):
            machine.output("run", *parent, f"--priority={priority}", "--", "true", user=ANN)
        code, text = machine.cli("run", *parent, "--priority", limit + 1, "--", "true", user=ANN)
        assert code == 1 and f"above the {limit}" in text and "max_priority" in text, text
    machine.output("run", "--priority", 1000, "--", "true", user=OLGA)


@pytest.mark.parametrize("by_reload", [False, True])
def test_a_users_job_loses_its_guarantee_to_an_operators_and_goes_on(
    machine: Machine, by_reload: bool
) -> None:
    machine.start(OPERATORS, accounts=True)
    ann = machine.peer(ANN)
    job = ann.attach(job={"min": {"bytes": 8 * GIB}})
    ann.hold(GIB)

    notice = f"the job '{job}' goes on without its guarantee"
    if by_reload:
        assert machine.reload(OPERATORS + '[[domain]]\nname = "serving"\nmin = "4G"')
    else:
        assert notice in machine.output("domain", "set", "serving", "--min", "4G", user=OLGA)
    assert notice in machine.log()

    ann.hold(3 * GIB)
    ann.refusal(2 * MIB)
    bob = machine.peer(BOB)
    bob.attach("serving")
    bob.hold(4 * GIB)


def test_an_empty_list_admits_nobody_until_the_domain_is_opened(machine: Machine) -> None:
    config = OPERATORS + '[[domain]]\nname = "file"\nusers = []'
    machine.start(config, accounts=True)
    machine.output("domain", "set", "emptied", "--users", "ann")
    for name in ("emptied", "new"):
        text = machine.output("domain", "set", name, "--users", "")
        assert f"only operators may join '{name}'" in text and "--anyone" in text
    machine.daemon.kill()
    machine.daemon.wait()
    machine.start(config, accounts=True)

    for name in ("emptied", "new", "file"):
        assert not joins(machine, ANN, name)
        assert joins(machine, OLGA, name)
        machine.output("domain", "set", name, "--anyone")
        assert joins(machine, BOB, name)
    assert machine.cli("domain", "set", "new", "--anyone", "--users", "ann")[0] == 2


def test_under_a_quota_a_domain_is_closed_until_it_has_a_cap_or_a_list(machine: Machine) -> None:
    machine.start(QUOTA, accounts=True)
    for name, remedy in (("capped", ("--max", "4G")), ("listed", ("--users", "ann"))):
        assert "would void the users' quotas" in machine.output("domain", "set", name)
        refusal = machine.peer(ANN).call("Attach", domain=name)
        assert fails(refusal, "PERMISSION_DENIED", "void their quota", "give this one a max")
        assert "only operators" not in machine.output("domain", "set", name, *remedy)
        assert joins(machine, ANN, name)


def test_domain_list_shows_who_may_join_and_names_them_only_to_operators(machine: Machine) -> None:
    machine.start(QUOTA + '[[domain]]\nname = "team"\nusers = ["service"]', accounts=True)
    machine.output("domain", "set", "team", "--users", "ann,bob", "--groups", "vision")
    machine.output("domain", "set", "team/a")
    machine.output("domain", "set", "capped", "--max", "1G")
    machine.output("domain", "set", "users/ann")
    expected = {
        "capped": "anyone",
        "default": "operators",
        "team": "ann,bob,@vision",
        "team/a": "as parent",
        "users": "operators",
        "users/ann": "owner",
    }
    assert who_may_join(machine) == expected
    assert who_may_join(machine, BOB) == expected | {"team": "listed"}
    assert "service" in machine.output("domain", "list")
    seen_by_bob = machine.output("domain", "list", "--json", user=BOB)
    assert "service" not in seen_by_bob and "vision" not in seen_by_bob
    assert [each["admits"] for each in json.loads(seen_by_bob)["domains"]][2] == "listed"


def test_a_user_whose_name_cannot_be_looked_up_gets_no_second_quota(machine: Machine) -> None:
    machine.start(QUOTA, accounts=True)
    named = machine.peer(ANN)
    assert named.attach() == "users/ann"
    named.hold(2 * GIB)

    (machine.folder / "passwd").write_text(PASSWD.replace(f":{ANN.uid}:", ":61999:"))
    nameless = machine.peer(ANN)
    assert nameless.attach() == "users/ann"
    assert "max of 'users/ann'" in nameless.refusal(2 * MIB)
    assert {client["user"] for client in machine.device()["clients"]} == {"ann", str(ANN.uid)}
