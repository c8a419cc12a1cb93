"""Writes the man pages and shell completions of built programs, laid out as under /usr/share."""

import argparse
from pathlib import Path

import completion_scripts
import man_pages
from help_text import read_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", required=True)
    parser.add_argument("--configuration", type=Path, help="docs/configuration.md")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("programs", type=Path, nargs="+")
    arguments = parser.parse_args()

    def write(path: str, text: str) -> None:
        file = arguments.out / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")

    def write_page(name: str, text: str) -> None:
        section = man_pages.section_of(name)
        write(f"man/man{section}/{name}.{section}", text)

    programs = [read_command(program) for program in arguments.programs]
    pages = ["membroker", "membrokerd", man_pages.FILE_PAGE]
    for program in programs:
        others = [page for page in pages if page != program.name]
        write_page(program.name, man_pages.program_page(program, arguments.version, others))
        write(f"bash-completion/completions/{program.name}", completion_scripts.bash(program))
        write(f"zsh/vendor-completions/_{program.name}", completion_scripts.zsh(program))
        write(f"fish/vendor_completions.d/{program.name}.fish", completion_scripts.fish(program))
    if arguments.configuration:
        keys = arguments.configuration.read_text(encoding="utf-8")
        write_page(pages[-1], man_pages.configuration_page(keys, arguments.version, pages[:-1]))


if __name__ == "__main__":
    main()
