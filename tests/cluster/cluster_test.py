"""deploy/kubernetes on a real Kubernetes, whose node has two stand-in GPUs of 8 GiB.

The tests share one cluster, and run in this order.
"""

import json
import os
import shutil
from collections.abc import Iterator
from typing import Any

import pytest
from container_images import make_images
from private_cluster import FOLDER, KUBECTL, Cluster, apply, get, kubectl
from stand_in_kubelet import RESOURCE
from worker_node import CLI, MIB, ROOT, execute, output_of

BASE = ROOT / "deploy/kubernetes"
OWN = "--namespace=membroker"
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


def submit(name: str, units: int, **spec: Any) -> None:
    """A pod that fills its share and stays."""
    main = container("main", units, f"({filling(units)}; busybox sleep 86400) | program lookup_v2")
    spec |= {
        "containers": [main],
        "volumes": [MACHINE_VOLUME],
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    apply("Pod", name, spec=spec)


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

    cluster.wait(lambda: placed() == ["large", "small"])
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


def is_ready() -> bool:
    daemons = get("daemonset", "membroker", OWN)
    status = daemons["status"]
    current = status["observedGeneration"] == daemons["metadata"]["generation"]
    counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
    return current and all(status.get(count) == 1 for count in counts)


def offered() -> str | None:
    units: str | None = get("node", "worker")["status"]["allocatable"].get(RESOURCE)
    return units


@pytest.fixture(scope="module")
def worker(cluster: Cluster) -> Iterator[Cluster]:
    """The base as it is, but with the stand-in's state, the node's network and a short grace."""
    shutil.copytree(BASE, FOLDER / "overlay/base")
    spec = "/spec/template/spec"
    changes = {
        f"{spec}/hostNetwork": True,
        f"{spec}/volumes/-": MACHINE_VOLUME,
        f"{spec}/containers/0/volumeMounts/-": MACHINE_MOUNT,
        f"{spec}/containers/1/args/-": "--grace=10s",
    }
    patch = [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
    overlay = {
        "resources": ["base"],
        "patches": [{"target": {"kind": "DaemonSet"}, "patch": json.dumps(patch)}],
    }
    (FOLDER / "overlay/kustomization.yaml").write_text(json.dumps(overlay))
    kubectl("apply", "--kustomize", FOLDER / "overlay")
    cluster.start_runtime(make_images(FOLDER))
    cluster.start_kubelet()
    cluster.wait(lambda: is_ready() and offered() == "14")
    yield cluster
    print(kubectl("logs", OWN, "daemonset/membroker", "--all-containers"))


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


def test_pods_outlast_a_restart_of_the_kubelet(worker: Cluster) -> None:
    def registrations() -> int:
        logs = execute(*KUBECTL, "logs", OWN, "daemonset/membroker", "--container=plugin")
        return logs.stdout.count(f"registered {RESOURCE}")

    before = registrations()
    worker.start_kubelet()
    worker.wait(lambda: registrations() > before and is_ready() and offered() == "14")
    expect_pods_to_outlast(worker)


def test_pods_outlast_a_rollout_of_the_daemonset(worker: Cluster) -> None:
    kubectl("rollout", "restart", OWN, "daemonset/membroker")
    worker.wait(lambda: is_ready() and offered() == "14")
    expect_pods_to_outlast(worker)
