"""Other preloaded libraries, which come after the shim or before it."""

import shutil
from pathlib import Path

import pytest
from installations import Installation
from locations import PROGRAMS
from outcomes import output_of

LIBRARIES = {
    "jemalloc": "libjemalloc.so.2",
    "tcmalloc": "libtcmalloc_minimal.so.4",
    "asan": output_of("cc", "-print-file-name=libasan.so").strip(),
    "dlsym_wrapper": PROGRAMS / "libdlsym_wrapper.so",
}

each_library = pytest.mark.parametrize("library", LIBRARIES.values(), ids=list(LIBRARIES))
each_program = pytest.mark.parametrize("program", ["allocate", "allocate_linked"])


@each_library
@each_program
def test_a_library_that_the_caller_preloads(
    installation: Installation, program: str, library: object
) -> None:
    alone = installation.check(PROGRAMS / program, LD_PRELOAD=library)
    assert alone.errors == ""  # The loader only warns of a library that it cannot find.


@each_library
@each_program
def test_a_library_that_a_script_puts_first(
    installation: Installation, program: str, library: object
) -> None:
    script = 'LD_PRELOAD="$0 $LD_PRELOAD" exec "$1"'
    assert installation.check("sh", "-c", script, library, PROGRAMS / program).errors == ""


@each_program
def test_a_second_copy_of_the_shim(
    installation: Installation, program: str, tmp_path: Path
) -> None:
    copy = shutil.copy(installation.libraries / "libmembroker_preload.so", tmp_path)
    shutil.copy(installation.libraries / "libmembroker_agent.so", tmp_path)
    script = 'LD_PRELOAD="${LD_PRELOAD:+$LD_PRELOAD $0}" exec "$1"'
    assert installation.check("sh", "-c", script, copy, PROGRAMS / program).errors == ""


@pytest.mark.parametrize("tool", [["fakeroot"], ["faketime", "2001-02-03"]], ids=lambda t: t[0])
def test_a_tool_that_preloads(installation: Installation, tool: list[str]) -> None:
    installation.check(*tool, PROGRAMS / "allocate")
