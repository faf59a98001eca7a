"""Puts the back end's counts on SGLang's /metrics, when its scheduler asks for them."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter, Histogram
from sglang.srt.observability.metrics_collector import StorageMetrics

from .._counters import Counters, Direction, Exporter, Moved

_LABELS = ("model_name", "dp_rank", "pp_rank", "attn_cp_rank", "tp_rank")
_MAX_TRANSFERS = 4096  # where nobody asks


@functools.cache
def _exporter() -> Exporter:
    """One for the process, since a back end may be detached and attached again."""
    return Exporter("sglang:helixkv_", _LABELS, Counter, Histogram)


class Metrics:
    def __init__(self, config: Any) -> None:
        self.counters = Counters()
        self._labels = [getattr(config, name) for name in _LABELS]
        self._transfers: deque[tuple[Direction, int, float]] = deque(maxlen=_MAX_TRANSFERS)
        if config.enable_storage_metrics:
            _exporter().export({}, self._labels)

    @contextlib.contextmanager
    def timing(self, direction: Direction, row_bytes: int) -> Iterator[Moved]:
        start = time.perf_counter()
        with self.counters.timing(direction) as moved:
            yield moved
        if moved.bytes:
            gb_per_s = moved.bytes / 1e9 / (time.perf_counter() - start)
            self._transfers.append((direction, moved.bytes // row_bytes, gb_per_s))

    def take(self) -> Any:
        """At every step of the scheduler, so it does nothing when nothing has happened."""
        if counts := self.counters.take():
            _exporter().export(counts, self._labels)
        own = StorageMetrics()
        for _ in range(len(self._transfers)):
            direction, pages, gb_per_s = self._transfers.popleft()
            (own.prefetch_pgs if direction == "load" else own.backup_pgs).append(pages)
            (own.prefetch_bandwidth if direction == "load" else own.backup_bandwidth).append(gb_per_s)
        return own
