"""Finds, loads and saves chunks, which are the rows of vLLM's CPU pool. Any thread."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..._connector import Options, Space
from ..._counters import Counters
from ..._failover import BestEffort
from ..._types import Bytes, Chain, Match, Spec

log = logging.getLogger("vllm.helixkv")

_MAX_BLOCK_BYTES = 16 << 20
_MAX_KEYS = 1 << 16  # in a chain


class Chunks:
    """A chunk is one opaque block, or several if it is large.

    The bytes pass through a staging buffer. A server takes only sealed memory, which the pool is not, and a stalled
    server then cannot write to a row that has gone to another chunk.
    """

    def __init__(self, pool: Bytes, options: Options, model: str, fingerprint: bytes) -> None:
        size = pool.shape[1]
        self.parts = next(count for count in range(-(-size // _MAX_BLOCK_BYTES), size + 1) if size % count == 0)
        self._blocks = pool.reshape(len(pool) * self.parts, size // self.parts)
        self.space = Space.of(model, Spec(opaque_block_bytes=size // self.parts, fingerprint=fingerprint))
        self.counters = Counters()
        # Apart, so that a store which is too full for saves still serves loads.
        self._reads = BestEffort(options, log, "lookups and loads", self.counters)
        self._saves = BestEffort(options, log, "saves", self.counters)

    def close(self) -> None:
        """After the last transfer. vLLM cannot unmap the pool while an array refers to it."""
        self._reads.close()
        self._saves.close()
        del self._blocks

    def _keys(self, keys: Sequence[bytes]) -> list[bytes]:
        return [key + part.to_bytes(2, "big") for key in keys for part in range(self.parts)]

    def _chain(self, salt: bytes, keys: Sequence[bytes], parent: bytes = b"") -> Chain:
        return Chain(self.space.name, keys=keys[:_MAX_KEYS], parent_key=parent, salt=salt)

    def _pieces(self, store: BestEffort, rows: Sequence[int], first: int = 0) -> Iterator[tuple[int, list[int], Bytes]]:
        """Some blocks at a time: the first one's index, their places, and room in the buffer's halves in turn."""
        places = [row * self.parts + part for row in rows for part in range(self.parts)]
        staging = store.staging(self._blocks.shape[1])
        count = len(staging) // 2  # at least 1, as a block is at most half of the buffer
        for number, start in enumerate(range(first, len(places), count)):
            some = places[start : start + count]
            yield start, some, staging[number % 2 * count :][: len(some)]

    def _copy_to_pool(self, places: list[int], room: Bytes) -> None:
        for place, block in zip(places, room, strict=False):
            self._blocks[place] = block

    @property
    def max_lookup(self) -> int:
        return _MAX_KEYS // self.parts

    def look_up(self, salt: bytes, keys: Sequence[bytes]) -> Match | None:
        """It counts in blocks. None is a failure."""
        chain = self._chain(salt, self._keys(keys))
        return self._reads.attempt(self.space, lambda: self._reads.client.lookup(chain), None)

    def load(self, salt: bytes, keys: Sequence[bytes], rows: Sequence[int]) -> int | None:
        """How many of the first chunks are in their rows. None is a failure."""
        store, names = self._reads, self._keys(keys)

        def load() -> int:
            """The server fills one half of the buffer while another thread empties the other."""
            with ThreadPoolExecutor(1, "helixkv-copy") as copier:
                copying = None
                for start, places, room in self._pieces(store, rows):
                    end = start + len(places)
                    if not start and end < len(names):
                        store.client.prefetch(self._chain(salt, names))
                    found = store.client.get(self._chain(salt, names[start:end]), room).tokens
                    if copying:
                        copying.result()
                    moved.bytes += room[:found].size
                    if found < len(places) or end == len(names):
                        self._copy_to_pool(places[:found], room)
                    else:
                        copying = copier.submit(self._copy_to_pool, places, room)
                    if found < len(places):
                        self.counters.failed("lost")
                        return (start + found) // self.parts
            return len(keys)

        with self.counters.timing("load") as moved:
            return store.attempt(self.space, load, None)

    def save(self, salt: bytes, keys: Sequence[bytes], rows: Sequence[int], parent: bytes) -> int | None:
        """The bytes that were sent, or None unless all is stored. `parent` is the chunk before these, or empty."""
        store, names = self._saves, self._keys(keys)
        parents = [self._keys([parent])[-1] if parent else b"", *names]

        def save() -> int | None:
            stored = store.client.lookup(self._chain(salt, names), before_put=True).tokens
            for start, places, room in self._pieces(store, rows, stored):
                for place, block in zip(places, room, strict=True):
                    block[:] = self._blocks[place]
                chain = self._chain(salt, names[start : start + len(places)], parents[start])
                count = store.client.put(chain, room).tokens
                moved.bytes += room[:count].size
                if count < len(places):
                    return None
            return moved.bytes

        with self.counters.timing("save") as moved:
            return store.attempt(self.space, save, None)
