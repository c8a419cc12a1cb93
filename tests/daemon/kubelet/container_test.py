"""Unchanged programs with just the environment and the mounts that Allocate returned.

bubblewrap makes the container from this machine's /usr. The GPU, of 8 GiB, is the stand-in
driver's, which is mounted as NVIDIA's container toolkit would mount the real one.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from stand_in_kubelet import Container
from worker_node import BUILD, CLI, GIB, MIB, ROOT, Node, execute, wait_until

SANDBOX = ("bwrap", "--die-with-parent", "--unshare-pid", "--unshare-net", "--clearenv")
if (trial := execute(*SANDBOX, "--ro-bind", "/", "/", "/bin/true")).returncode != 0:
    pytest.skip(f"this machine allows no namespaces: {trial.stderr}", allow_module_level=True)

PROGRAM = BUILD / "tests/bin/preload_program"
DONE, OUT_OF_MEMORY, NOT_INITIALIZED = "0", "2", "3"
CUDA = ("--backend", "cuda", "--backing", "vmm")


@pytest.fixture(scope="module")
def libraries() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / "scripts/container-libraries.sh"
        subprocess.run([script, BUILD / "lib", f"{folder}/lib"], check=True)
        yield Path(folder, "lib")


def inside(container: Container) -> list[object]:
    machine, driver = os.environ["MEMBROKER_FAKE_CUDA"], BUILD / "tests/fake_cuda"
    command: list[object] = [*SANDBOX, "--proc", "/proc", "--dev", "/dev"]
    for path in ("/usr", "/bin", "/lib", "/lib64", PROGRAM, driver):
        command += ["--ro-bind-try", path, path]
    command += ["--bind", machine, machine, "--setenv", "MEMBROKER_FAKE_CUDA", machine]
    for target, source in container.mounts.items():
        command += ["--ro-bind", source, target]
    for name, value in container.environment.items():
        command += ["--setenv", name, value]
    return command


class Program:
    """tests/client/preload/program.cc, which answers each command with the driver's result."""

    def __init__(self, node: Node, container: Container) -> None:
        pipe = subprocess.PIPE
        self.process = node.spawn(*inside(container), PROGRAM, "lookup_v2", stdin=pipe, stdout=pipe)
        assert self.ask("use 0") == DONE

    def ask(self, command: str) -> str:
        assert self.process.stdin and self.process.stdout
        print(command, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


def test_unchanged_programs_fill_a_gpu_and_are_held_to_their_shares(libraries: Path) -> None:
    with Node(daemon=CUDA, libraries=libraries) as node:
        assert len(node.kubelet.healthy()) == 7
        small, large = node.kubelet.run("small", 2), node.kubelet.run("large", 5)
        assert small.environment["NVIDIA_VISIBLE_DEVICES"] == node.devices()[0]["uuid"]
        assert small.environment["MEMBROKER_GPU"] == node.devices()[0]["uuid"]
        assert "CUDA_VISIBLE_DEVICES" not in small.environment
        for container, mib in ((small, 2048 - 640), (large, 5120 - 640)):
            program = Program(node, container)
            assert program.ask("sizes") == f"{mib} {mib} {mib}"
            assert program.ask(f"plain {mib + 2}") == OUT_OF_MEMORY
            assert program.ask(f"plain {mib}") == DONE
        held = {name: domain["held_bytes"] for name, domain in node.domains().items()}
        assert held == {"default_small_c0": 1408 * MIB, "default_large_c0": 4480 * MIB}


def test_a_program_may_burst_where_the_node_allows_it(libraries: Path) -> None:
    with Node("--burst", "2GiB", daemon=CUDA, libraries=libraries) as node:
        program = Program(node, node.kubelet.run("web", 1))
        assert program.ask("plain 2434") == OUT_OF_MEMORY
        assert program.ask("plain 2432") == DONE
        assert node.domains()["default_web_c0"]["held_bytes"] == 384 * MIB + 2 * GIB


def test_without_a_daemon_cuda_fails_and_other_programs_run(libraries: Path) -> None:
    with Node(daemon=CUDA, libraries=libraries) as node:
        container = node.kubelet.run("web", 1)
        node.daemon.terminate()
        node.daemon.wait()
        assert execute(*inside(container), "/bin/echo", "fine").stderr == ""
        result = execute(*inside(container), "--setenv", "MEMBROKER_WAIT", 0, PROGRAM, text="use 0")
        assert result.stdout.strip() == NOT_INITIALIZED
        assert "CUDA is disabled in this process" in result.stderr


def test_the_gpu_may_be_asked_for_through_cdi() -> None:
    with Node("--cdi-kind", "nvidia.com/gpu", daemon=CUDA) as node:
        container = node.kubelet.run("web", 1)
        assert container.cdi_devices == [f"nvidia.com/gpu={node.devices()[0]['uuid']}"]
        assert container.environment["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_an_unhealthy_gpu_has_unhealthy_units(monkeypatch: pytest.MonkeyPatch) -> None:
    # The request fails, and so does every probe after it.
    monkeypatch.setenv("MEMBROKER_FAKE_CUDA_FAIL", "cuMemAlloc:1:999:1000")
    with Node(daemon=("--backend", "cuda", "--backing", "ipc")) as node:
        (plugin,) = node.kubelet.plugins.values()
        assert len(node.kubelet.healthy()) == 7
        hold = ("hold", "--domain", "default", "--size", "2MiB", "--for", "0")
        execute(CLI, "--socket", node.socket, *hold)
        wait_until(lambda: list(plugin.health.values()) == ["Unhealthy"] * 7)
