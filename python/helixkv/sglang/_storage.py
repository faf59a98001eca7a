"""The class that SGLang loads. Its threads may call it at once, and no call of theirs raises."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult

from .._connector import Options
from .._errors import InvalidError, NotFoundError
from .._failover import BestEffort
from .._types import Chain, Match
from ._hits import find_hits
from ._metrics import Metrics
from ._model import identity, identity_beside_kv, packed_draft
from ._pools import Pool
from ._weights import WeightWatcher

T = TypeVar("T")

log = logging.getLogger("helixkv.sglang")


def _parent(extra_info: Any) -> str:
    return str(extra_info.prefix_keys[-1]) if extra_info and extra_info.prefix_keys else ""


def _first_pages(match: Match, pages: int, parts: int) -> Match:
    """A match of that many pages, which are taken to be in the fastest tiers."""
    tiers, left = {}, pages
    for name in ("device_tokens", "dram_tokens", "disk_tokens", "pool_tokens", "object_tokens"):
        tiers[name] = min(-(-getattr(match, name) // parts), left)
        left -= tiers[name]
    return Match(tokens=pages, **tiers)


class HelixKVStorage(HiCacheStorage):
    """Each host pool is an opaque namespace, whose blocks are its pages under SGLang's own keys."""

    rank_keyed_mha_drafts = True  # so that beside an MLA model every rank writes its own

    def __init__(self, storage_config: Any, *_: object) -> None:
        self._config = storage_config
        self._options = options = Options.read(storage_config.extra_config.get("helixkv", {}))
        self._weights = WeightWatcher(has_model_id=bool(options.model_id))
        self._model = [identity(options), storage_config.model_name]
        self._beside_kv = functools.cache(functools.partial(identity_beside_kv, options))
        self._pools: dict[str, Pool] = {}
        self._metrics = Metrics(storage_config)
        # Apart, so that a store which is too full for writes still serves reads.
        self._reads = BestEffort(options, log, "reads", self._metrics.counters)
        self._writes = BestEffort(options, log, "writes", self._metrics.counters)

    def _register(self, name: str, host: Any, model: object) -> Pool:
        self._pools[name] = pool = Pool(name, host, self._config, model)
        log.info("helixkv: the %s pool's namespace is %s", name, pool.space.name)
        return pool

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        model = self._model + packed_draft(mem_pool_host, self._options)
        self._kv = self._register(str(PoolName.KV), mem_pool_host, model)
        if not (self._kv.is_flat or self._config.extra_config.get("interface_v1")):
            raise InvalidError(
                'this model\'s K and V differ in size, so it needs "interface_v1": 1 in the extra config'
            )

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV:
            self._register(str(host_pool_name), host_pool, [*self._model, self._beside_kv()])

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    def clear(self) -> None:
        """Deletes every rank's pages of this model. As an operator asked for it, a failure is raised."""
        for client in self._writes.clients:
            for pool in list(self._pools.values()):
                with contextlib.suppress(NotFoundError):  # another rank came first
                    client.delete_namespace(pool.space.name)

    def get_stats(self) -> Any:
        return self._metrics.take()

    def _attempt(self, store: BestEffort, pool: Pool, action: Callable[[], T], miss: T) -> T:
        return miss if self._weights.have_changed() else store.attempt(pool.space, action, miss)

    def _pool(self, name: str) -> Pool:
        if name not in self._pools:
            raise InvalidError(f"SGLang has registered no {name} pool")
        return self._pools[name]

    def _refuse(self, error: Exception) -> None:
        """A call that makes no sense is a miss, and says nothing of the server."""
        self._metrics.counters.failed(error)
        log.warning("helixkv: skipping a call: %s", error, exc_info=not isinstance(error, InvalidError))

    def _pieces(
        self, store: BestEffort, pool: Pool, keys: Sequence[str], parent: str
    ) -> Iterator[tuple[int, Chain, Any]]:
        """As many keys at a time as the staging buffer holds: the first one's index, their chain and their rows."""
        staging = store.staging(pool.row_bytes)
        for first in range(0, len(keys), len(staging)):
            some = keys[first : first + len(staging)]
            yield first, pool.chain(some, parent), torch.from_numpy(staging[: len(some)])
            parent = some[-1]

    def _read(self, pool: Pool, keys: Sequence[str], take: Callable[[int, Any], object]) -> list[bool]:
        """Hands over each row of the cached prefix, with its index. A page once taken is whole, whatever follows."""
        found = [False] * len(keys)

        def read() -> None:
            with self._metrics.timing("load", pool.row_bytes) as moved:
                for first, chain, rows in self._pieces(self._reads, pool, keys, ""):
                    count = self._reads.client.get(chain, rows).tokens // pool.parts
                    for index, row in enumerate(rows[:count], first):
                        take(index, row)
                        found[index] = True
                    moved.bytes += count * pool.row_bytes
                    if count < len(rows):
                        self._metrics.counters.failed("lost")
                        return

        self._attempt(self._reads, pool, read, None)
        return found

    def _write(self, pool: Pool, keys: Sequence[str], fill: Callable[[int, Any], object], parent: str) -> list[bool]:
        stored = [False] * len(keys)

        def write() -> None:
            stored[:] = [False] * len(keys)  # what an earlier server took is out of reach
            with self._metrics.timing("save", pool.row_bytes) as moved:
                for first, chain, rows in self._pieces(self._writes, pool, keys, parent):
                    for index, row in enumerate(rows, first):
                        fill(index, row)
                    count = self._writes.client.put(chain, rows).tokens // pool.parts
                    stored[first : first + count] = [True] * count
                    moved.bytes += count * pool.row_bytes
                    if count < len(rows):
                        return

        self._attempt(self._writes, pool, write, None)
        return stored

    def _move(self, name: str, keys: Sequence[str], indices: Any, *, writes: bool, parent: str = "") -> list[bool]:
        """Between a host pool and the store."""
        try:
            pool = self._pool(name)
            slots = pool.slots(indices, len(keys)) if keys else []
        except Exception as error:
            self._refuse(error)
            return [False] * len(keys)
        if writes:
            return self._write(pool, keys, lambda index, row: pool.save(slots[index], row), parent)
        return self._read(pool, keys, lambda index, row: pool.load(slots[index], row))

    def _leading(self, pool: Pool, keys: Sequence[str]) -> int:
        """For the pools beside KV, whose many lookups would swamp the server's hit rate."""
        try:
            return self._reads.client.lookup(pool.chain(keys), before_put=True).tokens // pool.parts if keys else 0
        except NotFoundError:  # nothing has been written to it yet
            return 0

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        kv, miss = self._kv, PoolTransferResult(0, {}, [])
        try:
            pools = [(each, functools.partial(self._leading, self._pool(each.name))) for each in pool_transfers or ()]
        except Exception as error:
            self._refuse(error)
            return miss

        def look() -> tuple[Any, Match]:
            deadline = time.monotonic() + self._options.timeout / 2
            match = self._reads.client.lookup(kv.chain(keys))
            hits = find_hits(keys[: match.tokens // kv.parts], pools, deadline)
            return hits, _first_pages(match, hits.kv_hit_pages, kv.parts)

        hits, match = self._attempt(self._reads, kv, look, None) or (miss, None)
        self._metrics.counters.looked_up(len(keys), match, kv.span)
        return hits

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            results.setdefault(each.name, []).extend(
                self._move(each.name, each.keys or [], each.host_indices, writes=False)
            )
        return results

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            # A window or a state is of use without the one before it, so it must not keep that one cached.
            parent = _parent(extra_info) if each.hit_policy == PoolHitPolicy.ALL_PAGES else ""
            stored = self._move(each.name, each.keys or [], each.host_indices, writes=True, parent=parent)
            results.setdefault(each.name, []).extend(stored)
        return results

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """How many of the first keys are cached."""
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(PoolName.KV, keys, host_indices, writes=False)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move(PoolName.KV, keys, host_indices, writes=True, parent=_parent(extra_info))

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        pages: list[Any] = [None] * len(keys)

        def take(index: int, row: Any) -> None:
            page, target = self._kv.page_in(row), target_locations[index] if target_locations else None
            pages[index] = page.clone() if target is None else target.copy_(page.view(target.dtype).view(target.shape))

        self._read(self._kv, keys, take)
        return pages

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._write(self._kv, keys, lambda index, row: self._kv.fill_row(row, values[index]), ""))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])
