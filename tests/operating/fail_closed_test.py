"""No edit, accident or typing mistake drops a limit without a word."""

import json
import subprocess
from collections.abc import Iterator

import pytest
from rig import DAEMON, GIB, Node, domain, eventually


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as fresh:
        yield fresh


def start_and_store(node: Node, config: str) -> None:
    node.start(config)
    assert eventually(node.state.exists)


@pytest.mark.parametrize("restart", [False, True])
def test_a_parent_that_is_taken_out_of_the_file_still_caps_and_guards_its_children(
    node: Node, restart: bool
) -> None:
    start_and_store(node, domain("team", max="1G", users=["root"]) + domain("team/a"))
    if restart:
        node.reboot(domain("team/a"))
    else:
        node.reload(domain("team/a"))
    team = node.domains()["team"]
    assert (team["max_bytes"], team["users"], team["former_parent"]) == (GIB, ["root"], True)
    assert "max of 'team'" in node.cli("hold --domain team/a --size 2G", code=3)
    assert "left the file" in node.cli("domain list")
    assert "to lift them, put it back with only its name" in node.log()

    node.reload(domain("team") + domain("team/a"))
    team = node.domains()["team"]
    assert (team["max_bytes"], team["admits"], team["former_parent"]) == (None, "anyone", False)


def test_a_retired_domain_that_is_set_again_keeps_its_cap_and_its_list(node: Node) -> None:
    node.start(domain("old", max="1G", users=["root"]))
    node.hold("old", "2M")
    node.reload("version = 1")
    node.cli("domain set old --priority 1")
    node.reboot()
    assert (node.domains()["old"]["max_bytes"], node.domains()["old"]["users"]) == (GIB, ["root"])


@pytest.mark.parametrize("blank", ["", "\n", "# Only the first comment was written.\n"])
@pytest.mark.parametrize(
    "limits", [domain("a", max="1G"), "[per_user]", '[[device]]\nid = 0\nbudget = "1G"']
)
def test_a_file_that_has_become_empty_stops_the_start(node: Node, limits: str, blank: str) -> None:
    start_and_store(node, limits)
    node.kill()
    stored = node.state.read_text()
    node.config.write_text(blank)
    log = node.fail_to_start(code=2)
    assert "file is empty" in log and "`version = 1`" in log
    assert node.state.read_text() == stored

    node.start("version = 1")
    assert eventually(lambda: node.state.read_text() != stored)
    node.reboot(blank)


def test_a_start_without_the_configuration_does_not_drop_its_limits(node: Node) -> None:
    start_and_store(node, domain("a", max="1G"))
    node.kill()
    stored = node.state.read_text()
    at = node.flags.index("--config")
    del node.flags[at : at + 2]
    assert "no --config" in node.fail_to_start(code=2)
    assert node.state.read_text() == stored


def test_the_check_and_the_log_name_what_stays_closed(node: Node) -> None:
    node.folder.chmod(0o755)
    listener = f"[[listener]]\ndomain = 'capped'\nfolder = '{node.folder}/open'\n"
    node.start("[per_user]\n" + domain("batch", min="1G") + domain("capped", max="1G") + listener)
    check = list(map(str, [DAEMON, *node.flags, "--check"]))
    checked = subprocess.run(check, capture_output=True, text=True, check=True).stdout
    for text in (checked, node.log()):
        assert "only operators may join 'batch'" in text and "may join 'capped'" not in text
        assert "every user of this node could use a socket" in text


def test_domain_list_shows_what_overrides_the_file(node: Node) -> None:
    node.start(domain("a", max="4G", priority=1, users=["root"]) + domain("b") + domain("gone"))
    node.cli("domain set a --max 2G --priority 1 --min 0 --anyone")
    node.cli("domain set b --groups root")
    node.cli("domain set made --max 1G")
    node.cli("domain rm gone")
    listed = json.loads(node.cli("domain list --json"))
    overrides = {
        each["name"]: {entry["key"]: entry["configured"] for entry in each["overrides"]}
        for each in listed["domains"]
    }
    assert overrides == {
        "a": {"max": "4 GiB", "users": "root"},
        "b": {"users": "anyone"},
        "default": {},
        "made": {},
    }
    assert listed["removed"] == ["gone"]
    table, notes = node.begin("domain list").communicate()
    assert "overrides the file's max (4 GiB)" in table
    assert "'gone' is in the configuration, but was removed" in notes


def test_domain_set_says_which_domains_it_has_created(node: Node) -> None:
    node.start(domain("serving"))
    assert "created" not in node.cli("domain set serving --max 1G")
    assert node.cli("domain set servng --max 1G").startswith("created 'servng'\nDOMAIN")
    assert node.cli("domain set a/b").startswith("created 'a'\ncreated 'a/b'\nDOMAIN")
    assert "created" not in node.cli("domain set a/b")
