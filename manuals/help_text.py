"""Reads a program's commands and options from what its --help prints."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

HEADING = re.compile(r"(positionals|options|subcommands):", re.IGNORECASE)
WORD = r"[a-z][a-z0-9_-]*"
DEFAULT = r"(?: \(default\))?"


@dataclass
class Argument:
    """An option, or a positional argument."""

    names: list[str]
    value: str  # How the help names its value; empty for a flag.
    required: bool
    about: str

    @property
    def choices(self) -> list[str]:
        """The words that it takes, if the help lists them as `a|b` or as "a (default) or b"."""
        if "|" in self.value:
            return [word for word in self.value.split("|") if word.islower()]
        if re.fullmatch(f"{WORD}{DEFAULT}(, {WORD}{DEFAULT})* or {WORD}{DEFAULT}", self.about):
            return re.split(", | or ", self.about.replace(" (default)", ""))
        return []


@dataclass
class Command:
    words: list[str]  # The program's name, then the subcommands that lead here.
    about: str = ""
    positionals: list[Argument] = field(default_factory=list)
    options: list[Argument] = field(default_factory=list)
    commands: list["Command"] = field(default_factory=list)
    notes: str = ""  # What follows the tables: paragraphs and examples.

    @property
    def name(self) -> str:
        return " ".join(self.words)

    @property
    def runs_a_command(self) -> bool:
        """Whether another program's command line follows `--`."""
        return 'The command follows "--"' in self.notes

    def walk(self) -> Iterator["Command"]:
        yield self
        for command in self.commands:
            yield from command.walk()


def read_rows(lines: list[str]) -> list[tuple[str, str]]:
    """A table's rows as (term, description). A long term has its description on the next line."""
    rows: list[tuple[str, str]] = []
    for line in lines:
        if line.startswith(" " * 12):
            rows[-1] = (rows[-1][0], f"{rows[-1][1]} {line.strip()}".strip())
        else:
            term, _, about = re.sub(", +-", ",-", line.strip(), count=1).partition("  ")
            rows.append((term, about.strip()))
    return rows


def to_argument(term: str, about: str) -> Argument:
    names, *rest = term.split()
    value = " ".join(word for word in rest if word not in ("REQUIRED", "..."))
    return Argument(names.split(","), value, "REQUIRED" in rest, about)


def read_command(program: Path, subcommands: tuple[str, ...] = ()) -> Command:
    text = subprocess.run(
        [program, *subcommands, "--help"], check=True, capture_output=True, text=True
    ).stdout
    introduction, *blocks = re.split(r"\n{2,}", text.strip())
    command = Command([program.name, *subcommands], introduction.splitlines()[0].rstrip("."))
    notes = []
    for block in blocks:
        title, *lines = block.splitlines()
        if not HEADING.fullmatch(title):
            notes.append(block)
        elif title.lower() == "subcommands:":
            names = [name for name, _ in read_rows(lines)]
            command.commands = [read_command(program, (*subcommands, name)) for name in names]
        else:
            table = command.options if title.lower() == "options:" else command.positionals
            table += [to_argument(*row) for row in read_rows(lines)]
    if not command.options:
        raise ValueError(f"`{command.name} --help` has no table of options:\n{text}")
    command.notes = "\n\n".join(notes)
    return command
