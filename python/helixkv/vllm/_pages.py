"""One worker's paged KV tensors, read and written in the store's order on whatever device they are."""

import platform
from typing import Any

import torch

from .._device import Tensors
from .._errors import InvalidError
from .._types import Dtype, Part, Spec
from ._compat import VERSION, Group, current_platform, extract_layer_index, only_group
from ._messages import Format

_BLOCK_TOKENS = 16
_DTYPES: dict[Any, Dtype] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
# Each token of a head holds its K and then its V, at whatever strides the tensor has.
_PLAIN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"}
_DIGIT = 128  # every dtype counts this far exactly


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


def _head_shards(config: Any, own_heads: int) -> int:
    """Into how many different pieces tensor parallelism cuts the cache. With fewer heads than ranks, ranks repeat."""
    ranks: int = config.parallel_config.tensor_parallel_size
    heads: int = 1 if config.model_config.use_mla else config.model_config.get_total_num_kv_heads()
    return heads if own_heads == 1 and ranks % heads == 0 else ranks


class Pages:
    def __init__(self, config: Any, kv_cache_config: Any, caches: dict[str, Any]) -> None:
        group = only_group(kv_cache_config)
        model, parallel, spec = config.model_config, config.parallel_config, group.spec
        names = sorted(group.layer_names, key=extract_layer_index)
        layers = range(*model.get_layers_start_end_indices(parallel))
        if [extract_layer_index(name) for name in names] != list(layers):
            raise InvalidError(
                f"helixkv stores one cache for each layer, but {len(layers)} layers have {len(names)}; "
                "run without a draft model, or without the connector"
            )
        self._caches = [_by_page(caches[name], kv_cache_config.num_blocks) for name in names]
        self.device = self._caches[0].device
        self.tokens: int = spec.block_size
        self.on_gpu = self.device.type == "cuda"
        heads = self._caches[0].shape[2]
        shards = _head_shards(config, spec.num_kv_heads)
        shard, replica = divmod(parallel.rank % parallel.tensor_parallel_size, parallel.tensor_parallel_size // shards)
        self.is_writer = replica == 0  # slices must not overlap
        self.part = Part(first_layer=layers.start, layers=len(layers), first_head=shard * heads, heads=heads)
        self.bytes = sum(cache[0].numel() * cache.element_size() for cache in self._caches)
        self._places = self._origins = None

        attention = [config.compilation_config.static_forward_context[name] for name in names]
        geometry = {"layers": model.get_total_num_hidden_layers(), "kv_heads": shards * heads}
        if shards * heads == model.get_total_num_kv_heads() and self._learn_order(attention, group):
            dtype = _DTYPES[spec.dtype]
            self.format = Format(Spec(**geometry, head_dim=spec.head_size, dtype=dtype, block_tokens=_BLOCK_TOKENS), "")
        else:
            self._caches = [cache.view(torch.uint8) for cache in self._caches]
            self.format = self._raw_format(config, attention, geometry)

    def _learn_order(self, attention: list[Any], group: Group) -> bool:
        """Whether the values can be put in helixkv's order."""
        spec, (tokens, width) = group.spec, self._caches[0].shape[3:]
        backends = {layer.get_attn_backend().get_name() for layer in attention}
        if group.is_latent or spec.dtype not in _DTYPES or self.tokens % _BLOCK_TOKENS:
            return False
        if spec.head_size_v != spec.head_size or width != 2 * spec.head_size:
            return False
        if backends != {"CPU_ATTN"}:
            return backends <= _PLAIN_BACKENDS
        self._places = _cpu_packing(tokens, width, spec.dtype)
        self._origins = None if self._places is None else self._places.argsort()
        return self._places is not None

    def _raw_format(self, config: Any, attention: list[Any], geometry: dict[str, Any]) -> Format:
        """Each page is a block of plain bytes, under a geometry that has their size and splits as they do."""
        shape = self._caches[0].shape
        if shape[4] % 4:
            raise InvalidError(f"helixkv cannot store {shape[4]} bytes a token and head; use another --kv-cache-dtype")
        facts = (
            VERSION,
            platform.machine(),
            sorted({f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}" for layer in attention}),
            [config.model_config.dtype, config.cache_config.cache_dtype],
            [tuple(shape[1:]), self._caches[0].stride(2) > self._caches[0].stride(3)],
        )
        return Format(Spec(**geometry, head_dim=shape[4] // 4, dtype="fp16", block_tokens=self.tokens), repr(facts))

    def mark(self) -> Any:
        """An event that follows all the work that this thread has launched so far."""
        event = torch.get_device_module(self.device).Event()
        event.record()
        return event

    def _byte_strides(self) -> list[int]:
        return [stride * self._caches[0].element_size() for stride in self._caches[0].stride()]

    def tensors(self) -> Tensors:
        """The store's order as strides, if they can express it."""
        first, strides = self._caches[0], self._byte_strides()
        _, pieces, heads, tokens, width = first.shape
        _, piece_stride, head_stride, token_stride, value_bytes = strides
        alike = all((cache.shape, cache.stride()) == (first.shape, first.stride()) for cache in self._caches)
        blocks_fit = self.format.layout or tokens % _BLOCK_TOKENS == 0
        if not (alike and blocks_fit and first.stride(4) == 1 and self._places is None):
            raise InvalidError("the KV tensors' blocks do not lie at regular strides")
        if self.format.layout:
            run = width * value_bytes
            axes = [(heads, head_stride), (pieces, piece_stride), (tokens, token_stride)]
        else:
            run = width // 2 * value_bytes
            axes = [(heads, head_stride), (2, run), (_BLOCK_TOKENS, token_stride)]
        size = value_bytes + sum((count - 1) * stride for count, stride in zip(first.shape, strides, strict=True))
        return Tensors([cache.data_ptr() for cache in self._caches], size, axes, run)

    def block_offsets(self, page_ids: list[int]) -> list[int]:
        """Where the store's blocks of these pages start in each tensor."""
        page_stride, piece_stride, _, token_stride, _ = self._byte_strides()
        places = (
            divmod(token, self._caches[0].shape[3]) for token in range(0, self.tokens, self.format.spec.block_tokens)
        )
        in_page = [piece * piece_stride + token * token_stride for piece, token in places]
        return [page_id * page_stride + offset for page_id in page_ids for offset in in_page]

    def _blocks(self, rows: Any) -> Any:
        """Bytes, [page][...], as [layer][page][head][block][token][K, V][dim] or [layer][page][head][...]."""
        layers, heads, spec = self.part.layers, self.part.heads, self.format.spec
        if self.format.layout:
            return rows.view(len(rows), layers, heads, -1).transpose(0, 1)
        shape = (len(rows), -1, layers, heads, 2, spec.block_tokens, spec.head_dim)
        return rows.view(self._caches[0].dtype).view(shape).permute(2, 0, 3, 1, 5, 4, 6)

    def read(self, page_ids: list[int], out: Any) -> None:
        """Into a row of bytes for each page, on the same device."""
        index = torch.tensor(page_ids, device=self.device)
        for cache, blocks in zip(self._caches, self._blocks(out), strict=True):
            pages = cache.index_select(0, index)
            if self._places is not None:
                pages = pages.flatten(3).index_select(3, self._places)
            blocks.copy_(pages.transpose(1, 2).reshape(blocks.shape))

    def write(self, page_ids: list[int], rows: Any) -> None:
        index = torch.tensor(page_ids, device=self.device)
        for cache, blocks in zip(self._caches, self._blocks(rows), strict=True):
            _, pieces, heads, tokens, width = cache.shape
            pages = blocks.reshape(len(rows), heads, pieces, tokens * width)
            if self._origins is not None:
                pages = pages.index_select(3, self._origins)
            cache[index] = pages.unflatten(3, (tokens, width)).transpose(1, 2)
