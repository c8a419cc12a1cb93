"""A C++ program that links libmembroker beside conda-forge's gRPC and protobuf."""

from pathlib import Path

import pytest
from installations import WITH_RUN, Installation
from locations import JAX, ROOT, SOURCES
from outcomes import output_of

pytestmark = [pytest.mark.slow, pytest.mark.forms(*WITH_RUN)]


@pytest.fixture(scope="module")
def object_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("library") / "beside_grpc.o"
    includes = (f"-I{ROOT}/client/include", f"-I{JAX}/include")
    output_of("c++", "-std=c++20", *includes, "-c", SOURCES / "beside_grpc.cpp", "-o", path)
    return path


@pytest.mark.parametrize("first", ["membroker", "grpc"])
def test_in_either_order_of_linking(
    installation: Installation, object_file: Path, tmp_path: Path, first: str
) -> None:
    theirs = [JAX / "lib/libgrpc++.so", JAX / "lib/libprotobuf.so"]
    ours = [installation.libraries / "libmembroker.so.0"]
    libraries = [*ours, *theirs] if first == "membroker" else [*theirs, *ours]
    program, paths = tmp_path / "program", f"-Wl,-rpath,{JAX}/lib:{installation.libraries}"
    output_of(
        "c++",
        object_file,
        f"-L{JAX}/lib",
        "-Wl,--copy-dt-needed-entries",
        *libraries,
        paths,
        "-o",
        program,
    )
    assert "gRPC connects: 1\n" in installation.check(program, **installation.variables).output
