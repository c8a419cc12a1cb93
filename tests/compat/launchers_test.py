"""Launchers that fork, detach, or clear the environment."""

import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from installations import WITH_RUN, Installation
from locations import PROGRAMS
from outcomes import (
    PATIENCE,
    UNCAPPED,
    Command,
    Outcome,
    assert_only_the_cap_differs,
    outcome_of,
    output_of,
    wait_until,
    without_our_lines,
)

ALLOCATE = PROGRAMS / "allocate"
# A real driver needs no variables, so every launcher here keeps the stand-in's.
STAND_IN = [f"{name}={os.environ[name]}" for name in ("LD_LIBRARY_PATH", "MEMBROKER_FAKE_CUDA")]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param([ALLOCATE, "fork"], id="fork"),
        pytest.param(["sh", "-c", '("$0" &) | cat', ALLOCATE], id="orphan"),
        pytest.param(["setsid", "--wait", ALLOCATE], id="setsid"),
        pytest.param(["xargs", ALLOCATE], id="xargs"),
    ],
)
def test_a_launcher_that_forks(installation: Installation, command: Command) -> None:
    installation.check(*command)


def after_the_launcher(folder: Path, launch: Callable[[str], None]) -> Outcome:
    """`launch` starts a script in the background. That uses CUDA only when `launch` has ended."""
    folder.mkdir()
    launch(
        f"cd {shlex.quote(str(folder))}; until [ -e go ]; do sleep 0.02; done; "
        f"{shlex.quote(str(ALLOCATE))} </dev/null >output 2>errors; echo $? >new; mv new status"
    )
    (folder / "go").touch()
    wait_until((folder / "status").exists)
    status, output, errors = ((folder / n).read_text() for n in ("status", "output", "errors"))
    return Outcome(int(status), output, without_our_lines(errors))


@pytest.mark.parametrize(
    "launcher", ['nohup sh -c "$0" &', 'setsid --fork sh -c "$0"'], ids=["nohup", "setsid"]
)
def test_a_server_that_outlives_its_launcher(
    installation: Installation, tmp_path: Path, launcher: str
) -> None:
    def outcome(name: str, wrap: Callable[[Command], Command]) -> Outcome:
        def launch(script: str) -> None:
            command = ["sh", "-c", f"exec >/dev/null 2>&1; {launcher}", script]
            assert outcome_of(wrap(command)) == Outcome(0, "")

        return after_the_launcher(tmp_path / name, launch)

    assert_only_the_cap_differs(outcome("alone", list), outcome("capped", installation.capped))


def test_a_later_window_of_tmux(installation: Installation, tmp_path: Path) -> None:
    def outcome(name: str, wrap: Callable[[Command], Command]) -> Outcome:
        tmux = ["tmux", "-f", "/dev/null", "-S", tmp_path / f"{name}.sock"]

        def launch(script: str) -> None:
            output_of(*tmux, "new-window", script)

        assert outcome_of(wrap([*tmux, "new-session", "-d", "cat"])) == Outcome(0, "")
        try:
            return after_the_launcher(tmp_path / name, launch)
        finally:
            output_of(*tmux, "kill-server")

    assert_only_the_cap_differs(outcome("alone", list), outcome("capped", installation.capped))


def test_a_launcher_that_drops_our_variables(installation: Installation) -> None:
    script = 'unset $(env | grep -o "^MEMBROKER_[A-Z_]*"); exec env "$@"'
    installation.check("sh", "-c", script, "sh", *STAND_IN, ALLOCATE)


each_loss_of_the_shim = pytest.mark.parametrize(
    "launcher", [["env", "-u", "LD_PRELOAD"], ["env", "-i", *STAND_IN]], ids=["LD_PRELOAD", "all"]
)


@pytest.mark.forms("pod")
@each_loss_of_the_shim
def test_a_pod_keeps_its_cap_without_variables(
    installation: Installation, launcher: Command
) -> None:
    installation.check(*launcher, ALLOCATE)


# The suite has a PID namespace. There the daemon trusts the driver's pids only once it has seen its
# own among them, so it needs a context.
@pytest.mark.daemon_flags("--backing", "ipc")
@pytest.mark.forms(*WITH_RUN)
@each_loss_of_the_shim
def test_a_program_without_the_shim_works_and_run_says_so(
    installation: Installation, tmp_path: Path, launcher: Command
) -> None:
    command = list(map(str, installation.capped([*launcher, ALLOCATE])))
    messages, pipe = tmp_path / "messages", subprocess.PIPE
    with (
        messages.open("w") as file,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=file, text=True) as run,
    ):
        wait_until(lambda: "LD_PRELOAD" in messages.read_text() or run.poll() is not None)
        output, _ = run.communicate(timeout=PATIENCE)
    assert "LD_PRELOAD" in messages.read_text()
    errors = without_our_lines(messages.read_text())
    assert Outcome(run.returncode, output, errors) == Outcome(0, UNCAPPED)
