"""The examples and instructions of docs/python.md."""

import re
import subprocess
from pathlib import Path

import pytest
from support import PROGRAMS, Daemon, import_torch, run

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs/python.md"


@pytest.mark.parametrize("with_torch", [False, True])
def test_the_examples_run_in_order(daemon: Daemon, with_torch: bool) -> None:
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    chosen = [example for example in examples if ("import torch" in example) == with_torch]
    if with_torch:
        import_torch()
        import_torch("transformers")
    subprocess.run([PROGRAMS / "membroker", "domain", "set", "serving", "--max=1GiB"], check=True)
    assert chosen and run("\n".join([*chosen, "print('done')"])) == "done"


def test_dev_build_installs_all_that_a_source_install_asks_for() -> None:
    checks = "".join(
        (ROOT / f"cmake/{name}.cmake").read_text() for name in ("Dependencies", "Wheel")
    )
    needed = set(re.findall(r"^ *need(?:_package)?\(\w+ ([^\s)]+)", checks, re.MULTILINE))
    script = 'source scripts/dependencies.sh; echo "${BUILD_PACKAGES[@]}"'
    installed = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).split()
    assert {"patchelf", "python3-dev"} <= needed <= set(installed)
