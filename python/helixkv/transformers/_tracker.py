"""Watches a model's forward passes, to know which tokens and which weights each cache is the KV of."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from ._layers import is_plain, tensors_of
from ._resumable import HARMLESS_INPUTS, ResumableCache, is_absent
from ._state import State, autocast_dtype, decoder_of, version_of


@dataclass
class History:
    digest: bytes  # of the model that computed the tokens
    tokens: list[int]  # the first of the cache's: those after them come from other inputs or other weights
    has_run: bool = False  # since it was last restored or saved
    # Each of the cache's tensors with its version. Holding them keeps any other from taking their addresses.
    tensors: list[tuple[Any, object]] = field(default_factory=list)
    length: int = 0  # of the cache, when it had those tensors


def _tensors(cache: Any) -> list[Any]:
    return [tensor for own in tensors_of(cache).values() for tensor in own]


def _is_start_of(tensor: Any, seen: Any, version: object) -> bool:
    same_but_length = tensor.shape[:2] + tensor.shape[3:] == seen.shape[:2] + seen.shape[3:]
    return bool(version_of(tensor) == version and tensor.stride() == seen.stride() and same_but_length)


def _find_cache(values: Any) -> Any:
    return next((value for value in values if isinstance(value, DynamicCache)), None)


def _plain_tokens(inputs: dict[str, Any], first: int, media_marks: set[str]) -> list[int]:
    """The ids, if they are one sequence that goes on at `first` and nothing else shapes their KV."""
    ids = inputs.get("input_ids")
    if ids is None or ids.ndim != 2 or len(ids) != 1:
        return []
    end = first + ids.shape[1]
    for name, value in inputs.items():
        if is_absent(value) or name in HARMLESS_INPUTS or isinstance(value, DynamicCache):
            continue
        if not isinstance(value, torch.Tensor):
            return []
        if name == "attention_mask":
            is_usual = value.shape == (1, end) and value.all()
        elif name in ("position_ids", "cache_position"):
            # A model that takes media has a row of positions for each of their axes.
            is_usual = all(row == list(range(first, end)) for row in value.reshape(-1, value.shape[-1]).tolist())
        else:
            is_usual = name in media_marks and not value.any()
        if not is_usual:
            return []
    return list(ids[0].tolist())


class _Hook:
    """Does not keep its tracker alive, and does nothing in a copy or a pickle of the model."""

    def __init__(self, method: Any = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()

    def __call__(self, _module: Any, *arguments: Any) -> Any:
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            return method(*arguments)
        return None


class Tracker:
    def __init__(self, model: Any) -> None:
        self._model, decoder = model, decoder_of(model)
        self._state = State(model)
        self._parameters = list(inspect.signature(decoder.forward).parameters)
        self._forward = lambda **inputs: decoder.forward(**inputs)
        # Without media, token types are embedded like the ids, so even zeros change the KV.
        self._media_marks = {"token_type_ids", "mm_token_type_ids"} if hasattr(model.config, "vision_config") else set()
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._running: weakref.WeakKeyDictionary[Any, tuple[History, int, list[int]]]
        self._running = weakref.WeakKeyDictionary()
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
        history.length = int(cache.get_seq_length())
        self._histories[cache] = history

    def history(self, cache: Any) -> History | None:
        """None if the cache was filled or changed out of sight. Cropping full attention is no such change."""
        history, tensors = self._histories.get(cache), _tensors(cache)
        if not history or len(tensors) != len(history.tensors):
            return None
        if not all(_is_start_of(tensor, *seen) for tensor, seen in zip(tensors, history.tensors, strict=True)):
            return None
        if not is_plain(cache):
            is_whole = [tensor.shape for tensor in tensors] == [seen.shape for seen, _ in history.tensors]
            return history if is_whole and cache.get_seq_length() == history.length else None
        del history.tokens[min((tensor.shape[2] for tensor in tensors), default=0) :]
        return history

    def _inputs(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._parameters, arguments, strict=False)) | options

    def _before(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        inputs = self._inputs(arguments, options)
        if (cache := _find_cache(inputs.values())) is None:
            return None
        first = int(cache.get_seq_length())
        history = self.history(cache) if first else History(b"", [])
        self._histories.pop(cache, None)
        self._running.pop(cache, None)
        if history:
            history.tensors = []  # so that each is freed as soon as the pass replaces it
            self._running[cache] = history, first, _plain_tokens(inputs, first, self._media_marks)
        if isinstance(cache, ResumableCache) and cache.tracker is self:
            left = cache.begin(self._forward, inputs)
            return None if left is inputs else ((), left)
        return None

    def _after(self, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> Any:
        inputs = self._inputs(arguments, options)
        if (cache := _find_cache(inputs.values())) is None:
            if (cache := _find_cache(output.values() if isinstance(output, dict) else output)) is None:
                return None
            self._running[cache] = History(b"", []), 0, _plain_tokens(inputs, 0, self._media_marks)
        if isinstance(cache, ResumableCache) and cache.tracker is self:
            output = cache.end(output)
        if cache in self._running:
            history, first, tokens = self._running.pop(cache)
            if tokens and len(history.tokens) == first and cache.get_seq_length() == first + len(tokens):
                digest = self.state(read_weights=not history.has_run).digest
                if not first or digest == history.digest:
                    history.digest = digest
                    history.tokens += tokens
            history.has_run = True
            self.record(cache, history)
        return output
