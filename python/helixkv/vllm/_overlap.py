"""Lets a request compute while its prefix loads, and undoes that if the load fails. On the scheduler's thread.

vLLM's own recovery cannot be used. It takes no model with several groups, and before 0.36 it leaves the wrong pages in
its prefix cache and the steps in flight as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ._compat import before_each_output, page_ids_from, restart
from ._messages import Report, Save


@dataclass
class _Unconfirmed:
    request: Any
    first_token: int  # of the load
    step: Any = None  # vLLM's description of the one that loads
    page_ids: set[int] = field(default_factory=set)  # all whose KV depends on the load
    saves: dict[int, Save] = field(default_factory=dict)


class Overlap:
    """Only a request that is alone in the engine does so. Any others have work to overlap its load with, and must not
    wait for the store."""

    def __init__(self, scheduler: Any, workers: int, ended: Callable[[Any, dict[int, Save], bool], None]) -> None:
        """Without vLLM's scheduler, no load overlaps. `ended` gets the request, its saves, and whether it was whole."""
        self._scheduler, self._workers, self._ended = scheduler, workers, ended
        self._load: _Unconfirmed | None = None
        if scheduler:
            before_each_output(scheduler, self._hear_step)

    @property
    def is_unconfirmed(self) -> bool:
        """No other request may start meanwhile, as it could find the pages in vLLM's prefix cache."""
        return self._load is not None

    def is_possible(self, request: Any) -> bool:
        return bool(self._scheduler) and len(self._scheduler.requests) == 1 and not request.num_preemptions

    def start(self, request: Any, first_token: int) -> None:
        self._load = _Unconfirmed(request, first_token)

    def follow(self, step: Any, saves: dict[int, Save]) -> None:
        """With each step that is planned meanwhile. It takes the saves, as a failed load would have spoilt them."""
        load = self._load
        assert load
        load.step = load.step or step
        load.saves |= saves
        saves.clear()
        load.page_ids.update(page_ids_from(self._scheduler, load.request, load.first_token))

    def take_saves(self) -> dict[int, Save]:
        if not self._load:
            return {}
        saves, self._load.saves = self._load.saves, {}
        return saves

    def _hear_step(self, step: Any, report: Report | None) -> None:
        """Before vLLM takes the step's tokens. A worker that says nothing counts as one that failed."""
        if not (load := self._load) or step is not load.step:
            return
        self._load, is_whole = None, bool(report and report.overlapped == self._workers)
        if not is_whole:
            self._scheduler.kv_cache_manager.evict_blocks(load.page_ids)
            restart(self._scheduler, load.request)
        self._ended(load.request, load.saves, is_whole)
