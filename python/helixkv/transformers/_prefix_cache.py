"""Moves a DynamicCache to and from the store, under the identity of the model as it is at that moment."""

import dataclasses
import logging
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from .._client import Client
from .._connector import digest
from .._errors import Error, InvalidError, NotFoundError
from .._model import check_storable, geometry
from .._types import Chain, Dtype, Part, Spec
from ._checkpoint import Checkpoint, find_checkpoint
from ._state import State, autocast_dtype, decoder_of
from ._tracker import History, Tracker

_log = logging.getLogger("helixkv")
_TORCH_DTYPES: dict[Dtype | None, Any] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_ROUNDING = 0.05  # how far two computations of one token's KV may be apart, as a share of its norm
_NOT_THEIR_KV = (
    "helixkv saves nothing from token %d on: there the cache comes from other ids, positions or weights, "
    "or from padding, embeddings or media"
)


def _shared_fingerprint(checkpoint: Checkpoint, computed: Any, stored: Dtype) -> bytes:
    """The files' own, unless KV is computed more coarsely than others who store it in that dtype expect."""
    if computed in (_TORCH_DTYPES[stored], torch.float32) or (stored == "fp16" and not checkpoint.is_rounded):
        return checkpoint.fingerprint
    return digest("helixkv transformers", checkpoint.fingerprint, computed)


class PrefixCache:
    """One model's cache in one server. A slow or absent server costs a warning and a recompute.

    The model is identified by its weights and settings in memory, whenever they change. If they are exactly what its
    files hold, the helixkv engine and the connectors share its blocks. 32 bytes given as `fingerprint` stand for the
    model as it is now. `dtype` is how KV is stored: by default as the model computes it, which is exact. Text only.
    """

    def __init__(
        self, client: Client, model: Any, *, dtype: Dtype | None = None, fingerprint: bytes | None = None
    ) -> None:
        config = model.config.get_text_config(decoder=True).to_dict()
        check_storable(config)
        dtype = dtype or next((name for name, kind in _TORCH_DTYPES.items() if kind == model.dtype), None)
        if dtype is None or dtype not in _TORCH_DTYPES:
            raise InvalidError(f"KV cannot be stored as {dtype or model.dtype}; give a dtype of fp16, bf16 or fp32")
        if fingerprint is not None and len(fingerprint) != 32:
            raise InvalidError(f"a fingerprint has 32 bytes, not {len(fingerprint)}; give a SHA-256 digest")
        self.spec = Spec(**geometry(config), dtype=dtype, block_tokens=16)
        self._client, self._model, self._namespace = client, model, ""
        self._samples: dict[object, list[Any]] = {}
        if self._sample()[0].keys.shape[2] != 1:
            raise InvalidError("helixkv cannot store the cache of a model that adds tokens, as prompt tuning does")

        self._tracker = Tracker(model)
        state, self._checkpoint = self._tracker.state(read_weights=False), None
        if fingerprint is None:
            if state.obstacle:
                raise InvalidError(f"helixkv cannot identify the model, as {state.obstacle}; give a fingerprint")
            self._checkpoint = find_checkpoint(model, state)
            fingerprint = (
                _shared_fingerprint(self._checkpoint, model.dtype, dtype) if self._checkpoint else state.digest
            )
        self._first_digest = state.digest
        self.spec = dataclasses.replace(self.spec, fingerprint=fingerprint)

    def _compute(self, module: Any, tokens: list[int]) -> list[Any]:
        with torch.no_grad():
            ids = torch.tensor([tokens], device=self._model.device)
            outputs = module(input_ids=ids, use_cache=True, return_dict=True).values()
        return self._layers_of(next((each for each in outputs if isinstance(each, Cache)), None))

    def _sample(self) -> list[Any]:
        """Only a real cache shows what this model keeps, in which dtype and on which devices."""
        place = self._model.dtype, self._model.device, autocast_dtype(self._model)
        if place not in self._samples:
            self._samples[place] = self._compute(self._model, [0])
        return self._samples[place]

    def _layers_of(self, cache: Any) -> list[Any]:
        spec, layers = self.spec, list(getattr(cache, "layers", []))
        widths = (spec.latent_dim, spec.head_dim - spec.latent_dim) if spec.latent_dim else (spec.head_dim,) * 2
        if len(layers) != spec.layers or any(type(layer) is not DynamicLayer for layer in layers):
            raise InvalidError(f"helixkv stores only a DynamicCache of {spec.layers} layers of full attention")
        for layer in layers:
            for tensor, width in zip((layer.keys, layer.values), widths, strict=True):
                if (
                    tensor is None
                    or tensor.ndim != 4
                    or (*tensor.shape[:2], tensor.shape[3]) != (1, spec.kv_heads, width)
                ):
                    shape = None if tensor is None else list(tensor.shape)
                    raise InvalidError(f"the cache holds {shape}, not one sequence as [1, {spec.kv_heads}, n, {width}]")
        return layers

    def _chain(self, tokens: list[int], salt: bytes | str, state: State) -> Chain:
        has_changed = state.digest != self._first_digest
        if has_changed and state.obstacle:
            raise Error(f"the model can no longer be identified, as {state.obstacle}")
        if not self._namespace:
            self._namespace = self._client.find_namespace(self._model.name_or_path or "model", self.spec).name
        # In the keys, since a namespace for each step of training would soon be too many.
        extras = {0: state.digest} if has_changed and len(tokens) >= self.spec.block_tokens else {}
        return Chain(self._namespace, tokens, salt=salt, extras=extras)

    def _give_up(self, what: str, error: Error) -> None:
        if isinstance(error, InvalidError):
            raise error
        self._namespace = ""  # a server that comes back may not have it
        _log.warning("helixkv could not %s: %s", what, error)

    def _to_cache(self, data: Any, spec: Spec, tokens: int) -> DynamicCache:
        cache = DynamicCache(config=self._model.config)
        if tokens <= 0:
            return cache
        shape = (-1, spec.layers, spec.kv_heads, 1 if spec.latent_dim else 2, spec.block_tokens, spec.head_dim)
        blocks = torch.from_numpy(data).view(_TORCH_DTYPES[spec.dtype]).view(shape)
        for number, sample in enumerate(self._sample()):
            # [plane][head][token][dim]
            planes = blocks[:, number].to(sample.keys).permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :tokens]
            if spec.latent_dim:
                cache.update(planes[..., : spec.latent_dim], planes[..., spec.latent_dim :], number)
            else:
                cache.update(planes[:1], planes[1:], number)
        return cache

    def _to_blocks(self, layers: list[Any], first: int, end: int) -> Any:
        spec, stored = self.spec, _TORCH_DTYPES[self.spec.dtype]
        shape = (spec.layers, spec.kv_heads, 1 if spec.latent_dim else 2, spec.block_tokens, spec.head_dim)
        blocks = torch.empty(((end - first) // spec.block_tokens, *shape), dtype=stored)
        for number, layer in enumerate(layers):
            planes = torch.cat(
                [layer.keys[:, :, first:end], layer.values[:, :, first:end]], 3 if spec.latent_dim else 0
            )
            if stored == torch.float16:  # saturates, as the engine does
                planes = planes.float().clamp(-torch.finfo(stored).max, torch.finfo(stored).max)
            blocks[:, number] = planes.detach().unflatten(2, (-1, spec.block_tokens)).permute(2, 1, 0, 3, 4)
        return blocks

    def _recompute(self, tokens: list[int], layers: list[Any]) -> list[Any] | None:
        """The tokens' true KV, if these layers agree with it."""
        computed = self._compute(decoder_of(self._model), tokens)
        for given, true in zip(layers, computed, strict=True):
            for got, want in ((given.keys, true.keys.float()), (given.values, true.values.float())):
                error = got[:, :, : len(tokens)].detach().to(want) - want
                if not (error.norm(dim=(1, 3)) <= _ROUNDING * want.norm(dim=(1, 3))).all():
                    return None
        return computed

    def restore(self, input_ids: Any, *, salt: bytes | str = b"") -> DynamicCache:
        """For `generate(input_ids, cache=...)`. Empty on a miss; it never has the last token."""
        tokens, state = _one_sequence(input_ids), self._tracker.state()
        try:
            found = self._client.get(self._chain(tokens, salt, state))
            if found.spec != self.spec:
                raise NotFoundError(f"the namespace {self._namespace} is now another model's")
        except Error as error:
            self._give_up("restore a prefix", error)
            return DynamicCache(config=self._model.config)
        return self._restored(found, tokens, state)

    def _restored(self, found: Any, tokens: list[int], state: State) -> DynamicCache:
        cache = self._to_cache(found.data, found.spec, min(found.tokens, len(tokens) - 1))
        if found.spec == self.spec:  # KV that was rounded to another dtype is not stored as if it were exact
            self._tracker.record(cache, History(state.digest, tokens[: cache.get_seq_length()]))
        return cache

    def save(self, input_ids: Any, cache: Any, *, salt: bytes | str = b"") -> int:
        """Stores the blocks that the server lacks, and gives the tokens that it now has.

        It stops where the cache is no longer the KV of these ids under the model as it is now.
        """
        layers, tokens, size = self._layers_of(cache), _one_sequence(input_ids), self.spec.block_tokens
        tokens = tokens[: min(len(tokens), *(layer.get_seq_length() for layer in layers)) // size * size]
        state, history = self._tracker.state(), self._tracker.history(cache)
        if history:
            history.has_run = False
            seen = history.tokens if history.digest == state.digest else []
            same = next((i for i, token in enumerate(tokens) if i == len(seen) or token != seen[i]), len(tokens))
            if same < len(tokens):
                _log.warning(_NOT_THEIR_KV, same)
                tokens = tokens[: same // size * size]
        try:
            chain = self._chain(tokens, salt, state)
            if self._client.get_namespace(chain.namespace).spec != self.spec:
                raise NotFoundError(f"the namespace {self._namespace} is now another model's")
            first = self._client.lookup(chain, before_put=True).tokens
            if first == len(tokens):
                return first
            if not (checked := layers if history else self._recompute(tokens, layers)):
                _log.warning(_NOT_THEIR_KV, first)
                return first
            blocks = self._to_blocks(checked, first, len(tokens))
            return self._client.put(chain, blocks, part=Part(first_block=first // size)).tokens
        except Error as error:
            self._give_up("save a prefix", error)
            return 0

    def restore_context(self, name: str) -> tuple[Any, DynamicCache]:
        """A named context's ids and cache, in whatever float type it was stored. Any failure raises."""
        _, chain = self._client.get_context(name)
        found, state = self._client.get(chain), self._tracker.state()
        own = self._checkpoint.fingerprint if self._checkpoint else self.spec.fingerprint
        if (
            dataclasses.replace(found.spec, dtype=self.spec.dtype, fingerprint=self.spec.fingerprint) != self.spec
            or found.spec.fingerprint not in (own, self.spec.fingerprint)
            or found.spec.dtype not in _TORCH_DTYPES
        ):
            raise InvalidError(f"the context {name} is of another model, or in fp8")
        if state.digest != self._first_digest:
            raise InvalidError(f"the context {name} is of the model as it was before it changed; prefill it again")
        ids = torch.as_tensor(chain.tokens, device=self._model.device)[None]
        return ids, self._restored(found, ids[0].tolist(), state)


def _one_sequence(input_ids: Any) -> list[int]:
    ids = torch.as_tensor(input_ids)
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != 1):
        raise InvalidError(f"input_ids has the shape {list(ids.shape)}; give one sequence, with no padding")
    return list(ids.flatten().tolist())
