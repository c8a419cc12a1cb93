"""What `run` costs a program that has the card to itself. The two sides take turns."""

import contextlib
import sys
import time
from pathlib import Path
from typing import IO, TypedDict

from processes import Broker, Child
from tenants import PEAK, WARM_UP_SECONDS

# Each prints a line once it has its first device memory.
FIRST_ALLOCATION = {
    "Start-up, PyTorch": "import torch; print(torch.ones(1, device='cuda').item(), flush=True)",
    "Start-up, the driver alone": """
from ctypes import CDLL, byref, c_size_t, c_void_p
cuda, context, memory = CDLL("libcuda.so.1"), c_void_p(), c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuMemAlloc_v2(byref(memory), c_size_t(1)) == 0
print(flush=True)
""",
}
# Two processes of one program differ by a little, so each side has several.
TRAINERS = 3
TRAINING_STEP = Path(__file__).with_name("training_step.py")


class Timings(TypedDict):
    """Milliseconds. Samples with the same index were taken one after the other."""

    without: list[float]
    under_run: list[float]


def order(turn: int) -> tuple[bool, bool]:
    """Whether each of a turn's two samples is under `run`. Neither side always goes first."""
    return (False, True) if turn % 2 else (True, False)


def training_step(broker: Broker, log: IO[str], turns: int) -> Timings:
    return take_turns(broker.run(PEAK), TRAINING_STEP, log, turns)


def take_turns(run: list[str], script: Path, log: IO[str], turns: int) -> Timings:
    """The script answers each line of its input with a time in milliseconds."""
    command = [sys.executable, str(script)]
    samples: dict[bool, list[float]] = {False: [], True: []}
    with contextlib.ExitStack() as stack:
        sides = {
            brokered: [
                stack.enter_context(Child((run if brokered else []) + command, log))
                for _ in range(TRAINERS)
            ]
            for brokered in samples
        }
        everyone = sides[False] + sides[True]
        for child in everyone:
            child.say("warm up")
        for child in everyone:
            child.hear(time.monotonic() + WARM_UP_SECONDS)
        for turn in range(turns * TRAINERS):
            for brokered in order(turn):
                child = sides[brokered][turn % TRAINERS]
                child.say("train")
                samples[brokered].append(float(child.hear(time.monotonic() + WARM_UP_SECONDS)))
        for child in everyone:
            child.hang_up()
    return Timings(without=samples[False], under_run=samples[True])


def start_up(broker: Broker, log: IO[str], turns: int, program: str) -> Timings:
    samples: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(turns):
        for brokered in order(turn):
            prefix = broker.run(PEAK) if brokered else []
            began = time.monotonic()
            with Child([*prefix, sys.executable, "-c", program], log) as child:
                child.hear(began + WARM_UP_SECONDS)
                samples[brokered].append((time.monotonic() - began) * 1000)
    return Timings(without=samples[False], under_run=samples[True])
