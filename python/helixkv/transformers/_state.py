"""All of a model in memory that its KV may depend on: its tensors, its config and its modules' settings."""

import dataclasses
import operator
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .._checksum import checksums
from .._connector import digest
from .._errors import InvalidError

_HARMLESS_CONFIG = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"),
}
# Every module has the first. The rest say where it came from or where it runs; the last three are accelerate's.
_HARMLESS_ATTRIBUTES = {*vars(torch.nn.Module()), "_is_hf_initialized", "_compiled_call_impl", "padding_idx"}
_HARMLESS_ATTRIBUTES |= {"base_model_name_or_path", "gradient_checkpointing", "_gradient_checkpointing_func"}
_HARMLESS_ATTRIBUTES |= {"_hf_hook", "_old_forward", "forward"}


def _describe(value: Any, tensors: list[Any], containers: list[Any]) -> object:
    """As JSON. Adds what is inside it to the two lists."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    if isinstance(value, dict):
        containers.append(value.values())
        items = [(str(key), each) for key, each in value.items() if key not in _HARMLESS_ATTRIBUTES]
        return {key: _describe(each, tensors, containers) for key, each in sorted(items, key=operator.itemgetter(0))}
    if isinstance(value, list | tuple | set):
        containers.append(value)
        ordered = sorted(value, key=str) if isinstance(value, set) else value
        return [_describe(each, tensors, containers) for each in ordered]
    if isinstance(value, PreTrainedConfig):
        return "config"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _describe(vars(value), tensors, containers)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _settings(module: Any) -> dict[str, Any]:
    settings = {name: value for name, value in vars(module).items() if name not in _HARMLESS_ATTRIBUTES}
    if isinstance(module, PreTrainedModel):  # it also keeps notes of how it was loaded
        return {name: value for name, value in settings.items() if name[0] != "_" and isinstance(value, int | float)}
    return settings


def _obstacle(module: Any) -> str:
    """What keeps its output from following from its state, if anything does."""
    hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
    if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
        return "has a forward hook"
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return "has a forward method of its own"
    rates = [rate for name, rate in vars(module).items() if "dropout" in name and isinstance(rate, float)]
    if module.training and (any(rates) or (isinstance(module, torch.nn.Dropout) and module.p)):
        return "has dropout, and is not in eval mode"
    return ""


def core_of(model: Any) -> Any:
    """The transformers model inside any wrappers, such as PEFT's or torch.compile's."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def decoder_of(model: Any) -> Any:
    """The module that is given the ids and fills the cache."""
    core = core_of(model)
    base = core.get_decoder() if core.base_model is core and core.can_generate() else core.base_model
    return getattr(base, "decoder", base)


def autocast_dtype(model: Any) -> Any:
    kind = model.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def version_of(tensor: Any) -> tuple[int, int]:
    """Differs once the tensor is written or replaced, unless that is done through `.data` or in inference mode."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class Structure:
    """The model but for its tensors' values."""

    def __init__(self, model: Any) -> None:
        core, decoder = core_of(model), decoder_of(model)
        self.tensors: dict[str, Any] = {}
        self.obstacle = ""
        self._containers: list[Any] = [vars(core.config).values()]
        config = {name: value for name, value in core.config.to_dict().items() if name not in _HARMLESS_CONFIG}
        self.facts: dict[str, object] = {" config": _describe(config, [], [])}
        inside = set(decoder.modules()) - {decoder}
        for path, module in core.named_modules():
            loose: list[Any] = []
            settings = _describe(_settings(module), loose, self._containers)
            self.facts[path] = [type(module).__qualname__, settings]
            own = {**module._parameters, **module._buffers, **dict(enumerate(loose))}
            self.tensors |= {f"{path}.{name}": tensor for name, tensor in own.items() if tensor is not None}
            parts = (module._parameters, module._buffers, module._modules)
            hooks = (module._forward_pre_hooks, module._forward_hooks) if module in inside else ()
            self._containers += [part.values() for part in (vars(module), *parts, *hooks)]
            if module in inside and not self.obstacle and (obstacle := _obstacle(module)):
                self.obstacle = f"its {path} {obstacle}"
        # Quantised layers keep scales and packed weights that only their state dict shows.
        packed: list[Any] = []
        _describe({name: value for name, value in core.state_dict().items() if name not in self.tensors}, packed, [])
        self.tensors |= {f" packed {number}": tensor for number, tensor in enumerate(packed)}
        self._contents = list(chain.from_iterable(self._containers))
        self._versions = list(map(version_of, self.tensors.values()))

    def is_current(self) -> bool:
        """Quick enough for every token, as it reads no tensor's values."""
        contents = list(chain.from_iterable(self._containers))
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and list(map(version_of, self.tensors.values())) == self._versions
        )


class State:
    """The model as it is now. Making one reads every weight twice, as two decoded tokens do."""

    def __init__(self, model: Any) -> None:
        self.structure, self.autocast = Structure(model), autocast_dtype(model)
        self.obstacle = self.structure.obstacle  # why its digest does not identify its KV
        self.checksums: dict[str, bytes] = {}
        try:
            self.checksums = dict(zip(self.structure.tensors, checksums(self.structure.tensors.values()), strict=True))
        except InvalidError as error:
            self.obstacle = str(error)
        self.digest = digest("helixkv transformers", self.structure.facts, self.checksums, self.autocast, self.obstacle)
