"""Waits, callbacks, signals, threads, fork and the interpreter's exit."""

import functools
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from support import GIB, MIB, PATIENCE, Daemon, Script, eventually, run

import membroker
from membroker import Action, Client, Failure, Pressure


def test_a_callback_in_another_thread_frees_what_python_waits_for(client: Client) -> None:
    holder = membroker.connect("capped")
    cache: list[membroker.Buffer] = []
    threads = []

    @holder.on_pressure
    def drop(pressure: Pressure) -> None:
        threads.append(threading.get_ident())
        cache.clear()

    for _ in range(100):
        cache.append(holder.allocate("768M", wait=PATIENCE))
        with client.allocate("512M", wait=PATIENCE) as buffer:
            assert (buffer.size, cache) == (512 * MIB, [])
        # A callback that is late must not take the next round's buffer.
        holder.on_pressure(drop)
    assert len(threads) >= 100 and threading.get_ident() not in threads


def test_idle_memory_is_asked_for_first(client: Client) -> None:
    holder = membroker.connect("capped")
    slack = holder.reserve("1GiB")
    pressed: list[Pressure] = []
    holder.on_pressure(pressed.append)
    holder.on_idle_pressure(lambda idle: slack.shrink(idle.bytes))
    with client.allocate("256MiB", wait=PATIENCE):
        assert eventually(lambda: slack.size == 768 * MIB)
    assert pressed == []


def test_the_failure_callback_makes_room_and_retries(client: Client) -> None:
    cache = [client.allocate("512MiB"), client.allocate("512MiB")]
    attempts = []

    @client.on_failure
    def spill(failure: Failure) -> Any:
        attempts.append(failure.callback_attempt)
        cache.pop().close()
        return Action.RETRY if cache else True

    assert client.allocate("1GiB").size == GIB
    assert (attempts, client.failure_generation) == ([1, 2], 1)
    assert [event.action for event in client.events()] == [Action.RETRY] * 2


@pytest.mark.parametrize(
    ("answer", "error"), [(lambda: 1 / 0, ZeroDivisionError), (list, TypeError)]
)
def test_a_failure_callback_that_raises_is_reported_and_latched(
    client: Client, monkeypatch: pytest.MonkeyPatch, answer: Any, error: type[Exception]
) -> None:
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    client.on_failure(lambda failure: answer())
    for _ in range(2):
        with pytest.raises(membroker.OutOfMemoryError):
            client.allocate("2GiB")
    assert reported == [error]
    assert [event.action for event in client.events()] == ["callback_panicked"] * 2


def test_an_exit_in_the_failure_callback_reaches_the_caller(daemon: Daemon, client: Client) -> None:
    client.on_failure(lambda failure: sys.exit(3))
    with client.allocate("1GiB"), pytest.raises(SystemExit):
        client.allocate(1, wait=None)
    assert (daemon.held(), daemon.device().waiters) == (0, 0)


def test_a_pressure_callback_may_raise_collect_and_close_its_client(
    client: Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    holder = membroker.connect("capped")
    cycle: list[object] = [holder.allocate("1GiB")]
    cycle.append(cycle)

    @holder.on_pressure
    def leave(pressure: Pressure) -> None:
        nonlocal cycle
        cycle = []
        holder.close()
        gc.collect()
        raise KeyError

    assert client.allocate("1GiB", wait=PATIENCE).size == GIB
    assert eventually(lambda: reported == [KeyError])


@pytest.mark.parametrize(
    "wait",
    [
        "client.allocate(1, wait=None)",
        "client.reserve(1, wait='1h')",
        "client.reserve(0).grow(1, wait=None)",
        "client.allocate(1, lazy=True).resolve(None)",
        "client.heap().allocate(1, wait=None)",
    ],
)
def test_ctrl_c_ends_a_wait_and_charges_nothing(daemon: Daemon, client: Client, wait: str) -> None:
    code = f"""
        client = membroker.connect("capped")
        try:
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        sys.stdin.read()
        print(client.allocate("1GiB").size)
    """
    with client.allocate("1GiB") as everything, Script(code) as waiter:
        assert eventually(lambda: daemon.device().waiters == 1)
        waiter.process.send_signal(signal.SIGINT)
        assert waiter.line() == "interrupted"
        assert daemon.device().waiters == 0
        everything.close()
        assert daemon.held() == 0
        assert waiter.finish() == str(GIB)


def test_a_signal_handler_runs_during_a_wait_and_may_end_it(client: Client) -> None:
    everything = client.allocate("1GiB")
    before = signal.signal(signal.SIGALRM, lambda *_: everything.close())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        assert client.allocate(1, wait=PATIENCE).size == 1
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("shared", [False, True])
def test_closing_ends_the_waits_of_other_threads(
    daemon: Daemon, client: Client, shared: bool
) -> None:
    allocate = functools.partial(client.create_shared, "name") if shared else client.allocate
    with client.allocate("1GiB"), ThreadPoolExecutor() as threads:
        with client.watch_failures() as failures:
            reader = threads.submit(list, failures)
            waiter = threads.submit(allocate, 1, wait=PATIENCE)
            assert eventually(lambda: "capped" in (client.describe_wait() or ""))
            client.close()
            assert isinstance(waiter.exception(), membroker.ClosedError)
        assert reader.result() == []
        assert daemon.device().waiters == 0


def test_threads_may_close_what_others_use(client: Client) -> None:
    def use(buffer: membroker.Buffer) -> None:
        with pytest.raises(membroker.ClosedError):
            while True:
                memoryview(buffer)[0] = 1

    with ThreadPoolExecutor() as threads:
        for _ in range(20):
            with client.allocate(1) as buffer:
                users = [threads.submit(use, buffer) for _ in range(2)]
            assert [user.result() for user in users] == [None, None]


def test_a_forked_child_fails_promptly_and_frees_nothing(daemon: Daemon) -> None:
    code = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = membroker.connect("capped")
        client.on_pressure(print)
        buffer, block = client.allocate(4), client.heap().allocate(4)
        view = buffer.view()
        memoryview(buffer)[:] = b"mine"
        held = client.usage().held_bytes
        if os.fork() == 0:
            for use in (membroker.connect, client.usage, buffer.view, block.view, view.__dlpack__):
                try:
                    use()
                except membroker.ForkedError:
                    print("refused")
            buffer.close()
            del block
            sys.exit(0)
        print(os.wait()[1], bytes(buffer), client.usage().held_bytes == held)
    """
    assert run(code).splitlines() == ["refused"] * 5 + ["0 b'mine' True"]


EXITS = {
    "live objects": """
        import numpy
        kept = [numpy.from_dlpack(full), client.heap().attach(7), client.watch_failures()]
        client.submission().retain(kept)
    """,
    "a waiting thread": """
        background(client.allocate, 1, wait=None)
        while not client.describe_wait():
            pass
    """,
    "a failure callback": """
        client.on_failure(for_ever)
        background(client.allocate, 1)
        running.wait()
    """,
    "a pressure callback": """
        client.on_pressure(for_ever)
        background(membroker.connect("capped").allocate, 1, wait=None)
        running.wait()
    """,
    "a finalizer": """
        class Slow:
            def __del__(self, main=threading.get_ident()):
                if threading.get_ident() != main:
                    for_ever(self)
        while not running.wait(0.05):
            client.park_after(None, Slow())
    """,
    "busy threads": """
        def churn(heap=membroker.connect("pooled").heap()):
            while True:
                heap.allocate(1).__dlpack__()
                running.set()
        background(churn)
        background(churn)
        running.wait()
    """,
}


@pytest.mark.parametrize("state", EXITS)
def test_python_exits_cleanly_with(daemon: Daemon, state: str) -> None:
    start = """
        import threading, time
        client = membroker.connect("capped")
        full = client.allocate("1GiB")
        running = threading.Event()

        def background(function, *arguments, **options):
            threading.Thread(target=function, args=arguments, kwargs=options, daemon=True).start()

        def for_ever(argument):
            running.set()
            while True:
                time.sleep(0.0001)
    """
    assert run(start + EXITS[state] + "    print('leaving')") == "leaving"
    assert eventually(lambda: daemon.device().held_bytes == 0)


def test_a_client_outlasts_the_daemon(daemon: Daemon, client: Client) -> None:
    failures: list[Failure] = []
    client.on_failure(failures.append)
    freed = client.allocate("768M")
    daemon.kill()
    freed.close()
    with pytest.raises(membroker.NoDaemonError, match="has not returned"):
        client.allocate("2M", wait=0.1)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.allocate, "512M", wait=PATIENCE)
        daemon.start()
        with waiter.result(), pytest.raises(membroker.OutOfMemoryError):
            assert daemon.held() == 512 * MIB
            client.allocate("2G")
    assert len(failures) == 1


def test_ctrl_c_ends_a_wait_for_the_daemon(daemon: Daemon) -> None:
    code = """
        client = membroker.connect("capped")
        print("connected")
        input()
        try:
            print("asking")
            client.allocate("2M", wait=600)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with Script(code) as script:
        assert script.line() == "connected"
        daemon.kill()
        print(file=script.process.stdin, flush=True)
        assert script.line() == "asking"
        with pytest.raises(subprocess.TimeoutExpired):
            script.process.wait(0.2)
        script.process.send_signal(signal.SIGINT)
        assert script.finish() == "interrupted"


def test_a_child_that_is_forked_after_a_failed_connect_outlasts_the_daemon(daemon: Daemon) -> None:
    code = """
        try:
            membroker.connect(socket=sys.argv[1])
        except membroker.NoDaemonError:
            if os.fork() == 0:
                client = membroker.connect("capped")
                print("connected")
                input()
                print(client.allocate("2M", wait=60).size)
            else:
                os.wait()
    """
    absent = daemon.socket.with_name("none.sock")
    imports = "membroker, os, sys, warnings; warnings.simplefilter('ignore')"
    with Script(code, absent, imports=imports) as script:
        assert script.line() == "connected"
        daemon.kill()
        daemon.start()
        print(file=script.process.stdin, flush=True)
        assert script.finish() == str(2 * MIB)
