"""The class that vLLM's tiering manager loads, in the scheduler's process. None of its calls waits for the store."""

import inspect
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._connector import Options, after_each_call
from ..._counters import METRICS, SECONDS_BUCKETS, merged
from .._compat import naming_the_release
from ._chunks import Chunks
from ._engine import calling_engine, check_keys, chunk_fingerprint
from ._search import Search, by_group

with naming_the_release():
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
    from vllm.v1.kv_offload.base import (
        LookupResult,
        Medium,
        OffloadingCounterMetadata,
        OffloadingHistogramMetadata,
        RequestOffloadingContext,
    )
    from vllm.v1.kv_offload.tiering import base

log = logging.getLogger("vllm.helixkv")

_PREFIX = "vllm:helixkv_"
_RESULTS = {True: LookupResult.HIT, False: LookupResult.MISS, None: LookupResult.RETRY}
_LOOKUP_THREADS, _LOAD_THREADS = 2, 4


@dataclass
class _Job:
    request_id: str
    loaded_keys: list[bytes] | None  # None in a save
    outcome: Future[tuple[int | None, float]]  # as Chunks gives it, and the seconds that it took


class HelixKVTier(base.SecondaryTierManager):
    """Takes the connector's options beside vLLM's own for a tier."""

    medium = Medium.STORAGE
    allows_deferred_primary = True  # only a transfer touches the pool

    def __init__(self, **arguments: Any) -> None:
        theirs = arguments.keys() & inspect.signature(base.SecondaryTierManager).parameters.keys()
        super().__init__(**{name: arguments.pop(name) for name in theirs})
        options = Options.read(arguments)
        with naming_the_release():
            engine, offloading = calling_engine(), self._offloading_spec
            check_keys(engine.config)
            fingerprint, pool = chunk_fingerprint(engine, options, offloading), np.asarray(self._primary_kv_view)
            self._chunk_tokens = {
                group.group_id: group.tokens_per_block * offloading.blocks_per_chunk
                for group in offloading.config.groups
            }
        self._chunks = Chunks(pool.view(np.uint8), options, engine.config.model_config.model, fingerprint)
        self._timeout, self._salt, self._has_stats = options.timeout, b"", False
        self._searches: dict[str, Search] = {}
        self._jobs: dict[int, _Job] = {}
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "helixkv-lookup")
        self._loads = ThreadPoolExecutor(_LOAD_THREADS, "helixkv-load")
        self._saves = ThreadPoolExecutor(1, "helixkv-save")  # so that a chunk is stored after its parent
        if engine.core:
            after_each_call(engine.core, "collective_rpc", self._start_epoch)
        log.info("helixkv: the namespace is %s", self._chunks.space.name)

    def shutdown(self) -> None:
        for threads in (self._lookups, self._loads, self._saves):
            threads.shutdown(cancel_futures=True)
        self._chunks.close()

    def _start_epoch(self) -> None:
        if not self._salt:
            log.warning("helixkv: the weights may have changed, so this process shares no more blocks with others")
        self._salt = os.urandom(16)
        self._searches = {}

    def _search(self, request_id: str) -> Search:
        if not (search := self._searches.get(request_id)):
            search = self._searches[request_id] = Search(self._chunks, self._chunk_tokens, self._salt, self._timeout)
        return search

    def on_new_request(self, req_context: Any) -> Any:
        return getattr(base, "SecondaryTierRequestContext", RequestOffloadingContext)()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        return _RESULTS[self._search(req_context.req_id).has(key, req_context)]

    def on_schedule_end(self, context: Any) -> None:
        for request_id in context.preempted_req_ids:  # by now the store may have more of it
            self._searches.pop(request_id, None)
        for search in self._searches.values():
            search.start_round(self._lookups)

    def on_request_finished(self, req_context: Any) -> None:
        if search := self._searches.pop(req_context.req_id, None):
            search.give_up()

    def _submit(self, threads: Executor, job: Any, keys: list[bytes] | None, work: Callable[[], int | None]) -> None:
        def timed() -> tuple[int | None, float]:
            start = time.perf_counter()
            return work(), time.perf_counter() - start

        self._jobs[job.job_id] = _Job(job.req_context.req_id, keys, threads.submit(timed))

    def submit_load(self, job_metadata: Any) -> None:
        has_rows = not hasattr(job_metadata, "materialize") or job_metadata.materialize()  # later releases have it
        keys, rows = (list(job_metadata.keys), job_metadata.chunk_ids.tolist()) if has_rows else ([], [])
        salt = self._salt
        self._submit(self._loads, job_metadata, keys, lambda: self._chunks.load(salt, keys, rows) if keys else 0)

    def submit_store(self, job_metadata: Any) -> None:
        rows = dict(zip(job_metadata.keys, job_metadata.chunk_ids.tolist(), strict=True))
        groups, salt = by_group(list(rows)), self._salt
        last_keys = self._search(job_metadata.req_context.req_id).last_keys
        parents = {group: last_keys.get(group, b"") for group in groups}
        last_keys |= {group: keys[-1] for group, keys in groups.items()}

        def save() -> int | None:
            sizes = [
                self._chunks.save(salt, keys, [rows[key] for key in keys], parents[group])
                for group, keys in groups.items()
            ]
            return None if None in sizes else sum(filter(None, sizes))

        self._submit(self._saves, job_metadata, None, save)

    def get_finished_jobs(self) -> list[Any]:
        ended = [job_id for job_id, job in self._jobs.items() if job.outcome.done()]
        return [self._result(job_id, self._jobs.pop(job_id)) for job_id in ended]

    def _result(self, job_id: int, job: _Job) -> Any:
        amount, seconds = (None, None) if job.outcome.cancelled() else job.outcome.result()
        if (keys := job.loaded_keys) is None:
            return base.JobResult(job_id, amount is not None, transfer_time=seconds, transfer_bytes=amount)
        loaded, search = amount or 0, self._searches.get(job.request_id)
        if search and amount is None:
            search.give_up()
        elif search and loaded < len(keys):
            search.lose(keys[loaded], keys[loaded + 1 :])
        return base.JobResult(job_id, loaded == len(keys), keys[:loaded], seconds, loaded * self.block_size_bytes)

    def drain_jobs(self) -> None:
        """vLLM calls this only to reset its cache, which is how it is told of new weights."""
        wait([job.outcome for job in self._jobs.values() if not job.outcome.cancel()])
        self._start_epoch()

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return {
            _PREFIX + metric.name: OffloadingHistogramMetadata(metric.help, buckets=SECONDS_BUCKETS)
            if metric.is_histogram
            else OffloadingCounterMetadata(metric.help, (metric.label,) * bool(metric.label))
            for metric in METRICS
        }

    def get_stats(self) -> Any:
        counts = self._chunks.counters.take()
        if not self._has_stats:  # every counter appears, if only as 0, so that the first failure shows as a rise
            self._has_stats = True
            keys = [each.key(value) for each in METRICS if not each.is_histogram for value in each.values]
            counts = merged({key: [0] for key in keys}, counts)
        if not counts:
            return None
        stats = OffloadingConnectorStats()
        for metric in METRICS:
            add = stats.observe_histogram if metric.is_histogram else stats.increase_counter
            for value in metric.values:
                for amount in counts.get(metric.key(value), ()):
                    add(_PREFIX + metric.name, amount, (value,) * bool(value))
        return stats
