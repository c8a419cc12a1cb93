"""Who may join, change and see what, with processes of real users."""

import json
import subprocess

import pytest
from machine import (
    ANN,
    BOB,
    GIB,
    ME,
    MIB,
    NAMELESS,
    OLGA,
    SERVICE,
    Machine,
    User,
    as_user,
    fails,
    needs_users,
)

DOMAINS = """
[daemon]
admin_group = "operators"
[[domain]]
name = "vision"
groups = ["vision"]
[[domain]]
name = "vision/open"
[[domain]]
name = "vision/bobs"
users = ["bob"]
[[domain]]
name = "named"
users = ["bob", 61004]
"""
QUOTAS = """
[per_user]
max = "2GiB"
max_guarantee = "1GiB"
max_priority = 3
[[domain]]
name = "users/bob"
priority = 1
"""
DENIED = "PERMISSION_DENIED"


@needs_users
def test_users_and_groups_are_inherited_and_follow_real_credentials(machine: Machine) -> None:
    machine.start(DOMAINS, accounts=True)
    domains = ["vision", "vision/open", "vision/bobs", "named"]
    admitted = {ANN: domains[:2], BOB: ["named"], NAMELESS: ["named"], OLGA: domains}
    for user, expected in admitted.items():
        peer = machine.peer(user)
        for domain in domains:
            reply = peer.call("Attach", domain=domain)
            assert "client_id" in reply if domain in expected else fails(reply, DENIED, user.name)

    machine.output("domain", "set", "named", "--users", "61001", "--groups", "")
    assert machine.serves(ANN, domain="named")
    assert fails(machine.peer(BOB).call("Attach", domain="named"), DENIED)
    for user, expected_list in ((ME, ["61001"]), (BOB, None)):
        listed = json.loads(machine.output("domain", "list", "--json", user=user))["domains"]
        assert [d["users"] for d in listed if d["name"] == "named"] == [expected_list]


@needs_users
def test_why_says_that_other_users_waits_are_hidden(machine: Machine) -> None:
    machine.start(accounts=True)
    ann, bob = machine.peer(ANN), machine.peer(BOB)
    ann.attach()
    ann.refusal(9 * GIB)
    hidden = "only an operator sees other users' waits"
    for subject in ([], ["default"], [ann.process.pid], ["default/ended.job-9"]):
        text = machine.cli("why", *subject, user=BOB)[1]
        assert hidden in text and "9 GiB" not in text, text
        assert hidden not in machine.cli("why", *subject)[1]
    bob.attach()
    bob.refusal(10 * GIB)
    assert hidden in machine.output("why", user=BOB)
    assert hidden not in machine.output("why", bob.process.pid, user=BOB)


@needs_users
def test_one_command_gives_a_team_a_quota_that_needs_no_flag(machine: Machine) -> None:
    def domain_of(user: User) -> str:
        job = machine.output("run", "--quiet", "--", "printenv", "MEMBROKER_DOMAIN", user=user)
        return job.split("/")[0]

    machine.start(accounts=True)
    command = "domain set vision --max 50% --groups vision --as-default"
    assert "their default domain" in machine.output(*command.split())
    assert (domain_of(ANN), domain_of(BOB)) == ("vision", "default")
    assert machine.peer(ANN).attach() == "vision"
    listed = json.loads(machine.output("domain", "list", "--json"))["domains"]
    assert [domain["name"] for domain in listed if domain["as_default"]] == ["vision"]

    assert machine.reload('[[domain]]\nname = "audio"\nusers = ["bob"]\nas_default = true')
    assert (domain_of(ANN), domain_of(BOB)) == ("vision", "audio")
    machine.output("domain", "set", "vision", "--not-as-default")
    assert domain_of(ANN) == "default"
    assert "nobody's default" in machine.output("domain", "set", "open", "--as-default")


@needs_users
def test_why_tells_any_user_how_far_back_the_records_go(machine: Machine) -> None:
    machine.start("[daemon]\nactivity_ring = 4", accounts=True)
    assert "go back" not in machine.cli("why", "night", user=BOB)[1]
    ann = machine.peer(ANN)
    ann.attach()
    for _ in range(5):
        ann.hold(2 * MIB)
    for subject in (["night"], ["default"], []):
        assert "the records of waits go back only" in machine.cli("why", *subject, user=BOB)[1]


@needs_users
def test_a_list_on_default_keeps_a_teams_members_under_their_cap(machine: Machine) -> None:
    machine.start(accounts=True)
    machine.output("domain", "set", "vision", "--max", "50%", "--groups", "vision")
    for others in ("bob", ""):
        machine.output("domain", "set", "default", "--users", others)
        code, text = machine.cli("run", "--", "true", user=ANN)
        assert (
            code != 0 and "may not join 'default'; name another domain, such as 'vision'" in text
        ), text
        machine.output("run", "--domain", "vision", "--", "true", user=ANN)
        assert (machine.cli("run", "--", "true", user=BOB)[0] == 0) == (others == "bob")


@needs_users
def test_only_root_the_daemons_user_and_admin_group_change_anything(machine: Machine) -> None:
    machine.start(DOMAINS, accounts=True, user=SERVICE)
    bob = machine.peer(BOB)
    changes: dict[str, dict[str, object]] = {
        "SetDomain": {"name": "named"},
        "FreezeDomain": {"name": "named", "frozen": True},
        "RemoveDomain": {"name": "named"},
        "AddListener": {"domain": "named"},
        "ListListeners": {},
        "RemoveListener": {"domain": "named"},
        "Evict": {"subject": {"domain": "named"}},
    }
    for method, request in changes.items():
        assert fails(bob.call(method, **request), DENIED, "'bob'", "admin_group"), method
    for user in (ME, SERVICE, OLGA):
        machine.output("domain", "set", f"by-{user.name}", user=user)


@needs_users
@pytest.mark.parametrize("with_group", [False, True])
def test_only_operators_read_ring_files(machine: Machine, with_group: bool) -> None:
    machine.start(DOMAINS if with_group else "", accounts=True, user=SERVICE)
    if "admin_group cannot be given" in machine.log():
        pytest.skip("needs a file system with access control lists")
    in_daemons_group = User("bob", BOB.uid, (SERVICE.uid,))
    for ring in ("failures-0.ring", "activity-0.ring"):
        for user, may in ((SERVICE, True), (OLGA, with_group), (in_daemons_group, False)):
            command = [*as_user(user), "test", "-r", str(machine.socket.with_name(ring))]
            assert (subprocess.run(command).returncode == 0) == may, user


@needs_users
def test_a_reload_takes_an_operators_rights_from_open_streams_and_files(machine: Machine) -> None:
    machine.start(DOMAINS, accounts=True)
    olga = machine.peer(OLGA)
    everyones = olga.follow("ReadEvents", follow=True)
    assert machine.reload(DOMAINS.replace('"operators"', '"vision"'))
    assert fails(olga.next(everyones), "UNAVAILABLE")
    ring = machine.socket.with_name("failures-0.ring")
    for user, code in ((OLGA, 1), (ANN, 0)):
        assert machine.cli("domain", "set", "new", user=user)[0] == code
        assert machine.cli("events", "--file", ring, user=user)[0] == code


@needs_users
@pytest.mark.parametrize("restart", [False, True])
def test_a_former_operators_clients_lose_those_rights(machine: Machine, restart: bool) -> None:
    machine.start(DOMAINS, accounts=True)
    olga, bob = machine.peer(OLGA), machine.peer(BOB)
    olga.attach()
    bob.attach("named")
    bob.publish("bobs")
    assert "use_id" in olga.ask("OpenShared", name="bobs", owner_uid=BOB.uid)
    demoted = DOMAINS.replace('"operators"', '"vision"')
    if restart:
        machine.daemon.kill()
        machine.daemon.wait()
        machine.start(demoted, accounts=True)
    else:
        assert machine.reload(demoted)
    olga.do("connect", str(machine.socket))
    assert fails(olga.ask("OpenShared", name="bobs", owner_uid=BOB.uid), "NOT_FOUND")


@needs_users
def test_no_call_shows_another_users_details(machine: Machine) -> None:
    machine.start(DOMAINS, accounts=True)
    ann, bob, olga = machine.peer(ANN), machine.peer(BOB), machine.peer(OLGA)
    bob.attach()
    failures = bob.follow("WatchFailures", **bob.client)
    ann.attach("vision")
    ann.publish("secret-buffer", 4 * GIB)
    ann.hold(3 * GIB)
    ann.ask("Report", report={"heaps": [{"members": [{"name": "secret-member"}]}]})
    ann.refusal(2 * GIB)
    assert fails(bob.call("Explain"), "NOT_FOUND")
    assert fails(bob.call("ReadEvent", sequence=1), DENIED)
    assert fails(bob.ask("OpenShared", name="secret-buffer", owner_uid=ANN.uid), "NOT_FOUND")
    assert (
        "'ann'" not in bob.call("RemoveShared", name="secret-buffer", owner_uid=ANN.uid)["message"]
    )

    refusal = bob.refusal(2 * GIB)
    assert bob.next(failures)["event"]["uid"] == BOB.uid
    # An actor's command line has its uid and its groups.
    secrets = ["secret-buffer", "secret-member", f" {ANN.uid} "]
    views = ("GetStatus", "Explain", "ListShared")
    seen_by_bob = refusal + json.dumps([bob.call(view) for view in views])
    seen_by_olga = json.dumps([olga.call(view) for view in views])
    assert [secret for secret in secrets if secret in seen_by_bob] == []
    assert [secret for secret in secrets if secret in seen_by_olga] == secrets
    for ring in ("failures", "activity"):
        records = machine.output("events", "--ring", ring, "--json", user=BOB).splitlines()
        assert {json.loads(record)["uid"] for record in records} <= {BOB.uid}


@needs_users
def test_a_user_escapes_the_quota_neither_by_jobs_nor_in_other_domains(machine: Machine) -> None:
    machine.start(QUOTAS, accounts=True)
    ann, bob = machine.peer(ANN), machine.peer(BOB)
    assert ann.attach("users/ann") == "users/ann"
    for domain in ("default", "users", "users/bob"):
        assert fails(ann.call("Attach", domain=domain), DENIED, "'ann'")
        assert fails(ann.call("Attach", domain=domain, job={}), DENIED, "'ann'")
    assert fails(bob.call("Attach", domain=ann.attach(job={})), DENIED)

    outer = ann.attach(job={"max": {"bytes": 8 * GIB}, "min": {"bytes": GIB}, "priority": 3})
    ann.publish("kept", GIB)
    ann.attach(outer, job={"max": {"bytes": 8 * GIB}})
    ann.hold(GIB)
    ann.attach(job={"max": {"bytes": 8 * GIB}})
    assert "max of 'users/ann'" in ann.refusal(2 * MIB)
    for wish in (["--min", "2MiB"], ["--priority", "4"], ["--domain", outer, "--priority", "4"]):
        code, text = machine.cli("run", *wish, "--", "true", user=ANN)
        assert code == 1 and "above the" in text, text

    # A user's domain that the file only gave a priority keeps the quota.
    assert bob.attach() == "users/bob"
    assert "max of 'users/bob'" in bob.refusal(3 * GIB)


@needs_users
def test_check_and_the_log_name_a_misspelt_user_or_group(machine: Machine) -> None:
    machine.start("[[domain]]\nname = 'a'\nusers = ['ann', 'anne', 7]\ngroups = 'vison'", True)
    check = machine.spawn(*machine.daemon_command(accounts=True), "--check")
    for text in (check.communicate()[0], machine.log()):
        warnings = [line for line in text.splitlines() if "there is no" in line]
        assert len(warnings) == 2
        assert "config.toml:3" in warnings[0] and "no user 'anne'" in warnings[0]
        assert "config.toml:4" in warnings[1] and "no group 'vison'" in warnings[1]
    assert check.returncode == 0


def test_a_subscription_ends_with_its_client(machine: Machine) -> None:
    machine.start()
    peer = machine.peer()
    peer.attach()
    failures = peer.follow("WatchFailures", **peer.client)
    peer.ask("Detach")
    assert fails(peer.next(failures), "ENDED")


def test_names_stay_text_in_json_logs_and_the_terminal(machine: Machine) -> None:
    name = "a\"b'\nforged line\x1b[31m\x9b\u202e"
    machine.start()
    hold = [*machine.cli_command(), "hold", "--domain", "default", "--size", "4GiB"]
    holder = machine.spawn("bash", "-c", 'exec -a "$0" "$@"', name, *hold[:-1], "2MiB")
    assert holder.stdout and holder.stdout.readline().startswith("held")
    peer = machine.peer()
    peer.attach()
    peer.publish(name, 7 * GIB)
    peer.ask("Report", report={"heaps": [{"members": [{"name": name}]}]})

    texts = [machine.cli(*hold[3:])[1], machine.cli("domain", "set", name)[1]]
    for command in ("status", "why", "buffer list", "status --json", "buffer list --json"):
        texts.append(machine.output(*command.split()))
    assert json.loads(texts[-1])["buffers"][0]["name"] == name
    assert json.loads(texts[-2])["devices"][0]["clients"][0]["command"].startswith("a\"b'\\x0a")
    texts += [machine.output("buffer", "rm", name), machine.log()]
    for text in texts:
        assert "forged line" in text
        for line in text.split("\n"):
            assert line.isprintable() and not line.startswith("forged"), line
