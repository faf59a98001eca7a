"""What every connector counts, and how that becomes Prometheus metrics in its engine's registry. Any thread."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _errors as errors
from ._types import Match

# By "name" or "name:label": amounts to add to a counter, or a histogram's samples. It survives JSON and msgpack.
Counts = dict[str, list[float]]
Direction = Literal["load", "save"]

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_MAX_SAMPLES = 4096  # of one histogram, where nobody takes them
_TIERS = ("device", "dram", "disk", "pool", "object")
_CAUSES: dict[type[Exception], str] = {
    errors.DeadlineError: "timeout",
    errors.UnavailableError: "unavailable",
    errors.BusyError: "busy",
    errors.NoSpaceError: "no_space",
    errors.DeniedError: "denied",
    errors.DamagedError: "damaged",
    errors.InvalidError: "invalid",
    errors.Error: "server",
    Exception: "connector",
}


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    label: str = ""
    values: Sequence[str] = ("",)  # of the label

    @property
    def is_histogram(self) -> bool:
        return self.name.endswith("_seconds")

    def key(self, value: str) -> str:
        return f"{self.name}:{value}" if value else self.name


METRICS = (
    Metric("asked_tokens", "Tokens looked up in helixkv."),
    Metric("hit_tokens", "Tokens that a lookup found, by the server's tier that held them.", "tier", _TIERS),
    Metric("load_bytes", "Bytes loaded from helixkv."),
    Metric("save_bytes", "Bytes saved to helixkv."),
    Metric("load_seconds", "The time that a load took."),
    Metric("save_seconds", "The time that a save took."),
    Metric("failures", "Lookups, loads and saves that failed.", "cause", (*_CAUSES.values(), "lost", "paused")),
    Metric("failovers", "Lookups, loads and saves that were made again on another server."),
)


@dataclass
class Moved:
    bytes: int = 0


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[str, float] = {}
        self._samples: dict[str, deque[float]] = {}

    def add(self, key: str, amount: float = 1) -> None:
        if amount:
            with self._lock:
                self._sums[key] = self._sums.get(key, 0) + amount

    def looked_up(self, tokens: int, match: Match | None, tokens_per_key: float = 1) -> None:
        """None is a lookup that failed. An opaque namespace counts in keys, and so does `tokens` then."""
        self.add("asked_tokens", tokens * tokens_per_key)
        for tier in _TIERS if match else ():
            self.add(f"hit_tokens:{tier}", getattr(match, f"{tier}_tokens") * tokens_per_key)

    @contextlib.contextmanager
    def timing(self, direction: Direction) -> Iterator[Moved]:
        """Around one load or save, which adds its bytes to the result. One that moves none has no time."""
        moved, start = Moved(), time.perf_counter()
        try:
            yield moved
        finally:
            if moved.bytes:
                self.add(f"{direction}_bytes", moved.bytes)
                with self._lock:
                    samples = self._samples.setdefault(f"{direction}_seconds", deque(maxlen=_MAX_SAMPLES))
                    samples.append(time.perf_counter() - start)

    def failed(self, cause: Exception | Literal["lost", "paused"]) -> None:
        """A load is "lost" if it came short of what its lookup found."""
        name = cause if isinstance(cause, str) else next(v for kind, v in _CAUSES.items() if isinstance(cause, kind))
        self.add(f"failures:{name}")

    def take(self) -> Counts:
        """All since the last time."""
        if not (self._sums or self._samples):  # as in most of an engine's steps
            return {}
        with self._lock:
            sums, samples, self._sums, self._samples = self._sums, self._samples, {}, {}
        return {key: [total] for key, total in sums.items()} | {key: list(each) for key, each in samples.items()}


def merged(*counts: Mapping[str, list[float]]) -> Counts:
    result: Counts = {}
    for each in counts:
        for key, values in each.items():
            result.setdefault(key, []).extend(values)
    return result


class Exporter:
    """Registers the metrics, so a process makes one. The classes are prometheus_client's, or take their arguments."""

    def __init__(self, prefix: str, label_names: Sequence[str], counter: Any, histogram: Any) -> None:
        self._series: dict[str, tuple[Metric, Any, list[str]]] = {}
        for metric in METRICS:
            names = [*label_names, *[metric.label] * bool(metric.label)]
            kind, options = (histogram, {"buckets": SECONDS_BUCKETS}) if metric.is_histogram else (counter, {})
            family = kind(name=prefix + metric.name, documentation=metric.help, labelnames=names, **options)
            self._series |= {metric.key(value): (metric, family, [value] * bool(value)) for value in metric.values}

    def export(self, counts: Mapping[str, list[float]], label_values: Sequence[object] = ()) -> None:
        """Every series appears, if only as 0, so that the first failure shows as a rise."""
        for key, (metric, family, own) in self._series.items():
            series = family.labels(*label_values, *own) if label_values or own else family
            for value in counts.get(key, ()):
                (series.observe if metric.is_histogram else series.inc)(value)
