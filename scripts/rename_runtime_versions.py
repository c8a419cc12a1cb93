#!/usr/bin/env python3
"""usage: rename_runtime_versions.py FILE...

Renames the C++ runtime's symbol versions in 64-bit ELF files: in a private copy of libstdc++, which
defines them, and in the files that use that copy. The loader matches a version by its name alone,
whatever library has it. So under the usual names the copy would serve any library that the process
loads later, and the files would seem, to auditwheel too, to need a new libstdc++ of the machine.
"""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# Each is as long as the name that it replaces, so that nothing in a file moves.
NEW_PREFIXES = {b"GLIBCXX_": b"MEMBCXX_", b"CXXABI_": b"MEMABI_"}
SHT_GNU_VERDEF, SHT_GNU_VERNEED = 0x6FFFFFFD, 0x6FFFFFFE


def elf_hash(name: bytes) -> int:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value


def word(data: bytearray, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


def chain(data: bytearray, entry: int, next_field: int) -> Iterator[int]:
    """The offsets of a list's entries, each of which holds the distance to the next."""
    yield entry
    while step := word(data, entry + next_field):
        entry += step
        yield entry


def versions(data: bytearray) -> Iterator[tuple[int, int]]:
    """For each version that the file defines or needs, the offsets of its name and of its hash."""
    table, entry_size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    sections = [
        struct.unpack_from("<4xI16xQ8xI", data, table + i * entry_size) for i in range(count)
    ]
    for kind, start, link in sections:
        if kind == SHT_GNU_VERDEF:
            for verdef in chain(data, start, 16):
                yield sections[link][1] + word(data, verdef + word(data, verdef + 12)), verdef + 8
        elif kind == SHT_GNU_VERNEED:
            for verneed in chain(data, start, 12):
                for vernaux in chain(data, verneed + word(data, verneed + 8), 12):
                    yield sections[link][1] + word(data, vernaux + 8), vernaux


def rename(path: Path) -> None:
    data = bytearray(path.read_bytes())
    for name, hash_field in versions(data):
        for old, new in NEW_PREFIXES.items():
            if data.startswith(old, name):
                data[name : name + len(new)] = new
        struct.pack_into("<I", data, hash_field, elf_hash(bytes(data[name : data.index(0, name)])))
    path.write_bytes(data)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        rename(Path(argument))
