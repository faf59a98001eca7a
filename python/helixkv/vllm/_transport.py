"""Moves pages to and from the store through a host buffer. No other file knows the way that the bytes take."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._connector import BestEffort
from .._types import Bytes, Chain, Part
from ._messages import Transfer
from ._pages import Pages


class HostTransport:
    """Used by one thread, whose copies run on a stream of their own, beside the model's."""

    def __init__(self, pages: Pages, store: BestEffort) -> None:
        self._pages, self._store = pages, store
        self._device = torch.get_device_module(pages.device)
        self._stream = self._device.Stream()
        self._blocks_per_page = pages.tokens // pages.format.spec.block_tokens
        self._scratch: Any = None

    def mark(self) -> Any:
        """From the model's thread: an event that follows all the work that it has launched so far."""
        event = self._device.Event()
        event.record()
        return event

    @contextlib.contextmanager
    def _copying(self, after: Any, rows: Bytes) -> Iterator[tuple[Any, Any]]:
        """The rows as a tensor, and room for them on the pages' device. The copies are complete at the end."""
        self._device.set_device(self._pages.device)
        after.synchronize()
        with torch.inference_mode(), self._device.stream(self._stream):
            host = torch.from_numpy(rows)
            try:
                yield host, host if self._pages.device == host.device else self._room(host)
            finally:
                self.mark().synchronize()

    def _room(self, host: Any) -> Any:
        if self._scratch is None or len(self._scratch) < len(host):
            self._scratch = torch.empty_like(host, device=self._pages.device)
        return self._scratch[: len(host)]

    def _pieces(self, transfer: Transfer, first: int) -> Iterator[tuple[Chain, Part, list[int], Bytes]]:
        """From its page `first` on, as much at a time as the staging buffer holds."""
        staging, chain = self._store.staging(self._pages.bytes), transfer.chain
        for start in range(first, len(transfer.page_ids), len(staging)):
            page_ids = transfer.page_ids[start : start + len(staging)]
            page = transfer.first_page + start
            end = page + len(page_ids)
            extras = {block: extra for block, extra in chain.extras.items() if block < end * self._blocks_per_page}
            piece = dataclasses.replace(
                chain, tokens=np.asarray(chain.tokens)[: end * self._pages.tokens], extras=extras
            )
            part = dataclasses.replace(self._pages.part, first_block=page * self._blocks_per_page)
            yield piece, part, page_ids, staging[: len(page_ids)]

    def load(self, transfer: Transfer, after: Any, missing: set[int]) -> None:
        """Takes each page out of `missing` once it is in place."""
        client = self._store.client
        if len(transfer.page_ids) > len(self._store.staging(self._pages.bytes)):
            client.prefetch(transfer.chain, first_block=transfer.first_page * self._blocks_per_page)
        for chain, part, page_ids, rows in self._pieces(transfer, 0):
            found = page_ids[: client.get(chain, rows, part=part).tokens // self._pages.tokens]
            if found:
                with self._copying(after, rows[: len(found)]) as (host, room):
                    self._pages.write(found, room.copy_(host))
                missing.difference_update(found)
            if len(found) < len(page_ids):
                return

    def save(self, transfer: Transfer, after: Any, write_id: int) -> None:
        client = self._store.client
        # Requests that arrive together all miss the prefix that they share, and only the first need store it.
        stored = client.lookup(transfer.chain).tokens // self._pages.tokens
        for chain, part, page_ids, rows in self._pieces(transfer, max(stored - transfer.first_page, 0)):
            with self._copying(after, rows) as (host, room):
                self._pages.read(page_ids, room)
                host.copy_(room)
            client.put(chain, rows, part=part, write_id=write_id)
