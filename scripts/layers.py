"""Checks that includes point only to earlier layers, and that Python imports form no circle.

A folder with sub-folders lists them in the table of its README.md, lowest layer first. The files in
the folder itself are the highest layer, unless a row `./` gives them another place.
"""

import argparse
import ast
import functools
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each top-level folder may include besides itself. Tests and examples may include anything.
TOP_LEVEL = {
    "common": (),
    "proto": ("common",),
    "daemon": ("common", "proto"),
    "client": ("common", "proto"),
}
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
README_ROW = re.compile(r"^\| `([\w.]+)/` \|", re.MULTILINE)
PACKAGE_PARENT = Path("client/python")


@functools.cache
def layers_of(folder: Path) -> list[str]:
    readme = folder / "README.md"
    layers = README_ROW.findall(readme.read_text("utf-8")) if readme.exists() else []
    return layers if "." in layers else [*layers, "."]


def include_fault(source: Path, header: Path) -> str | None:
    """Why `source` may not include `header`, if it may not."""
    own, other = (*source.parent.parts, "."), (*header.parent.parts, ".")
    if own == other:
        return None
    depth = next(i for i, (one, two) in enumerate(zip(own, other, strict=False)) if one != two)
    if depth == 0:
        return None if other[0] in TOP_LEVEL[own[0]] else f"{own[0]}/ may not use {other[0]}/"
    folder = Path(*own[:depth])
    layers = layers_of(folder)
    for layer in (own[depth], other[depth]):
        if layer not in layers:
            return f"{folder}/README.md has no row for {layer}/"
    if layers.index(other[depth]) < layers.index(own[depth]):
        return None
    return f"{other[depth]}/ comes after {own[depth]}/ in {folder}/README.md"


def include_faults(sources: list[Path]) -> Iterator[str]:
    for source in sources:
        for header in map(Path, INCLUDE.findall(source.read_text("utf-8"))):
            if header.is_file() and (fault := include_fault(source, header)):
                yield f"{source} includes {header}, but {fault}"


def imported_names(source: Path) -> Iterator[str]:
    """Also those that are imported inside functions, or only for the type checker."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "", *(f"{node.module}.{name.name}" for name in node.names))


def import_faults(sources: list[Path]) -> Iterator[str]:
    modules = {".".join(s.relative_to(PACKAGE_PARENT).with_suffix("").parts): s for s in sources}
    graph = {name: modules.keys() & set(imported_names(path)) for name, path in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "these modules import each other in a circle: " + ", ".join(error.args[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="relative to the current folder")
    files = [file for file in parser.parse_args().files if file.parts[0] in TOP_LEVEL]
    python = [f for f in files if f.suffix == ".py" and f.is_relative_to(PACKAGE_PARENT)]
    cpp = [file for file in files if file.suffix in (".c", ".cc", ".cpp", ".h", ".hpp")]
    faults = [*include_faults(cpp), *import_faults(python)]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
