"""Saves a transformers model's KV cache in helixkv, and restores the longest cached prefix of a prompt."""

import dataclasses
import logging
from typing import Any

import torch
from transformers import AutoConfig, Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ._client import Client
from ._errors import Error, InvalidError, NotFoundError
from ._model import check_storable, geometry, model_directory, model_spec
from ._types import Chain, Dtype, Part, Spec

__all__ = ["PrefixCache"]

_log = logging.getLogger("helixkv")
_TORCH_DTYPES: dict[Dtype | None, Any] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# What `from_pretrained` may set without changing any key or value.
_HARMLESS = {"_name_or_path", "dtype", "torch_dtype", "use_cache", "transformers_version", "return_dict"}


def _spec_from_files(model: Any, dtype: Dtype) -> Spec:
    directory = model_directory(
        model.name_or_path or "a model with no files", getattr(model.config, "_commit_hash", None)
    )
    saved, loaded = AutoConfig.from_pretrained(directory).to_dict(), model.config.to_dict()
    changes = [f"has another {key}" for key in saved.keys() - _HARMLESS if saved[key] != loaded.get(key)]
    changes = [change for change in changes if not change.endswith(("_token_id", "_attentions", "_hidden_states"))]
    changes += ["has an adapter"] * bool(getattr(model, "peft_config", None))
    changes += ["was quantised"] * ("quantization_config" in loaded.keys() - saved.keys())
    if changes:
        raise InvalidError(
            f"the model {changes[0]}, so its files do not identify its KV; give a fingerprint of your own"
        )
    return model_spec(directory, dtype)


class PrefixCache:
    """One model's cache in one server. A slow or absent server costs a warning and a recompute.

    The model is identified by its files, so the helixkv engine and the connectors share its blocks. Give 32 bytes as
    `fingerprint` for one that you have changed since loading it. `dtype` is how KV is stored: by default as the model
    computes it, which is exact. Text only: the keys know nothing of images.
    """

    def __init__(
        self, client: Client, model: Any, *, dtype: Dtype | None = None, fingerprint: bytes | None = None
    ) -> None:
        config = model.config.get_text_config(decoder=True).to_dict()
        check_storable(config)
        dtype = dtype or next((name for name, kind in _TORCH_DTYPES.items() if kind == model.dtype), None)
        if dtype is None or dtype not in _TORCH_DTYPES:
            raise InvalidError(f"KV cannot be stored as {dtype or model.dtype}; give a dtype of fp16, bf16 or fp32")
        if fingerprint is None:
            self.spec = _spec_from_files(model, dtype)
        elif len(fingerprint) == 32:
            self.spec = Spec(**geometry(config), dtype=dtype, block_tokens=16, fingerprint=fingerprint)
        else:
            raise InvalidError(f"a fingerprint has 32 bytes, not {len(fingerprint)}; give a SHA-256 digest")
        self._client, self._model, self._namespace = client, model, ""
        # Only a real cache shows what this model keeps, and on which devices.
        with torch.no_grad():
            token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
            outputs = model(token, use_cache=True, return_dict=True).values()
        self._sample = self._layers_of(next((each for each in outputs if isinstance(each, Cache)), None))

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

    def _chain(self, tokens: Any, salt: bytes | str) -> Chain:
        if not self._namespace:
            self._namespace = self._client.find_namespace(self._model.name_or_path or "model", self.spec).name
        return Chain(self._namespace, tokens, salt=salt)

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
        for number, sample in enumerate(self._sample):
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

    def restore(self, input_ids: Any, *, salt: bytes | str = b"") -> DynamicCache:
        """For `generate(input_ids, cache=...)`. Empty on a miss; it never has the last token."""
        tokens = _one_sequence(input_ids)
        try:
            found = self._client.get(self._chain(tokens, salt))
            if found.spec != self.spec:
                raise NotFoundError(f"the namespace {self._namespace} is now another model's")
        except Error as error:
            self._give_up("restore a prefix", error)
            return DynamicCache(config=self._model.config)
        return self._to_cache(found.data, self.spec, min(found.tokens, len(tokens) - 1))

    def save(self, input_ids: Any, cache: Any, *, salt: bytes | str = b"") -> int:
        """Stores the blocks that the server lacks, and gives the tokens that it now has."""
        layers, tokens, size = self._layers_of(cache), _one_sequence(input_ids), self.spec.block_tokens
        end = min(len(tokens), cache.get_seq_length()) // size * size
        try:
            chain = self._chain(tokens[:end], salt)
            if self._client.get_namespace(chain.namespace).spec != self.spec:
                raise NotFoundError(f"the namespace {self._namespace} is now another model's")
            first = self._client.lookup(chain).tokens
            if first == end:
                return end
            blocks = self._to_blocks(layers, first, end)
            return self._client.put(chain, blocks, part=Part(first_block=first // size)).tokens
        except Error as error:
            self._give_up("save a prefix", error)
            return 0

    def restore_context(self, name: str) -> tuple[Any, DynamicCache]:
        """A named context's ids and cache, in whatever float type it was stored. Any failure raises."""
        _, chain = self._client.get_context(name)
        found = self._client.get(chain)
        same_but_for_dtype = dataclasses.replace(found.spec, dtype=self.spec.dtype) == self.spec
        if not same_but_for_dtype or found.spec.dtype not in _TORCH_DTYPES:
            raise InvalidError(f"the context {name} is of another model, or in fp8")
        ids = torch.as_tensor(chain.tokens, device=self._model.device)[None]
        return ids, self._to_cache(found.data, found.spec, min(found.tokens, ids.shape[1] - 1))


def _one_sequence(input_ids: Any) -> Any:
    ids = torch.as_tensor(input_ids)
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != 1):
        raise InvalidError(f"input_ids has the shape {list(ids.shape)}; give one sequence, with no padding")
    return ids.flatten()
