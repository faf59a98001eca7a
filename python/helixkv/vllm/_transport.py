"""Moves pages to and from the store, by CUDA IPC or through a host buffer. No other file knows which."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._connector import rows_at_a_time
from .._device import DeviceBuffer, describe
from .._errors import Error
from .._failover import BestEffort
from .._types import Chain, Part
from ._messages import Transfer
from ._pages import Pages

log = logging.getLogger("vllm.helixkv")

# Freeing memory that another process has mapped is undefined in CUDA, so these last until the process ends.
_still_shared: list[Pages] = []


class _Staged:
    """Copies on a stream of its own, beside the model's."""

    def __init__(self, pages: Pages, store: BestEffort) -> None:
        self._pages, self._store = pages, store
        self._device = torch.get_device_module(pages.device)
        self._stream = self._device.Stream()
        self._scratch: Any = None

    @contextlib.contextmanager
    def _copying(self, after: Any, pages: int) -> Iterator[tuple[Any, Any]]:
        """Rows of the staging buffer, and room for them on the pages' device. The copies are complete at the end."""
        self._device.set_device(self._pages.device)
        after.synchronize()
        with torch.inference_mode(), self._device.stream(self._stream):
            host = torch.from_numpy(self._rows(pages))
            try:
                yield host, host if self._pages.device == host.device else self._room(host)
            finally:
                self._pages.mark().synchronize()

    def _rows(self, pages: int) -> Any:
        return self._store.staging(self._pages.bytes)[:pages]

    def _room(self, host: Any) -> Any:
        if self._scratch is None or len(self._scratch) < len(host):
            self._scratch = torch.empty_like(host, device=self._pages.device)
        return self._scratch[: len(host)]

    def get(self, chain: Chain, part: Part, page_ids: list[int], after: Any) -> int:
        found = self._store.client.get(chain, self._rows(len(page_ids)), part=part).tokens // self._pages.tokens
        if found:
            with self._copying(after, found) as (host, room):
                self._pages.write(page_ids[:found], room.copy_(host))
        return found

    def put(self, chain: Chain, part: Part, page_ids: list[int], after: Any, write_id: int) -> None:
        with self._copying(after, len(page_ids)) as (host, room):
            self._pages.read(page_ids, room)
            host.copy_(room)
        self._store.client.put(chain, self._rows(len(page_ids)), part=part, write_id=write_id)


class _Direct:
    """The server copies into and out of the pages themselves, and has finished when it answers."""

    def __init__(self, pages: Pages, buffer: DeviceBuffer) -> None:
        self._pages, self._buffer = pages, buffer
        self._last_pages: list[int] = []
        self._told: str | None = None

    def is_open(self) -> bool:
        is_open, refusal = self._buffer.offer(), self._buffer.refusal
        if refusal != self._told:
            self._told = refusal
            log.info("helixkv: %s", f"no CUDA IPC: {refusal}" if refusal else "the server has the KV by CUDA IPC")
        return is_open

    def _lend(self, page_ids: list[int], after: Any) -> list[int]:
        after.synchronize()
        self._last_pages = page_ids
        return self._pages.block_offsets(page_ids)

    def get(self, chain: Chain, part: Part, page_ids: list[int], after: Any) -> int:
        return self._buffer.get(chain, part, self._lend(page_ids, after)) // self._pages.tokens

    def put(self, chain: Chain, part: Part, page_ids: list[int], after: Any, write_id: int) -> None:
        self._buffer.put(chain, part, self._lend(page_ids, after), write_id)

    def lent_pages(self) -> list[int]:
        """They are the last call's, since none starts while an earlier one is unconfirmed."""
        return [] if self._buffer.reclaim(0) else self._last_pages

    def close(self) -> None:
        if not self._buffer.unregister():
            _still_shared.append(self._pages)


class Transport:
    """Made on the model's thread. One other thread moves pages, each time after an event from `Pages.mark`."""

    def __init__(self, pages: Pages, store: BestEffort, cuda_ipc: bool) -> None:
        self._pages, self._store = pages, store
        self._blocks_per_page = pages.tokens // pages.format.spec.block_tokens
        self._staged = _Staged(pages, store)
        self._direct: _Direct | None = None
        if cuda_ipc and pages.on_gpu:
            try:
                self._direct = _Direct(pages, DeviceBuffer(store.client, describe(pages.tensors())))
            except (OSError, Error) as error:
                log.info("helixkv: no CUDA IPC: %s", error)

    def connect(self) -> None:
        """So that the server starts CUDA while vLLM warms up, and not in the first load."""
        with contextlib.suppress(Error):
            self._path()

    def _path(self) -> _Direct | _Staged:
        return self._direct if self._direct and self._direct.is_open() else self._staged

    def _pieces(self, transfer: Transfer, first: int) -> Iterator[tuple[Chain, Part, list[int]]]:
        """From its page `first` on, as much at a time as one timeout is for."""
        chain, step = transfer.chain, rows_at_a_time(self._pages.bytes)
        for start in range(first, len(transfer.page_ids), step):
            page_ids = transfer.page_ids[start : start + step]
            page = transfer.first_page + start
            end = page + len(page_ids)
            extras = {block: extra for block, extra in chain.extras.items() if block < end * self._blocks_per_page}
            piece = dataclasses.replace(
                chain, tokens=np.asarray(chain.tokens)[: end * self._pages.tokens], extras=extras
            )
            yield piece, dataclasses.replace(self._pages.part, first_block=page * self._blocks_per_page), page_ids

    def load(self, transfer: Transfer, after: Any, missing: set[int]) -> None:
        """Takes each page out of `missing` once it is in place."""
        if len(transfer.page_ids) > rows_at_a_time(self._pages.bytes):
            self._store.client.prefetch(transfer.chain, first_block=transfer.first_page * self._blocks_per_page)
        for chain, part, page_ids in self._pieces(transfer, 0):
            found = self._path().get(chain, part, page_ids, after)
            missing.difference_update(page_ids[:found])
            if found < len(page_ids):
                return

    def save(self, transfer: Transfer, after: Any, write_id: int) -> None:
        # Requests that arrive together all miss the prefix that they share, and only the first need store it.
        stored = self._store.client.lookup(transfer.chain, before_put=True).tokens // self._pages.tokens
        for chain, part, page_ids in self._pieces(transfer, max(stored - transfer.first_page, 0)):
            self._path().put(chain, part, page_ids, after, write_id)

    def lent_pages(self) -> list[int]:
        """From any thread: those that a stalled server may yet read or write, after their transfer has failed."""
        return self._direct.lent_pages() if self._direct else []

    def close(self) -> None:
        if self._direct:
            self._direct.close()
