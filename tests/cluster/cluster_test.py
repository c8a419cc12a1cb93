"""deploy/kubernetes on a real Kubernetes, whose node has two stand-in GPUs of 8 GiB.

The tests share one cluster, and run in this order. NVIDIA's runtime is a stand-in, at first with
the GPU Operator's defaults.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from container_images import make_images
from private_cluster import FOLDER, KUBECTL, Cluster, apply, get, kubectl, use_toolkit
from stand_in_kubelet import RESOURCE
from worker_node import CLI, MIB, ROOT, execute, output_of

BASE = ROOT / "deploy/kubernetes"
OWN = "--namespace=membroker"
DAEMONS, PLUGINS = "membroker", "membroker-device-plugin"
PLUGIN_PODS = f"--selector=app.kubernetes.io/name={PLUGINS}"
# The containers' stand-in driver keeps its state here.
MACHINE = os.environ.get("MEMBROKER_FAKE_CUDA", "")
MACHINE_VOLUME = {"name": "machine", "hostPath": {"path": MACHINE}}
MACHINE_MOUNT = {"name": "machine", "mountPath": MACHINE}


@pytest.fixture(scope="module")
def cluster() -> Cluster:
    return Cluster()


def container(name: str, units: int, script: str) -> dict[str, Any]:
    return {
        "name": name,
        "image": "test.invalid/workload:1",
        "command": ["busybox", "sh", "-c", script],
        "resources": {"limits": {RESOURCE: units}},
        "volumeMounts": [MACHINE_MOUNT],
    }


def filling(units: int) -> str:
    """Commands for the program: 2 MiB more than the share, then the share."""
    share = units * 1024 - 640
    return f"printf 'use 0\\nplain {share + 2}\\nplain {share}\\n'"


FILLED = ["0", "2", "0"]


def submit(name: str, units: int, script: str = "", **changes: Any) -> None:
    """By default, a pod that fills its share and stays."""
    stay = f"busybox mkfifo /in; exec 0<>/in; {filling(units)} >/in; exec program lookup_v2"
    spec = {
        "runtimeClassName": "nvidia",
        "containers": [container("main", units, script or stay)],
        "volumes": [MACHINE_VOLUME],
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    apply("Pod", name, spec=spec | changes)


def node_of(pod: str) -> str | None:
    node: str | None = get("pod", pod)["spec"].get("nodeName")
    return node


def why_pending(pod: str) -> str:
    return " ".join(
        one.get("message", "") for one in get("pod", pod)["status"].get("conditions", [])
    )


def answers(pod: str, name: str = "main") -> list[str]:
    """The program's own lines. The shim's, on standard error, are in the same log."""
    log = execute(*KUBECTL, "logs", pod, f"--container={name}").stdout
    return [line for line in log.splitlines() if not line.startswith("membroker: refused ")]


def held() -> dict[str, tuple[int, int]]:
    """Each container's GPU and its MiB there, as the daemon has them."""
    status = json.loads(output_of(CLI, "status", "--json"))
    return {
        domain["name"].removeprefix("kube/default_"): (device["index"], domain["held_bytes"] // MIB)
        for device in status["devices"]
        for domain in device["domains"]
        if domain["name"].startswith("kube/")
    }


def test_the_manifests_are_accepted_and_the_scheduler_packs_by_memory(cluster: Cluster) -> None:
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", BASE)
    for name, units in (("small", 4), ("large", 12)):
        apply("Node", name, metadata={"labels": {"membroker.io/enabled": "true"}})
        room = {"cpu": "4", "memory": "8Gi", "pods": "10", RESOURCE: str(units)}
        status = json.dumps({"status": {"capacity": room, "allocatable": room}})
        kubectl("patch", "node", name, "--subresource=status", "--patch", status)
    apply("Node", "without-gpu")

    def placed() -> list[str]:
        return sorted(pod["spec"].get("nodeName", "") for pod in get("pods", OWN)["items"])

    cluster.wait(lambda: placed() == ["large", "large", "small", "small"])
    kubectl("apply", "--validate=strict", "--filename", BASE / "example-pod.yaml")
    cluster.wait(lambda: node_of("membroker-example") == "large")
    submit("five", 5)
    cluster.wait(lambda: f"Insufficient {RESOURCE}" in why_pending("five"))
    submit("four", 4)
    cluster.wait(lambda: node_of("four"))
    assert node_of("five") is None

    kubectl("delete", "pod", "membroker-example", "--force")
    cluster.wait(lambda: node_of("five") == "large")
    kubectl("delete", "nodes", "--all")
    kubectl("delete", "pods", "--all", "--all-namespaces", "--force")


def test_the_cluster_demands_the_quota_that_the_manifests_have(cluster: Cluster) -> None:
    with pytest.raises(AssertionError, match="insufficient quota to match these scopes"):
        submit("critical", 1, priorityClassName="system-node-critical")


def is_ready() -> bool:
    """Each DaemonSet has one pod, which is ready and up to date."""

    def is_current(daemons: Any) -> bool:
        status = daemons["status"]
        current = status["observedGeneration"] == daemons["metadata"]["generation"]
        counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
        return current and all(status.get(count) == 1 for count in counts)

    pods = get("pods", OWN)["items"]
    return (
        all(map(is_current, get("daemonsets", OWN)["items"]))
        and len(pods) == 2
        and not any("deletionTimestamp" in pod["metadata"] for pod in pods)
    )


def plugin_log() -> str:
    """Of all of the plugin's pods."""
    return execute(*KUBECTL, "logs", OWN, PLUGIN_PODS, "--tail=-1").stdout


def offered() -> str | None:
    units: str | None = get("node", "worker")["status"]["allocatable"].get(RESOURCE)
    return units


def manifests(*flags: str, components: Sequence[str] = (), state: str = "") -> Path:
    """The base as it is, but with the stand-in's state, the node's network and the plugin's flags.

    `state` is another folder for the plugin's libraries.
    """
    overlay = FOLDER / "overlay"
    shutil.copytree(BASE, overlay / "base", dirs_exist_ok=True)
    with (overlay / "base/kustomization.yaml").open("a") as base:
        print(f"components: {json.dumps(components)}", file=base)
    changes: list[tuple[str, str, object]] = [
        (DAEMONS, "hostNetwork", True),
        (DAEMONS, "volumes/-", MACHINE_VOLUME),
        (DAEMONS, "containers/0/volumeMounts/-", MACHINE_MOUNT),
        (PLUGINS, "hostNetwork", True),
        *((PLUGINS, "containers/0/args/-", flag) for flag in flags),
    ]
    if state:
        volume = {"name": "state", "hostPath": {"path": state, "type": "DirectoryOrCreate"}}
        changes += [
            (PLUGINS, "volumes/-", volume),
            (PLUGINS, "containers/0/volumeMounts/-", {"name": "state", "mountPath": state}),
            (PLUGINS, "containers/0/args/-", f"--state-dir={state}"),
        ]
    patches = [
        {
            "target": {"kind": "DaemonSet", "name": name},
            "patch": json.dumps(
                [{"op": "add", "path": f"/spec/template/spec/{path}", "value": to}]
            ),
        }
        for name, path, to in changes
    ]
    (overlay / "kustomization.yaml").write_text(
        json.dumps({"resources": ["base"], "patches": patches})
    )
    return overlay


@pytest.fixture(scope="module")
def worker(cluster: Cluster) -> Iterator[Cluster]:
    kubectl("apply", "--kustomize", manifests())
    cluster.start_runtime(make_images(FOLDER))
    cluster.start_kubelet()
    cluster.wait(lambda: is_ready() and offered() == "14")
    yield cluster
    print(plugin_log(), kubectl("logs", OWN, f"daemonset/{DAEMONS}"))


def test_unchanged_containers_are_packed_and_held_to_their_shares(worker: Cluster) -> None:
    for name, units in (("a", 4), ("b", 5), ("c", 2)):
        submit(name, units)
        worker.wait(lambda pod=name: answers(pod) == FILLED)  # type: ignore[misc]
    assert held() == {"a_main": (0, 3456), "b_main": (1, 4480), "c_main": (1, 1408)}
    assert "never fit in the 3.375 GiB max of 'kube/default_a_main'" in kubectl("logs", "a")


def test_a_domain_goes_with_its_pod(worker: Cluster) -> None:
    kubectl("delete", "pod", "c")
    worker.wait(lambda: set(held()) == {"a_main", "b_main"})


def test_a_fragmented_node_refuses_a_split_and_a_full_one_gets_no_pod(worker: Cluster) -> None:
    submit("split", 5)
    worker.wait(lambda: get("pod", "split")["status"]["phase"] == "Failed")
    assert "the 5 units are split across GPUs" in get("pod", "split")["status"]["message"]
    submit("large", 6)
    worker.wait(lambda: f"Insufficient {RESOURCE}" in why_pending("large"))
    kubectl("delete", "pod", "split", "large")


def test_an_init_container_has_its_own_share_first(worker: Cluster) -> None:
    submit("d", 2, initContainers=[container("load", 3, f"{filling(3)} | program lookup_v2")])
    worker.wait(lambda: answers("d") == FILLED)
    assert answers("d", "load") == FILLED
    assert held() == {"a_main": (0, 3456), "b_main": (1, 4480), "d_main": (0, 1408)}
    kubectl("delete", "pod", "d")
    worker.wait(lambda: "d_main" not in held())


def expect_pods_to_outlast(cluster: Cluster) -> None:
    """The running pods are as they were, and a new one starts."""
    submit("new", 2)
    cluster.wait(lambda: answers("new") == FILLED)
    assert held() == {"a_main": (0, 3456), "b_main": (1, 4480), "new_main": (1, 1408)}
    for pod in "ab":
        (status,) = get("pod", pod)["status"]["containerStatuses"]
        assert status["restartCount"] == 0 and "running" in status["state"]
    kubectl("delete", "pod", "new")


def test_a_pods_second_process_pays_for_its_context(worker: Cluster) -> None:
    first = "(echo use 0; busybox sleep 86400) | program lookup_v2"
    second = "(printf 'use 0\\nplain 770\\nplain 768\\n'; busybox sleep 86400) | program lookup_v2"
    submit("two", 2, f"{first} | (read -r made; {second})")
    worker.wait(lambda: answers("two") == FILLED)
    assert held()["two_main"] == (1, 768)
    kubectl("delete", "pod", "two")


def test_pods_outlast_a_restart_of_the_kubelet(worker: Cluster) -> None:
    before = plugin_log().count(f"registered {RESOURCE}")
    worker.start_kubelet()
    worker.wait(lambda: plugin_log().count(f"registered {RESOURCE}") > before)
    worker.wait(lambda: is_ready() and offered() == "14")
    expect_pods_to_outlast(worker)


def drops() -> int:
    """How often the kubelet has lost a plugin."""
    return (FOLDER / "kubelet.log").read_text().count("ListAndWatch ended unexpectedly")


def test_pods_outlast_a_crash_of_the_plugin(worker: Cluster) -> None:
    def plugin() -> Any:
        return get("pods", OWN, PLUGIN_PODS)["items"][0]["status"]["containerStatuses"][0]

    before, task = drops(), plugin()["containerID"].removeprefix("containerd://")
    output_of("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", task)
    worker.wait(lambda: plugin()["restartCount"] == 1 and plugin()["ready"] and offered() == "14")
    assert drops() > before
    expect_pods_to_outlast(worker)


def run_pods_until(stop: threading.Event, cluster: Cluster) -> list[str]:
    """Sends one short pod after another to the kubelet, and returns how each one ended."""
    endings: list[str] = []
    while not stop.is_set():
        submit("short", 1, "true", nodeName="worker", restartPolicy="Never")
        cluster.wait(lambda: get("pod", "short")["status"]["phase"] in ("Succeeded", "Failed"))
        status = get("pod", "short")["status"]
        endings.append(status.get("message", status["phase"]))
        kubectl("delete", "pod", "short")
    return endings


@pytest.mark.parametrize(
    "restart",
    [
        ("rollout", "restart", f"daemonset/{PLUGINS}"),
        ("delete", "pod", PLUGIN_PODS),
        ("rollout", "restart", "daemonset"),
    ],
    ids=["rollout", "deletion", "rollout with the daemon"],
)
def test_a_restart_of_the_plugin_rejects_no_pod(worker: Cluster, restart: tuple[str, ...]) -> None:
    before, stop = drops(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        endings = pool.submit(run_pods_until, stop, worker)
        try:
            kubectl(*restart, OWN)
            worker.wait(lambda: is_ready() and "took over" in plugin_log())
        finally:
            stop.set()
    assert set(endings.result()) == {"Succeeded"}
    expect_pods_to_outlast(worker)
    assert drops() == before


def test_a_plugin_whose_shim_is_on_noexec_says_so_and_displaces_nobody(worker: Cluster) -> None:
    kubectl("apply", "--kustomize", manifests(state="/var/lib/membroker-device-plugin"))
    cause = "'/var/lib/membroker-device-plugin/lib' is mounted noexec"
    worker.wait(lambda: cause in plugin_log())
    worker.wait(lambda: cause in kubectl("events", OWN, "--types=Warning"))
    expect_pods_to_outlast(worker)


def test_idle_pods_spill_on_an_oversubscribed_node(worker: Cluster) -> None:
    kubectl("apply", "--kustomize", manifests("--oversubscribe=1.5"))
    worker.wait(lambda: is_ready() and offered() == "20")
    submit("extra", 5)
    worker.wait(lambda: answers("extra") == FILLED)
    on_gpus = held()
    # It goes where it oversubscribes the least, which is beside the smaller pod.
    assert on_gpus["extra_main"] == (0, 4480)
    assert on_gpus["a_main"][1] <= 7424 - 4480
    kubectl("delete", "pod", "extra")


def test_the_component_for_bottlerocket_needs_no_variable_and_no_class(worker: Cluster) -> None:
    use_toolkit("bottlerocket", as_default=True)
    kubectl("delete", "runtimeclass", "nvidia")
    kubectl("apply", "--kustomize", manifests(components=["bottlerocket"]))
    worker.wait(lambda: is_ready() and offered() == "14")
    submit("plain", 2, runtimeClassName=None)
    worker.wait(lambda: answers("plain") == FILLED)
    assert held()["plain_main"] == (1, 1408)


def test_the_component_for_nri_is_accepted_and_runs_the_nodes_toolkit(worker: Cluster) -> None:
    """This containerd has neither NRI nor CDI, so only the init container is run."""
    trial = ("--dry-run=server", "--validate=strict", "--output=json")
    applied = kubectl("apply", *trial, "--kustomize", manifests(components=["nri"]))
    specs = {
        one["metadata"]["name"]: one["spec"]["template"]["spec"]
        for one in json.loads(applied)["items"]
        if one["kind"] == "DaemonSet"
    }
    assert "runtimeClassName" not in specs[DAEMONS]
    assert "--cdi-kind=membroker.io/gpu" in specs[PLUGINS]["containers"][0]["args"]

    roots = "NVIDIA_DRIVER_ROOT=/run/nvidia/driver\nNVIDIA_DEV_ROOT=/\n"
    for path, text in (
        (Path("/run/nvidia/validations/driver-ready"), roots),
        (Path("/usr/local/nvidia/toolkit/nvidia-ctk"), '#!/bin/sh\necho "$@" >/run/asked\n'),
    ):
        path.parent.mkdir(parents=True)
        path.write_text(text)
        path.chmod(0o755)
    (init,) = specs[DAEMONS]["initContainers"]
    init["command"].insert(0, "busybox")
    volumes = [volume for volume in specs[DAEMONS]["volumes"] if volume["name"] == "node"]
    once = {"runtimeClassName": None, "restartPolicy": "Never"}
    submit("init", 0, "", containers=[init], volumes=volumes, **once)
    worker.wait(lambda: get("pod", "init")["status"]["phase"] == "Succeeded")
    asked = Path("/run/asked").read_text().split()
    assert asked[:2] == ["cdi", "generate"]
    assert {"--vendor=membroker.io", "--driver-root=/run/nvidia/driver", "--dev-root=/"} < set(
        asked
    )


def test_removing_the_label_takes_the_daemon_off_the_node(worker: Cluster) -> None:
    kubectl("label", "node", "worker", "membroker.io/enabled-")
    worker.wait(lambda: not get("pods", OWN)["items"])
    kubectl("label", "node", "worker", "membroker.io/enabled=true")
    worker.wait(is_ready)
