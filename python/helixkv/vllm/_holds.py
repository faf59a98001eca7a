"""Keeps vLLM from reusing a page that a save has yet to read. On the scheduler's thread."""

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ._messages import Report

# By vLLM's group, and then by place in its table.
PagesByPlace = dict[int, dict[int, Any]]
# One of a request's tables, and places in it.
Run = tuple[list[Any], slice]


@dataclass(eq=False)
class _Save:
    request_id: str
    workers_left: int
    pages: int
    held: list[Any]
    owned: list[Run]  # these are safe for as long as the request has them
    then: list[Callable[[], None]] = field(default_factory=list)


def _flat(pages: PagesByPlace) -> list[Any]:
    return [page for by_place in pages.values() for page in by_place.values()]


class Holds:
    """A reference costs the scheduler time for each page, so it takes one only where vLLM would let the page go."""

    def __init__(self, manager: Any, workers: int) -> None:
        self._pool, self._workers = manager.block_pool, workers
        self._saves: dict[int, _Save] = {}  # by write id, oldest first
        self._write_ids, self._unread_pages = itertools.count(secrets.randbits(63) + 1), 0
        self._kept: dict[str, dict[int, PagesByPlace]] = {}  # by request and position
        for name in ("free", "pop_blocks_for_free"):  # vLLM tells a connector of a preemption only afterwards
            setattr(manager, name, self._before_freeing(getattr(manager, name)))

    def _before_freeing(self, free: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def watched(request: Any) -> Any:
            self._hold_pages_of(request.request_id)
            return free(request)

        return watched

    def _hold_pages_of(self, request_id: str) -> None:
        for save in self._saves.values():
            if save.request_id == request_id:
                owned = [page for table, places in save.owned for page in table[places]]
                self._pool.touch(owned)
                save.held, save.owned = owned + save.held, []
        self._release(request_id)

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    def has_room(self, request_id: str) -> bool:
        """For another save. A request that has begun may finish, or its blocks would have no resume point."""
        return self._unread_pages <= self._pool.num_gpu_blocks // 2 or self._last_save(request_id) is not None

    def _last_save(self, request_id: str) -> _Save | None:
        return next((save for save in reversed(self._saves.values()) if save.request_id == request_id), None)

    def start_save(self, request_id: str, full_pages: list[Run], other_pages: list[Any]) -> int:
        """Gives the write id."""
        self._pool.touch(other_pages)
        pages = len(other_pages) + sum(places.stop - places.start for _, places in full_pages)
        self._unread_pages += pages
        write_id = next(self._write_ids)
        self._saves[write_id] = _Save(request_id, self._workers, pages, other_pages, full_pages)
        return write_id

    def end_save(self, write_id: int) -> None:
        save = self._saves.pop(write_id)
        if save.held:
            self._pool.free_blocks(reversed(save.held))  # so that the tail is evicted first
        self._unread_pages -= save.pages
        for action in save.then:
            action()

    def after_saves(self, request_id: str, action: Callable[[], None]) -> None:
        """Each worker saves in order, so the request's last save is the last to end."""
        if last := self._last_save(request_id):
            last.then.append(action)
        else:
            action()

    def hear_workers(self, report: Report) -> None:
        """Comes before vLLM frees the pages of the step's failed loads.

        A lent page is held, and so never stands for other tokens: a late copy can only move the KV that belongs there.
        """
        if report.lent or report.returned:
            self._pool.touch([self._pool.blocks[page_id] for page_id in report.lent.elements()])
            self._pool.free_blocks([self._pool.blocks[page_id] for page_id in report.returned.elements()])
        for write_id, workers in report.saves_done.items():
            self._saves[write_id].workers_left -= workers
            if not self._saves[write_id].workers_left:
                self.end_save(write_id)

    def keep(self, request_id: str, position: int, pages: PagesByPlace) -> None:
        """In case the reply ends soon after that position, by when vLLM will have let them go."""
        kept = self._kept.setdefault(request_id, {})
        if position not in kept:
            self._pool.touch(_flat(pages))
            kept[position] = pages

    def kept(self, request_id: str, reached: int) -> dict[int, PagesByPlace]:
        """By position. It first lets go of those before the last that the request has reached."""
        kept = self._kept.get(request_id, {})
        for position in sorted(position for position in kept if position <= reached)[:-1]:
            self._pool.free_blocks(_flat(kept.pop(position)))
        return kept

    def _release(self, request_id: str) -> None:
        for pages in self._kept.pop(request_id, {}).values():
            self._pool.free_blocks(_flat(pages))

    def make_room(self) -> bool:
        """Whether pages have come free, or will when a save ends. No request is preempted for those that are kept."""
        free_pages = self._pool.get_num_free_blocks()
        for request_id in list(self._kept):
            self._release(request_id)
        return self._pool.get_num_free_blocks() > free_pages or any(save.held for save in self._saves.values())
