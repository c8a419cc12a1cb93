"""Small container images, made of this machine's files."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

from worker_node import BUILD, CLI, DAEMON, PLUGIN, ROOT, execute

DRIVER = BUILD / "tests/fake_cuda"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def add_bytes(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    archive.addfile(entry, io.BytesIO(data))


def make_image(folder: Path, tag: str, files: Mapping[str, Path]) -> Path:
    """An archive for `ctr images import`, with busybox, the files and the libraries they need."""
    contents = {"bin/busybox": Path(shutil.which("busybox") or "busybox"), **files}
    for file in files.values():
        for path in re.findall(
            r"(/\S+) \(0x", execute("ldd", file).stdout if file.is_file() else ""
        ):
            name = Path(path).name
            contents[path[1:] if name.startswith("ld-") else f"usr/lib/{name}"] = Path(path)
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        for name, source in contents.items():
            archive.add(source, name)
    config = {
        "os": "linux",
        "architecture": ARCHITECTURES[platform.machine()],
        "config": {
            "Cmd": ["/bin/busybox", "sleep", "86400"],
            "Env": ["PATH=/bin", f"MEMBROKER_FAKE_CUDA={os.environ['MEMBROKER_FAKE_CUDA']}"],
        },
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"],
        },
    }
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    image = folder / f"{re.sub('[/:]', '-', tag)}.tar"
    with tarfile.open(image, "w") as archive:
        add_bytes(archive, "layer.tar", layer.getvalue())
        add_bytes(archive, "config.json", json.dumps(config).encode())
        add_bytes(archive, "manifest.json", json.dumps(manifest).encode())
    return image


def make_images(folder: Path) -> list[Path]:
    """membroker's has what deploy/Dockerfile's has. The workload's has nothing of membroker."""
    libraries = folder / "container"
    subprocess.run([ROOT / "scripts/container-libraries.sh", BUILD / "lib", libraries], check=True)
    driver = {f"usr/lib/{name}": DRIVER / name for name in ("libcuda.so.1", "libnvidia-ml.so.1")}
    own = {f"bin/{program.name}": program for program in (CLI, DAEMON, PLUGIN)}
    own["usr/lib/membroker/container"] = libraries
    workload = {"bin/program": BUILD / "tests/bin/preload_program"}
    return [
        make_image(folder, "test.invalid/pause:1", {}),
        make_image(folder, "membroker:0.1.0", own | driver),
        make_image(folder, "test.invalid/workload:1", workload | driver),
    ]
