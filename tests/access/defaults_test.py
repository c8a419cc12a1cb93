"""The default sockets, as real users find them. Each test has namespaces of its own for that."""

import subprocess

import pytest
from machine import (
    ANN,
    BOB,
    ME,
    PATIENCE,
    PROGRAMS,
    Machine,
    User,
    as_user,
    eventually,
    needs_users,
)

pytestmark = needs_users

SYSTEM = "/run/membroker/broker.sock"
ANNS_RUNTIME = f"/run/user/{ANN.uid}"
ANNS_OWN = f"/tmp/membroker-{ANN.uid}/broker.sock"
SHOW_SOCKET = "printenv MEMBROKER_SOCKET"

# Hides the machine's /run, /tmp and units. The programs appear in /run/build, where membrokerd is a
# wrapper that chooses the host backend, since `run` gives the daemon that it starts no backend.
ISOLATE = """set -e
mount -t tmpfs -o mode=755 none /run
mkdir /run/build /run/real /run/user /run/home
mount --bind "$0/.." /run/build
touch /run/real/membrokerd
mount --bind "$0/membrokerd" /run/real/membrokerd
printf '#!/bin/sh\\nexec /run/real/membrokerd --backend host "$@"\\n' >/run/wrapper
chmod 755 /run/wrapper
mount --bind /run/wrapper /run/build/bin/membrokerd
for uid; do install -d -m 700 -o "$uid" "/run/user/$uid" "/run/home/$uid"; done
mount -t tmpfs none /tmp
mount -t tmpfs -o mode=755 none /var/lib
if [ -d /etc/systemd ]; then mount -t tmpfs -o mode=755 none /etc/systemd; fi
echo ready
exec cat
"""


class Host:
    """A mount and a PID namespace. Every process in them ends with the test."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        unshare = "unshare --mount --pid --fork --kill-child --mount-proc sh -c".split()
        self._keeper = machine.spawn(*unshare, ISOLATE, PROGRAMS, ANN.uid, BOB.uid)
        assert self._keeper.stdout and self._keeper.stdout.readline() == "ready\n"

    def begin(self, script: str, user: User = ME) -> "subprocess.Popen[str]":
        namespaces = f"/proc/{self._keeper.pid}/ns"
        return self._machine.spawn(
            *("nsenter", f"--mount={namespaces}/mnt", f"--pid={namespaces}/pid_for_children"),
            *as_user(user),
            *("env", "-u", "STATE_DIRECTORY", "-u", "XDG_STATE_HOME"),
            "PATH=/run/build/bin:/run/build/tests/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH=/run/build/lib",
            f"XDG_RUNTIME_DIR=/run/user/{user.uid}",
            f"HOME=/run/home/{user.uid}",
            *("sh", "-c", script),
            stderr=subprocess.STDOUT,
        )

    def sh(self, script: str, user: User = ME) -> tuple[int, str]:
        process = self.begin(script, user)
        text = process.communicate(timeout=PATIENCE)[0]
        return process.returncode, text

    def output(self, script: str, user: User = ME) -> str:
        code, text = self.sh(script, user)
        assert code == 0, text
        return text

    def start_daemon(self, user: User = ME) -> "subprocess.Popen[str]":
        daemon = self.begin("exec membrokerd", user)
        await_line(daemon, ") serves ")
        return daemon


def await_line(process: "subprocess.Popen[str]", text: str) -> str:
    assert process.stdout
    earlier = []
    for line in process.stdout:
        if text in line:
            return line
        earlier.append(line)
    raise AssertionError(f"{text!r} is not in {earlier}")


@pytest.fixture
def host(machine: Machine) -> Host:
    return Host(machine)


@pytest.mark.parametrize("ending", ["TERM", "KILL"])
def test_nothing_escapes_the_nodes_daemon_while_it_is_down(host: Host, ending: str) -> None:
    host.start_daemon(ANN)
    daemon = host.start_daemon()
    host.output("membroker domain set default --max 1G")
    host.output(f"kill -{ending} $(cat {SYSTEM}.lock)")
    daemon.wait(PATIENCE)

    for user in (ANN, BOB):
        for command in ("run --wait 0 -- true", "status", "env"):
            code, text = host.sh(f"membroker {command}", user)
            assert code == 4 and SYSTEM in text and "rm -r /run/membroker" in text, text
    assert f"MEMBROKER_SOCKET='{SYSTEM}'" in host.sh("membroker env", ANN)[1]
    # This program leaves the choice of the socket to the library.
    code, text = host.sh("default_socket_client", ANN)
    assert code == 1 and SYSTEM in text and "systemctl disable" in text, text

    job = host.begin("membroker run -- membroker hold --domain default --size 2G", BOB)
    assert "systemctl disable --now" in await_line(job, f"waiting for the daemon at '{SYSTEM}'")
    host.start_daemon()
    assert job.wait(PATIENCE) == 3
    assert "membroker" not in host.output("ls /tmp")


def test_run_waits_for_an_installed_daemon_until_it_is_removed_for_good(host: Host) -> None:
    if host.sh("test -d /etc/systemd")[0] != 0:
        pytest.skip("needs /etc/systemd to mount over")
    wants = "/etc/systemd/system/sockets.target.wants"
    host.output(f"mkdir -p {wants} && ln -s /run/wrapper {wants}/membroker.socket")
    job = host.begin(f"membroker run -- {SHOW_SOCKET}", ANN)
    await_line(job, "waiting for the daemon")
    host.output(f"rm {wants}/membroker.socket")
    assert job.communicate(timeout=PATIENCE)[0].endswith(f"{ANNS_OWN}\n")


def test_a_user_without_any_daemon_is_told_of_run(host: Host) -> None:
    for command in ("status", "domain list", "doctor"):
        code, text = host.sh(f"membroker {command}", ANN)
        assert code == 4 and "`membroker run -- true` starts your own" in text, text
    # `run` would start none there.
    assert "membroker run" not in host.sh("MEMBROKER_SOCKET=/tmp/s membroker status", ANN)[1]
    host.output("membroker run -- true && membroker status", ANN)


def test_a_change_of_a_domain_says_when_it_reaches_no_other_user(host: Host) -> None:
    code, text = host.sh("membroker domain set a")
    assert code == 4 and "start membrokerd" in text and "membroker run" not in text, text
    host.output("membroker run -- true")
    for command in ("set a", "freeze a", "rm a"):
        assert "which other users do not use" in host.output(f"membroker domain {command}")
    host.start_daemon()
    assert "your own" not in host.output("membroker domain set a")


def test_run_starts_a_daemon_at_once_where_the_node_has_none(host: Host) -> None:
    daemon = host.start_daemon()
    host.output(f"kill $(cat {SYSTEM}.lock)")
    daemon.wait(PATIENCE)
    host.output("rm -r /run/membroker")
    text = host.output(f"membroker run --wait 0 -- {SHOW_SOCKET}", ANN)
    assert "started your own daemon" in text and text.endswith(f"{ANNS_OWN}\n")


def test_a_users_own_daemon_and_its_jobs_outlast_a_logout(host: Host) -> None:
    hold = 'membroker hold --domain "$MEMBROKER_DOMAIN" --for 0s --size'
    script = f"echo started; read line; {hold} 2M && {hold} 2G; echo exit $?; read line"
    job = host.begin(f"membroker run --max 1G -- sh -c '{script}'", ANN)
    await_line(job, "started your own daemon")
    await_line(job, "started")
    host.output("membroker domain set mine", ANN)
    daemon = host.output(f"cat {ANNS_OWN}.lock")

    host.output(f"rm -r {ANNS_RUNTIME}")
    assert job.stdin
    print(file=job.stdin, flush=True)
    await_line(job, "held 2 MiB")
    await_line(job, "exit 3")
    assert "job-1" in host.output("membroker domain list", ANN)

    host.output(f"install -d -m 700 -o {ANN.uid} {ANNS_RUNTIME}")
    assert "job-1" in host.output("membroker domain list", ANN)
    assert host.output(f"membroker run -- {SHOW_SOCKET}", ANN) == f"{ANNS_OWN}\n"
    assert host.output(f"cat {ANNS_OWN}.lock") == daemon
    assert "mine" in host.output("cat ~/.local/state/membroker/broker.sock.state", ANN)


def test_a_daemon_in_the_runtime_folder_is_found_and_succeeded_there(host: Host) -> None:
    socket = f"{ANNS_RUNTIME}/membroker/broker.sock"
    daemon = host.start_daemon(ANN)
    assert host.output(f"membroker run -- {SHOW_SOCKET}", ANN) == f"{socket}\n"
    host.output("membroker status", ANN)
    host.output(f"kill -KILL $(cat {socket}.lock)")
    daemon.wait(PATIENCE)
    assert host.output(f"membroker run -- {SHOW_SOCKET}", ANN).endswith(f"\n{socket}\n")


def test_a_folder_in_tmp_that_another_user_has_made_is_never_used(host: Host) -> None:
    host.output(f"mkdir -m 777 /tmp/membroker-{ANN.uid}", BOB)
    await_line(host.begin(f"exec membrokerd --socket {ANNS_OWN}", BOB), ") serves ")
    assert host.sh("membroker status", ANN)[0] == 4
    text = host.output(f"membroker run -- {SHOW_SOCKET}", ANN)
    assert text.endswith(f"\n{ANNS_RUNTIME}/membroker/broker.sock\n")


def test_run_joins_its_daemon_even_if_the_folder_has_just_been_deleted(host: Host) -> None:
    job = host.begin("membroker run -- sh -c 'echo ready; read line'", ANN)
    await_line(job, "ready")
    daemon = host.output(f"cat {ANNS_OWN}.lock")
    script = f"mv /tmp/membroker-{ANN.uid} /tmp/gone; membroker run -- printenv MEMBROKER_DOMAIN"
    assert host.output(script, ANN) == "default/printenv.job-2\n"
    assert host.output(f"cat {ANNS_OWN}.lock") == daemon


def test_a_daemon_writes_nothing_into_a_folder_that_another_user_has_put_in_its_place(
    host: Host,
) -> None:
    host.output("mkdir /tmp/run", ANN)
    daemon = host.begin("exec membrokerd --socket /tmp/run/broker.sock", ANN)
    await_line(daemon, ") serves ")
    pid = host.output("cat /tmp/run/broker.sock.lock").strip()
    host.output(f"kill -STOP {pid}")
    assert eventually(lambda: "stopped" in host.output(f"grep State /proc/{pid}/status"))
    host.output(f"rm -r /tmp/run; install -d -m 777 -o {BOB.uid} /tmp/run; kill -CONT {pid}")
    await_line(daemon, f"belongs to another user (uid {BOB.uid})")
    assert host.output("ls /tmp/run") == ""


def test_another_users_daemon_cannot_keep_the_nodes_from_starting(host: Host) -> None:
    # Bob's daemon had the path once, and still has its mark.
    host.output(f"install -d -o {BOB.uid} /run/membroker")
    host.start_daemon(BOB)
    pid = host.output(f"cat {SYSTEM}.lock").strip()
    host.output(f"kill -STOP {pid}")
    assert eventually(lambda: "stopped" in host.output(f"grep State /proc/{pid}/status"))
    host.output("rm -r /run/membroker")
    host.start_daemon()
    assert host.output(f"membroker run -- {SHOW_SOCKET}", ANN) == f"{SYSTEM}\n"


def test_daemons_in_different_mount_namespaces_may_have_the_same_path(host: Host) -> None:
    host.start_daemon()
    script = "mount -t tmpfs none /run/membroker && exec membrokerd --state-dir /run/membroker"
    await_line(host.begin(f"exec unshare --mount sh -c '{script}'"), f"serves '{SYSTEM}'")
