"""The scheduler's lookups, which run on threads so that vLLM's own never waits."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from .._connector import Options, Space, digest
from .._counters import Counters
from .._failover import BestEffort
from .._types import Chain, Match
from ._compat import lookahead_tokens
from ._keys import Adapters, Keys
from ._settings import changed_settings

log = logging.getLogger("vllm.helixkv")

_MISS = Match(tokens=0, device_tokens=0, dram_tokens=0, disk_tokens=0)
_WAITING_THREADS = 16
_RETRY_SHARE = 0.1
_FIRST_POLL_S, _LONGEST_POLL_S = 0.002, 0.05


@dataclass
class Lookup:
    """The lookup's thread sets the fields."""

    deadline: float
    keys: Keys | None = None  # None until they are known, and if nobody can know them
    adapter: tuple[int, bytes] | None = None
    match: Match = _MISS
    task: Future[None] = field(init=False)

    def is_running(self, wait_s: float) -> bool:
        if wait_s:
            wait([self.task], wait_s)
        return not self.task.done() and time.monotonic() < self.deadline


class Lookups:
    def __init__(self, config: Any, options: Options, space: Space, counters: Counters) -> None:
        self._space, self._timeout, self._lookahead = space, options.timeout, lookahead_tokens(config)
        self._store = BestEffort(options, log, "lookups", counters)
        self._thread = ThreadPoolExecutor(1, "helixkv-lookup")
        self._waiting_threads = ThreadPoolExecutor(_WAITING_THREADS, "helixkv-hand-off")
        self._adapters, self._adapters_lock = Adapters(), threading.Lock()
        self._adapter_settings = config.lora_config and changed_settings(config.lora_config, "lora_config")

    def start(
        self, request: Any, tokens: int, weights: bytes, awaited_tokens: int = 0, is_retry: bool = False
    ) -> Lookup:
        """Of the request's first tokens. It first gives another instance time to store `awaited_tokens` of them."""
        # The load that failed may have used up the request's timeout already.
        lookup = Lookup(time.monotonic() + self._timeout * (_RETRY_SHARE if is_retry else 1))
        threads = self._waiting_threads if awaited_tokens else self._thread
        lookup.task = threads.submit(self._run, lookup, request, tokens, weights, awaited_tokens)
        return lookup

    def _run(self, lookup: Lookup, request: Any, tokens: int, weights: bytes, awaited_tokens: int) -> None:
        try:
            if lora := request.lora_request:
                with self._adapters_lock:
                    lookup.adapter = lora.lora_int_id, self._adapters.digest(lora)
                weights += digest(lookup.adapter[1], lora.is_3d_lora_weight, self._adapter_settings)
            keys = Keys(request, self._space, weights, self._lookahead)
            chain = keys.chain(tokens)
        except Exception as error:
            log.warning("helixkv: not caching request %s: %s", request.request_id, error)
            return
        lookup.keys = keys
        if not tokens or time.monotonic() > lookup.deadline:
            return
        if awaited_tokens:
            self._store.attempt(self._space, lambda: self._await(lookup, chain, awaited_tokens), None)
        lookup.match = self._store.attempt(self._space, lambda: self._store.client.lookup(chain), _MISS)
        self._store.counters.looked_up(tokens, lookup.match)

    def _await(self, lookup: Lookup, chain: Chain, tokens: int) -> None:
        """It gives up once nothing has arrived for a timeout."""
        pause_s, arrived = _FIRST_POLL_S, -1
        while (match := self._store.client.lookup(chain, before_put=True)).tokens < tokens:
            if match.full_tokens > arrived:
                arrived, give_up_at = match.full_tokens, time.monotonic() + self._timeout
                lookup.deadline = give_up_at + self._timeout  # for the lookup that follows
            elif time.monotonic() > give_up_at:
                log.warning("helixkv: the prefill instance has stored only %d of %d tokens", match.tokens, tokens)
                return
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)

    def close(self) -> None:
        self._store.close()
        for threads in (self._thread, self._waiting_threads):
            threads.shutdown(cancel_futures=True)
