"""Starts the programs that the wheel holds. It stands apart so as not to load the library."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    # Python changes both as it starts, and the command of `membroker run` would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    environment = {key: value for key, equals, value in entries if key and equals}
    program = Path(__file__).parent / "membroker" / "bin" / name
    os.execve(program, [name, *sys.argv[1:]], environment)


def membroker() -> NoReturn:
    _become("membroker")


def membrokerd() -> NoReturn:
    _become("membrokerd")
