"""Watches a model's forward passes, to know which tokens and which weights each cache is the KV of."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from ._state import State, autocast_dtype, decoder_of, version_of

_HARMLESS_INPUTS = {
    *("input_ids", "use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("logits_to_keep", "labels", "num_items_in_batch"),
}


@dataclass
class History:
    digest: bytes  # of the model that computed the tokens
    tokens: list[int]  # the first of the cache's: those after them come from other inputs or other weights
    has_run: bool = False  # since it was last restored or saved
    # Each of the cache's tensors with its version. Holding them keeps any other from taking their addresses.
    tensors: list[tuple[Any, object]] = field(default_factory=list)


def _tensors(cache: Any) -> list[Any]:
    parts = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    return [tensor for tensor in parts if tensor is not None]


def _is_start_of(tensor: Any, seen: Any, version: object) -> bool:
    same_but_length = tensor.shape[:2] + tensor.shape[3:] == seen.shape[:2] + seen.shape[3:]
    return bool(version_of(tensor) == version and tensor.stride() == seen.stride() and same_but_length)


def _find_cache(values: Any) -> Any:
    return next((value for value in values if isinstance(value, DynamicCache)), None)


def _plain_tokens(inputs: dict[str, Any], first: int) -> list[int]:
    """The ids, if they are one sequence that goes on at `first` and nothing else shapes their KV."""
    ids = inputs.get("input_ids")
    if ids is None or ids.ndim != 2 or len(ids) != 1:
        return []
    end = first + ids.shape[1]
    for name, value in inputs.items():
        if value is None or name in _HARMLESS_INPUTS or isinstance(value, DynamicCache):
            continue
        if not isinstance(value, torch.Tensor):
            return []
        if name == "attention_mask":
            is_plain = value.shape == (1, end) and value.all()
        elif name in ("position_ids", "cache_position"):
            is_plain = value.flatten().tolist() == list(range(first, end))
        else:
            is_plain = False
        if not is_plain:
            return []
    return list(ids[0].tolist())


class _Hook:
    """Does not keep its tracker alive, and does nothing in a copy or a pickle of the model."""

    def __init__(self, method: Any = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()

    def __call__(self, _module: Any, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method(*arguments)


class Tracker:
    def __init__(self, model: Any) -> None:
        self._model, decoder = model, decoder_of(model)
        self._state = State(model)
        self._parameters = list(inspect.signature(decoder.forward).parameters)
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._running: weakref.WeakKeyDictionary[Any, tuple[History, int]] = weakref.WeakKeyDictionary()
        for handle in (
            decoder.register_forward_pre_hook(_Hook(self._before), with_kwargs=True),
            decoder.register_forward_hook(_Hook(self._after), with_kwargs=True),
        ):
            weakref.finalize(self, handle.remove)

    def state(self, *, read_weights: bool = True) -> State:
        known = self._state
        if read_weights or known.autocast != autocast_dtype(self._model) or not known.structure.is_current():
            self._state = State(self._model)
        return self._state

    def record(self, cache: Any, history: History) -> None:
        history.tensors = [(tensor, version_of(tensor)) for tensor in _tensors(cache)]
        self._histories[cache] = history

    def history(self, cache: Any) -> History | None:
        """None if the cache was filled or changed out of sight. Cropping its end is no such change."""
        history, tensors = self._histories.get(cache), _tensors(cache)
        if not history or len(tensors) != len(history.tensors):
            return None
        if not all(_is_start_of(tensor, *seen) for tensor, seen in zip(tensors, history.tensors, strict=True)):
            return None
        del history.tokens[min((tensor.shape[2] for tensor in tensors), default=0) :]
        return history

    def _before(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if (cache := _find_cache([*arguments, *options.values()])) is None:
            return
        first = cache.get_seq_length()
        history = self.history(cache) if first else History(b"", [])
        self._histories.pop(cache, None)
        if history:
            history.tensors = []  # so that each is freed as soon as the pass replaces it
            self._running[cache] = history, first
        else:
            self._running.pop(cache, None)

    def _after(self, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        inputs = dict(zip(self._parameters, arguments, strict=False)) | options
        if (cache := _find_cache(inputs.values())) is None:
            if (cache := _find_cache(output.values() if isinstance(output, dict) else output)) is None:
                return
            self._running[cache] = History(b"", []), 0
        if cache not in self._running:
            return
        history, first = self._running.pop(cache)
        tokens = _plain_tokens(inputs, first)
        if tokens and len(history.tokens) == first and cache.get_seq_length() == first + len(tokens):
            digest = self.state(read_weights=not history.has_run).digest
            if not first or digest == history.digest:
                history.digest = digest
                history.tokens += tokens
        history.has_run = True
        self.record(cache, history)
