"""Holds the model back at each layer until an overlapping load has brought that layer. On the model's thread."""

from collections.abc import Collection, Iterable
from typing import Protocol


class LayeredLoad(Protocol):
    def wait(self, names: Collection[str]) -> None:
        """Until those layers are in place, or the load has failed."""

    def finish(self) -> bool:
        """Whether it was whole."""


class Arrivals:
    """vLLM announces most layers before it reads their KV, but not all, and none within a CUDA graph. So a step starts
    without only those that have been announced before. If one of them then is not, the step does not count."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._announced: set[str] = set()
        self._unreliable: set[str] = set()
        self._expected: set[str] = set()  # to be announced in this step
        self._is_in_step = False  # a draft model's layers may come after the step's report
        self.load: LayeredLoad | None = None

    def begin_step(self) -> None:
        self._is_in_step = True

    def before_model(self, announces_layers: bool) -> None:
        if self.load:
            self._expected = (self._announced & self._names) - self._unreliable if announces_layers else set()
            self.load.wait(self._names - self._expected)

    def before_layer(self, name: str) -> None:
        if self._is_in_step:
            self._announced.add(name)
        if self.load and name in self._expected:
            self.load.wait([name])
            self._expected.discard(name)

    def end_step(self) -> bool:
        """Whether it had a load that was whole, and no layer can have been read too early."""
        load, missed = self.load, self._expected
        self.load, self._expected, self._is_in_step = None, set(), False
        self._unreliable |= missed
        return bool(load and load.finish() and not missed)
