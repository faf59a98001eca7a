"""Makes named contexts of the prefixes that requests pin, on a thread, and keeps them within their share."""

import hashlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .._connector import Options, Space, digest
from .._counters import Counters
from .._errors import BusyError, InvalidError, NoSpaceError, NotFoundError
from .._failover import BestEffort
from .._layout import Layout
from .._types import Chain, Tier
from ._hints import Hints

log = logging.getLogger("vllm.helixkv")

_PREFIX = "vllm/"
_MOST_QUEUED, _MOST_CONTEXTS = 256, 1024


class Pins:
    def __init__(self, options: Options, space: Space, counters: Counters) -> None:
        self._space, self._share = space, options.pin_share
        self._store = BestEffort(options, log, "pins", counters)
        self._thread, self._slots = ThreadPoolExecutor(1, "helixkv-pin"), threading.Semaphore(_MOST_QUEUED)

    def add(self, chain: Chain, hints: Hints) -> None:
        """Once its blocks have been saved."""
        if chain.extras:
            self._refuse(InvalidError("it has an adapter, media or changed weights, which a named context cannot"))
        elif self._slots.acquire(blocking=False):
            task = self._thread.submit(self._store.attempt, self._space, lambda: self._pin(chain, hints), None)
            task.add_done_callback(lambda _: self._slots.release())
        else:
            self._refuse(BusyError(f"{_MOST_QUEUED} others are waiting for the store"))

    def _refuse(self, error: Exception) -> None:
        self._store.counters.failed(error)
        log.warning("helixkv: cannot pin a prefix: %s", error)

    def _pin(self, chain: Chain, hints: Hints) -> None:
        identity = digest(chain.namespace, chain.salt) + np.asarray(chain.tokens).tobytes()
        name, tier = _PREFIX + (hints.name or hashlib.sha256(identity).hexdigest()[:32]), hints.pin or "disk"
        try:
            self._check_room(name, Layout(self._space.spec, np.size(chain.tokens)).size_bytes, tier)
            self._store.client.create_context(name, chain, pin=tier, ttl=hints.ttl)
        except (NotFoundError, NoSpaceError) as error:  # these say nothing about the next pin
            self._refuse(error)

    def _check_room(self, name: str, size_bytes: int, tier: Tier) -> None:
        """It counts what the server has, so that the bound holds over restarts, and for all engines together."""
        client = self._store.client
        others = [each for each in client.list_contexts() if each.name.startswith(_PREFIX) and each.name != name]
        if len(others) >= _MOST_CONTEXTS:
            raise NoSpaceError(f"requests have pinned {len(others)} already; delete some with helixkv context delete")
        stats = client.stats()
        for each in dict.fromkeys(("disk", tier)):
            taken = sum(context.size_bytes for context in others if each in ("disk", context.pin))
            most = int(self._share * stats[f"{each}_capacity_bytes"])
            if taken + size_bytes > most:
                raise NoSpaceError(
                    f"it has {size_bytes:,} bytes, and requests have pinned {taken:,} of the {most:,} that they may in "
                    f"the {each} tier; raise pin_share or the server's --{each}, or delete some contexts"
                )

    def close(self) -> None:
        """Those that were queued are completed."""
        self._thread.shutdown()
        self._store.close()
