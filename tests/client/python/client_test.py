"""Clients, jobs, buffers, reservations, heaps, pools and records."""

import copy
import datetime
import gc
import json
import pickle
import re
import subprocess
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import pytest
from support import GIB, MIB, PATIENCE, PROGRAMS, Daemon, eventually

import membroker
from membroker import Client


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (5, 5),
        (3e6, 3_000_000),
        (numpy.int64(7), 7),
        ("0.5 mib", MIB // 2),
        ("4MB", 4_000_000),
        ("25%", GIB),
    ],
)
def test_a_size_is_a_number_or_text(client: Client, size: Any, expected: int) -> None:
    assert client.allocate(size).size == expected


def test_a_buffer_is_charged_until_its_block_ends(daemon: Daemon, client: Client) -> None:
    with client.allocate("3MiB", wait=datetime.timedelta(seconds=1)) as buffer:
        assert (buffer.size, buffer.charged_size, daemon.held()) == (3 * MIB, 4 * MIB, 4 * MIB)
        other = buffer.share()
    assert daemon.held() == 4 * MIB
    del other
    assert daemon.held() == 0
    buffer.close()


def test_a_refusal_carries_its_failure(client: Client) -> None:
    with client.allocate("768MiB"), pytest.raises(MemoryError, match="capped") as refusal:
        client.allocate("512MiB")
    error = pickle.loads(pickle.dumps(refusal.value))
    assert isinstance(error, membroker.OutOfMemoryError) and error.failure
    assert str(error) == str(refusal.value)
    failure = error.failure
    assert (failure.source, failure.reason) == ("reservation_limit", membroker.Reason.NO_ROOM)
    assert (failure.domain, failure.requested_bytes) == ("capped", 512 * MIB)
    assert (failure.limit_bytes, failure.shortfall_bytes) == (GIB, 256 * MIB)
    assert failure.member_id is None


@pytest.mark.parametrize(
    ("call", "error", "mentions"),
    [
        (lambda c: c.allocate("4 gigs"), ValueError, "4 gigs"),
        (lambda c: c.allocate(-1), ValueError, "-1"),
        (lambda c: c.allocate(0), ValueError, "above 0"),
        (lambda c: c.allocate(1.5), ValueError, "1.5"),
        (lambda c: c.allocate(float("nan")), ValueError, "nan"),
        (lambda c: c.allocate(2**64), ValueError, str(2**64)),
        (lambda c: c.allocate(None), TypeError, "None"),
        (lambda c: c.allocate(True), TypeError, "True"),
        (lambda c: c.allocate(1, wait=-2), ValueError, "-2"),
        (lambda c: c.allocate(1, wait="soon"), ValueError, "soon"),
        (lambda c: c.allocate(1, wait=[]), TypeError, r"\[\]"),
        (lambda c: c.allocate(1, device=7), ValueError, "7"),
        (lambda c: c.allocate(1, device=2**40), ValueError, str(2**40)),
        (lambda c: c.allocate(1, device="GPU-x"), LookupError, "GPU-x"),
        (lambda c: c.heap().allocate(1, "stream"), TypeError, "'stream'"),
        (lambda c: c.start_job(max="200%"), ValueError, "200%"),
        (lambda c: c.on_failure(3), TypeError, "3"),
        (lambda c: c.ring_bounds("errors"), ValueError, "errors"),
        (lambda c: copy.copy(c), TypeError, "connect for itself"),
        (lambda c: membroker.connect("nowhere"), membroker.NotFoundError, "nowhere"),
        (lambda c: membroker.connect("a\0b"), ValueError, "null"),
        (lambda c: membroker.connect(5), TypeError, "5"),  # type: ignore[arg-type]
    ],
)
def test_bad_input_is_named_and_changes_nothing(
    client: Client, call: Callable[[Any], object], error: type[Exception], mentions: str
) -> None:
    with pytest.raises(error, match=mentions):
        call(client)
    assert client.usage().domain_peak_bytes == 0


def test_no_daemon_is_a_connection_error(tmp_path: Path) -> None:
    with pytest.raises(ConnectionError, match=r"none\.sock"):
        membroker.connect(socket=tmp_path / "none.sock")
    with pytest.raises(membroker.NoDaemonError, match=r"none\.sock"):
        membroker.status(tmp_path / "none.sock")


def test_use_after_close_raises(client: Client) -> None:
    heap = client.heap()
    buffer, reservation, block = client.allocate(1), client.reserve(1), heap.allocate(1)
    member, subscription, submission = heap.attach(7), client.watch_failures(), client.submission()
    uses: dict[Any, list[Callable[[], object]]] = {
        buffer: [lambda: buffer.ptr, buffer.view, lambda: memoryview(buffer), buffer.__dlpack__],
        reservation: [lambda: reservation.grow(1)],
        block: [lambda: block.ptr, block.view, lambda: block.free_on(None)],
        member: [lambda: member.allocate(1), member.report],
        heap: [lambda: heap.allocate(1), heap.scope],
        subscription: [subscription.next],
        submission: [lambda: submission.retain(1)],
        client: [lambda: client.allocate(1), client.usage, lambda: client.on_pressure(print)],
    }
    for owner, calls in uses.items():
        owner.close()
        for call in calls:
            with pytest.raises(membroker.ClosedError, match=type(owner).__name__.lower()):
                call()
        assert owner.closed and repr(owner)


def test_a_job_has_its_own_limits_and_ends_with_its_clients(daemon: Daemon, client: Client) -> None:
    with client.start_job(min="2MiB", max="8MiB", priority=0) as job:
        status = daemon.device().domain(job.info.domain)
        assert (status.job, status.min_bytes, status.max_bytes) == (True, 2 * MIB, 8 * MIB)
        with pytest.raises(membroker.OutOfMemoryError):
            job.allocate("10MiB")
    with pytest.raises(membroker.NotFoundError):
        daemon.device().domain(job.info.domain)
    with membroker.connect(job=membroker.Job(max="50%")) as half:
        assert half.usage().limit_bytes == 2 * GIB


def test_the_enclosing_job_is_the_default(daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> None:
    assert membroker.connect().info.domain == "default"
    monkeypatch.setenv("MEMBROKER_DOMAIN", "shelf")
    info = membroker.connect().info
    assert (info.domain, info.kind) == ("shelf", membroker.DomainKind.CACHE)


def test_a_device_is_named_by_ordinal_uuid_or_index(client: Client) -> None:
    second = client.device_info(1)
    assert (second.backend, second.total_bytes) == ("host", 4 * GIB)
    for device in (1, second.uuid, membroker.daemon_device(1)):
        assert client.allocate(1, device=device).device_index == 1


def test_lazy_buffers_and_placeholders_get_memory_later(daemon: Daemon, client: Client) -> None:
    lazy, placeholder = client.allocate("2MiB", lazy=True), membroker.Buffer.placeholder()
    handed_out = placeholder.share()
    for empty in (lazy, handed_out):
        with pytest.raises(membroker.StateError, match="no memory yet"):
            empty.view()
    assert (lazy.ptr, daemon.held()) == (0, 0)
    address = lazy.resolve()
    placeholder.bind(lazy)
    assert (handed_out.view().ptr, lazy.ptr, daemon.held()) == (address, 0, 2 * MIB)


def test_a_reservation_grows_and_shrinks(daemon: Daemon, client: Client) -> None:
    with client.reserve(0) as reservation:
        reservation.grow("10MiB")
        assert reservation.grow_ahead("2MiB", preferred="20MiB") == 20 * MIB
        reservation.shrink("4MiB", slack="6MiB")
        assert (reservation.size, client.usage().domain_used_bytes) == (26 * MIB, 20 * MIB)
    assert daemon.held() == 0


def test_a_heap_reuses_blocks_within_its_members_limits(daemon: Daemon, client: Client) -> None:
    with client.heap() as heap, heap.attach(7, max="1MiB", name="worker") as member:
        with member.allocate("1MiB") as block:
            address = block.ptr
            with pytest.raises(membroker.OutOfMemoryError) as refusal:
                member.allocate(1)
        assert refusal.value.failure and refusal.value.failure.member_id == member.report().id
        assert member.allocate("1MiB").ptr == address
        with heap.scope() as scope:
            scope.allocate(512, 8).free_on(9)
            assert (scope.report().peak_used_bytes, scope.report().max_bytes) == (512, None)
        assert heap.report().used_bytes == 0
        assert heap.trim() > 0 and daemon.held() == 0


def test_a_warm_heap_does_not_ask_the_daemon(client: Client) -> None:
    with client.heap() as heap, heap.attach(7) as member:
        before = membroker.rpc_count()
        member.allocate(512).close()
        assert membroker.rpc_count() > before
        for _ in range(100):
            member.allocate(512).close()
        assert heap.report().growth_requests == 1


def test_a_recorded_trace_can_be_replayed(client: Client, tmp_path: Path) -> None:
    with client.heap() as heap, heap.recording(tmp_path / "trace.csv"):
        with heap.allocate(1024), heap.allocate(512):
            heap.allocate(256).close()
        with pytest.raises(membroker.Error, match="record"), heap.recording(tmp_path / "other"):
            pass
    command = [str(PROGRAMS / "membroker"), "replay", str(tmp_path / "trace.csv"), "--json"]
    replay = json.loads(subprocess.check_output(command))
    assert (replay["allocations"], replay["peak_live_bytes"]) == (3, 1792)


def test_a_block_outlasts_its_heap(daemon: Daemon, client: Client) -> None:
    with client.heap() as heap:
        block = heap.allocate(4)
    memoryview(block)[:] = b"kept"
    assert bytes(block) == b"kept"
    block.close()
    assert eventually(lambda: daemon.held() == 0)


def test_the_pool_can_be_held_and_trimmed(daemon: Daemon) -> None:
    client = membroker.connect("pooled")
    with client.hold_reuse():
        client.allocate("4MiB").close()
        assert client.pool_report().deferred_bytes == 4 * MIB
    report = client.pool_report()
    assert (report.policy, report.cached_bytes, report.reclaim_at_bytes) == (
        "best-fit",
        4 * MIB,
        None,
    )
    assert client.trim_pool() == 4 * MIB


def test_work_keeps_what_it_uses(daemon: Daemon, client: Client) -> None:
    value = numpy.zeros(1)
    weak = weakref.ref(value)
    with client.submission() as submission, client.allocate(1) as buffer:
        submission.retain(buffer)
        submission.retain(value)
        buffer.close()
        del value
        assert weak() is not None and daemon.held() == 2 * MIB
    client.allocate(1).free_after(None)
    client.park_after(None, client.allocate(1))
    client.drain_parked()
    assert eventually(lambda: weak() is None and daemon.held() == 0)
    assert client.parked_report().pending == 0


def test_failures_reach_the_ring_and_subscribers(client: Client) -> None:
    assert client.ring_bounds().first_available is None
    with client.watch_failures() as failures:
        assert failures.next(wait=0) is None
        with pytest.raises(membroker.OutOfMemoryError) as refusal:
            client.allocate("2GiB")
        event = failures.next(wait=PATIENCE)
    assert list(failures) == []
    assert event and (event.kind, event.failure) == ("failure", refusal.value.failure)
    assert (event.action, event.client_id) == (None, client.info.id)
    assert list(client.events()) == [event]
    assert client.read_ring(2) == membroker.RingRead(membroker.ReadState.NOT_YET_RECORDED, None)
    client.allocate(1).close()
    kinds = [(event.kind, event.bytes) for event in client.events("activity")]
    assert kinds == [("grant", 2 * MIB), ("free", 2 * MIB)]


def test_the_enums_have_the_values_of_the_wire_api() -> None:
    protos = "".join(p.read_text() for p in Path(__file__).parents[3].glob("proto/**/*.proto"))
    for name in ("Backend", "Backing", "DomainKind", "EventKind", "PoolPolicy", "ReadState"):
        compare_enum(protos, name, name)
    compare_enum(protos, "Ring", "RingKind")
    for name in ("Action", "Reason", "Source"):
        compare_enum(protos, name, f"Failure{name}")


def compare_enum(protos: str, name: str, wire_name: str) -> None:
    [body] = re.findall(rf"enum {wire_name} {{(.*?)}}", protos, re.DOTALL)
    values = re.findall(r"(\w+) = ([1-9]\d*);", body)
    members = list(getattr(membroker, name))
    assert [member.number for member in members] == [int(number) for _, number in values]
    assert all(value.endswith(m.name) for m, (value, _) in zip(members, values, strict=True))


def test_a_newer_daemons_values_survive() -> None:
    source = membroker.Source.from_number(41)
    assert (source, source.number) == ("unknown(41)", 41)
    assert pickle.loads(pickle.dumps(source)) == source


def test_the_status_is_typed(client: Client) -> None:
    with client.heap() as heap, heap.attach(7, name="worker") as member, member.allocate(512):
        assert eventually(lambda: (r := client.status().devices[0].clients[0].report) and r.heaps)
        device = client.status().devices[0]
    [own] = device.clients
    assert own.report and own.report.heaps[0].members[0].name == "worker"
    assert own.held_bytes == device.held_bytes == device.domain("capped").held_bytes > 0
    assert (device.domain("default").max_bytes, device.domain("shelf").kind) == (None, "cache")


def test_a_client_in_a_cycle_with_its_callback_is_collected(daemon: Daemon) -> None:
    def abandon() -> None:
        client = membroker.connect("capped")
        cache = [client.allocate(1)]
        client.on_pressure(lambda pressure: cache.clear())

    abandon()
    gc.collect()
    assert eventually(lambda: daemon.device().clients == ())
