#!/usr/bin/env python3
"""Keeps a bundle from holding the programs and libraries twice, in its folders and in the wheel.

hollow_wheel.py split WHEEL    moves them out of the wheel, into the bundle where this script lies
hollow_wheel.py join FOLDER    writes the whole wheel to FOLDER again, and prints its path
"""

import re
import sys
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).parent
SUFFIX = ".hollow"


def place_in_bundle(member: zipfile.ZipInfo) -> Path | None:
    match = re.fullmatch(r"membroker/((bin|lib)/[^/]+)", member.filename)
    return match and BUNDLE / match[1]


def split(wheel: Path) -> None:
    hollow_path = BUNDLE / (wheel.name + SUFFIX)
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(hollow_path, "w") as hollow:
        for member in whole.infolist():
            data = whole.read(member)
            if place := place_in_bundle(member):
                place.write_bytes(data)
            hollow.writestr(member, b"" if place else data)
    wheel.unlink()


def join(folder: Path) -> None:
    [hollow_path] = BUNDLE.glob(f"*{SUFFIX}")
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / hollow_path.stem
    with zipfile.ZipFile(hollow_path) as hollow, zipfile.ZipFile(wheel, "w") as whole:
        for member in hollow.infolist():
            place = place_in_bundle(member)
            data = place.read_bytes() if place else hollow.read(member)
            whole.writestr(member, data, compresslevel=1)
    print(wheel)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["split", wheel]:
            split(Path(wheel))
        case ["join", folder]:
            join(Path(folder))
        case _:
            sys.exit(__doc__)
