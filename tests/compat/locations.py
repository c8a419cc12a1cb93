"""Where the suite finds what has been built and downloaded for it."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests/compat/programs"
BUILD = Path(os.environ["MEMBROKER_BUILD_DIR"])
PROGRAMS = BUILD / "tests/compat/bin"

# Only `./dev check-compat` makes these.
PORTABLE_BUILD = Path(f"{BUILD}-portable")
ENVIRONMENTS = ROOT / ".deps/compat"
GCC_11 = ENVIRONMENTS / "gcc11"  # Python 3.10 and NumPy, with the C++ runtime of GCC 11.
PYTHON_3_10 = ENVIRONMENTS / "python3.10"  # With what the package's own tests need.
JAX = ENVIRONMENTS / "jax"  # JAX and grpcio, with a C++ runtime that is newer than the machine's.
