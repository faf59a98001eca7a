"""A worker's half: runs the plan's loads on one thread and its saves on another, and reports what has ended."""

import logging
import math
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._connector import Options
from .._counters import Counters
from .._failover import BestEffort
from .._shared import Buffer
from ._arrivals import Arrivals, LayeredLoad
from ._compat import CacheGroup
from ._direct import share
from ._messages import Formats, Plan, Report, Save, Transfer
from ._pages import Pages, mark
from ._transport import Transport
from ._weights import WeightWatcher

log = logging.getLogger("vllm.helixkv")


class _Lane:
    def __init__(self, store: BestEffort, transport: Transport, purpose: str) -> None:
        self.store, self.transport = store, transport
        self.thread = ThreadPoolExecutor(1, f"helixkv-{purpose}")


@dataclass
class _Load:
    missing: set[int]  # its pages, until they are in place
    task: Future[None] | None = None  # None if it must not be made

    def wait(self, names: Collection[str]) -> None:
        """Its layers all arrive together."""
        if names:
            self.finish()

    def finish(self) -> bool:
        return bool(self.task and wait([self.task]) and not self.missing)


class Worker:
    def __init__(
        self,
        layers: list[Pages],
        groups: list[CacheGroup],
        options: Options,
        weights: WeightWatcher,
        buffers: list[Buffer],
    ) -> None:
        """`buffers` are the shared memory that a cache on the CPU may lie in."""
        self.formats, self._weights = Formats([pages.format for pages in layers]), weights
        self._is_writer = any(pages.share.is_writer for pages in layers)
        self._device = layers[0].device if layers else torch.device("cpu")
        step = math.lcm(*(group.page_tokens for group in groups))
        self.counters = Counters()
        stores = {purpose: BestEffort(options, log, purpose, self.counters) for purpose in ("loads", "saves")}
        direct = share(layers, stores["loads"].clients, buffers) if options.cuda_ipc else {}
        self._direct = [path for paths in direct.values() for path in paths]
        self._loader, self._saver = (
            _Lane(store, Transport(layers, direct, self._device, step, store), purpose)
            for purpose, store in stores.items()
        )
        self._loader.thread.submit(self._loader.transport.connect)
        self._loads: dict[str, _Load] = {}
        self._saves: dict[int, Future[None] | None] = {}
        self._last_saves: dict[str, tuple[int, Any]] = {}  # by request: the write id, and all the tokens
        self._finished: set[str] = set()
        self._lent: Counter[int] = Counter()
        self.arrivals = Arrivals(name for pages in layers for name in pages.format.names)
        self._plan: Plan | None = None

    def begin_step(self, plan: Plan) -> None:
        """Once or more."""
        if plan is self._plan:
            return
        self._plan = plan
        self._weights.check(plan)
        # vLLM may report that a request has finished before its last save starts.
        for request_id in self._finished - {save.request_id for save in plan.saves.values()}:
            self._last_saves.pop(request_id, None)
            self._finished.remove(request_id)
        self.arrivals.begin_step()
        if plan.loads_early:
            self._start_overlap(plan)

    def start_loads(self, plan: Plan, announces_layers: bool) -> None:
        self._loads |= {key: self._start_load(each) for key, each in plan.loads.items() if not each.overlaps}
        if not plan.loads_early:
            self._start_overlap(plan)
        self.arrivals.before_model(announces_layers)

    def _may_load(self, transfer: Transfer) -> bool:
        return transfer.is_possible and self._weights.is_current(transfer)

    def _start_load(self, transfer: Transfer) -> _Load:
        lane, load = self._loader, _Load({page_id for page_ids in transfer.page_ids.values() for page_id in page_ids})
        if self._may_load(transfer):
            # Work already launched may yet zero these pages, or write to them for their last owner.
            move = partial(lane.transport.load, transfer, mark(self._device), load.missing)
            load.task = lane.thread.submit(lane.store.attempt, transfer.target.space, move, None)
        return load

    def _start_overlap(self, plan: Plan) -> None:
        def start(transfer: Transfer) -> LayeredLoad:
            return self._loader.transport.load_by_layer(transfer, mark(self._device)) or self._start_load(transfer)

        for each in plan.loads.values():
            if each.overlaps and self._may_load(each):
                self.arrivals.load = self._loader.store.attempt(each.target.space, partial(start, each), None)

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
        overlapped = int(self.arrivals.end_step())
        ended = [write_id for write_id, save in self._saves.items() if save is None or save.done()]
        for write_id in ended:
            del self._saves[write_id]
        lent = Counter(page_id for path in self._direct for page_id in path.lent_pages())
        told, self._lent = self._lent, lent
        changed_at = self._weights.take_change()
        if ended or overlapped or lent != told or changed_at is not None:
            return Report(Counter(ended), lent - told, told - lent, changed_at, overlapped)
        return None

    def close(self) -> None:
        """Saves that were started are completed, so that a restart finds them."""
        for lane in (self._loader, self._saver):
            lane.thread.shutdown(cancel_futures=lane is self._loader)
        for path in self._direct:
            path.close()
        for lane in (self._loader, self._saver):
            lane.store.close()
