"""Holds the model back at each layer until an overlapping load has brought that layer."""

import threading
from collections.abc import Iterable


class Arrivals:
    """On the model's thread, but for `arrived` and `end`, which the load's thread calls.

    vLLM announces most layers before it reads their KV, but not all, and none within a CUDA graph. So a step starts
    without only those that have been announced before. If one of them then is not, the step does not count.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names, self._changed = frozenset(names), threading.Condition()
        self._announced: set[str] = set()
        self._unreliable: set[str] = set()
        self._expected: set[str] = set()  # to be announced in this step
        self._coming: set[str] = set()
        self.is_in_step = False  # a draft model's layers may come after the step's report

    def begin(self) -> None:
        """Before the load starts."""
        self._coming = set(self._names)

    def arrived(self, names: Iterable[str]) -> None:
        with self._changed:
            self._coming.difference_update(names)
            self._changed.notify_all()

    def end(self) -> None:
        """Whether or not the load was whole."""
        self.arrived(self._names)

    def _wait(self, names: Iterable[str]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._coming.isdisjoint(names))

    def before_step(self, announces_layers: bool) -> None:
        self._expected = set(self._names & self._announced - self._unreliable) if announces_layers else set()
        self._wait(self._names - self._expected)

    def before_layer(self, name: str) -> None:
        if self.is_in_step:
            self._announced.add(name)
        if name in self._coming:
            self._wait([name])
        self._expected.discard(name)

    def after_step(self) -> bool:
        """Whether no layer can have been read too early."""
        self._wait(self._names)  # so that this load's end is not taken for the next one's
        missed, self._expected = self._expected, set()
        self._unreliable |= missed
        return not missed
