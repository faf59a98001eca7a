"""Learns how a worker's KV lies in memory and how the ranks share it, and sorts its layers into sets that are alike."""

import dataclasses
import functools
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import InvalidError
from .._types import Dtype, Group
from ._compat import (
    VERSION,
    AttentionSpec,
    CacheGroup,
    MLAAttentionSpec,
    current_platform,
    has_draft_cache,
    head_replicas,
    state_components,
)
from ._groups import most_layers
from ._messages import Format
from ._pages import Pages, Share

_BLOCK_TOKENS = 16
_DTYPES: dict[Any, Dtype] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
# Each token of a head holds its K and then its V, at whatever strides the tensor has.
_PLAIN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"}
_DIGIT = 128  # every dtype counts this far exactly
_STATE_HEADS = 64  # a state is stored in up to this many pieces, so that as many ranks can share it


@functools.cache
def _cpu_packing(tokens: int, width: int, dtype: Any) -> Any:
    """Where the CPU back end puts each value of a head, learnt by having it pack numbers; None if it loses some.

    The packing depends on the instruction set, and the tensor's strides do not show it.
    """
    numbers = torch.arange(tokens * width)
    origins, unit = torch.zeros_like(numbers), 1
    while unit < len(numbers):
        page = (numbers // unit % _DIGIT).to(dtype).view(1, 1, tokens, width)
        current_platform.pack_kv_cache(page, torch.tensor([0]))
        origins += page.flatten().long() * unit
        unit *= _DIGIT
    values, places = origins.sort()
    return places if torch.equal(values, numbers) else None


def _by_page(cache: Any, pages: int) -> Any:
    """As [page][kernel block][head][token][value]: a kernel may want smaller blocks than the scheduler."""
    if cache.dim() == 3:
        cache = cache.unsqueeze(1)
    return cache if cache.dim() == 5 else cache.unflatten(0, (pages, -1))


def _numbers(name: str) -> list[int]:
    return [int(word) for word in name.split(".") if word.isdigit()]


@dataclass(frozen=True)
class _Layer:
    """One layer's cache, or one part of its state. Those that compare equal can move together."""

    name: str = dataclasses.field(compare=False)
    cache: Any = dataclasses.field(compare=False)
    group: Group
    layout: str
    share: Share
    packing: Any = dataclasses.field(default=None, compare=False)


class _Reader:
    """Describes the layers of one of vLLM's groups."""

    def __init__(self, config: Any, group: CacheGroup, replicas: dict[int, int], is_whole_model: bool) -> None:
        self._config, self._group, self._replicas, self._is_whole_model = config, group, replicas, is_whole_model
        self._parallel = config.parallel_config
        self._ranks: int = self._parallel.tensor_parallel_size

    def _share(self, shards: int, heads: int) -> Share:
        """With fewer shards than ranks, consecutive ranks repeat one. So do those of prefill context parallelism."""
        parallel, ranks = self._parallel, self._ranks
        place = parallel.rank % (ranks * parallel.prefill_context_parallel_size)
        if not self._group.is_split:
            shard, replica = divmod(place % ranks, ranks // shards)
            return Share(shard * heads, heads, shards * heads, replica == 0 and place < ranks)
        is_repeated = shards == 1 and parallel.prefill_context_parallel_size == 1
        shards = (
            parallel.decode_context_parallel_size if is_repeated else ranks * parallel.prefill_context_parallel_size
        )
        return Share(place % shards * heads, heads, shards * heads, place < shards)

    def _shards(self, spec: Any, module: Any) -> int:
        """Into how many different pieces tensor parallelism cuts a cache. It is safe to answer too many."""
        model = self._config.model_config
        if self._is_whole_model:
            most = 1 if model.use_mla else model.get_total_num_kv_heads()
            return most if spec.num_kv_heads == 1 and self._ranks % most == 0 else self._ranks
        if getattr(spec, "tp_replicated", False):
            return 1
        if most := getattr(spec, "max_tp_shards", None):
            return int(most) if self._ranks % most == 0 else self._ranks
        return self._ranks // self._replicas.get(id(module), 1) if isinstance(spec, AttentionSpec) else self._ranks

    def _stored(self, share: Share, **geometry: Any) -> Group:
        group = self._group
        geometry = {"block_tokens": group.page_tokens, "window_tokens": group.window_tokens} | geometry
        return Group(group.kind, layers=1, kv_heads=share.all_heads, chunked=group.chunked, **geometry)

    def _has_plain_values(self, spec: Any, cache: Any, share: Share) -> bool:
        if self._is_whole_model:
            is_model_heads = share.all_heads == self._config.model_config.get_total_num_kv_heads()
            if self._group.page_tokens % _BLOCK_TOKENS or not is_model_heads:
                return False
        is_ordinary = not isinstance(spec, MLAAttentionSpec) and spec.dtype in _DTYPES and spec.tokens_per_state == 1
        return bool(is_ordinary and spec.head_size_v == spec.head_size and cache.shape[4] == 2 * spec.head_size)

    def _in_own_order(self, name: str, spec: Any, cache: Any, share: Share) -> _Layer:
        block_tokens = _BLOCK_TOKENS if self._is_whole_model else self._group.page_tokens
        group = self._stored(share, head_dim=spec.head_size, dtype=_DTYPES[spec.dtype], block_tokens=block_tokens)
        return _Layer(name, cache, group, "", share)

    def _as_it_lies(self, name: str, cache: Any, share: Share, facts: list[object]) -> _Layer:
        """Each page is a block of plain bytes, under a geometry that has their size and splits as they do."""
        width, head_bytes = cache.shape[4], cache[0].numel() // share.heads
        if self._is_whole_model:
            group = self._stored(share, head_dim=width // 4, dtype="fp16")
        elif self._group.kind == "state":
            group = self._stored(share, head_dim=head_bytes, dtype="bytes")
        else:
            entries = math.gcd(head_bytes, self._group.page_tokens)
            ratio = self._group.page_tokens // entries
            group = self._stored(
                share, head_dim=head_bytes // entries, dtype="bytes", keys_only=True, compress_ratio=ratio
            )
        return _Layer(name, cache, group, repr((VERSION, platform.machine(), *facts)), share)

    def _components(self, name: str, spec: Any, cache: Any, facts: list[object]) -> list[_Layer]:
        """A state in the parts that ranks share, if vLLM says what those are."""
        parts = state_components(spec, cache[:, 0])
        if sum(view[0].numel() for view, _ in parts.values()) != cache[0].numel():
            return []
        layers = []
        for part, (view, most) in parts.items():
            shards = most if most and self._ranks % most == 0 else self._ranks
            pieces = math.gcd(view.shape[1] * shards, _STATE_HEADS)
            share = self._share(shards, 1 if pieces % shards else pieces // shards)
            own = [*facts, part, tuple(view.shape[2:]), pieces % shards and self._ranks]
            layers.append(self._as_it_lies(f"{name}/{part}", view.unsqueeze(1), share, own))
        return layers

    def layers(self, name: str, spec: Any, cache: Any) -> list[_Layer]:
        config, group = self._config, self._group
        module = config.compilation_config.static_forward_context[name]
        backend = module.get_attn_backend().get_name()
        page_bytes = cache[0].numel() * cache.element_size()
        if page_bytes != spec.page_size_bytes and not getattr(spec, "page_size_padded", None):
            raise InvalidError(
                f"helixkv finds {page_bytes} of the {spec.page_size_bytes} bytes in a block of {name}, whose cache is "
                f"a {type(spec).__name__}; run without the connector"
            )
        share = self._share(self._shards(spec, module), cache.shape[2])
        is_known = backend in {*_PLAIN_BACKENDS, "CPU_ATTN"} and isinstance(spec, AttentionSpec) and not group.is_split
        if is_known and self._has_plain_values(spec, cache, share):
            packing = _cpu_packing(*cache.shape[3:], spec.dtype) if backend == "CPU_ATTN" else None
            if backend != "CPU_ATTN" or packing is not None:
                return [dataclasses.replace(self._in_own_order(name, spec, cache, share), packing=packing)]

        cache = cache.view(torch.uint8)
        facts: list[object] = [
            [f"{backend} {getattr(module, 'isa', '')}"],
            [config.model_config.dtype, config.cache_config.cache_dtype],
        ]
        shape = [tuple(cache.shape[1:]), cache.stride(2) > cache.stride(3)]
        if self._is_whole_model:
            return [self._as_it_lies(name, cache, share, [*facts, shape])]
        facts += [type(spec).__name__, getattr(spec, "dtypes", None) or getattr(spec, "dtype", None)]
        if group.kind == "state":
            if parts := self._components(name, spec, cache, facts):
                return parts
            facts.append(getattr(spec, "shapes", None))
        if is_known and cache.shape[2] == spec.num_kv_heads and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR"):
            shape = [cache.shape[1], tuple(cache.shape[3:])]  # each head stands alone, so any ranks can share them
        if group.is_split:
            parallel = self._parallel
            shape += [parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size]
            shape.append(parallel.cp_kv_cache_interleave_size)
        return [self._as_it_lies(name, cache, share, [*facts, shape])]


def _is_whole_model(config: Any, kv_cache_config: Any, group: CacheGroup) -> bool:
    """Whether the cache is the same full attention in each layer, as a namespace without groups has it."""
    specs = list(group.specs.values())
    if len(kv_cache_config.kv_cache_groups) > 1 or group.kind != "full" or group.is_split or has_draft_cache(config):
        return False
    layers = range(*config.model_config.get_layers_start_end_indices(config.parallel_config))
    return sorted(map(_numbers, group.specs)) == [[layer] for layer in layers] and all(
        spec == specs[0]
        and isinstance(spec, AttentionSpec)
        and spec.tokens_per_state == 1
        and spec.state_content_size_bytes % 4 == 0
        for spec in specs
    )


def read_layouts(
    config: Any, kv_cache_config: Any, groups: list[CacheGroup], caches: dict[str, Any], model: Any
) -> Iterator[Pages]:
    replicas, modules = head_replicas(model), config.compilation_config.static_forward_context
    for group in groups:
        is_whole_model = _is_whole_model(config, kv_cache_config, group)
        reader = _Reader(config, group, replicas, is_whole_model)
        alike: dict[tuple[_Layer, object], list[_Layer]] = {}
        for name in sorted(group.specs, key=lambda name: (_numbers(name), name)):
            if getattr(modules[name], "kv_sharing_target_layer_name", None):
                continue
            for layer in reader.layers(name, group.specs[name], _by_page(caches[name], kv_cache_config.num_blocks)):
                alike.setdefault((layer, (layer.cache.shape, layer.packing is None)), []).append(layer)
        for (first, _), layers in alike.items():
            most = most_layers(first.group)
            for some in (layers[start : start + most] for start in range(0, len(layers), most)):
                stored = dataclasses.replace(first.group, layers=len(some))
                form = Format(tuple(layer.name for layer in some), group.number, stored, first.layout, is_whole_model)
                yield Pages(form, [layer.cache for layer in some], first.share, group.page_tokens, first.packing)
