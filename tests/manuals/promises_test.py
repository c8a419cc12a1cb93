"""docs/promises.md, held to the tests that it names."""

import re
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
PAGE = TESTS.parent / "docs/promises.md"
DEFINITION = re.compile(r"^(?:TEST(?:_[FP])?\(\s*\w+,\s*|def (?=test_))(\w+)", re.MULTILINE)


def defined() -> set[str]:
    files = [file for end in ("cc", "cpp", "py") for file in TESTS.rglob(f"*_test.{end}")]
    return {name for file in files for name in DEFINITION.findall(file.read_text("utf-8"))}


def promises() -> list[tuple[str, list[str]]]:
    """Each row of the page's tables, with the names in its last cell."""
    rows = re.findall(r"^\| (.*) \|(.*)\|$", PAGE.read_text("utf-8"), re.MULTILINE)
    return [(row, re.findall(r"[^`,\s]+", cell)) for row, cell in rows if cell != " Tests "]


def named() -> set[str]:
    return {name for _, names in promises() for name in names}


def test_every_promise_names_a_test() -> None:
    assert promises()
    assert [row for row, names in promises() if not names] == []


def test_every_test_that_the_page_names_exists() -> None:
    assert named() - defined() == set()
