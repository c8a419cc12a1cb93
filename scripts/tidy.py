"""Runs clang-tidy in parallel, skipping the units that passed and have not been rebuilt since."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parent.parent / ".clang-tidy"


@dataclass(frozen=True)
class Unit:
    """One call of the compiler. CMake may have joined several files for it, so that their headers
    are read only once."""

    source: Path
    directory: Path
    flags: list[str]
    # The build renews it whenever a source, one of its headers or a flag changes.
    object_file: Path

    @cached_property
    def parts(self) -> set[Path]:
        if self.source.parent.name != "Unity":
            return {self.source.resolve()}
        names = re.findall(r'^#include "(.*)"$', self.source.read_text(), re.MULTILINE)
        return {Path(name).resolve() for name in names}

    @property
    def linter(self) -> str:
        # A .cpp file includes RMM, whose headers Debian 12's usual clang-tidy cannot parse.
        newer = any(part.suffix == ".cpp" for part in self.parts)
        return "clang-tidy-19" if newer else "clang-tidy"

    @property
    def stamp(self) -> Path:
        return self.object_file.with_suffix(".tidy")

    def passed_already(self) -> bool:
        inputs = (*self.parts, self.object_file, CONFIGURATION)
        if not all(path.exists() for path in (self.stamp, *inputs)):
            return False
        return all(path.stat().st_mtime < self.stamp.stat().st_mtime for path in inputs)


def read_units(build: Path) -> Iterator[Unit]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        _compiler, *flags, _o, output, _c, source = shlex.split(entry["command"])
        directory = Path(entry["directory"])
        yield Unit(Path(source), directory, flags, directory / output)


def check(unit: Unit) -> bool:
    command = [unit.linter, "--quiet", f"--config-file={CONFIGURATION}", str(unit.source)]
    result = subprocess.run(
        [*command, "--", *unit.flags], cwd=unit.directory, capture_output=True, text=True
    )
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

    left = {path.resolve() for path in arguments.files if path.suffix in (".c", ".cc", ".cpp")}
    units = []
    for unit in read_units(arguments.build):
        # A file that several targets compile needs only one check.
        if unit.parts & left:
            units.append(unit)
            left -= unit.parts
    unbuilt = sorted(path for path in left if path.suffix != ".cpp")
    for path in unbuilt:
        print(f"{path}: no target compiles this file; add it to a CMakeLists.txt")
    due = [unit for unit in units if not unit.passed_already()]
    print(f"checking {len(due)} of {len(units)} units", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, due))
    return 0 if all(results) and not unbuilt else 1


if __name__ == "__main__":
    sys.exit(main())
