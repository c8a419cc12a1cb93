"""membroker.torch.share, and living with PyTorch and grpcio. The GPU checks run this file too."""

import gc
import io
import itertools
import json
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from support import PROGRAMS, Daemon, import_torch, run

import membroker
from membroker import Client

torch = import_torch()

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).eval()
"""


def build() -> Any:
    names: dict[str, Any] = {}
    exec(MODEL, names)
    return names["build"]()


def never() -> Any:
    raise AssertionError("`load` was called again")


def raw(tensor: Any) -> Any:
    return tensor.cpu().flatten().contiguous().view(torch.uint8).tolist()


@pytest.mark.parametrize("load", [build, lambda: build().state_dict()], ids=["module", "dict"])
def test_a_model_runs_on_shared_weights_that_stay_tied(
    client: Client, device: str, load: Callable[[], Any]
) -> None:
    membroker.torch.share("model", load)
    state = membroker.torch.share("model", never)
    assert vars(state)["_metadata"] == build().state_dict()._metadata
    model = assigned(build, state)
    private, tokens = build().to(device), torch.arange(50, device=device)
    assert torch.equal(model(tokens), private(tokens))
    assert model[2].weight is model[0].weight
    assert list(state) == list(private.state_dict())
    with client.open_shared("model") as shared:
        assert model[0].weight.data_ptr() == shared.tensor("0.weight").ptr
        assert shared.size < 2 * private[0].weight.nbytes + 256


def assigned(make: Callable[[], Any], state: Any) -> Any:
    with torch.device("meta"):
        model = make()
    model.load_state_dict(state, assign=True)
    return model


def test_a_model_in_training_mode_writes_only_its_own_statistics(device: str) -> None:
    state = membroker.torch.share("model", build)
    assert not any(tensor.requires_grad for tensor in state.values())
    model, private = assigned(build, state).train(), build().to(device).train()
    tokens = torch.arange(50, device=device)
    assert torch.equal(model(tokens), private(tokens))
    assert model[1].num_batches_tracked == 1 and model[1].running_mean.any()
    untouched, fresh = membroker.torch.share("model", never), build().state_dict()
    assert all(torch.equal(untouched[name].cpu(), tensor) for name, tensor in fresh.items())


@pytest.mark.parametrize("as_dict", [False, True])
def test_tied_buffers_stay_buffers_and_tied_integers_stay_tied(
    client: Client, as_dict: bool
) -> None:
    def make() -> Any:
        model = torch.nn.Module()
        model.a = model.b = torch.nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
        model.register_buffer("c", torch.ones(4))
        model.register_buffer("d", model.c)
        return model

    membroker.torch.share("tied", lambda: make().state_dict(keep_vars=True) if as_dict else make())
    model = assigned(make, membroker.torch.share("tied", never))
    assert model.a is model.b and model.c is model.d
    assert (list(dict(model.named_parameters())), list(dict(model.named_buffers()))) == (
        ["a"],
        ["c"],
    )


def test_every_dtype_and_shape_comes_back(client: Client, device: str) -> None:
    noise = torch.randint(
        256, (2, 3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
    names = [name for name in membroker._base.layout.DATA_TYPES if hasattr(torch, name)]
    state = {name: noise.clone().view(getattr(torch, name)) for name in names if name != "bool"}
    state |= {
        "bool": noise > 127,
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(3, 0, dtype=torch.int16),
        "transposed": torch.arange(6).reshape(2, 3).T,
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.arange(3).expand(1000, 3),
        "column": torch.rand(1000, 1000)[:, 7],
    }
    shared = membroker.torch.share("all", lambda: state)
    for name, tensor in state.items():
        got = shared[name]
        assert (got.dtype, got.shape, got.device.type) == (tensor.dtype, tensor.shape, device)
        assert got.numel() == 0 or raw(got) == raw(tensor), name
        assert name in ("column", "empty") or got.stride() == tensor.stride()
    assert client.open_shared("all").size < 16_000
    torch.save({name: shared[name] for name in ("scalar", "bool")}, saved := io.BytesIO())
    assert saved.tell() < 3000


def test_views_stay_views(client: Client) -> None:
    base = torch.arange(64, dtype=torch.float32).reshape(8, 8)
    wave = torch.tensor([1 + 2j])
    state = {
        "odd bytes": base.view(torch.uint8).flatten()[3:40],
        "rows": base[1:5],
        "columns": base[2:, 1::2],
        "conjugate": wave.conj(),
    }
    shared = membroker.torch.share("views", lambda: state)
    for name in ("odd bytes", "rows", "columns"):
        assert (
            shared[name].data_ptr() - shared["rows"].data_ptr()
            == state[name].data_ptr() - state["rows"].data_ptr()
        )
        assert (
            shared[name].untyped_storage().data_ptr() == shared["rows"].untyped_storage().data_ptr()
        )
    assert all(torch.equal(shared[name].cpu(), tensor) for name, tensor in state.items())


def test_the_private_copy_goes_and_the_tensors_keep_the_buffer(daemon: Daemon, device: str) -> None:
    private = []

    def load() -> Any:
        model = build().to(device)
        model.cycle = [model]
        private.append(weakref.ref(model[0].weight))
        return model

    gc.disable()
    try:
        weight = membroker.torch.share("model", load, keep=False)["0.weight"]
        assert private[0]() is None
    finally:
        gc.enable()
    assert torch.equal(weight.cpu(), build()[0].weight) and daemon.held("default") > 0
    del weight
    assert daemon.held("default") == 0


def test_entries_without_data_are_shared_too(daemon: Daemon) -> None:
    membroker.torch.share("bare", lambda: {"extra": {"steps": [1, 2]}, "none": torch.empty(0)})
    state = membroker.torch.share("bare", never)
    assert (state["extra"], state["none"].shape) == ({"steps": [1, 2]}, (0,))
    mixed = {"x": 1, "a": torch.ones(1), "y": None, "z": "", "b": torch.ones(1)}
    assert list(membroker.torch.share("mixed", lambda: mixed)) == list(mixed)
    assert membroker.torch.share("nothing", dict) == {}


@pytest.mark.parametrize(
    ("load", "error", "mentions"),
    [
        ({}, TypeError, "must be a function"),
        (lambda: None, TypeError, "NoneType"),
        (lambda: {"w": object()}, TypeError, "'w'"),
        (lambda: {"model": {"w": torch.ones(1)}, "epoch": 1}, TypeError, r"checkpoint\['model'\]"),
        (lambda: {"w": torch.empty(1, device="meta")}, ValueError, "'w' is on the meta"),
        (lambda: {"w": torch.eye(2).to_sparse()}, ValueError, "'w' is sparse"),
        (lambda: {"w": torch.empty(2, dtype=torch.bits8)}, ValueError, "bits8"),
        (lambda: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_load_leaves_the_name_free(
    client: Client, load: Callable[[], Any], error: type[Exception], mentions: str
) -> None:
    with pytest.raises(error, match=mentions):
        membroker.torch.share("bad", load)
    assert client.list_shared() == []


def test_a_buffer_without_tensors_or_on_another_device_is_refused(client: Client) -> None:
    client.get_or_create_shared("bytes", lambda shared: shared.allocate(8), keep=True)
    with pytest.raises(membroker.StateError, match="holds no tensors"):
        membroker.torch.share("bytes", never)
    with pytest.raises(membroker.StateError, match="on device 0, not 1"):
        membroker.torch.share("bytes", never, device=1)
    with pytest.raises(ValueError, match="meta"):
        membroker.torch.share("bytes", never, device="meta")


def test_a_state_dict_that_the_first_release_stored_still_opens(client: Client) -> None:
    files = Path(__file__).parents[2] / "upgrade/fixtures/state_dict"

    def fill(shared: membroker.SharedBuffer) -> None:
        data, table = (files / "data.bin").read_bytes(), (files / "tensors.json").read_text()
        tensors = {name: membroker.Layout(**entry) for name, entry in json.loads(table).items()}
        user_data = (files / "user_data.json").read_bytes()
        shared.allocate(len(data), tensors=tensors, user_data=user_data)
        memoryview(shared)[:] = data

    client.get_or_create_shared("stored", fill, keep=True)
    state: Any = membroker.torch.share("stored", never)
    assert next(iter(state)) == "epoch" and state.pop("epoch") == 7
    transposed = state.pop("transposed")
    assert (transposed.dtype, transposed.tolist()) == (torch.bfloat16, [[0, 3], [1, 4], [2, 5]])
    assert state._metadata["1"] == {"version": 2}

    nn = torch.nn
    model = assigned(
        lambda: nn.Sequential(nn.Embedding(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 4)), state
    )
    assert model[2].weight is model[0].weight
    assert {name: t.flatten().tolist() for name, t in model.state_dict().items()} == {
        "0.weight": [0, 1, 2, 3, 4, 5, 6, 7],
        "1.weight": [1, 2],
        "1.bias": [2, 3],
        "1.running_mean": [3, 4],
        "1.running_var": [4, 5],
        "1.num_batches_tracked": [5],
        "2.weight": [0, 1, 2, 3, 4, 5, 6, 7],
        "2.bias": [7, 8, 9, 10],
    }


def test_a_newer_format_is_refused(client: Client) -> None:
    newer = b'{"membroker.torch": 3}'
    client.get_or_create_shared("newer", lambda new: new.allocate(8, user_data=newer), keep=True)
    with pytest.raises(membroker.StateError, match="a newer membroker"):
        membroker.torch.share("newer", never)


def test_jobs_of_membroker_run_load_once_and_outlive_each_other(daemon: Daemon) -> None:
    worker = f"""{MODEL}
def load():
    print("loaded")
    return build().to("cuda" if torch.cuda.is_available() and sys.argv[1] == "cuda" else "cpu")

weight = membroker.torch.share("model", load)["2.weight"]
print(torch.equal(weight.cpu(), build()[2].weight))
"""
    job = [PROGRAMS / "membroker", "run", "--quiet", "--domain", "capped", "--"]
    backend = daemon.device().backend
    assert run(worker, backend, under=job) == "loaded\nTrue"
    assert run(worker, backend, under=job) == "True"
    assert daemon.device().domain("capped").shared_bytes > 0


def test_membroker_grpc_and_torch_work_in_every_order_of_import(
    daemon: Daemon, device: str
) -> None:
    code = """
for name in sys.argv[2:]:
    globals()[name] = __import__(name)

import os
buffer = membroker.connect().allocate(16)
torch.from_dlpack(buffer.view("float32")).fill_(2)
with grpc.insecure_channel("unix:" + os.environ["MEMBROKER_SOCKET"]) as channel:
    health = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
total = torch.from_dlpack(buffer.view("float32")) + torch.ones(4, device=sys.argv[1])
print(total.sum().item(), health.hex())
"""
    orders = itertools.permutations(["membroker", "grpc", "torch"])
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda order: run(code, device, *order, imports="sys"), orders)
        assert list(results) == ["12.0 0801"] * 6
