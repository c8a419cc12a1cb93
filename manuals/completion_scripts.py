"""Writes completion scripts for bash, zsh and fish."""

import re
import shlex
from dataclasses import dataclass
from enum import Enum, auto

from help_text import Argument, Command


class Kind(Enum):
    """What the shell offers for an argument's value."""

    NOTHING = auto()
    WORDS = auto()
    FILES = auto()
    FOLDERS = auto()
    DOMAINS = auto()


def kind_of(command: Command, argument: Argument) -> Kind:
    value = argument.value or argument.names[0]
    if argument.choices:
        return Kind.WORDS
    if value in ("FILE", "PATH", "TRACE"):
        return Kind.FILES
    if value in ("DIR", "FOLDER"):
        return Kind.FOLDERS
    names_a_domain = argument.names == ["NAME"] and "domain" in command.words
    if names_a_domain or value in ("WHO", "DOMAIN", "JOB") or "--domain" in argument.names:
        return Kind.DOMAINS
    return Kind.NOTHING


@dataclass
class Names:
    """Gives the names of a script's shell functions: `names["at"]` is "_membroker_at"."""

    program: Command

    def __getitem__(self, job: str) -> str:
        return "_" + re.sub(r"\W", "_", f"{self.program.name}_{job}")


def valued_options(program: Command) -> list[str]:
    """The options that take a value, each as "COMMAND:OPTION"."""
    return [
        f"{command.name}:{name}"
        for command in program.walk()
        for option in command.options
        for name in option.names
        if option.value
    ]


# It looks at the line rather than at bash's words, which are split at "=" and ":" too.
BASH = r"""# Completion of @PROGRAM@ for bash, made from its --help.

@FUNCTION@() {
  local -a words socket=()
  local line=${COMP_LINE:0:COMP_POINT} command=@PROGRAM@ option='' current='' position=0 word index
  read -ra words <<<"$line"
  if [[ $line != *[[:space:]] ]]; then
    current=${words[-1]}
    unset 'words[-1]'
  fi
  for ((index = 1; index < ${#words[@]}; index++)); do
    word=${words[index]}
    if [[ -n $option ]]; then
      [[ $option != --socket ]] || socket=(--socket "${word/#\~\//$HOME/}")
      option=''
      continue
    fi
    case $command:$word in
      *:--)
        if declare -F _command_offset >/dev/null; then
          for position in "${!COMP_WORDS[@]}"; do
            [[ ${COMP_WORDS[position]} != -- ]] || break
          done
          _command_offset $((position + 1))
        elif ((index + 1 == ${#words[@]})); then
          mapfile -t COMPREPLY < <(compgen -c -- "$current")
        else
          compopt -o default 2>/dev/null
        fi
        return
        ;;
      @VALUED@) option=$word ;;
      *:--socket=*) socket=("$word") ;;
      *:-*) ;;
      @NESTED@) command+=" $word" ;;
      *) position=$((position + 1)) ;;
    esac
  done
  if [[ -z $option && $current == --*=* ]]; then
    option=${current%%=*}
    current=${current#*=}
  elif [[ -z $option && $current == -* ]]; then
    option=-
  fi

  local offer='' paths=''
  case $command:${option:-$position} in
@CASES@
  esac
  if [[ -n $paths ]]; then
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen "$paths" -- "$current")
  else
    mapfile -t COMPREPLY < <(compgen -W "$offer" -- "$current")
  fi
}

complete -F @FUNCTION@ @PROGRAM@
"""

# Only what a domain's name may hold gets through, since bash expands what it is offered.
DOMAIN_COLUMN = r"sed -n '2,$s|^\([A-Za-z0-9._/-]*\) .*|\1|p'"


def bash(program: Command) -> str:
    def offer(words: list[str]) -> str:
        return "offer=" + shlex.quote(" ".join(words))

    def action(command: Command, argument: Argument) -> str:
        domains = f'membroker "${{socket[@]}}" domain list 2>/dev/null | {DOMAIN_COLUMN}'
        return {
            Kind.WORDS: offer(argument.choices),
            Kind.FILES: "paths=-f",
            Kind.FOLDERS: "paths=-d",
            Kind.DOMAINS: f"offer=$({domains})",
        }.get(kind_of(command, argument), "")

    cases = {}
    for command in program.walk():
        options = offer([option.names[-1] for option in command.options])
        cases[f"{command.name}:-"] = options
        cases[f"{command.name}:{len(command.positionals)}"] = (
            offer([inner.words[-1] for inner in command.commands]) if command.commands else options
        )
        for position, argument in enumerate(command.positionals):
            cases[f"{command.name}:{position}"] = action(command, argument)
        for option in command.options:
            cases[f"{command.name}:{option.names[-1]}"] = action(command, option)
    nested = [f"{c.name}:{inner.words[-1]}" for c in program.walk() for inner in c.commands]
    lines = [f"    {shlex.quote(key)}) {action} ;;" for key, action in cases.items() if action]
    either = " | \\\n        ".join
    return (
        BASH.replace("@FUNCTION@", Names(program)["complete"])
        .replace("@PROGRAM@", program.name)
        .replace("@VALUED@", either(map(shlex.quote, valued_options(program) or [""])))
        .replace("@NESTED@", either(map(shlex.quote, nested or [""])))
        .replace("@CASES@", "\n".join(lines))
    )


ZSH = r"""#compdef @PROGRAM@
# Completion of @PROGRAM@ for zsh, made from its --help.

@DOMAINS@() {
  local -a names socket
  local MATCH MBEGIN MEND
  local -a match mbegin mend
  [[ ! $LBUFFER =~ '--socket[= ]([^ ]+)' ]] || socket=(--socket ${${(Q)match[1]}/#\~\//$HOME/})
  names=(${(f)"$(membroker $socket domain list 2>/dev/null | @COLUMN@)"})
  _wanted domains expl domain compadd -a names
}

@FUNCTIONS@
@START@ "$@"
"""


def zsh(program: Command) -> str:
    names = Names(program)

    def escaped(text: str) -> str:
        return re.sub(r"([][:\\])", r"\\\1", text)

    def action(command: Command, argument: Argument) -> str:
        how = {
            Kind.WORDS: f"({' '.join(argument.choices)})",
            Kind.FILES: "_files",
            Kind.FOLDERS: "_files -/",
            Kind.DOMAINS: names["domains"],
        }.get(kind_of(command, argument), " ")
        return f":{escaped(argument.value or argument.names[0])}:{how}"

    functions = []
    for command in program.walk():
        specs = [
            f"{name}=[{escaped(option.about)}]{action(command, option)}"
            if option.value
            else f"{name}[{escaped(option.about)}]"
            for option in command.options
            for name in option.names
        ]
        specs += [action(command, argument) for argument in command.positionals]
        lines = [f"{names[' '.join(['in', *command.words[1:]])]}() {{"]
        if command.runs_a_command:
            lines += [
                "  local dashes=${words[(i)--]}",
                "  if ((dashes < CURRENT)); then",
                "    shift $dashes words",
                "    ((CURRENT -= dashes))",
                "    _normal",
                "    return",
                "  fi",
            ]
        if command.commands:
            specs += ["(-):command:->name", "(-)*::argument:->rest"]
        lines += ["  local context state state_descr line expl", "  local -A opt_args"]
        lines.append(" \\\n    ".join(["  _arguments", *map(shlex.quote, specs)]) + " && return")
        if command.commands:
            listed = [shlex.quote(f"{c.words[-1]}:{c.about}") for c in command.commands]
            inner = names[" ".join(["in", *command.words[1:]])] + "_${words[1]//-/_}"
            lines += [
                "  local -a choices=(" + "\n    ".join(["", *listed]) + ")",
                "  case $state in",
                "    name) _describe command choices ;;",
                f"    rest) ((! $+functions[{inner}])) || {inner} ;;",
                "  esac",
            ]
        functions.append("\n".join([*lines, "}", ""]))
    return (
        ZSH.replace("@PROGRAM@", program.name)
        .replace("@DOMAINS@", names["domains"])
        .replace("@COLUMN@", DOMAIN_COLUMN)
        .replace("@START@", names["in"])
        .replace("@FUNCTIONS@", "\n".join(functions))
    )


FISH = r"""# Completion of @PROGRAM@ for fish, made from its --help.

# Prints the command that the line has reached, and how many arguments it has or "--" after that.
function @PLACE@
    set -l command @PROGRAM@
    set -l position 0
    set -l skip
    for word in (commandline -opc)[2..]
        if test -n "$skip"
            set skip
        else if test $word = --
            set position --
            break
        else if contains -- "$command:$word" @VALUED@
            set skip yes
        else if contains -- "$command $word" @NESTED@
            set command "$command $word"
        else if not string match -q -- '-*' $word
            set position (math $position + 1)
        end
    end
    echo "$command:$position"
end

function @AT@
    string match -qr -- "^$argv[1]\$" (@PLACE@)
end

function @DOMAINS@
    set -l socket (commandline -pc | string match -rg -- '--socket[= ](\S+)')
    set socket (string replace -r '^~/' $HOME/ -- $socket)
    membroker --socket=$socket domain list 2>/dev/null | @COLUMN@
end

function @COMMAND@
    set -l words (commandline -opc)
    set -e words[1..(contains -i -- -- $words)]
    complete -C (string join ' ' -- (string escape -- $words) (commandline -ct))
end

complete -c @PROGRAM@ -f
"""


def fish(program: Command) -> str:
    names = Names(program)

    def quoted(text: str) -> str:
        return "'" + re.sub(r"(['\\])", r"\\\1", text) + "'"

    def action(command: Command, argument: Argument) -> str:
        return {
            Kind.WORDS: f"-f -a {quoted(' '.join(argument.choices))}",
            Kind.FILES: "-F",
            Kind.FOLDERS: "-f -a '(__fish_complete_directories)'",
            Kind.DOMAINS: f"-f -a '({names['domains']})'",
        }.get(kind_of(command, argument), "-f")

    lines = []

    def add(command: Command, position: str, rest: str) -> None:
        condition = quoted(f'{names["at"]} "{command.name}:{position}"')
        lines.append(f"complete -c {program.name} -n {condition} {rest}")

    for command in program.walk():
        for option in command.options:
            flags = [f"-l {n[2:]}" if n.startswith("--") else f"-s {n[1:]}" for n in option.names]
            value = ["-r", action(command, option)] if option.value else []
            add(command, "[0-9]+", " ".join([*flags, *value, "-d", quoted(option.about)]))
        for inner in command.commands:
            add(command, "0", f"-a {inner.words[-1]} -d {quoted(inner.about)}")
        for position, argument in enumerate(command.positionals):
            add(command, str(position), action(command, argument))
        if command.runs_a_command:
            add(command, "--", f"-a '({names['command']})'")
    listed = " \\\n            ".join
    script = FISH.replace("@PROGRAM@", program.name).replace("@COLUMN@", DOMAIN_COLUMN)
    for job in ("place", "at", "domains", "command"):
        script = script.replace(f"@{job.upper()}@", names[job])
    script = script.replace("@VALUED@", listed(map(quoted, valued_options(program))))
    script = script.replace("@NESTED@", listed(quoted(c.name) for c in program.walk()))
    return script + "\n".join(lines) + "\n"
