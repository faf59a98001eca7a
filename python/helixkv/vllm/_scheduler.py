"""The scheduler's half: looks prefixes up, and plans loads and saves. vLLM's thread never waits for the store."""

import logging
import os
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .._connector import Options, Space, digest
from .._failover import BestEffort
from ._compat import ENDED_WELL, skips_external_kv
from ._keys import Adapters, chain_of, has_keys
from ._messages import Plan, Report, Transfer
from ._settings import changed_settings

log = logging.getLogger("vllm.helixkv")


@dataclass
class _Tracked:
    """A request, from when it arrived or was last preempted."""

    request: Any
    deadline: float
    lookup: Future[int] = field(init=False)  # the pages that the store has
    weights: bytes | None = None  # for its keys; None until the lookup's thread knows, and if nobody can
    adapter: tuple[int, bytes] | None = None
    may_load: bool = True  # only once, or a load that keeps failing would keep the request waiting
    saved_pages: int | None = None  # None until it first runs


@dataclass
class _Save:
    pages: list[Any]
    workers_left: int


class Scheduler:
    def __init__(self, config: Any, options: Options, space: Space, page_tokens: int, block_pool: Any) -> None:
        self._space, self._page_tokens, self._pool = space, page_tokens, block_pool
        self._config, self._timeout = config, options.timeout
        self._role = config.kv_transfer_config
        self._workers = config.parallel_config.world_size
        self._store = BestEffort(options, log, "lookups")
        self._thread = ThreadPoolExecutor(1, "helixkv-lookup")
        self._adapters = Adapters()
        self._adapter_settings = config.lora_config and changed_settings(config.lora_config, "lora_config")
        self._epoch, self._epoch_key = 0, b""
        self._step = 0  # of the next plan that computes or loads
        self._reset_at = self._changed_at = -1  # the first steps after the last reset, and with the last new weights
        self._tracked: dict[str, _Tracked] = {}
        self._saves: dict[int, _Save] = {}
        self._held_pages = 0
        self._plan = Plan()
        self._reset_pool, block_pool.reset_prefix_cache = block_pool.reset_prefix_cache, self._reset
        log.info("helixkv: the namespace is %s", space.name)

    def track(self, request: Any) -> None:
        if not has_keys(request, self._config):
            return
        tracked = self._tracked[request.request_id] = _Tracked(request, time.monotonic() + self._timeout)
        tracked.lookup = self._thread.submit(self._look_up, tracked, request.num_tokens, self._epoch_key)

    def _look_up(self, tracked: _Tracked, tokens: int, weights: bytes) -> int:
        request, store = tracked.request, self._store
        try:
            if lora := request.lora_request:
                tracked.adapter = lora.lora_int_id, self._adapters.digest(lora)
                weights += digest(tracked.adapter[1], lora.is_3d_lora_weight, self._adapter_settings)
            chain = chain_of(request, tokens - tokens % self._page_tokens, self._space, weights)
        except Exception as error:
            log.warning("helixkv: not caching request %s: %s", request.request_id, error)
            return 0
        tracked.weights = weights
        if tokens < self._page_tokens or time.monotonic() > tracked.deadline:
            return 0
        return store.attempt(self._space, lambda: store.client.lookup(chain).tokens, 0) // self._page_tokens

    def loadable_tokens(self, request: Any, computed_tokens: int) -> int | None:
        """None while the lookup is still running. It changes nothing."""
        tracked = self._tracked.get(request.request_id)
        if not tracked or not tracked.may_load or not self._role.is_kv_consumer or skips_external_kv(request):
            return 0
        if not tracked.lookup.done():
            return None if time.monotonic() < tracked.deadline else 0
        # The last token must be computed, for its logits.
        pages = min(tracked.lookup.result(), (request.num_tokens - 1) // self._page_tokens)
        return max(pages * self._page_tokens - computed_tokens, 0)

    def allocated(self, request: Any, blocks: Any, load_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if not tracked or not load_tokens:
            return
        tracked.may_load = False
        end = min(tracked.lookup.result(), (request.num_tokens - 1) // self._page_tokens)
        first = end - load_tokens // self._page_tokens
        self._plan.loads[request.request_id] = self._transfer(tracked, first, blocks.get_block_ids()[0][first:end])

    def _transfer(self, tracked: _Tracked, first: int, page_ids: list[int]) -> Transfer:
        assert tracked.weights is not None
        chain = chain_of(tracked.request, (first + len(page_ids)) * self._page_tokens, self._space, tracked.weights)
        return Transfer(self._space, chain, first, page_ids, self._epoch, tracked.adapter)

    def take_plan(self, output: Any) -> Plan:
        """Prompts are saved as they are computed, and replies when they are complete."""
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                self.track(tracked.request)
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            if not (tracked := self._tracked.get(request_id)):
                continue
            request = tracked.request
            if tracked.saved_pages is None:  # after a load that failed, fewer are computed than the lookup promised
                found = tracked.lookup.result() if tracked.lookup.done() else 0
                tracked.saved_pages = min(found, request.num_computed_tokens // self._page_tokens)
            end = min(request.num_computed_tokens + new_tokens, request.num_prompt_tokens) // self._page_tokens
            if end > tracked.saved_pages:
                self._save(tracked, output.kv_connector_block_state.get_block_ids(request_id)[0][:end])
        plan, self._plan = self._plan, Plan()
        plan.has_work = bool(output.num_scheduled_tokens or plan.loads)
        plan.step, plan.epoch, plan.follows_reset = self._step, self._epoch, self._reset_at == self._step
        self._step += plan.has_work
        return plan

    def finished(self, request: Any, page_ids: list[int]) -> None:
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and request.status in ENDED_WELL:
            # An abort may come in a prefill. The last token has no KV yet, and drafts beyond it are unverified.
            tokens = min(request.num_computed_tokens, request.num_tokens - 1)
            self._save(tracked, page_ids[: tokens // self._page_tokens])

    def _save(self, tracked: _Tracked, page_ids: list[int]) -> None:
        """Holds a reference to each page until every worker has read it, so no preemption can have it overwritten."""
        first = tracked.saved_pages
        if first is None or len(page_ids) <= first or tracked.weights is None or not self._role.is_kv_producer:
            return
        if self._held_pages > self._pool.num_gpu_blocks // 2:  # the store is behind; a later step may catch up
            return
        pages = [self._pool.blocks[page_id] for page_id in page_ids[first:]]
        self._pool.touch(pages)
        self._held_pages += len(pages)
        write_id = secrets.randbits(63) + 1
        self._saves[write_id] = _Save(pages, self._workers)
        self._plan.saves[write_id] = self._transfer(tracked, first, page_ids[first:])
        tracked.saved_pages = len(page_ids)

    def hear_workers(self, report: Report) -> None:
        """Comes before vLLM frees the pages of the step's failed loads.

        A lent page is held, and so never stands for other tokens: a late copy can only move the KV that belongs there.
        """
        self._pool.touch([self._pool.blocks[page_id] for page_id in report.lent.elements()])
        self._pool.free_blocks([self._pool.blocks[page_id] for page_id in report.returned.elements()])
        for write_id, workers in report.saves_done.items():
            self._saves[write_id].workers_left -= workers
            if not self._saves[write_id].workers_left:
                self._end_save(write_id)
        if report.changed_at is not None:
            log.warning("helixkv: the weights have changed, so this process shares no more blocks with others")
            self._changed_at = report.changed_at
            self.start_epoch()

    def _end_save(self, write_id: int) -> None:
        pages = self._saves.pop(write_id).pages
        self._pool.free_blocks(reversed(pages))  # so that the tail is evicted first
        self._held_pages -= len(pages)

    def _reset(self, *arguments: Any, **options: Any) -> Any:
        """In place of the pool's reset_prefix_cache, of which vLLM tells no connector."""
        # vLLM may go to sleep with no further step, and these would then read pages that it has discarded.
        while self._plan.saves:
            self._end_save(self._plan.saves.popitem()[0])
        result = self._reset_pool(*arguments, **options)
        if not self._pool.get_usage():  # or else vLLM refused
            self._note_reset()
        return result

    def _note_reset(self) -> None:
        # Until now vLLM's own cache may have lent the old weights' KV to requests, which were then saved.
        if self._reset_at < self._changed_at:
            self.start_epoch()
        self._reset_at = self._step

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    def start_epoch(self) -> None:
        """The weights may have changed, so from now on this process shares blocks with no other."""
        self._epoch, self._epoch_key = self._epoch + 1, os.urandom(16)
        for tracked in list(self._tracked.values()):
            if tracked.saved_pages is None and tracked.may_load:
                self.track(tracked.request)
            else:  # some of its KV is from before
                del self._tracked[tracked.request.request_id]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._store.client.close()
