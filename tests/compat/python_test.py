"""Python programs with C++ modules, which bring their own C++ runtime, gRPC and protobuf."""

import sys
from pathlib import Path

import pytest
from installations import WITH_PYTHON_PACKAGE, Installation
from locations import GCC_11, JAX, PYTHON_3_10, ROOT, SOURCES
from outcomes import output_of

SCRIPT = SOURCES / "use_cuda.py"


def check(installation: Installation, environment: Path, steps: str) -> str:
    command = (environment / "bin/python", SCRIPT, *steps.split())
    variables = installation.variables if "membroker" in steps else {}
    return installation.check(*command, **variables).output


@pytest.mark.parametrize("steps", ["grpc cuda", "cuda grpc"])
def test_grpcio_from_pypi(installation: Installation, steps: str) -> None:
    check(installation, Path(sys.prefix), steps)


@pytest.mark.forms(*WITH_PYTHON_PACKAGE)
@pytest.mark.parametrize("steps", ["global grpc membroker cuda", "global membroker cuda grpc"])
def test_the_package_beside_grpcio_from_pypi(installation: Installation, steps: str) -> None:
    check(installation, Path(sys.prefix), steps)


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["c++ numpy cuda", "cuda c++ numpy"])
def test_an_old_cpp_runtime(installation: Installation, steps: str) -> None:
    assert f"runtimes: {GCC_11}/lib/libstdc++.so.6.0.29\n" in check(installation, GCC_11, steps)


@pytest.mark.slow
@pytest.mark.forms(*WITH_PYTHON_PACKAGE)
@pytest.mark.parametrize("steps", ["c++ membroker cuda", "membroker cuda c++"])
def test_the_package_with_an_old_cpp_runtime(installation: Installation, steps: str) -> None:
    assert f"runtimes: {GCC_11}/lib/libstdc++.so.6.0.29\n" in check(installation, GCC_11, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", ["jax cuda", "cuda jax", "grpc cuda", "cuda grpc", "global grpc jax cuda"]
)
def test_jax_and_grpcio_from_conda_forge(installation: Installation, steps: str) -> None:
    assert f"runtimes: {JAX}/lib/" in check(installation, JAX, steps)


@pytest.mark.slow
@pytest.mark.forms(*WITH_PYTHON_PACKAGE)
@pytest.mark.parametrize("scope", ["", "global"])
@pytest.mark.parametrize("steps", ["grpc membroker cuda", "membroker cuda grpc jax"])
def test_the_package_beside_them(installation: Installation, scope: str, steps: str) -> None:
    assert f"runtimes: {JAX}/lib/" in check(installation, JAX, f"{scope} {steps}")


@pytest.mark.slow
@pytest.mark.forms("wheel")
@pytest.mark.parametrize("name", ["arrays", "client", "shared", "status", "values", "waits"])
def test_the_packages_own_tests_on_python_3_10(installation: Installation, name: str) -> None:
    tests = ROOT / f"tests/client/python/{name}_test.py"
    output_of(
        PYTHON_3_10 / "bin/python", "-B", "-m", "pytest", tests, PYTHONPATH=installation.python_path
    )
