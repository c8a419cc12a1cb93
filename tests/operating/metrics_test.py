"""The metrics endpoint, as a scraper and a probe see it."""

import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from rig import CLI, DAEMON, GIB, HOST, MIB, PATIENCE, Node, domain, eventually, release
from scraping import Scrape, get, port_of, scrape, serve

DOMAINS = domain("vision", min="64MiB", max="256MiB") + domain("vision/train") + domain("idle")


@pytest.fixture
def node() -> Iterator[Node]:
    with Node() as made:
        yield made


def tcp_ports(node: Node) -> set[int]:
    """Where the daemon listens."""
    own = Path(f"/proc/{node.daemon.pid}")
    links = {str(fd.readlink()) for fd in own.glob("fd/*") if fd.exists()}
    tables = [table.read_text().splitlines()[1:] for table in own.glob("net/tcp*")]
    rows = [line.split() for table in tables for line in table]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return {int(row[1].split(":")[1], 16) for row in listening}


def test_no_port_is_open_unless_one_is_configured(node: Node) -> None:
    node.start()
    assert tcp_ports(node) == set()
    node.kill()
    node.start('[daemon]\nmetrics = "localhost:0"\n')
    assert tcp_ports(node) == {port_of(node)}
    assert scrape(node)("device_healthy") == 1


def test_bytes_by_device_and_domain_are_those_of_status(node: Node) -> None:
    serve(node, DOMAINS, "--host-devices", "1GiB,2GiB")
    release(node.hold("vision", "32MiB"))
    node.hold("vision/train", "100MiB")
    node.hold("idle", "10MiB --device 1")
    now = scrape(node)
    states = ("held", "cached", "unmanaged", "free")
    assert [now("device_bytes", device=0, state=state) for state in states] == [
        node.device()[f"{state}_bytes"] for state in states
    ]
    assert now("device_bytes", device=0, state="held") == 100 * MIB
    assert now("device_bytes", device=1) == now("device_size_bytes", device=1) == 2 * GIB
    figures = [f"domain_{name}_bytes" for name in ("held", "cached", "min", "max")]
    assert [now(name, device=0, domain="vision") / MIB for name in figures] == [100, 32, 64, 256]
    assert now("domain_held_bytes", device=1, domain="idle") == 10 * MIB
    assert now.values("domain_max_bytes", "domain") == {"vision"}
    assert now("clients", device=1) == 1


def test_no_figure_wraps_around_under_a_lowered_cap_and_budget(node: Node) -> None:
    serve(node, domain("a", max="64MiB"))
    holder = node.hold("a", "48MiB")
    node.reload('[[device]]\nid = 0\nbudget = "32MiB"\n' + domain("a", max="16MiB"))
    device = node.device()
    [lowered] = [each for each in device["domains"] if each["name"] == "a"]
    assert (lowered["excess_bytes"], lowered["free_bytes"]) == (32 * MIB, 0)
    assert {each["free_bytes"] for each in device["domains"]} == {0}
    now = scrape(node)
    assert now("domain_held_bytes", domain="a") == 48 * MIB
    assert now("device_bytes", state="free") == device["free_bytes"]
    sizes = [(name, value) for name, _, value in now.samples if name.endswith("_bytes")]
    assert all(0 <= value <= 8 * GIB for name, value in sizes if "host_budget" not in name)
    assert re.search(r"^a .* 48M .* 16M .*over", node.cli("top"), re.MULTILINE)
    release(holder)


def test_refusals_count_by_source_and_up_the_domain_tree(node: Node) -> None:
    serve(node, DOMAINS + domain("shelf", kind="cache", max="2MiB"))
    before = scrape(node)
    for name, size in [("vision/train", "1G"), ("vision", "1G"), ("shelf", "4M"), ("idle", "1T")]:
        node.cli(f"hold --domain {name} --size {size}", 3)
    now = scrape(node)
    assert now.series() == before.series(), "a first refusal must show as an increase"
    sources = ("reservation_limit", "allocation_limit", "physical")
    assert [now("refusals_total", source=s, reason="never_fits") for s in sources] == [2, 1, 1]
    assert now("refusals_total") == now("events_total", ring="failures") == 4
    names = ("vision", "vision/train", "default")
    assert [now("domain_refusals_total", domain=name) for name in names] == [2, 1, 0]


def test_only_requests_that_queued_count_as_waits(node: Node) -> None:
    serve(node, DOMAINS)
    holder = node.hold("vision", "256MiB")
    node.cli("hold --domain vision --size 2MiB --wait 300ms", 3)
    waiter = node.begin("hold --domain vision/train --size 64MiB --wait 1h --for 0")
    assert eventually(lambda: scrape(node)("longest_wait_seconds") > 0.25)
    waiting = scrape(node)
    assert waiting("waiters") == waiting("domain_waiters", domain="vision") == 1
    assert waiting("waiting_bytes") == 64 * MIB
    release(holder)
    assert waiter.wait(PATIENCE) == 0

    now = scrape(node)
    assert now("waiters") == now("longest_wait_seconds") == 0
    for outcome in ("granted", "refused"):
        assert now("wait_seconds_count", outcome=outcome) == 1
        assert now("wait_seconds_bucket", outcome=outcome, le="0.25") == 0
        assert 0.25 < now("wait_seconds_sum", outcome=outcome) < PATIENCE
    assert now("grant_seconds_count") == 2
    assert now("grant_seconds_sum") > 0


def test_reclaim_counts_pools_and_idle_buffers(node: Node) -> None:
    serve(node, domain("a", max="64MiB") + domain("a/shelf", kind="cache") + domain("a/b"))
    release(node.hold("a/b", "20MiB"))
    node.cli(f"buffer put table {node.config} --domain a/shelf")
    node.hold("a", "64MiB")
    now = scrape(node)
    taken = [now("reclaimed_bytes_total", **{"from": x}) for x in ("pool", "buffers", "clients")]
    assert taken == [20 * MIB, 2 * MIB, 0]


def test_a_follower_that_falls_behind_counts_as_lost_events(node: Node) -> None:
    serve(node, "[daemon]\nactivity_ring = 1\n" + domain("a", max="4MiB"))
    release(node.hold("a", "2MiB"))
    follower = node.begin("events --ring activity --follow --json")
    assert follower.stdout and follower.stderr
    assert follower.stdout.readline()
    assert scrape(node)("events_lost_total") == 0
    # One step of the core frees and grants, and the ring has room for one record.
    holder = node.hold("a", "4MiB")
    waiter = node.begin("hold --domain a --size 4MiB --wait 1h --for 0")
    assert eventually(lambda: node.device()["waiters"] == 1)
    release(holder)
    assert waiter.wait(PATIENCE) == 0
    lost = scrape(node)("events_lost_total", ring="activity")
    node.daemon.terminate()
    told = re.findall(r"lost (\d+) record", follower.stderr.read())
    assert sum(map(int, told)) >= lost > 0


def test_a_buffers_name_adds_no_series_and_no_text(node: Node) -> None:
    serve(node, DOMAINS)
    before = scrape(node)
    put = ["buffer", "put", 'evil"} 1\n\x1b[31m', node.config, "--domain", "vision"]
    assert node.spawn([CLI, "--socket", node.socket, *put]).wait(PATIENCE) == 0
    node.cli("hold --domain vision --size 256MiB", 3)
    now = scrape(node)
    assert now("domain_held_bytes", domain="vision") == 2 * MIB
    assert now.series() == before.series()
    assert "evil" not in now.text


def test_jobs_and_processes_add_no_series_and_no_text(node: Node) -> None:
    serve(node, DOMAINS)
    before = scrape(node)
    program = node.folder / 'evil"\n\x1b[31m'
    program.symlink_to(DAEMON.with_name("membroker"))
    for _ in range(3):
        script = '"$0" hold --domain "$MEMBROKER_DOMAIN" --size 1T; exec "$0" "$@"'
        inner = f'{script} --domain "$MEMBROKER_DOMAIN"'
        run = [program, "--socket", node.socket, "run", "--domain", "vision/train", "--"]
        run += ["env", "-u", "LD_PRELOAD"]  # The shim cannot precede a sanitizer's runtime.
        job = node.spawn(
            [*run, "sh", "-c", inner, program, "hold", "--size", "2M"], stdout=subprocess.PIPE
        )
        assert job.stdout
        assert job.stdout.readline().startswith("held")
        node.cleanup.callback(job.wait)
        node.cleanup.callback(job.terminate)
    now = scrape(node)
    assert now.series() == before.series()
    assert "evil" not in now.text
    assert now("domain_jobs", domain="vision") == 3
    assert now("domain_held_bytes", domain="vision/train") == 6 * MIB
    assert now("domain_refusals_total", domain="vision/train") == 3
    node.cli("domain set passing")
    assert "passing" in scrape(node).values("domain_held_bytes", "domain")
    node.cli("domain rm passing")
    assert scrape(node).series() == before.series()


def test_scrapers_that_stall_delay_no_client_and_no_probe(node: Node) -> None:
    # The answer is more than a socket takes unread.
    many = "".join(domain(f"{'x' * 120}{n}") for n in range(500))
    serve(node, many, "--host-devices", ",".join(["1GiB"] * 16))
    peers = [socket.create_connection(("127.0.0.1", port_of(node)), PATIENCE) for _ in range(4)]
    for peer in peers:
        node.cleanup.enter_context(peer)
    peers[0].sendall(b"GET /metr")
    peers[1].sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
    assert peers[1].recv(12) == b"HTTP/1.1 200"
    peers[2].sendall(b"\xff\x00 nonsense\r\n\r\n")
    release(node.hold("default", "2MiB"))
    assert get(node, "/healthz") == (200, "ok\n")
    # Under a sanitizer, freeing so many series alone can outlast the daemon's patience.
    sanitized = "san.so" in Path(f"/proc/{node.daemon.pid}/maps").read_text()
    node.daemon.terminate()
    assert node.daemon.wait(PATIENCE) == 0
    assert sanitized or "exiting without it" not in node.log()


def test_only_the_two_pages_are_served(node: Node) -> None:
    serve(node)
    assert get(node, "/")[0] == get(node, "/membroker.toml")[0] == 404
    assert get(node, "/metrics", "POST")[0] == 405
    assert get(node, "/metrics", "HEAD") == (200, "")
    assert Scrape(get(node, "/metrics?x=1")[1])("build_info") == 1


def test_a_port_in_use_does_not_keep_the_daemon_from_running_jobs(node: Node) -> None:
    node.start()
    holder = node.hold("default", "2M")
    node.kill()
    with socket.create_server(("127.0.0.1", 0)) as rival:
        config = f'[daemon]\nmetrics = "127.0.0.1:{rival.getsockname()[1]}"\n'
        node.start(config)
        assert "cannot serve metrics" in node.log()
        assert node.device()["held_bytes"] == 2 * MIB
    node.reload(config)
    assert scrape(node)("domain_held_bytes", domain="default") == 2 * MIB
    release(holder)


def test_a_port_in_use_is_named_and_a_killed_daemons_is_free_at_once(node: Node) -> None:
    serve(node)
    address = f"127.0.0.1:{port_of(node)}"
    started = scrape(node)("start_time_seconds")
    with Node() as second:
        second.flags += ["--metrics", address]
        second.launch()
        assert second.daemon.wait(PATIENCE) == 1
        assert f"cannot serve metrics on {address}" in second.log()
        assert "in use" in second.log()
        assert not second.socket.exists()
    node.kill()
    node.flags[-1] = address
    node.start()
    assert scrape(node)("start_time_seconds") > started


@pytest.mark.parametrize(
    "address", ["", "9464", "a:", "a:65536", "a:-1", "a:1s", "::1:9", "[a]:9", "1.2.3:9", "a,b:9"]
)
def test_a_bad_address_is_named_with_the_remedy(node: Node, address: str) -> None:
    node.flags = [*HOST, "--check", "--metrics", address]
    node.launch()
    assert node.daemon.wait(PATIENCE) == 2
    assert f"--metrics '{address}': this must be HOST:PORT" in node.log()


def test_an_ipv6_address_is_served_or_refused_with_the_reason(node: Node) -> None:
    node.flags += ["--metrics", "[::1]:0"]
    node.launch()
    assert eventually(lambda: "metrics" in node.log())
    assert re.search(r"at http://\[::1\]:[1-9]|built without IPv6|cannot (bind|create)", node.log())


def test_a_reload_opens_moves_and_closes_the_port_or_changes_nothing(node: Node) -> None:
    node.start(DOMAINS)
    node.cli("hold --domain vision --size 1G", 3)
    node.reload('[daemon]\nmetrics = "127.0.0.1:0"\n' + DOMAINS)
    first = port_of(node)
    assert scrape(node)("refusals_total") == 1

    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        outcome = node.reload(f'[daemon]\nmetrics = "{address}"\n' + DOMAINS + domain("new"))
    assert f"cannot serve metrics on {address}" in outcome
    assert "new" not in scrape(node).values("domain_held_bytes", "domain")

    node.reload('[daemon]\nmetrics = "localhost:0"\n' + DOMAINS + domain("new"))
    assert eventually(lambda: tcp_ports(node) == {port_of(node)} != {first})
    assert "new" in scrape(node).values("domain_held_bytes", "domain")
    node.reload(DOMAINS)
    assert eventually(lambda: not tcp_ports(node))


def test_the_port_from_the_start_closes_and_can_be_put_back_at_once(node: Node) -> None:
    node.start('[daemon]\nmetrics = "127.0.0.1:0"\n')
    port = port_of(node)
    for _ in range(2):
        assert "not reloaded" not in node.reload("version = 1")
        assert not tcp_ports(node)
        assert "not reloaded" not in node.reload(f'[daemon]\nmetrics = "127.0.0.1:{port}"\n')
        assert tcp_ports(node) == {port}
        assert get(node, "/healthz") == (200, "ok\n")


def test_a_port_moves_to_another_host_and_a_refused_reload_leaves_it_as_it_was(node: Node) -> None:
    node.start('[daemon]\nmetrics = "127.0.0.1:0"\n' + DOMAINS)
    port = port_of(node)
    node.reload("version = 1\n" + DOMAINS)
    for host in ("127.0.0.1", "localhost"):
        config = f'[daemon]\nmetrics = "{host}:{port}"\n' + DOMAINS
        assert "not reloaded" not in node.reload(config)
        assert get(node, "/healthz") == (200, "ok\n")

    # A domain's kind cannot change under a client, which is found out after the port is opened.
    node.hold("idle", "2M")
    for address in ("127.0.0.1:0", f"127.0.0.1:{port}"):
        config = f'[daemon]\nmetrics = "{address}"\n' + DOMAINS + 'kind = "cache"\n'
        assert "not reloaded" in node.reload(config)
        assert tcp_ports(node) == {port}
        assert get(node, "/healthz") == (200, "ok\n")
