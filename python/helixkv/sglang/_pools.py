"""One of SGLang's host pools as an opaque namespace: how its pages become blocks, and whose they are."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_model

from .._connector import Space, digest
from .._errors import InvalidError
from .._types import Chain, Spec

_MAX_BLOCK_BYTES = 64 << 20
# What a page of plain bytes does not show.
_GEOMETRY = ("page_size", "layer_num", "head_num", "head_dim", "v_head_dim", "dtype")
_GEOMETRY_OF_STATES = ("temporal_dtype", "temporal_state_shape", "conv_state_shapes")


def _rank(config: Any, is_replicated: bool) -> bytes:
    """With MLA every tensor-parallel rank has the same pages, unless context parallelism deals the tokens out."""
    tensor = None if is_replicated else (config.tp_rank, config.tp_size)
    shard = [config.dcp_rank, config.dcp_size, config.logical_page_size] * (config.dcp_size > 1)
    shard += ["sharded"] * config.kv_sharded_store
    return digest(tensor, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size, *shard)


class Pool:
    """A page is one block, or several if it is too large for one. Its *row* is those blocks' bytes."""

    def __init__(self, name: str, host: Any, config: Any, model: object) -> None:
        self.host, self.span, kind = host, l3_page_span(host), type(host).__name__
        self.is_flat = type(host) is not AsymmetricMHATokenToKVPoolHost  # which only gives its pages' addresses
        try:
            if self.is_flat:
                page = host.get_data_page(0, flat=False)
            else:
                page = torch.empty(sum(size for _, size in self._ranges(0)), dtype=torch.uint8)
        except Exception as error:
            raise InvalidError(f"helixkv cannot store the pages of a {host.layout} {kind}: {error}") from error
        self.dtype, self.page_bytes = page.dtype, page.numel() * page.element_size()
        # A KV pool that only hands out indices has empty pages. A byte then says that the page was written.
        self.parts = max(-(-self.page_bytes // _MAX_BLOCK_BYTES), 1)
        block_bytes = self.page_bytes if self.parts == 1 else -(-self.page_bytes // (8 * self.parts)) * 8
        self.row_bytes = self.parts * (block_bytes or 1)

        layout = [kind, host.layout, page.dtype, page.shape, getattr(host, "start_layer", 0)]
        if name != PoolName.KV or not self.is_flat:
            layout += [name, *(getattr(host, each, None) for each in _GEOMETRY + _GEOMETRY_OF_STATES)]
        spec = Spec(opaque_block_bytes=block_bytes or 1, fingerprint=digest("helixkv sglang", model, layout))
        self.space = Space.of(get_model().model_path, spec)
        # Beside an MLA model's KV, a state and a draft's heads are still divided among the ranks.
        is_divided = name != PoolName.KV and isinstance(host, MambaPoolHost | MHATokenToKVPoolHost)
        self._salt = _rank(config, config.is_rank_replicated and not is_divided)

    def _ranges(self, slot: int) -> Iterator[tuple[int, int]]:
        return zip(*self.host.get_page_buffer_meta(torch.arange(slot, slot + self.span)), strict=True)

    def chain(self, keys: Sequence[str], parent: str = "") -> Chain:
        suffixes = [b"", *(b"/%d" % part for part in range(1, self.parts))]
        blocks = [key.encode() + suffix for key in keys for suffix in suffixes]
        parent_key = parent.encode() + suffixes[-1] if parent else b""
        return Chain(self.space.name, keys=blocks, parent_key=parent_key, salt=self._salt)

    def slots(self, indices: Any, pages: int) -> list[int]:
        """Where each page starts."""
        if indices is None or len(indices) != pages * self.span:
            count = 0 if indices is None else len(indices)
            raise InvalidError(f"SGLang gave {count} host indices for {pages} pages of {self.span}")
        return list(indices[:: self.span].tolist())

    def page_in(self, row: Any) -> Any:
        return row[: self.page_bytes].view(self.dtype)

    def fill_row(self, row: Any, page: Any) -> None:
        page = page.view(self.dtype)
        self.page_in(row).view(page.shape).copy_(page)
        if self.page_bytes < self.row_bytes:
            row[self.page_bytes :] = 0

    def save(self, slot: int, row: Any) -> None:
        if self.is_flat:
            self.fill_row(row, self.host.get_data_page(slot, flat=False))
            return
        offset = 0
        for address, size in self._ranges(slot):
            ctypes.memmove(row.data_ptr() + offset, address, size)
            offset += size
        row[offset:] = 0

    def load(self, slot: int, row: Any) -> None:
        if self.is_flat:
            self.host.set_from_flat_data_page(slot, self.page_in(row))
            return
        offset = 0
        for address, size in self._ranges(slot):
            ctypes.memmove(address, row.data_ptr() + offset, size)
            offset += size
