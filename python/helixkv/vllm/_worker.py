"""A worker's half: runs the plan's loads on one thread and its saves on another, and reports what has ended."""

import logging
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from .._connector import Options
from .._failover import BestEffort
from ._messages import Plan, Report
from ._pages import Pages
from ._transport import Transport
from ._weights import WeightWatcher

log = logging.getLogger("vllm.helixkv")


class _Lane:
    def __init__(self, pages: Pages, options: Options, purpose: str) -> None:
        self.store = BestEffort(options, log, purpose)
        self.transport = Transport(pages, self.store, options.cuda_ipc)
        self.thread = ThreadPoolExecutor(1, f"helixkv-{purpose}")
        self.thread.submit(self.transport.connect)


class Worker:
    def __init__(self, pages: Pages, options: Options, weights: WeightWatcher) -> None:
        self.pages, self._weights = pages, weights
        self._loader, self._saver = _Lane(pages, options, "loads"), _Lane(pages, options, "saves")
        self._loads: dict[str, tuple[Future[None] | None, set[int]]] = {}
        self._saves: dict[int, Future[None] | None] = {}
        self._failed_pages: set[int] = set()
        self._lent: Counter[int] = Counter()

    def start_loads(self, plan: Plan) -> None:
        lane = self._loader
        for request_id, transfer in plan.loads.items():
            missing = set(transfer.page_ids)
            if not self._weights.is_current(transfer):
                self._loads[request_id] = None, missing
                continue
            # Work already launched may yet zero these pages, or write to them for their last owner.
            load = partial(lane.transport.load, transfer, self.pages.mark(), missing)
            self._loads[request_id] = lane.thread.submit(lane.store.attempt, transfer.space, load, None), missing

    def start_saves(self, plan: Plan) -> None:
        """Once the step's forward pass has been launched."""
        lane = self._saver
        for write_id, transfer in plan.saves.items():
            self._saves[write_id] = None
            if self.pages.is_writer and self._weights.is_current(transfer):
                save = partial(lane.transport.save, transfer, self.pages.mark(), write_id)
                self._saves[write_id] = lane.thread.submit(lane.store.attempt, transfer.space, save, None)

    def take_ended_loads(self) -> set[str]:
        ended = {request_id for request_id, (load, _) in self._loads.items() if load is None or load.done()}
        for request_id in ended:
            self._failed_pages |= self._loads.pop(request_id)[1]
        return ended

    def take_failed_pages(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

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
            lane.store.client.close()
