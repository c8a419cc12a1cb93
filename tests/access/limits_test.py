"""Clients that are slow, broken or past a limit, and the others beside them."""

import json
import os
import random
import signal
import socket
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from machine import ANN, BOB, GIB, MIB, PATIENCE, SERVICE, Machine, eventually, fails, needs_users

DATA, HEADERS, SETTINGS, WINDOW_UPDATE, CONTINUATION = 0, 1, 4, 8, 9
END_STREAM, END_HEADERS = 1, 4
TOO_MANY = "OUT_OF_RANGE"


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0)


def headers(stream: int, method: str, encoding: str = "identity") -> bytes:
    fields = {":method": "POST", ":scheme": "http", ":path": f"/membroker.v1.{method}"}
    fields |= {":authority": "test", "content-type": "application/grpc", "te": "trailers"}
    fields["grpc-encoding"] = encoding
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    return frame(HEADERS, END_HEADERS, stream, block.encode())


def empty_call(stream: int, method: str) -> bytes:
    return headers(stream, method) + frame(DATA, END_STREAM, stream, bytes(5))


def unfinished_call(stream: int) -> bytes:
    """It announces a request of 3 GiB."""
    return headers(stream, "Broker/Free") + frame(DATA, 0, stream, b"\0" + (3 * GIB).to_bytes(4))


def compressed_call(stream: int, size: int) -> bytes:
    """Its request inflates to `size` zeros."""
    packer = zlib.compressobj()
    packed = b"".join(packer.compress(bytes(MIB)) for _ in range(size // MIB)) + packer.flush()
    message = b"\1" + len(packed).to_bytes(4) + packed
    pieces = (frame(DATA, 0, stream, message[n : n + 1000]) for n in range(0, len(message), 1000))
    return headers(stream, "Broker/Free", "deflate") + b"".join(pieces)


def dial(machine: Machine, sent: bytes = b"") -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(str(machine.socket))
    with suppress(BrokenPipeError, ConnectionResetError):
        connection.sendall(sent)
    return connection


def frames(connection: socket.socket) -> Iterator[tuple[int, int, bytes]]:
    """The kind, the stream and the payload of each, until the daemon hangs up."""
    with connection.makefile("rb") as incoming, suppress(ConnectionResetError):
        while header := incoming.read(9):
            yield header[3], int.from_bytes(header[5:]), incoming.read(int.from_bytes(header[:3]))


def first_refused(connection: socket.socket, words: bytes) -> int:
    return next(stream for _, stream, payload in frames(connection) if words in payload)


def resident(machine: Machine, peak: bool = False) -> int:
    status = Path(f"/proc/{machine.daemon.pid}/status").read_text()
    return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024


def test_silent_and_garbled_connections_hold_nobody_up(machine: Machine) -> None:
    machine.start()
    whole = GREETING + empty_call(1, "Admin/GetStatus")
    halves = [dial(machine, whole[:length]) for length in range(len(whole))]
    noise = random.Random(1)
    for start in (b"", GREETING, whole):
        halves += [dial(machine, start + noise.randbytes(2000)) for _ in range(10)]
    endless_headers = frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1) * 10_000
    for hopeless in (b"GET / HTTP/1.1\r\n\r\n" * 2, GREETING + endless_headers):
        assert all(kind != DATA for kind, _, _ in frames(dial(machine, hopeless)))
    for packet in (b"x", noise.randbytes(100), bytes(70_000)):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            line.connect(f"{machine.socket}.fd")
            line.send(packet)
            assert line.recv(100) == b""
    assert machine.serves()

    # One that was only slow is served too.
    halves[40].sendall(whole[40:])
    assert any(kind == DATA and b"default" in text for kind, _, text in frames(halves[40]))


def test_a_huge_request_is_refused_before_it_has_arrived(machine: Machine) -> None:
    machine.start()
    peer = machine.peer()
    huge = peer.call("Attach", domain="x" * (5 * MIB))
    assert fails(huge, "RESOURCE_EXHAUSTED", "the limit of 4194304 bytes; split it up")
    assert fails(peer.call("Attach", domain="x" * MIB), TOO_MANY, "limit for Attach is 262144")
    assert fails(peer.call("Attach", domain="x" * 129), "INVALID_ARGUMENT", "limit is 128")
    assert fails(peer.call("Attach", domain="x/" * 8 + "x"), "INVALID_ARGUMENT", "limit is 8")
    assert peer.attach() == "default"
    crowded = peer.ask("SealShared", metadata={"tensors": [{}] * 70_000})
    assert fails(crowded, TOO_MANY, "more than 65536 tensors")


def test_compressed_requests_are_served_within_the_same_limits(machine: Machine) -> None:
    machine.start()
    for compression in ("Gzip", "Deflate"):
        peer = machine.peer()
        peer.do("connect", str(machine.socket), compression)
        peer.attach()
        use = peer.ask("OpenShared", name=compression, mode="SHARED_MODE_CREATE")["use_id"]
        assert "id" in peer.ask("SealShared", use_id=use, metadata={"user_data": "AAAA" * 900_000})
        huge = peer.call("Attach", domain="x" * (5 * MIB))
        assert fails(huge, "RESOURCE_EXHAUSTED", "the limit of 4194304 bytes; split it up")


def test_a_request_that_inflates_past_the_limit_takes_no_memory(machine: Machine) -> None:
    machine.start()
    before = resident(machine, peak=True)
    connection = dial(machine, GREETING + compressed_call(1, 60 * MIB))
    assert first_refused(connection, b"the limit of 4194304 bytes") == 1
    assert machine.serves()
    assert resident(machine, peak=True) - before < 40 * MIB


def test_inflated_bytes_count_against_their_user(machine: Machine) -> None:
    machine.start()
    # The first window of 64 KiB holds these, which inflate to 52 MiB.
    calls = b"".join(compressed_call(stream, 4 * MIB) for stream in range(1, 2 * 13, 2))
    connections = [dial(machine) for _ in range(8)]
    for connection in connections:
        connection.sendall(GREETING + calls)

    def answers(connection: socket.socket) -> bytes:
        ends = (text for kind, _, text in frames(connection) if kind == HEADERS)
        return b"".join(islice(ends, 13))

    assert any(b"67108864 bytes in open requests" in answers(each) for each in connections)
    assert machine.serves()


def test_large_metadata_reaches_every_waiter_of_a_seal(machine: Machine) -> None:
    machine.start()
    peer = machine.peer()
    peer.attach()
    use = peer.ask("OpenShared", name="model", mode="SHARED_MODE_CREATE")["use_id"]
    wish = {**peer.client, "name": "model", "wait_ms": 600_000}
    waits = [peer.do("start", "OpenShared", wish) for _ in range(12)]
    assert eventually(lambda: int(peer.call("ListShared")["buffers"][0].get("waiters", 0)) == 12)
    metadata = {"user_data": "AAAA" * (MIB // 2)}  # In base64: 18 MiB for all of them.
    assert "id" in peer.ask("SealShared", use_id=use, metadata=metadata)
    assert machine.serves()
    assert all(peer.next(wait)["buffer"]["metadata"] == metadata for wait in waits)


def test_unfinished_requests_are_limited_in_bytes(machine: Machine) -> None:
    machine.start()
    connection = dial(machine, GREETING)
    answers = frames(connection)
    windows = defaultdict[int, int](lambda: 65535)  # By stream; 0 is the connection's.
    for sent in range(0, 66 * MIB, 16384):
        stream = 2 * (sent // MIB) + 1
        start = unfinished_call(stream) if sent % MIB == 0 else b""
        size = 16384 + (5 if start else 0)
        while min(windows[0], windows[stream]) < size:
            kind, about, payload = next(answers)
            if kind == HEADERS:
                assert b"67108864 bytes in open requests" in payload and about == 129
                assert machine.serves()
                return
            windows[about] += int.from_bytes(payload) if kind == WINDOW_UPDATE else 0
        connection.sendall(start + frame(DATA, 0, stream, bytes(16384)))
        windows[0] -= size
        windows[stream] -= size
    raise AssertionError("no request was refused")


def test_open_calls_are_limited_until_their_connection_closes(machine: Machine) -> None:
    machine.start()
    many = dial(machine, GREETING + b"".join(map(unfinished_call, range(1, 2 * 8200, 2))))
    assert first_refused(many, b"8192 open calls") == 2 * 8192 + 1
    assert machine.serves()

    many.close()
    again = GREETING + empty_call(1, "Admin/ListDomains")

    def is_answered() -> bool:
        texts = (text for kind, _, text in frames(dial(machine, again)) if kind == HEADERS)
        return b"open calls" not in next(texts)

    assert eventually(is_answered)


def test_replies_to_a_stopped_client_become_errors_past_their_limit(machine: Machine) -> None:
    machine.start()
    filler, stopped = machine.peer(), machine.peer()
    for peer in (filler, stopped):
        peer.attach()
    use = filler.ask("OpenShared", name="model", mode="SHARED_MODE_CREATE")["use_id"]
    wish = {**stopped.client, "name": "model", "wait_ms": 600_000}
    waits = [stopped.do("start", "OpenShared", wish) for _ in range(200)]
    assert eventually(lambda: int(filler.call("ListShared")["buffers"][0].get("waiters", 0)) == 200)
    stopped.process.send_signal(signal.SIGSTOP)
    # In base64: 768 KiB.
    assert "id" in filler.ask("SealShared", use_id=use, metadata={"user_data": "A" * MIB})
    # Large replies leave one at a time and in order, so this one comes after all of those.
    filler.ask("CloseShared", use_id=filler.ask("OpenShared", name="model")["use_id"])
    stopped.process.send_signal(signal.SIGCONT)
    replies = [stopped.next(wait) for wait in waits]
    granted = [reply for reply in replies if "use_id" in reply]
    refused = [reply for reply in replies if fails(reply, TOO_MANY, "replies unread")]
    assert len(granted) + len(refused) == 200
    assert 0 < len(granted) <= 64 * MIB // (768 << 10) + 1

    # The opens that failed have left nothing that keeps the buffer.
    for opened in granted:
        assert stopped.ask("CloseShared", use_id=opened["use_id"]) == {}
    users = filler.call("ListShared")["buffers"][0]["users"]
    assert [user["pid"] for user in users] == [filler.process.pid]


def test_a_flood_whose_replies_go_unread_holds_nobody_up_and_takes_little(machine: Machine) -> None:
    machine.start("".join(f"[[domain]]\nname = '{n:0128}'\n" for n in range(1000)))
    before = resident(machine)
    # Answered, these would take 1 GiB.
    calls = b"".join(empty_call(stream, "Admin/GetStatus") for stream in range(1, 12_000, 2))
    with dial(machine, GREETING + calls):
        assert machine.serves()
        assert len(machine.device()["domains"]) == 1001
        # The sanitizers' own records count too.
        sanitized = "san.so" in Path(f"/proc/{machine.daemon.pid}/maps").read_text()
        assert sanitized or resident(machine) - before < 256 * MIB


def test_a_client_stopped_in_mid_call_holds_nobody_up(machine: Machine) -> None:
    machine.start()
    stopped, holder = machine.peer(), machine.peer()
    for peer in (stopped, holder):
        peer.attach()
    stopped.follow("Listen", **stopped.client)
    stopped.ask("Offer", idle=True, callback=True)
    stopped.hold(2 * GIB)
    segment = holder.hold(5 * GIB)
    wish = {**stopped.client, "size_bytes": 4 * GIB, "attempt": {"wait_ms": 600_000}}
    waiting = stopped.do("start", "Allocate", wish)
    assert eventually(lambda: machine.device()["waiters"] == 1)
    stopped.process.send_signal(signal.SIGSTOP)

    assert holder.ask("Free", ids=[segment]) == {}
    # It is asked for memory only once its own grant is complete.
    assert eventually(lambda: "did not answer" in holder.refusal(3 * GIB) + machine.output("why"))
    assert machine.serves()
    stopped.process.send_signal(signal.SIGCONT)
    assert "grant" in stopped.next(waiting)


def test_reports_and_followers_are_limited(machine: Machine) -> None:
    machine.start()
    peer = machine.peer()
    report = {"heaps": [{"device": 1, "members": [{"name": "x" * (MIB - 100)}]}]}
    outcomes = []
    for _ in range(34):
        peer.attach()
        outcomes.append(peer.ask("Report", report=report))
    assert outcomes[:31] == [{}] * 31
    assert fails(outcomes[-1], TOO_MANY, "33554432 bytes in clients' reports")

    followers = peer.do("repeat", "WatchFailures", peer.client, 2000)
    assert fails(followers, TOO_MANY, "1024 streams") and followers["count"] == 1024
    assert machine.serves()
    peer.ask("Detach")
    assert eventually(lambda: "code" not in peer.call("ReadEvents", follow=True))


@needs_users
def test_one_users_connections_lock_out_neither_others_nor_the_operator(machine: Machine) -> None:
    machine.start(under=["prlimit", "--nofile=400"])
    ann = machine.peer(ANN)
    ann.do("hoard", 50)
    assert fails(ann.call("Attach"), TOO_MANY, f"user {ANN.uid} may have 50 connections")
    ann.do("hoard", 500)
    assert machine.serves(BOB)

    bob = machine.peer(BOB)
    assert eventually(lambda: not machine.device()["clients"])
    bob.do("hoard", 25)
    assert fails(bob.call("Attach"), TOO_MANY, "all users together may have 75 connections")
    assert machine.serves()
    ann.do("release")
    assert eventually(lambda: machine.cli("status", user=ANN)[0] == 0)


@needs_users
def test_tickets_that_go_unread_leave_descriptors_for_the_others(machine: Machine) -> None:
    # Linux counts a user's descriptors in flight against the same limit, unless that is root.
    machine.start(user=SERVICE, under=["prlimit", "--nofile=400"])
    ann = machine.peer(ANN)
    ann.attach()
    ann.do("ignore_tickets", int(ann.hold(2 * MIB)), 40)
    for _ in range(3):
        assert machine.serves(BOB)


def test_a_ring_file_that_is_cut_short_is_made_anew(machine: Machine) -> None:
    machine.start()
    ring = machine.socket.with_name("failures-0.ring")
    peer = machine.peer()
    peer.attach()
    peer.refusal(9 * GIB)
    follower = machine.spawn(*machine.cli_command(), "events", "--file", ring, "--follow", "--json")
    assert follower.stdout and json.loads(follower.stdout.readline())["sequence"] == 1

    os.truncate(ring, 0)
    assert peer.call("ReadEvent", sequence=1) == {"state": "READ_STATE_OVERWRITTEN"}
    peer.refusal(10 * GIB)
    record = json.loads(follower.stdout.readline())
    assert (record["sequence"], record["requested_bytes"]) == (2, 10 * GIB)
    assert "failures-0.ring' was cut short" in machine.log()
