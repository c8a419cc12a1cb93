"""The portable build, in roots that have an old glibc and no C++ runtime.

conda-forge's sysroots hold the real loader and libraries of RHEL 7, 8 and 9 or their rebuilds.
"""

import os

import pytest
from installations import Installation, only
from locations import BUILD, ENVIRONMENTS, GCC_11, PORTABLE_BUILD, ROOT, SOURCES
from outcomes import Command, Outcome, assert_only_the_cap_differs, outcome_of, output_of

pytestmark = pytest.mark.slow

PROGRAMS = PORTABLE_BUILD / "tests/compat/bin"
PYTHON = GCC_11 / "bin/python"
each_supported_glibc = pytest.mark.parametrize("glibc", ["2.28", "2.34"])


def root_with(glibc: str) -> Command:
    """bwrap's options for a root with none of this machine's libraries or programs."""
    sysroot = only(ENVIRONMENTS / f"glibc-{glibc}", "*-conda-linux-gnu/sysroot")
    options: list[object] = ["--proc", "/proc", "--dev", "/dev", "--bind", "/tmp", "/tmp"]
    for folder in ("lib", "lib64", "usr/lib64"):
        options += ["--ro-bind", sysroot / "lib64", f"/{folder}"]
    for path in (ROOT, BUILD, PORTABLE_BUILD):
        options += ["--ro-bind", path, path]
    # manylinux promises this one too.
    options += ["--ro-bind", GCC_11 / "lib/libgcc_s.so.1", "/gcc/libgcc_s.so.1"]
    return [*options, "--setenv", "LD_LIBRARY_PATH", os.environ["LD_LIBRARY_PATH"] + ":/gcc"]


@each_supported_glibc
def test_the_root_has_that_glibc(glibc: str) -> None:
    script = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert output_of("bwrap", *root_with(glibc), PYTHON, "-c", script) == f"glibc {glibc}\n"


@pytest.mark.forms("wheel", "pod")
@each_supported_glibc
@pytest.mark.parametrize(
    "command",
    [[PROGRAMS / "allocate"], [PYTHON, SOURCES / "use_cuda.py", "numpy", "cuda"]],
    ids=["C", "Python"],
)
def test_a_capped_program(installation: Installation, glibc: str, command: Command) -> None:
    root = root_with(glibc)
    alone = outcome_of(["bwrap", *root, *command])
    assert_only_the_cap_differs(alone, outcome_of(installation.capped(command, root)))


@pytest.mark.forms("wheel")
@each_supported_glibc
def test_the_python_package(installation: Installation, glibc: str) -> None:
    command = ("bwrap", *root_with(glibc), PYTHON, SOURCES / "use_cuda.py", "membroker")
    assert "membroker: (2097152, 1)\n" in output_of(*command, **installation.variables)


@pytest.mark.forms("wheel")
@each_supported_glibc
def test_the_demo(installation: Installation, glibc: str) -> None:
    output_of("bwrap", *root_with(glibc), installation.programs / "membroker", "demo")


@pytest.mark.forms("pod")
def test_other_programs_still_run_in_a_pod_that_is_too_old_for_cuda(
    installation: Installation,
) -> None:
    root = root_with("2.17")
    command = [PYTHON, "-c", "print('fine')"]
    assert outcome_of(installation.capped(command, root)) == Outcome(0, "fine\n")
