"""The examples of docs/python.md."""

import re
import subprocess
from pathlib import Path

import pytest
from support import PROGRAMS, Daemon, import_torch, run

PAGE = Path(__file__).parents[3] / "docs/python.md"


@pytest.mark.parametrize("with_torch", [False, True])
def test_the_examples_run_in_order(daemon: Daemon, with_torch: bool) -> None:
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    chosen = [example for example in examples if ("import torch" in example) == with_torch]
    if with_torch:
        import_torch()
    subprocess.run([PROGRAMS / "membroker", "domain", "set", "serving", "--max=1GiB"], check=True)
    assert chosen and run("\n".join([*chosen, "print('done')"])) == "done"
