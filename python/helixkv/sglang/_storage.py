"""The class that SGLang loads. Its threads may call it at once."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.runtime_context import get_model

from .._connector import Options, Space, digest
from .._errors import InvalidError, NotFoundError
from .._failover import BestEffort
from .._types import Chain, Spec
from ._model import identity
from ._weights import WeightWatcher

T = TypeVar("T")

log = logging.getLogger("helixkv.sglang")


def _rank(config: Any) -> bytes:
    """With MLA every tensor-parallel rank has the same pages, unless context parallelism deals the tokens out."""
    tensor = None if config.is_rank_replicated else (config.tp_rank, config.tp_size)
    shard = [config.dcp_rank, config.dcp_size, config.logical_page_size] * (config.dcp_size > 1)
    shard += ["sharded"] * config.kv_sharded_store
    return digest(tensor, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size, *shard)


class HelixKVStorage(HiCacheStorage):
    """Each page of the host pool is one opaque block, under SGLang's own key."""

    def __init__(self, storage_config: Any, *_: object) -> None:
        options = Options.read(storage_config.extra_config.get("helixkv", {}))
        self._weights = WeightWatcher(has_model_id=bool(options.model_id))
        self._model = [identity(options), storage_config.model_name]
        self._salt = _rank(storage_config)
        # Apart, so that a store which is too full for writes still serves reads.
        self._reads, self._writes = BestEffort(options, log, "reads"), BestEffort(options, log, "writes")

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        pool, kind = mem_pool_host, type(mem_pool_host).__name__
        try:
            page = pool.get_data_page(0, flat=False)
        except Exception as error:
            raise InvalidError(f"helixkv cannot store the pages of a {pool.layout} {kind}: {error}") from error
        self._dtype, self._page_bytes = page.dtype, page.numel() * page.element_size()
        layout = [kind, pool.layout, page.dtype, page.shape, pool.start_layer]
        spec = Spec(opaque_block_bytes=self._page_bytes, fingerprint=digest("helixkv sglang", self._model, layout))
        self._space = Space.of(get_model().model_path, spec)
        log.info("helixkv: the namespace is %s", self._space.name)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool_name != PoolName.KV:
            raise InvalidError(
                f"helixkv stores full-attention KV, but this model also keeps a {host_pool_name} pool; "
                "use another storage back end"
            )

    def close(self) -> None:
        self._reads.client.close()
        self._writes.client.close()

    def clear(self) -> None:
        """Deletes every rank's pages of this model. As an operator asked for it, a failure is raised."""
        with contextlib.suppress(NotFoundError):  # another rank came first
            self._writes.client.delete_namespace(self._space.name)

    def _attempt(self, store: BestEffort, action: Callable[[], T], miss: T) -> T:
        return miss if self._weights.have_changed() else store.attempt(self._space, action, miss)

    def _chain(self, keys: Sequence[str], parent: str = "") -> Chain:
        encoded = [key.encode() for key in keys]
        return Chain(self._space.name, keys=encoded, parent_key=parent.encode(), salt=self._salt)

    def _pieces(self, store: BestEffort, keys: Sequence[str], extra_info: Any) -> Iterator[tuple[int, Chain, Any]]:
        """As many keys at a time as the staging buffer holds: the first one's index, their chain and their pages."""
        staging = store.staging(self._page_bytes)
        parent = extra_info.prefix_keys[-1] if extra_info and extra_info.prefix_keys else ""
        for first in range(0, len(keys), len(staging)):
            some = keys[first : first + len(staging)]
            yield first, self._chain(some, parent), torch.from_numpy(staging[: len(some)]).view(self._dtype)
            parent = some[-1]

    def _read(self, keys: Sequence[str], take: Callable[[int, Any], object], extra_info: Any = None) -> list[bool]:
        """Hands over each page of the cached prefix, with its index."""
        found = [False] * len(keys)

        def read() -> None:
            for first, chain, pages in self._pieces(self._reads, keys, extra_info):
                count = self._reads.client.get(chain, pages).tokens
                for index, page in enumerate(pages[:count], first):
                    take(index, page)
                    found[index] = True
                if count < len(pages):
                    return

        self._attempt(self._reads, read, None)
        return found

    def _write(self, keys: Sequence[str], page_at: Callable[[int], Any], extra_info: Any = None) -> list[bool]:
        stored = [False] * len(keys)

        def write() -> None:
            for first, chain, pages in self._pieces(self._writes, keys, extra_info):
                for index, page in enumerate(pages, first):
                    source = page_at(index).view(self._dtype)
                    page.view(source.shape).copy_(source)
                count = self._writes.client.put(chain, pages).tokens
                stored[first : first + count] = [True] * count
                if count < len(pages):
                    return

        self._attempt(self._writes, write, None)
        return stored

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """How many of the first keys are cached."""
        return self._attempt(self._reads, lambda: self._reads.client.lookup(self._chain(keys)).tokens, 0)

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        pool = self.mem_pool_host
        slots = host_indices[:: pool.page_size].tolist()
        return self._read(keys, lambda index, page: pool.set_from_flat_data_page(slots[index], page), extra_info)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        pool = self.mem_pool_host
        slots = host_indices[:: pool.page_size].tolist()
        return self._write(keys, lambda index: pool.get_data_page(slots[index], flat=False), extra_info)

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        pages: list[Any] = [None] * len(keys)

        def take(index: int, page: Any) -> None:
            target = target_locations[index] if target_locations else None
            pages[index] = page.clone() if target is None else target.copy_(page.view(target.dtype).view(target.shape))

        self._read(keys, take)
        return pages

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._write(keys, lambda index: values[index]))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])
