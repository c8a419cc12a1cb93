"""membroker.torch.share_model, on models written here. The GPU checks run this file too."""

import collections
import copy
import functools
import os
import signal
import types
from collections.abc import Callable
from typing import Any

import pytest
from support import GIB, MIB, PATIENCE, Daemon, Script, import_torch, run

import membroker
from membroker import Client

torch = import_torch()
nn = torch.nn
share_model = membroker.torch.share_model

Pair = collections.namedtuple("Pair", ["low", "high"])


class Model(nn.Module):  # type: ignore[misc,name-defined]
    """It keeps tensors in every usual place, and its forward pass writes and replaces some."""

    total: Any
    tables: Any

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.clipped = nn.Embedding(10, 4, max_norm=0.5)
        self.norm, self.dropout, self.activation = nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()
        self.head = nn.Linear(4, 10)
        self.head.weight = self.embedding.weight
        self.register_buffer("order", torch.arange(9, -1, -1), persistent=False)
        self.register_buffer("calls", torch.zeros(2))
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.last_call = self.calls[1:]
        self.scale = torch.rand(4)
        self.tables = {"shifts": [torch.rand(4)], "bounds": Pair(-torch.rand(4), torch.rand(4))}
        self.place = self.scale.device

    def forward(self, tokens: Any) -> Any:
        self.calls += 1
        self.total = self.total + self.last_call.sum()
        hidden = self.embedding(self.order[tokens]) + self.clipped(tokens)
        hidden = self.dropout(self.norm(hidden)) * self.scale + self.tables["shifts"][0]
        hidden = self.activation(hidden).clamp(self.tables["bounds"].low, None)
        return self.head(hidden) + self.total + torch.ones(10, device=self.place)


def load(device: str = "cpu") -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = Model()
        model(torch.arange(10))  # So that its statistics and counters are not the initial ones.
    return model


def never() -> Any:
    raise AssertionError("`load` was called again")


def altered(make: Callable[[], Any], **attributes: Any) -> Any:
    model = make()
    for key, value in attributes.items():
        setattr(model, key, value)
    return model


def test_every_tensor_arrives_and_what_a_forward_pass_writes_is_private(
    client: Client, device: str
) -> None:
    tokens = torch.arange(10, device=device)
    for loader in (lambda: load(device), never):
        model, original = share_model("model", Model, loader), load(device)
        original.eval().requires_grad_(False)
        assert not any(parameter.requires_grad for parameter in model.parameters())
        assert torch.equal(model(tokens), original(tokens))
        for training in (True, False):
            torch.manual_seed(1)
            expected = original.train(training)(tokens)
            torch.manual_seed(1)
            assert torch.equal(model.train(training)(tokens), expected)
        assert model.head.weight is model.embedding.weight
        with client.open_shared("model") as shared:
            assert model.head.weight.data_ptr() == shared.tensor("embedding.weight").ptr


def test_a_state_dict_is_completed_by_building_the_model_once(device: str) -> None:
    share_model("model", Model, lambda: load().double().state_dict())
    model = share_model("model", Model, never)
    assert model.order.tolist() == list(range(9, -1, -1))
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.head.weight.cpu(), load().double().head.weight)
    assert (model.head.weight.dtype, model.scale.device.type) == (torch.float64, device)
    with pytest.raises(membroker.InvalidArgumentError, match=r'(?s)Missing.*"head\.bias"'):
        share_model("other", Model, dict)


def test_a_model_on_a_gpu_keeps_its_host_tensors_there(device: str) -> None:
    def make() -> Any:
        return altered(lambda: nn.Linear(2, 2), lengths=torch.tensor([2, 1]))

    model = share_model("model", make, lambda: make().to(device))
    assert (model.weight.device.type, model.lengths.device.type) == (device, "cpu")


def test_ties_are_those_of_the_loaded_model(daemon: Daemon) -> None:
    model = share_model("untied", Model, lambda: altered(load, head=nn.Linear(4, 10)))
    assert not torch.equal(model.head.weight, model.embedding.weight)
    model = share_model("tied", lambda: altered(Model, head=nn.Linear(4, 10)), load)
    assert model.head.weight is model.embedding.weight
    with pytest.raises(membroker.InvalidArgumentError, match=r"several places.*'0\.weight'"):
        share_model(
            "layers",
            lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2),
            lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)),
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
    ids=["lstm", "spectral norm", "weight norm"],
)
def test_layers_that_derive_their_weights_work(device: str, make: Callable[[], Any]) -> None:
    original = make().to(device).eval().requires_grad_(False)
    model, given = share_model("model", make, lambda: original), torch.rand(3, 4, device=device)
    assert torch.equal(model(given)[0], original(given)[0])


def test_extra_state_arrives(daemon: Daemon) -> None:
    class Scaled(nn.Module):  # type: ignore[misc,name-defined]
        factor = 1

        def get_extra_state(self) -> Any:
            return self.factor

        def set_extra_state(self, state: Any) -> None:
            self.factor = state

    share_model("model", Scaled, lambda: altered(Scaled, factor=3))
    assert share_model("model", Scaled, never).factor == 3
    with pytest.raises(TypeError, match="extra state of the model is a set"):
        share_model("other", Scaled, lambda: altered(Scaled, factor={3}))


def test_patterns_choose_what_is_private(client: Client) -> None:
    model = share_model("model", Model, load, writable=["head.*"], read_only="order")
    model.head.weight.zero_()
    assert model.head.weight is model.embedding.weight
    assert model.order.data_ptr() == client.open_shared("model").tensor("order").ptr
    assert share_model("model", Model, never).head.weight.any()
    with pytest.raises(membroker.InvalidArgumentError, match=r"'haed\.\*', which matches no"):
        share_model("model", Model, never, writable=["haed.*"])


def hooked() -> Any:
    model = Model()
    model.head.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "mentions"),
    [
        (lambda: altered(Model, head=nn.Linear(4, 10, False)), "lacks the tensor 'head.bias'"),
        (lambda: altered(Model, extra=torch.ones(1)), "only `build` has the tensor 'extra'"),
        (lambda: altered(Model, scale=torch.ones(5)), r"'scale' the shape \(5,\), not \(4,\)"),
        (lambda: altered(Model, scale=nn.Parameter(torch.ones(4))), "'scale' is a parameter"),
        (lambda: altered(Model, activation=nn.ReLU()), 'the class "ReLU", not "Tanh"'),
        (lambda: altered(Model, norm=nn.BatchNorm1d(4, 0.5)), "'norm' the attribute eps 0.5"),
        (lambda: altered(Model, more=nn.ReLU()), "only `build` has the module 'more'"),
        (lambda: altered(Model, forward=print), "the model the replaced methods"),
        (hooked, "'head' the number of hooks 1, not 0"),
        (nn.Identity, r"lacks the tensor 'order'.* and \d+ more"),
    ],
)
def test_a_build_that_differs_is_refused(
    client: Client, build: Callable[[], Any], mentions: str
) -> None:
    with pytest.raises(membroker.InvalidArgumentError, match=mentions):
        share_model("model", build, load)
    assert client.list_shared() == []
    share_model("model", Model, load)
    with pytest.raises(membroker.InvalidArgumentError, match=f"buffer 'model'.*{mentions}"):
        share_model("model", build, never)


def closure() -> Any:
    table = torch.ones(2)
    return lambda: table


@pytest.mark.parametrize("hide", [closure, lambda: types.SimpleNamespace(layer=nn.Linear(2, 2))])
def test_a_tensor_that_cannot_be_replaced_is_named(daemon: Daemon, hide: Callable[[], Any]) -> None:
    def make() -> Any:
        return altered(nn.Identity, helper=hide())

    with pytest.raises(membroker.InvalidArgumentError, match="inside 'helper' on the meta device"):
        share_model("model", make, make)


def test_a_tensor_that_build_leaves_in_a_cache_cannot_be_used(device: str) -> None:
    positions = functools.cache(lambda: torch.arange(3))

    def build() -> Any:
        return nn.Embedding(len(positions()), 2)

    model = share_model("model", build, lambda: nn.Embedding(3, 2))
    with pytest.raises(membroker.StateError, match=r"shape \(3,\) on the meta device"):
        model(positions()[None] + 0)


def test_a_build_that_needs_data_is_told_how_to_get_it(daemon: Daemon) -> None:
    def make() -> Any:
        return nn.Dropout(torch.linspace(0, 1, 3)[1].item())

    def on_cpu() -> Any:
        with torch.device("cpu"):
            return make()

    with pytest.raises(RuntimeError, match=r"torch\.device\('cpu'\)"):
        share_model("model", make, make)
    assert share_model("model", on_cpu, make).p == 0.5


class Packed(nn.Parameter):  # type: ignore[misc,name-defined]
    pass


@pytest.mark.parametrize(
    ("arguments", "error", "mentions"),
    [
        ({"build": nn.Identity()}, TypeError, "`build` must be a function"),
        ({"build": dict}, TypeError, "`build` returned a dict"),
        ({"load": None}, TypeError, "`load` must be a function"),
        ({"load": nn.Identity()}, TypeError, "`load` must be a function"),
        ({"load": list}, TypeError, "`load` returned a list"),
        ({"load": lambda: load().to("meta")}, ValueError, "is on the meta device"),
        ({"load": lambda: altered(load, w=Packed(torch.ones(1)))}, ValueError, "'w' is a Packed"),
        ({"public": True, "owner": "root"}, ValueError, "give one"),
    ],
)
def test_bad_arguments_leave_the_name_free(
    client: Client, arguments: dict[str, Any], error: type[Exception], mentions: str
) -> None:
    with pytest.raises(error, match=mentions):
        share_model("bad", **{"build": Model, "load": load, **arguments})
    assert client.list_shared() == []


def test_models_and_state_dicts_are_not_mistaken_for_each_other(daemon: Daemon) -> None:
    share_model("model", Model, load)
    membroker.torch.share("state", load)
    with pytest.raises(membroker.StateError, match="holds a whole model"):
        membroker.torch.share("model", never)
    with pytest.raises(membroker.StateError, match="holds a state dict"):
        share_model("state", Model, never)


def test_a_model_that_is_assigned_a_state_dict_writes_its_own_buffers_and_misses_loudly(
    device: str,
) -> None:
    state = membroker.torch.share("state", lambda: load().state_dict())
    with torch.device("meta"):
        model = Model()
    # A program may rebuild the dict, or leave some of it out.
    model.load_state_dict({k: v for k, v in state.items() if k != "head.bias"}, False, True)
    model.calls += 1
    model.clipped.weight.detach().zero_()
    assert state["calls"].tolist() == [1, 1] and state["clipped.weight"].any()

    assert model.place.type == device
    with pytest.raises(membroker.StateError, match=r"input of a shared Embedding.*share_model"):
        model.embedding(torch.arange(2, device=model.order.device))

    model = copy.deepcopy(model).double()
    real = torch.ones(4, device=device)
    uses: dict[str, Callable[[], Any]] = {
        "order": lambda: model.embedding(model.order[:2]),
        "head.bias": lambda: model.head(real.double()),
        "scale": lambda: model.scale.to(device),
        "tables": lambda: real.clamp(min=model.tables["bounds"].low),
    }
    for name, use in uses.items():
        with pytest.raises(membroker.StateError, match=f"'{name}' of Model has no data"):
            use()
    assert not model.head.to_empty(device=device).bias.is_meta


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "model"])
def test_old_versions_make_room_for_a_new_one_unless_they_are_open(
    client: Client, whole: bool
) -> None:
    def share(name: str, wait: int = PATIENCE) -> Any:
        if whole:
            return share_model(name, Model, load, client=client, wait=wait).head.bias
        return membroker.torch.share(name, load, client=client, wait=wait)["head.bias"]

    def names() -> list[str]:
        return [entry.name for entry in client.list_shared()]

    with client.allocate(GIB - 4 * MIB):  # The domain has room left for two versions.
        oldest = share("v1")
        share("v2")
        assert names() == ["v1", "v2"]
        newest = share("v3")
        assert names() == ["v1", "v3"]
        with pytest.raises(membroker.OutOfMemoryError):
            share("v4", wait=0)
        assert names() == ["v1", "v3"]
        assert torch.equal(oldest.cpu(), load().head.bias) and torch.equal(oldest, newest)


def test_a_write_to_shared_weights_fails_and_changes_no_data(device: str) -> None:
    model = share_model("layer", lambda: nn.Linear(4, 4), lambda: nn.Linear(4, 4))
    before = model.weight.clone()
    writer = """
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model = membroker.torch.share_model("layer", lambda: torch.nn.Linear(4, 4), sys.exit)
        print("writing")
        model.weight.data.add_(1)
        print(model.weight.sum().item())
    """
    with Script(writer, imports="membroker, resource, sys, torch") as script:
        assert script.line() == "writing"
        output, errors = script.process.communicate(timeout=PATIENCE)
    status = script.process.returncode
    assert output == "" and status != 0
    assert (status == -signal.SIGSEGV) if device == "cpu" else ("CUDA" in errors), errors
    assert torch.equal(model.weight, before)


def test_a_parameter_that_is_written_in_place_becomes_private(device: str) -> None:
    def make() -> Any:
        return nn.Linear(4, 4)

    writer, reader = share_model("layer", make, make), share_model("layer", make, never)
    weight, bias = reader.weight.clone(), reader.bias.clone()
    writer.weight.div_(2)
    assert torch.equal(writer.weight, weight / 2)
    assert writer.bias.data_ptr() == reader.bias.data_ptr()
    writer.load_state_dict({"weight": weight + 1, "bias": bias + 1})
    assert torch.equal(writer.bias, bias + 1)
    assert torch.equal(reader.weight, weight) and torch.equal(reader.bias, bias)


@pytest.mark.parametrize("value", [[2.0], {"t": (1, 2), 3: None}, 2.0, {"a"}])
def test_plain_data_that_only_load_sets_arrives(client: Client, value: object) -> None:
    def build() -> Any:
        return altered(lambda: nn.Linear(1, 1), _private=1.0, scales=[1.0])

    def load() -> Any:
        return altered(build, _private=value, scales=[value], added=value)

    for model in (share_model("model", build, load), share_model("model", build, never)):
        assert (model._private, model.scales, model.added) == (value, [value], value)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be another user")
def test_another_user_gets_a_model_only_if_it_is_public_and_they_name_its_owner(
    daemon: Daemon,
) -> None:
    def make() -> Any:
        return nn.Linear(1, 1, bias=False)

    share_model("public", make, lambda: {"weight": torch.ones(1, 1)}, public=True)
    share_model("private", make, lambda: {"weight": torch.ones(1, 1)})
    membroker.torch.share("state", lambda: {"weight": torch.ones(1, 1)}, public=True)
    daemon.socket.parent.chmod(0o755)
    reader = """
        from membroker.torch import share, share_model
        make = lambda: torch.nn.Linear(1, 1, bias=False)
        with torch.device("meta"):  # Imports what it needs while it may still read everything.
            make()
        os.setgroups([]), os.setgid(61001), os.setuid(61001)

        print(share_model("public", make, lambda: {"weight": torch.zeros(1, 1)}).weight.item())
        print(share_model("public", make, owner="root").weight.item())
        print(share("state", owner=0)["weight"].item())
        try:
            share_model("private", make, sys.exit, owner="root", wait=0)
        except (membroker.NotFoundError, membroker.PermissionDeniedError):
            print("refused")
    """
    printed = run(reader, imports="membroker, os, sys, torch")
    assert printed.split() == ["0.0", "1.0", "1.0", "refused"]
