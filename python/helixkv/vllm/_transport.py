"""Moves pages to and from the store, by CUDA IPC or through a host buffer. No other file knows which."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._client import Client
from .._connector import rows_at_a_time
from .._device import DeviceBuffer, describe
from .._errors import Error
from .._failover import BestEffort
from .._types import Chain, GroupPart, Part
from ._messages import Transfer
from ._pages import Pages, mark

log = logging.getLogger("vllm.helixkv")

Arrived = Callable[[Sequence[str]], None]

# Freeing memory that another process has mapped is undefined in CUDA, so these last until the process ends.
_still_shared: list[Pages] = []


@dataclass(frozen=True)
class _Piece:
    """What one call moves."""

    pages: Pages
    chain: Chain
    part: Part
    page_ids: list[int]
    part_tokens: int  # from the part's first block to the chain's end

    def found(self, matched_tokens: int) -> int:
        """How many of its pages a get has brought. An earlier resume point of a window or a state is of no use."""
        if matched_tokens == self.part_tokens:
            return len(self.page_ids)
        return matched_tokens // self.pages.tokens if self.pages.format.group.kind == "full" else 0


class _Staged:
    """Copies on a stream of its own, beside the model's."""

    def __init__(self, device: Any, store: BestEffort, row_bytes: int) -> None:
        self._device, self._store, self._row_bytes = device, store, row_bytes
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._scratch: Any = None

    @contextlib.contextmanager
    def _copying(self, after: Any, rows: Any) -> Iterator[tuple[Any, Any]]:
        """The rows as a tensor, and room for them on the pages' device. The copies are complete at the end."""
        self._module.set_device(self._device)
        after.synchronize()
        with torch.inference_mode(), self._module.stream(self._stream):
            host = torch.from_numpy(rows)
            try:
                yield host, host if self._device == host.device else self._room(host)
            finally:
                mark(self._device).synchronize()

    def _rows(self, piece: _Piece) -> Any:
        """One for each page, in the staging buffer."""
        count, size = len(piece.page_ids), piece.pages.bytes
        return self._store.staging(self._row_bytes).reshape(-1)[: count * size].reshape(count, size)

    def _room(self, host: Any) -> Any:
        if self._scratch is None or len(self._scratch) < host.numel():
            self._scratch = torch.empty(host.numel(), dtype=torch.uint8, device=self._device)
        return self._scratch[: host.numel()].view(host.shape)

    def get(self, piece: _Piece, after: Any) -> int:
        rows = self._rows(piece)
        found = piece.found(self._store.client.get(piece.chain, rows, part=piece.part).tokens)
        if found:
            with self._copying(after, rows[:found]) as (host, room):
                piece.pages.write(piece.page_ids[:found], room.copy_(host))
        return found

    def put(self, piece: _Piece, after: Any, write_id: int) -> None:
        rows = self._rows(piece)
        with self._copying(after, rows) as (host, room):
            piece.pages.read(piece.page_ids, room)
            host.copy_(room)
        self._store.client.put(piece.chain, rows, part=piece.part, write_id=write_id)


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

    def _lend(self, piece: _Piece, after: Any) -> list[int]:
        after.synchronize()
        self._last_pages = piece.page_ids
        return self._pages.block_offsets(piece.page_ids)

    def get(self, piece: _Piece, after: Any) -> int:
        return piece.found(self._buffer.get(piece.chain, piece.part, self._lend(piece, after)))

    def put(self, piece: _Piece, after: Any, write_id: int) -> None:
        self._buffer.put(piece.chain, piece.part, self._lend(piece, after), write_id)

    def lent_pages(self) -> list[int]:
        """They are the last call's, since none starts while an earlier one is unconfirmed."""
        return [] if self._buffer.reclaim(0) else self._last_pages

    def close(self) -> None:
        if not self._buffer.unregister():
            _still_shared.append(self._pages)


def _piece(transfer: Transfer, pages: Pages, page_ids: list[int], end: int) -> _Piece:
    spec, chain, form = transfer.target.space.spec, transfer.chain, pages.format
    step, start = spec.step_tokens, end - len(page_ids) * pages.tokens
    number, first_layer = transfer.target.places[form.names[0]]
    chosen: dict[str, Any] = {"first_layer": first_layer, "layers": form.group.layers}
    chosen |= {"first_head": pages.share.first_head, "heads": pages.share.heads}
    if spec.groups:
        chosen = {"groups": [GroupPart(number, **chosen, first_token=start if start % step else 0)]}
    extras = {block: extra for block, extra in chain.extras.items() if block < end // step}
    chain = dataclasses.replace(chain, tokens=np.asarray(chain.tokens)[:end], extras=extras)
    return _Piece(pages, chain, Part(first_block=start // step, **chosen), page_ids, end - start // step * step)


class Transport:
    """Made on the model's thread. One other thread moves pages, each time after an event from `mark`."""

    def __init__(self, layers: list[Pages], device: Any, step_tokens: int, store: BestEffort, cuda_ipc: bool) -> None:
        """Every transfer ends at a multiple of `step_tokens`."""
        self._store, self._step_tokens = store, step_tokens
        self._by_group: dict[int, list[Pages]] = {}
        # Full groups come first, since the others are worth nothing without them.
        for pages in sorted(layers, key=lambda pages: pages.format.group.kind != "full"):
            self._by_group.setdefault(pages.format.cache_group, []).append(pages)
        self._row_bytes = max((self._step_bytes(pages) for pages in layers), default=1)
        self._staged = _Staged(device, store, self._row_bytes)
        self._direct: dict[tuple[Client, Pages], _Direct] = {}
        for pages in layers:
            try:
                if cuda_ipc and pages.on_gpu:
                    described = describe(pages.tensors())
                    for client in store.clients:
                        self._direct[client, pages] = _Direct(pages, DeviceBuffer(client, described))
            except (OSError, Error) as error:
                log.info("helixkv: no CUDA IPC: %s", error)

    def _step_bytes(self, pages: Pages) -> int:
        return pages.bytes * (1 if pages.format.group.kind == "state" else self._step_tokens // pages.tokens)

    def connect(self) -> None:
        """So that the server starts CUDA while vLLM warms up, and not in the first load."""
        with contextlib.suppress(Error):
            for _, pages in self._direct:
                self._path(pages)

    def _path(self, pages: Pages) -> _Direct | _Staged:
        direct = self._direct.get((self._store.client, pages))
        return direct if direct and direct.is_open() else self._staged

    def _pieces(self, transfer: Transfer, full_tokens: int = 0) -> Iterator[list[_Piece]]:
        """For each run of pages, a piece of each set of layers. A piece is as much as one timeout is for.

        It leaves out the full groups' pages before `full_tokens`.
        """
        end, room = np.size(transfer.chain.tokens), rows_at_a_time(self._row_bytes) * self._row_bytes
        for number, layers in self._by_group.items():
            page_ids, tokens = transfer.page_ids.get(number, []), layers[0].tokens
            if layers[0].format.group.kind == "full":
                page_ids = page_ids[max(len(page_ids) - (end - full_tokens) // tokens, 0) :]
            count = room // max(map(self._step_bytes, layers)) * (self._step_tokens // tokens)
            for stop in range(len(page_ids), 0, -count)[::-1]:
                some, last = page_ids[max(stop - count, 0) : stop], end - (len(page_ids) - stop) * tokens
                yield [_piece(transfer, pages, some, last) for pages in layers]

    def load(self, transfer: Transfer, after: Any, missing: set[int], arrived: Arrived | None) -> None:
        """Takes each page out of `missing` once it is in place."""
        runs = list(self._pieces(transfer))
        missing.clear()  # an attempt on another server may have got some way
        missing.update(page_id for pieces in runs for page_id in pieces[0].page_ids)
        with self._store.counters.timing("load") as moved:
            if sum(map(len, runs)) > 1:
                self._store.client.prefetch(transfer.chain, first_block=min(run[0].part.first_block for run in runs))
            for pieces in runs:
                found = min(self._path(piece.pages).get(piece, after) for piece in pieces)
                moved.bytes += found * sum(piece.pages.bytes for piece in pieces)
                missing.difference_update(pieces[0].page_ids[:found])
                if found < len(pieces[0].page_ids):
                    self._store.counters.failed("lost")
                    return

    def save(self, transfer: Transfer, after: Any, write_id: int) -> None:
        # Requests that arrive together all miss the prefix that they share, and only the first need store it.
        stored = self._store.client.lookup(transfer.chain, before_put=True)
        if stored.tokens == np.size(transfer.chain.tokens):
            return
        with self._store.counters.timing("save") as moved:
            for pieces in self._pieces(transfer, stored.full_tokens - stored.full_tokens % self._step_tokens):
                for piece in (piece for piece in pieces if piece.pages.share.is_writer):
                    self._path(piece.pages).put(piece, after, write_id)
                    moved.bytes += len(piece.page_ids) * piece.pages.bytes

    def lent_pages(self) -> list[int]:
        """From any thread: those that a stalled server may yet read or write, after their transfer has failed."""
        return [page_id for direct in self._direct.values() for page_id in direct.lent_pages()]

    def close(self) -> None:
        for direct in self._direct.values():
            direct.close()
