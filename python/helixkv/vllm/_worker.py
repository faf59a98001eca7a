"""A worker's half: runs the plan's loads on one thread and its saves on another, and reports what has ended."""

import logging
import math
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._connector import Options
from .._counters import Counters
from .._failover import BestEffort
from ._arrivals import Arrivals
from ._compat import CacheGroup
from ._messages import Formats, Plan, Report, Save, Transfer
from ._pages import Pages, mark
from ._transport import Arrived, Transport
from ._weights import WeightWatcher

log = logging.getLogger("vllm.helixkv")


class _Lane:
    def __init__(
        self, layers: list[Pages], device: torch.device, step: int, options: Options, purpose: str, counters: Counters
    ) -> None:
        self.store = BestEffort(options, log, purpose, counters)
        self.transport = Transport(layers, device, step, self.store, options.cuda_ipc)
        self.thread = ThreadPoolExecutor(1, f"helixkv-{purpose}")
        self.thread.submit(self.transport.connect)


@dataclass
class _Load:
    missing: set[int]  # its pages, until they are in place
    task: Future[None] | None = None  # None if it must not be made


class Worker:
    def __init__(self, layers: list[Pages], groups: list[CacheGroup], options: Options, weights: WeightWatcher) -> None:
        self.formats, self._weights = Formats([pages.format for pages in layers]), weights
        self._is_writer = any(pages.share.is_writer for pages in layers)
        self._device = layers[0].device if layers else torch.device("cpu")
        step = math.lcm(*(group.page_tokens for group in groups))
        self.counters = Counters()
        self._loader, self._saver = (
            _Lane(layers, self._device, step, options, each, self.counters) for each in ("loads", "saves")
        )
        self._loads: dict[str, _Load] = {}
        self._saves: dict[int, Future[None] | None] = {}
        self._last_saves: dict[str, tuple[int, Any]] = {}  # by request: the write id, and all the tokens
        self._finished: set[str] = set()
        self._lent: Counter[int] = Counter()
        self.arrivals = Arrivals(name for pages in layers for name in pages.format.names)
        self._overlapping: _Load | None = None

    def begin_step(self, plan: Plan) -> None:
        self._weights.check(plan)
        # vLLM may report that a request has finished before its last save starts.
        for request_id in self._finished - {save.request_id for save in plan.saves.values()}:
            self._last_saves.pop(request_id, None)
            self._finished.remove(request_id)
        self.arrivals.is_in_step = True

    def start_loads(self, plan: Plan, announces_layers: bool) -> None:
        for request_id, transfer in plan.loads.items():
            if not transfer.overlaps:
                self._loads[request_id] = self._start_load(transfer, None)
                continue
            self.arrivals.begin()
            load = self._overlapping = self._start_load(transfer, self.arrivals.arrived)
            if load.task:
                load.task.add_done_callback(lambda _: self.arrivals.end())
            else:
                self.arrivals.end()
            self.arrivals.before_step(announces_layers)

    def _start_load(self, transfer: Transfer, arrived: Arrived | None) -> _Load:
        lane, load = self._loader, _Load({page_id for page_ids in transfer.page_ids.values() for page_id in page_ids})
        if transfer.is_possible and self._weights.is_current(transfer):
            # Work already launched may yet zero these pages, or write to them for their last owner.
            move = partial(lane.transport.load, transfer, mark(self._device), load.missing, arrived)
            load.task = lane.thread.submit(lane.store.attempt, transfer.target.space, move, None)
        return load

    def start_saves(self, plan: Plan) -> None:
        """Once the step's forward pass has been launched."""
        lane = self._saver
        for write_id, planned in plan.saves.items():
            self._saves[write_id] = None
            if (
                self._is_writer
                and (transfer := self._with_all_tokens(write_id, planned))
                and self._weights.is_current(transfer)
            ):
                save = partial(lane.transport.save, transfer, mark(self._device), write_id)
                self._saves[write_id] = lane.thread.submit(lane.store.attempt, transfer.target.space, save, None)
        if plan.awaits_saves:
            wait(filter(None, self._saves.values()))

    def _with_all_tokens(self, write_id: int, save: Save) -> Save | None:
        last_id, earlier = self._last_saves.get(save.request_id, (0, ()))
        if save.sent_tokens:
            if last_id != save.follows:
                return None
            tokens = np.concatenate([earlier[: save.sent_tokens], save.chain.tokens])
            save = replace(save, chain=replace(save.chain, tokens=tokens))
        self._last_saves[save.request_id] = write_id, save.chain.tokens
        return save

    def take_ended_loads(self, finished_requests: set[str]) -> dict[str, set[int]]:
        """By request, the pages that did not come."""
        self._finished |= finished_requests
        ended = [request_id for request_id, load in self._loads.items() if not load.task or load.task.done()]
        return {request_id: self._loads.pop(request_id).missing for request_id in ended}

    def take_report(self) -> Report | None:
        """After `take_ended_loads`, so that a page is known to be lent by the time that its transfer has ended."""
        load, self._overlapping, self.arrivals.is_in_step = self._overlapping, None, False
        if load and load.task:
            wait([load.task])
        overlapped = int(bool(load and self.arrivals.after_step() and load.task and not load.missing))
        ended = [write_id for write_id, save in self._saves.items() if save is None or save.done()]
        for write_id in ended:
            del self._saves[write_id]
        lent = Counter(self._loader.transport.lent_pages() + self._saver.transport.lent_pages())
        told, self._lent = self._lent, lent
        changed_at = self._weights.take_change()
        if ended or overlapped or lent != told or changed_at is not None:
            return Report(Counter(ended), lent - told, told - lent, changed_at, overlapped)
        return None

    def close(self) -> None:
        """Saves that were started are completed, so that a restart finds them."""
        for lane in (self._loader, self._saver):
            lane.thread.shutdown(cancel_futures=lane is self._loader)
            lane.transport.close()
            lane.store.close()
