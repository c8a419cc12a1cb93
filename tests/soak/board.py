"""The soak's side of board.h."""

import fcntl
import mmap
from pathlib import Path

FIELDS = ("counts", "held", "grants", "refusals", "verified", "fullest", "phase")


class Board:
    def __init__(self, path: Path, rows: int) -> None:
        self.path = path
        path.write_bytes(bytes(8 * len(FIELDS) * rows))
        self._file = path.open("r+b")
        self._words = memoryview(mmap.mmap(self._file.fileno(), 0)).cast("Q")

    def column(self, field: str) -> list[int]:
        return list(self._words[FIELDS.index(field) :: len(FIELDS)])

    def set(self, row: int, **values: int) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        for field, value in values.items():
            self._words[row * len(FIELDS) + FIELDS.index(field)] = value
        fcntl.flock(self._file, fcntl.LOCK_UN)
