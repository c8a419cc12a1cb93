"""The installed man pages and completions, held to the real programs in the real shells."""

import os
import pty
import re
import select
import shlex
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

BUILD = Path(os.environ["MEMBROKER_BUILD"])
PATIENCE = 60
Completer = Callable[[list[str]], list[set[str]]]


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def output(*command: str | Path) -> str:
    result = run(*command)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_default_build_makes_all_that_an_installation_needs() -> None:
    scripts = "".join(path.read_text() for path in BUILD.glob("**/cmake_install.cmake"))
    kinds = "EXECUTABLE|SHARED_LIBRARY|MODULE"
    needed = re.findall(rf'TYPE (?:{kinds}) FILES\s+"{re.escape(str(BUILD))}/([^"]+)"', scripts)
    assert "lib/libmembroker_preload.so" in needed
    # The Python package is installed only on request.
    needed = [name for name in needed if not name.startswith("python/")]
    commands = output("ninja", "-C", BUILD, "-t", "commands", "product")
    assert [name for name in needed if name not in commands] == []


@pytest.fixture(scope="module")
def share(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Installs the manuals, and runs the tests in a folder with one file, beside a daemon."""
    folder = tmp_path_factory.mktemp("manuals")
    output("cmake", "--install", BUILD / "manuals", "--prefix", folder)
    (folder / "here").mkdir()
    (folder / "here/trace.csv").touch()
    config = folder / "membroker.toml"
    config.write_text("[[domain]]\nname = 'vision/train'\n[[domain]]\nname = 'serving'\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{BUILD / 'bin'}:{os.environ['PATH']}")
        patch.setenv("MEMBROKER_SOCKET", str(folder / "broker.sock"))
        for variable in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            patch.setenv(variable, str(folder / "home"))
        patch.chdir(folder / "here")
        command = ["membrokerd", "--backend", "host", "--config", str(config)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            assert daemon.stderr is not None
            assert any(" serves " in line for line in daemon.stderr)
            yield folder / "share"
            daemon.terminate()


def flags_by_command(command: str) -> dict[str, set[str]]:
    """The long options of a command and of all below it, found without the generator's help."""
    text = output(*command.split(), "--help")
    found = {command: set(re.findall(r"^ +(?:-\w, *)?(--[a-z-]+)", text, re.MULTILINE))}
    for table in re.findall(r"^Subcommands:\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL):
        for name in re.findall(r"^  (\S+)", table, re.MULTILINE):
            found |= flags_by_command(f"{command} {name}")
    return found


@pytest.fixture(scope="module")
def flags(share: Path) -> dict[str, set[str]]:
    found = flags_by_command("membroker") | flags_by_command("membrokerd")
    assert "--reclaim-at" in found["membroker domain set"]
    return found


def rendered(share: Path, page: str) -> str:
    """A warning from groff fails the test."""
    path = share / f"man/man{page[-1]}/{page}"
    return output("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=120n", path)


def test_the_man_pages_have_every_command_with_its_options(
    share: Path, flags: dict[str, set[str]]
) -> None:
    general, *parts = re.split(
        r"^   (membroker [a-z -]+)\n", rendered(share, "membroker.1"), flags=re.MULTILINE
    )
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    sections |= {"membroker": general, "membrokerd": rendered(share, "membrokerd.8")}
    assert sections.keys() == flags.keys()
    for command, text in sections.items():
        listed = set(re.findall(r"^ {7}(?:-h, )?(--[a-z-]+)", text, re.MULTILINE))
        inherited = set() if " " not in command else flags["membroker"]
        assert listed == flags[command] - inherited, command
    assert "membroker run -- python train.py" in sections["membroker run"]


def test_the_configuration_files_page_has_every_key_that_the_daemon_knows(
    share: Path, tmp_path: Path
) -> None:
    def keys_of(*tables: str) -> list[str] | None:
        (tmp_path / "a.toml").write_text("\n".join([*tables, "nonesuch = 1"]))
        error = run("membrokerd", "--backend", "host", "--check", "--config", tmp_path / "a.toml")
        known = re.search("the keys here are (.*)", error.stderr)
        return known[1].split(", ") if known else None

    page = rendered(share, "membroker.toml.5")
    tables = keys_of()
    assert tables is not None and {"daemon", "domain"} < set(tables)
    for table in set(tables) - {"version"}:
        heading = f"[{table}]" if keys_of(f"[{table}]") else f"[[{table}]]"
        keys = keys_of(heading)
        section = re.search(rf"^   {re.escape(heading)}\n(.*?)^ {{0,3}}\S", page, re.M | re.S)
        assert keys and section, f"docs/configuration.md has no {heading} under Keys"
        terms = re.findall(r"^ {7}((?:\w+, )*\w+)", section[1], re.MULTILINE)
        assert set(keys) <= set(", ".join(terms).split(", ")), heading


def in_bash(share: Path, lines: list[str]) -> list[set[str]]:
    script = f"for file in {share}/bash-completion/completions/*; do source $file; done\n"
    for line in lines:
        script += f"COMP_LINE={shlex.quote(line)} COMP_POINT={len(line)} COMPREPLY=()\n"
        script += f"$(complete -p {line.split()[0]} | cut -d' ' -f3); echo ${{COMPREPLY[@]}}\n"
    return [set(line.split()) for line in output("bash", "-c", script).splitlines()]


def in_fish(share: Path, lines: list[str]) -> list[set[str]]:
    script = f"set -p fish_complete_path {share}/fish/vendor_completions.d\n"
    for line in lines:
        script += f"echo (complete -C {shlex.quote(line)} | cut -f1 | sed 's/^--.*=//')\n"
    return [set(line.split()) for line in output("fish", "-c", script).splitlines()]


def in_zsh(share: Path, lines: list[str]) -> list[set[str]]:
    """zsh completes only at a terminal. There a key inserts all matches, and prints the line."""
    setup = share.parent / "zshrc"
    setup.write_text(f"""
fpath=({share}/zsh/vendor-completions $fpath)
autoload -U compinit; compinit -uD
all() {{ _main_complete; compstate[insert]=all; }}
zle -C insert-all complete-word all
show() {{ local start=$#BUFFER; zle insert-all; print -r "<<<$BUFFER>>>"; BUFFER=; }}
zle -N show; bindkey '^T' show
""")
    ours, theirs = pty.openpty()
    with subprocess.Popen(["zsh", "-fi"], stdin=theirs, stdout=theirs, stderr=theirs) as zsh:

        def ask(keys: str) -> str:
            os.write(ours, keys.encode())
            seen = ""
            while not (answer := re.search("<<<([^$]*?)>>>", seen)):
                assert select.select([ours], [], [], PATIENCE)[0], seen
                seen += os.read(ours, 65536).decode(errors="replace")
            return answer[1]

        try:
            ask(f"source {setup}; print '<<''<>>''>'\n")
            results = [ask(line + "\x14").split()[len(line.split(" ")) - 1 :] for line in lines]
        finally:
            zsh.kill()
            os.close(ours)
            os.close(theirs)
    return [{re.sub("^--.*=(?=.)", "", word).rstrip("=") for word in words} for words in results]


@pytest.fixture(params=[in_bash, in_fish, in_zsh], ids=["bash", "fish", "zsh"])
def complete(request: pytest.FixtureRequest, share: Path) -> Completer:
    return lambda lines: request.param(share, lines)


def test_completion_offers_every_command_and_option(
    complete: Completer, flags: dict[str, set[str]]
) -> None:
    expected = {f"{command} --": options for command, options in flags.items()}
    for command in flags:
        parent, _, name = command.rpartition(" ")
        if parent:
            expected.setdefault(f"{parent} ", set()).add(name)
    assert dict(zip(expected, complete(list(expected)), strict=True)) == expected


def test_completion_offers_domains_choices_files_and_commands(complete: Completer) -> None:
    domains = {"default", "serving", "vision", "vision/train"}
    expected = {
        "membroker hold --size 1G --domain ": domains,
        "membroker run --domain=se": {"serving"},
        "membroker domain rm vision/": {"vision/train"},
        "membroker domain set --max 1G se": {"serving"},
        "membroker why ": domains,
        "membroker domain set serving --pool ": {"best-fit", "first-fit", "direct"},
        "membroker events --ring a": {"activity"},
        "membroker replay tr": {"trace.csv"},
        "membroker buffer put table tr": {"trace.csv"},
        "membroker hold --size ": set(),
        "membroker run --max 1G -- printen": {"printenv"},
        "membrokerd --backing ": {"auto", "ipc", "vmm"},
        "membrokerd --config tr": {"trace.csv"},
    }
    assert dict(zip(expected, complete(list(expected)), strict=True)) == expected


def test_completion_asks_the_daemon_that_the_line_names_and_is_quiet_without_one(
    complete: Completer, share: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    socket = os.environ["MEMBROKER_SOCKET"]
    monkeypatch.setenv("MEMBROKER_SOCKET", str(share / "none.sock"))
    lines = [
        f"membroker --socket {socket} domain thaw s",
        f"membroker domain thaw --socket={socket} s",
        "membroker hold --domain ",
    ]
    assert complete(lines) == [{"serving"}, {"serving"}, set()]
