"""Writes man pages: the programs' from their help, and the configuration file's from its docs."""

import re

from help_text import Argument, Command

FILE_PAGE = "membroker.toml"

# What the help leaves to the docs.
SOCKET_VARIABLE = ("MEMBROKER_SOCKET", "The daemon's socket, unless `--socket` names it.")
ENVIRONMENT = {
    "membroker": [
        SOCKET_VARIABLE,
        ("MEMBROKER_DOMAIN", "The enclosing job or domain. `run` and `env` set it."),
    ],
    "membrokerd": [
        SOCKET_VARIABLE,
        ("CUDA_VISIBLE_DEVICES", "The GPUs to serve; default all."),
        ("JOURNAL_STREAM", "Set by systemd. The log then has levels for journald, and no times."),
    ],
}


def section_of(page: str) -> int:
    return {"membroker": 1, FILE_PAGE: 5}.get(page, 8)


def literal(text: str) -> str:
    """Text that is shown as it is, and can be pasted into a shell."""
    for plain, escape in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ('"', r"\(dq")):
        text = text.replace(plain, escape)
    text = re.sub(r"[^\x00-\x7f]", lambda found: f"\\[u{ord(found[0]):04X}]", text)
    return re.sub(r"^\.", r"\\&.", text, flags=re.MULTILINE)


def prose(text: str) -> str:
    """Markdown's code spans and emphasis become bold, and its links their text."""
    text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", " ".join(text.split()))
    return re.sub(r"(`|\*\*)(.+?)\1", r"\\fB\2\\fR", literal(text))


def example(text: str) -> list[str]:
    return [".PP", ".RS 4", ".nf", literal(text), ".fi", ".RE"]


def item(term: str, about: str) -> list[str]:
    return [".TP", term, prose(about)]


def page(name: str, about: str, version: str, body: list[str], others: list[str]) -> str:
    references = [f"\\fB{literal(other)}\\fR({section_of(other)})" for other in others]
    head = f'.TH {literal(name.upper())} {section_of(name)} "" "membroker {version}"'
    purpose = f"{literal(name)} \\- {prose(about[0].lower() + about[1:])}"
    lines = [
        head,
        ".nh",
        ".ad l",
        ".SH NAME",
        purpose,
        *body,
        ".SH SEE ALSO",
        ", ".join(references),
    ]
    return "\n".join(lines) + "\n"


def term_of(argument: Argument) -> str:
    font = "B" if argument.names[0].startswith("-") else "I"
    names = ", ".join(f"\\f{font}{literal(name)}\\fR" for name in argument.names)
    return f"{names} \\fI{literal(argument.value)}\\fR" if argument.value else names


def synopsis(command: Command, options: list[Argument]) -> str:
    terms = [
        term_of(argument) if argument.required else f"[{term_of(argument)}]"
        for argument in command.positionals + options
    ]
    if command.commands:
        terms.append(r"\fICOMMAND\fR")
    if command.runs_a_command:
        terms.append(r"\fB\-\-\fR \fICOMMAND\fR...")
    return " ".join([f"\\fB{literal(command.name)}\\fR", *terms])


def notes_of(command: Command) -> list[str]:
    lines = []
    for block in filter(None, command.notes.split("\n\n")):
        title, _, rest = block.partition("\n")
        if title == "Examples:":
            lines += [".PP", title, *example(re.sub("^  ", "", rest, flags=re.MULTILINE))]
        else:
            # A line such as "Sizes: ..." is a paragraph of its own.
            for paragraph in re.split(r"\n(?=[A-Z][a-z ]+: )", block):
                lines += [".PP", prose(paragraph)]
    return lines


def program_page(program: Command, version: str, others: list[str]) -> str:
    own = [option for option in program.options if "--help" not in option.names]
    body = [".SH SYNOPSIS", synopsis(program, own), ".SH DESCRIPTION", prose(program.about + ".")]
    body += [*notes_of(program), ".SH OPTIONS"]
    for option in program.options:
        body += item(term_of(option), option.about)
    if program.commands:
        body.append(".SH COMMANDS")
    for command in list(program.walk())[1:]:
        options = [option for option in command.options if option not in program.options]
        body += [f'.SS "{literal(command.name)}"', synopsis(command, options)]
        body += [".PP", prose(command.about + ".")]
        for argument in command.positionals + options:
            body += item(term_of(argument), argument.about)
        body += notes_of(command)
    if program.name in ENVIRONMENT:
        body.append(".SH ENVIRONMENT")
        for variable, about in ENVIRONMENT[program.name]:
            body += item(f"\\fB{variable}\\fR", about)
    return page(program.name, program.about, version, body, others)


def table(block: str) -> list[str]:
    """Each row becomes an item: its first cell, then its last, then the others by their titles."""
    titles, _, *rows = [
        [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in block.splitlines()
    ]
    lines = []
    for term, *middle, about in rows:
        facts = [
            f"{title}: {cell}." for title, cell in zip(titles[1:], middle, strict=False) if cell
        ]
        lines += item(prose(term), " ".join([about, *facts]))
    return lines


def from_markdown(text: str) -> list[str]:
    lines = []
    for index, part in enumerate(re.split(r"^```.*\n", text, flags=re.MULTILINE)):
        if index % 2 == 1:
            lines += example(part.rstrip())
            continue
        for block in filter(None, part.strip().split("\n\n")):
            if block.startswith("#"):
                lines.append(f'.SS "{literal(block.lstrip("# ").replace("`", ""))}"')
            elif block.startswith("|"):
                lines += table(block)
            elif block.startswith("- "):
                for point in re.split(r"^- ", block, flags=re.MULTILINE)[1:]:
                    lines += [r".IP \(bu 2", prose(point)]
            else:
                lines += [".PP", prose(block)]
    return lines


def configuration_page(markdown: str, version: str, others: list[str]) -> str:
    """From the introduction and the section "Keys" of docs/configuration.md."""
    introduction, *sections = re.split(r"^## ", markdown, flags=re.MULTILINE)
    (keys,) = [section for section in sections if section.startswith("Keys\n")]
    body = []
    for title, text in (("DESCRIPTION", introduction), ("KEYS", keys)):
        lines = from_markdown(text.partition("\n")[2])
        body += [f".SH {title}", *lines[1 if lines[0] == ".PP" else 0 :]]
    return page(FILE_PAGE, "the configuration file of membrokerd", version, body, others)
