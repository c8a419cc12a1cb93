"""Runs clang-tidy in parallel, skipping the files that passed and have not been rebuilt since."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parent.parent / ".clang-tidy"
# A .cpp file includes RMM or PyTorch, whose headers Debian 12's usual clang-tidy cannot parse.
LINTERS = {".c": "clang-tidy", ".cc": "clang-tidy", ".cpp": "clang-tidy-19"}


@dataclass(frozen=True)
class Unit:
    """One source file, as the build compiles it."""

    source: Path
    directory: Path
    flags: list[str]
    # The build renews it whenever the source, one of its headers or a flag changes.
    object_file: Path

    @property
    def stamp(self) -> Path:
        return self.object_file.with_suffix(f".{self.source.stem}.tidy")

    def passed_already(self) -> bool:
        inputs = (self.source, self.object_file, CONFIGURATION)
        if not all(path.exists() for path in (self.stamp, *inputs)):
            return False
        return all(path.stat().st_mtime < self.stamp.stat().st_mtime for path in inputs)


def parts_of(source: Path) -> list[Path]:
    """The project's files behind one compiler call: CMake may have joined several."""
    if source.parent.name != "Unity":
        return [source.resolve()]
    names = re.findall(r'^#include "(.*)"$', source.read_text(), re.MULTILINE)
    return [Path(name).resolve() for name in names]


def read_units(build: Path) -> dict[Path, Unit]:
    """A file that several targets compile gets only one unit."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        _compiler, *flags, _o, output, _c, source = shlex.split(entry["command"])
        directory = Path(entry["directory"])
        for path in parts_of(Path(source)):
            units[path] = Unit(path, directory, flags, directory / output)
    return units


def check(unit: Unit) -> bool:
    command = [LINTERS[unit.source.suffix], "--quiet", str(unit.source), "--", *unit.flags]
    result = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    unit.stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("build", type=Path, help="a build folder that is up to date")
    parser.add_argument("files", type=Path, nargs="+", help="headers are checked where included")
    arguments = parser.parse_args()

    units = read_units(arguments.build)
    sources = [path.resolve() for path in arguments.files if path.suffix in LINTERS]
    unbuilt = [path for path in sources if path not in units and path.suffix != ".cpp"]
    for path in unbuilt:
        print(f"{path}: no target compiles this file; add it to a CMakeLists.txt")
    due = [units[path] for path in sources if path in units and not units[path].passed_already()]
    print(f"checking {len(due)} of {len(sources)} files", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, due))
    return 0 if all(results) and not unbuilt else 1


if __name__ == "__main__":
    sys.exit(main())
