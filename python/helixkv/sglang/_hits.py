"""SGLang's hit policies: the lengths at which a prefix has what it needs in every pool."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransferResult

from .._errors import InvalidError

# How many of these keys, from the first on, a pool has.
Leading = Callable[[Sequence[str]], int]

# Ranks take the longest length that all of them offer, so the search goes on a little after its first.
_FURTHER_LOOKUPS = 32


class _Window:
    """A pool of which only the last pages are needed. A lookup shows one run of pages, so it searches from the end."""

    def __init__(self, keys: Sequence[str], pages: int, leading: Leading, deadline: float) -> None:
        self._keys, self._pages, self._leading, self._deadline = keys, pages, leading, deadline
        self._has: list[bool | None] = [None] * len(keys)
        self.lookups_left = len(keys)

    def _look(self, first: int) -> None:
        if self.lookups_left > 0 and time.monotonic() < self._deadline:
            self.lookups_left -= 1
            asked = self._keys[first : first + self._pages]
            count = self._leading(asked)
            self._has[first : first + count] = [True] * count
            if count < len(asked):
                self._has[first + count] = False

    def longest(self, length: int) -> int:
        """The longest prefix, up to that length, whose window is whole."""
        page = max(length - self._pages, 0)
        while page < length:
            if self._has[page] is None:
                self._look(page)
            if self._has[page]:
                page += 1
            else:
                length, page = page, max(page - self._pages, 0)
        return length


@dataclass(frozen=True)
class _Prefix:
    """A pool of which every page is needed, or one for each block of pages."""

    pages: int
    block_pages: int = 1

    def longest(self, length: int) -> int:
        return min(length, self.pages) // self.block_pages * self.block_pages


def _need(keys: Sequence[str], transfer: Any, leading: Leading, deadline: float) -> _Window | _Prefix:
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return _Window(keys, max(len(transfer.keys or ()), 1), leading, deadline)
    if transfer.hit_policy not in (PoolHitPolicy.ALL_PAGES, PoolHitPolicy.BLOCK_GROUPS):
        raise InvalidError(f"helixkv does not know the {transfer.name} pool's hit policy, {transfer.hit_policy}")
    block = max(transfer.block_pages, 1) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return _Prefix(leading(keys[block - 1 :: block]) * block, block)


def find_hits(keys: Sequence[str], pools: Sequence[tuple[Any, Leading]], deadline: float) -> Any:
    """`keys` are those that the KV pool has. Each other pool comes with its transfer."""
    needs = [_need(keys, transfer, leading, deadline) for transfer, leading in pools]
    by_pool = {PoolName.KV: len(keys)}
    for (transfer, _), need in zip(pools, needs, strict=True):
        by_pool[transfer.name] = min(need.longest(len(keys)), by_pool.get(transfer.name, len(keys)))
    lengths: list[int] = []
    length = len(keys)
    while length:
        if (shortest := min((need.longest(length) for need in needs), default=length)) < length:
            length = shortest
            continue
        for need in needs:
            if not lengths and isinstance(need, _Window):
                need.lookups_left = _FURTHER_LOOKUPS
        lengths.append(length)
        length -= 1
    return PoolTransferResult(max(lengths, default=0), {name: n for name, n in by_pool.items() if n}, lengths[::-1])
