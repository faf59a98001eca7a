"""A worker's half: runs the plan's loads on one thread and its saves on another, and reports what has ended."""

import logging
import math
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import torch

from .._connector import Options
from .._counters import Counters
from .._failover import BestEffort
from ._compat import CacheGroup
from ._messages import Formats, Plan, Report
from ._pages import Pages, mark
from ._transport import Transport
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
        self._loads: dict[str, tuple[Future[None] | None, set[int]]] = {}
        self._saves: dict[int, Future[None] | None] = {}
        self._lent: Counter[int] = Counter()

    def start_loads(self, plan: Plan) -> None:
        lane = self._loader
        for request_id, transfer in plan.loads.items():
            missing = {page_id for page_ids in transfer.page_ids.values() for page_id in page_ids}
            if not (transfer.is_possible and self._weights.is_current(transfer)):
                self._loads[request_id] = None, missing
                continue
            # Work already launched may yet zero these pages, or write to them for their last owner.
            load = partial(lane.transport.load, transfer, mark(self._device), missing)
            self._loads[request_id] = lane.thread.submit(lane.store.attempt, transfer.target.space, load, None), missing

    def start_saves(self, plan: Plan) -> None:
        """Once the step's forward pass has been launched."""
        lane = self._saver
        for write_id, transfer in plan.saves.items():
            self._saves[write_id] = None
            if self._is_writer and self._weights.is_current(transfer):
                save = partial(lane.transport.save, transfer, mark(self._device), write_id)
                self._saves[write_id] = lane.thread.submit(lane.store.attempt, transfer.target.space, save, None)
        if plan.awaits_saves:
            wait(filter(None, self._saves.values()))

    def take_ended_loads(self) -> dict[str, set[int]]:
        """By request, the pages that did not come."""
        ended = [request_id for request_id, (load, _) in self._loads.items() if load is None or load.done()]
        return {request_id: self._loads.pop(request_id)[1] for request_id in ended}

    def take_report(self) -> Report | None:
        """After `take_ended_loads`, so that a page is known to be lent by the time that its transfer has ended."""
        ended = [write_id for write_id, save in self._saves.items() if save is None or save.done()]
        for write_id in ended:
            del self._saves[write_id]
        lent = Counter(self._loader.transport.lent_pages() + self._saver.transport.lent_pages())
        told, self._lent = self._lent, lent
        changed_at = self._weights.take_change()
        if ended or lent != told or changed_at is not None:
            return Report(Counter(ended), lent - told, told - lent, changed_at)
        return None

    def close(self) -> None:
        """Saves that were started are completed, so that a restart finds them."""
        for lane in (self._loader, self._saver):
            lane.thread.shutdown(cancel_futures=lane is self._loader)
            lane.transport.close()
            lane.store.close()
