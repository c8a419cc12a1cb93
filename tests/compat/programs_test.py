"""Programs that are built in unusual ways."""

from pathlib import Path

import pytest
from installations import Installation
from locations import PROGRAMS, SOURCES
from outcomes import Outcome, outcome_of, output_of


@pytest.mark.parametrize("sanitizer", ["", "_address", "_thread", "_undefined"])
@pytest.mark.parametrize("program", ["allocate", "allocate_linked"])
def test_plain_and_sanitized_programs(
    installation: Installation, program: str, sanitizer: str
) -> None:
    installation.check(PROGRAMS / (program + sanitizer))


@pytest.mark.parametrize("program", ["no_cuda", "static"])
def test_programs_without_cuda(installation: Installation, program: str) -> None:
    command = [PROGRAMS / program, "two words", ""]
    expected = Outcome(7, "two words\n\n")
    assert outcome_of(command) == outcome_of(installation.capped(command)) == expected


def test_the_driver_is_found_only_once_it_is_loaded(installation: Installation) -> None:
    command = [PROGRAMS / "look_for_driver"]
    expected = Outcome(0, "at the start: absent\nonce it is loaded: found\n")
    assert outcome_of(command) == outcome_of(installation.capped(command)) == expected


@pytest.fixture(scope="module")
def go_programs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("go")
    for name, cgo in (("with_cgo", 1), ("pure", 0)):
        output_of("go", "build", "-o", folder / name, SOURCES / f"{name}.go", CGO_ENABLED=cgo)
    return folder


@pytest.mark.slow
def test_go_with_cgo(installation: Installation, go_programs: Path) -> None:
    installation.check(go_programs / "with_cgo")


@pytest.mark.slow
def test_a_child_of_pure_go(installation: Installation, go_programs: Path) -> None:
    installation.check(go_programs / "pure", PROGRAMS / "allocate")
