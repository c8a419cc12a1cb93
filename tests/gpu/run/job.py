"""What the checks share: the broker's view of the job that they run in."""

import json
import os
import subprocess
import time
from collections.abc import Callable

MIB = 1 << 20
GIB = 1 << 30
BLOCK = 64 * MIB


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def saw(text: str) -> None:
    """Adds to this check's line of the table."""
    print(f"saw: {text}", flush=True)


def eventually(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def membroker(*arguments: str) -> str:
    """Runs the command line as a program outside the job."""
    outside = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "MEMBROKER_DOMAIN")}
    return subprocess.check_output(["membroker", *arguments], env=outside, text=True)


def ledger(field: str) -> int:
    """A figure of this job in `membroker status`."""
    domains = json.loads(membroker("status", "--json"))["devices"][0]["domains"]
    return int(next(d for d in domains if d["name"] == os.environ["MEMBROKER_DOMAIN"])[field])


def stop_at_cap(
    allocate: Callable[[int], object],
    is_out_of_memory: Callable[[Exception], bool],
    taken: int = 0,
) -> None:
    """Asks for twice the cap, and then for blocks until one is refused. Drops them all again.

    `taken` is what the job is known to hold already.
    """

    def granted(size: int) -> bool:
        try:
            blocks.append(allocate(size))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            errors.add(type(error).__name__)
            return False
        return True

    blocks: list[object] = []
    errors: set[str] = set()
    cap = ledger("max_bytes")
    expect(not granted(2 * cap), "twice the cap was granted")
    while granted(BLOCK):
        expect(taken + len(blocks) * BLOCK <= cap, "the job got past its cap")
    got, held = len(blocks) * BLOCK, ledger("held_bytes")
    blocks.clear()
    figures = f"{got // MIB} MiB more, with {held // MIB} of {cap // MIB} MiB on the ledger"
    expect(max(taken + got, cap - 2 * BLOCK) <= held <= cap, f"refused after {figures}")
    expect(got >= (cap - taken) // 2, f"refused after only {figures}")
    saw(f"{', '.join(errors)} after {figures}")


def give_way(cached: Callable[[], int]) -> None:
    """Sits idle while another process asks for what only this one's cache can supply."""
    before = cached()
    expect(before >= GIB, f"the cache holds only {before // MIB} MiB")
    parent = os.environ["MEMBROKER_DOMAIN"].rpartition("/")[0]
    # A cache is only lent, so the borrower has to declare a peak.
    sizes = ["--size", "1536M", "--peak", "1536M"]
    membroker("hold", "--domain", parent, *sizes, "--wait", "20s", "--for", "10ms")
    after = cached()
    expect(after <= 512 * MIB, f"the waiter was served, but the cache has {after // MIB} MiB")
    saw(f"a waiter took the cache from {before // MIB} to {after // MIB} MiB")
