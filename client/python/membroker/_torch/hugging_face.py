"""What sharing needs to know about the models of Hugging Face's `transformers`.

Classes and code are always chosen by this process. A shared buffer supplies only data.
"""

import copy
import hashlib
import importlib
import inspect
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from membroker._base.errors import InvalidArgumentError
from membroker._torch.model_tensors import modules

# Entries of a configuration that say where a model came from, rather than what it computes. The
# dtype is not compared either, because the stored model's replaces it.
_UNCOMPARED = ("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype")

# The options of `from_pretrained` that say how to get the files, and do not change the model.
_ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
# Those that choose the configuration file.
_CONFIG_OPTIONS = (*_ACCESS_OPTIONS, "revision", "subfolder", "trust_remote_code", "code_revision")
# Those that only concern reading the weights.
_WEIGHT_OPTIONS = (
    *("device_map", "disable_mmap", "generation_config", "ignore_mismatched_sizes"),
    *("key_mapping", "low_cpu_mem_usage", "use_safetensors", "variant", "weights_only"),
)
# Those that the model's `from_config` takes as well.
_BUILD_OPTIONS = ("attn_implementation", "experts_implementation")


def _is_pretrained(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _flattened(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in entries.items():
        if isinstance(value, dict) and "model_type" in value:  # The configuration of a part.
            flat |= _flattened(f"{prefix}{key}.", value)
        elif key not in _UNCOMPARED:
            flat[prefix + key] = value
    return flat


def settings(module: torch.nn.Module) -> dict[str, Any]:
    """The entries of the module's configuration that must be equal in every process."""
    if not _is_pretrained(module):
        return {}
    config = module.config
    entries = json.loads(config.to_json_string(use_diff=False))
    for key in _BUILD_OPTIONS:
        entries[key] = getattr(config, f"_{key}", None)
    return _flattened("config.", entries)


def describe(model: torch.nn.Module) -> dict[str, Any]:
    """What `from_pretrained` sets besides tensors: the dtype and the generation configuration."""
    described = {}
    for prefix, module in modules(model):
        if _is_pretrained(module):
            dtype = getattr(module.config, "dtype", None)
            generation = getattr(module, "generation_config", None)
            described[prefix] = {
                "dtype": dtype and str(dtype).removeprefix("torch."),
                "generation": generation and json.loads(generation.to_json_string()),
            }
    return described


def restore(model: torch.nn.Module, described: Mapping[str, Any]) -> None:
    for prefix, module in modules(model):
        if prefix in described and _is_pretrained(module):
            dtype = vars(torch).get(described[prefix]["dtype"])
            generation = described[prefix]["generation"]
            if isinstance(dtype, torch.dtype):
                module.config.dtype = dtype
            if generation is not None:
                kind = importlib.import_module("transformers").GenerationConfig
                module.generation_config = kind.from_dict(generation)


class Checkpoint:
    """The `build`, the `load` and the buffer's name for one call of `from_pretrained`."""

    def __init__(
        self, model_class: Any, location: str | os.PathLike[str], options: Mapping[str, Any]
    ) -> None:
        if not inspect.isclass(model_class) or not hasattr(model_class, "from_pretrained"):
            raise TypeError(
                f"the first argument is a {type(model_class).__name__}; give a class of "
                "transformers, such as AutoModelForCausalLM, and then the checkpoint"
            )
        for option in ("config", "state_dict", "quantization_config", "gguf_file"):
            if options.get(option) is not None:
                raise InvalidArgumentError(
                    f"share_pretrained does not take `{option}`; use share_model, with a `build` "
                    "that makes the same modules as `load`"
                )
        self._class: Any = model_class
        self._location, self._options = os.fspath(location), options

        overrides = {
            key: value
            for key, value in options.items()
            if key not in (*_WEIGHT_OPTIONS, *_BUILD_OPTIONS)
            and not (key in ("dtype", "torch_dtype") and value in ("auto", None))
        }
        # A class for one architecture has a `config_class`, and an Auto class has none.
        config_class = getattr(model_class, "config_class", None)
        self._is_auto = config_class is None
        self._config, unused = (
            config_class or importlib.import_module("transformers").AutoConfig
        ).from_pretrained(self._location, return_unused_kwargs=True, **overrides)
        # This imports the architecture now, so that none of its globals land on the meta device.
        if self._is_auto and type(self._config) in self._class._model_mapping:
            _ = self._class._model_mapping[type(self._config)]
        self._model_options = {
            key: value
            for key, value in options.items()
            if key in _BUILD_OPTIONS
            or (key in unused and key not in _CONFIG_OPTIONS)
            or (key in ("trust_remote_code", "code_revision") and self._is_auto)
        }
        self._folder = Path(self._location) if Path(self._location).is_dir() else None

    def build(self) -> Any:
        make = self._class.from_config if self._is_auto else self._class._from_config
        return make(copy.deepcopy(self._config), **self._model_options)

    def load(self) -> Any:
        # The commit that the name stands for, even if its branch has moved since.
        pinned = {} if self._folder else {"revision": self._config._commit_hash}
        return self._class.from_pretrained(self._location, **{**self._options, **pinned})

    def buffer_name(self, device_index: int) -> str:
        """A name that changes with anything that changes the model."""
        location, version = self._location, self._config._commit_hash
        if self._folder is not None:
            folder = self._folder.resolve()
            files = (folder / self._options.get("subfolder", "")).iterdir()
            stats = {file.name: file.stat() for file in files if file.is_file()}
            location = str(folder)
            # Unlike the time of modification, no tool can set the time of the last change.
            version = sorted((name, s.st_size, s.st_ctime_ns) for name, s in stats.items())
        ignored = (*_ACCESS_OPTIONS, "revision", "device_map")
        identity = [
            self._class.__name__,
            importlib.import_module("transformers").__version__,
            location,
            version,
            {key: value for key, value in self._options.items() if key not in ignored},
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode())
        readable = Path(location).name.encode(errors="replace")[:128].decode(errors="ignore")
        return f"{readable}-{digest.hexdigest()[:16]}-gpu{device_index}"
