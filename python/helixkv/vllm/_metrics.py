"""Carries the connector's counts from vLLM's workers and scheduler to its log and its /metrics."""

from typing import Any

from prometheus_client import Counter, Histogram

from .._counters import Counts, Exporter, merged
from ._compat import KVConnectorPromMetrics, KVConnectorStats


class Stats(KVConnectorStats):
    data: Counts

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(merged(self.data, other.data))

    def reduce(self) -> dict[str, float]:
        return {key: round(sum(values), 3) for key, values in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(KVConnectorPromMetrics):
    def __init__(
        self, vllm_config: Any, metric_types: dict[type, type], labelnames: list[str], per_engine_labelvalues: Any
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._exporter = Exporter("vllm:helixkv_", labelnames, metric_types[Counter], metric_types[Histogram])
        for engine in per_engine_labelvalues:
            self.observe({}, engine)

    def observe(self, transfer_stats_data: Counts, engine_idx: int = 0) -> None:
        self._exporter.export(transfer_stats_data, self.per_engine_labelvalues[engine_idx])
