"""A real Kubernetes of one machine. It uses the usual paths, so it needs run.sh's namespaces."""

import json
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from worker_node import execute, output_of, wait_until

ADDRESS = "192.0.2.1"
FOLDER = Path("/run/cluster")
KUBECONFIG = FOLDER / "kubeconfig"
KUBECTL = ("kubectl", f"--kubeconfig={KUBECONFIG}")
CONTAINERD = "/run/containerd/containerd.sock"

# The runtime `nvidia` is plain runc here. Neither makes cgroups.
CONTAINERD_CONFIG = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "test.invalid/pause:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ conf_dir = "{FOLDER}/cni" }}
""" + "".join(
    f"""
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{name}]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{FOLDER}/runc", NoNewKeyring = true }}
"""
    for name in ("runc", "nvidia")
)

KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "2s",
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": f"{FOLDER}/volume-plugins",
}


def kubectl(*arguments: object, text: str = "") -> str:
    return output_of(*KUBECTL, *arguments, text=text)


def apply(kind: str, name: str, version: str = "v1", **fields: Any) -> None:
    metadata = {"name": name, **fields.pop("metadata", {})}
    body = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
    kubectl("apply", "--filename=-", text=json.dumps(body))


def get(*arguments: object) -> Any:
    return json.loads(kubectl("get", "--output=json", *arguments))


class Cluster:
    """The control plane from the start, and a node of the name `worker` on request."""

    def __init__(self) -> None:
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "use tests/cluster/run.sh"
        FOLDER.mkdir()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        key, tokens = FOLDER / "key.pem", FOLDER / "tokens.csv"
        output_of("openssl", "genrsa", "-out", key, 2048)
        tokens.write_text("test,admin,1,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        KUBECONFIG.write_text(json.dumps(config))

        self.start("etcd", f"--data-dir={FOLDER}/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            f"--cert-dir={FOLDER}/certificates",
            f"--token-auth-file={tokens}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            # Without a pod network, no node is ever ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self.wait(lambda: execute(*KUBECTL, "get", "--raw=/readyz").returncode == 0)
        common = (f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0")
        self.start("kube-scheduler", *common)
        self.start(
            "kube-controller-manager",
            *common,
            "--controllers=daemonset,serviceaccount,root-ca-cert-publisher",
        )
        self.wait(lambda: get("serviceaccounts")["items"])
        apply("RuntimeClass", "nvidia", "node.k8s.io/v1", handler="nvidia")

    def start(self, program: str, *flags: str) -> None:
        with (FOLDER / f"{program}.log").open("ab") as log:
            self.processes[program] = subprocess.Popen([program, *flags], stdout=log, stderr=log)

    def wait(self, condition: Callable[[], object]) -> None:
        def check() -> object:
            ended = [name for name, one in self.processes.items() if one.poll() is not None]
            assert not ended, f"{ended} exited"
            return condition()

        try:
            wait_until(check, patience=300, pause=1)
        except AssertionError:
            print(execute(*KUBECTL, "describe", "pods", "--all-namespaces").stdout)
            for log in [*FOLDER.glob("*.log"), *Path("/var/log/pods").rglob("*.log")]:
                print(f"== {log}\n{log.read_text()[-3000:]}")
            raise

    def start_runtime(self, images: list[Path]) -> None:
        runc = FOLDER / "runc"
        runc.write_text('#!/bin/sh\nexec runc --rootless=true "$@"\n')
        runc.chmod(0o755)
        (FOLDER / "containerd.toml").write_text(CONTAINERD_CONFIG)
        self.start("containerd", f"--config={FOLDER}/containerd.toml")
        self.wait(Path(CONTAINERD).exists)
        for image in images:
            output_of("ctr", "--namespace=k8s.io", "images", "import", image)

    def start_kubelet(self) -> None:
        """Also restarts it."""
        if running := self.processes.get("kubelet"):
            running.terminate()
            running.wait()
        (FOLDER / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
        self.start(
            "kubelet",
            f"--config={FOLDER}/kubelet.json",
            f"--kubeconfig={KUBECONFIG}",
            f"--node-ip={ADDRESS}",
            "--node-labels=membroker.io/enabled=true",
        )
