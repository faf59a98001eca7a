"""Moves pages to and from the store, directly or through a host buffer. No other file chooses which."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._connector import rows_at_a_time
from .._errors import Error
from .._failover import BestEffort
from .._types import GroupPart, Part
from ._direct import ByLayer, Direct
from ._messages import Transfer
from ._pages import Pages, Piece, mark

# A stalled server keeps the pages of a direct call, so one that does not overlap has at most this share of vLLM's.
CALL_SHARE = 1 / 16


class _Staged:
    """Copies on a stream of its own, beside the model's."""

    def __init__(self, device: Any, store: BestEffort, row_bytes: int) -> None:
        self._device, self._store, self._row_bytes = device, store, row_bytes
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._scratch: Any = None

    @contextlib.contextmanager
    def _copying(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        """The rows as a tensor, and room for them on the pages' device. The copies are complete at the end."""
        self._module.set_device(self._device)
        with torch.inference_mode(), self._module.stream(self._stream):
            host = torch.from_numpy(rows)
            try:
                yield host, host if self._device == host.device else self._room(host)
            finally:
                mark(self._device).synchronize()

    def _rows(self, piece: Piece) -> Any:
        """One for each page, in the staging buffer."""
        count, size = len(piece.page_ids), piece.pages.bytes
        return self._store.staging(self._row_bytes).reshape(-1)[: count * size].reshape(count, size)

    def _room(self, host: Any) -> Any:
        if self._scratch is None or len(self._scratch) < host.numel():
            self._scratch = torch.empty(host.numel(), dtype=torch.uint8, device=self._device)
        return self._scratch[: host.numel()].view(host.shape)

    def get(self, piece: Piece) -> int:
        rows = self._rows(piece)
        found = piece.found(self._store.client.get(piece.chain, rows, part=piece.part).tokens)
        if found:
            with self._copying(rows[:found]) as (host, room):
                piece.pages.write(piece.page_ids[:found], room.copy_(host))
        return found

    def put(self, piece: Piece, write_id: int) -> None:
        rows = self._rows(piece)
        with self._copying(rows) as (host, room):
            piece.pages.read(piece.page_ids, room)
            host.copy_(room)
        self._store.client.put(piece.chain, rows, part=piece.part, write_id=write_id)


def _piece(transfer: Transfer, pages: Pages, page_ids: list[int], end: int) -> Piece:
    spec, chain, form = transfer.target.space.spec, transfer.chain, pages.format
    step, start = spec.step_tokens, end - len(page_ids) * pages.tokens
    number, first_layer = transfer.target.places[form.names[0]]
    chosen: dict[str, Any] = {"first_layer": first_layer, "layers": form.group.layers}
    chosen |= {"first_head": pages.share.first_head, "heads": pages.share.heads}
    if spec.groups:
        chosen = {"groups": [GroupPart(number, **chosen, first_token=start if start % step else 0)]}
    extras = {block: extra for block, extra in chain.extras.items() if block < end // step}
    chain = dataclasses.replace(chain, tokens=np.asarray(chain.tokens)[:end], extras=extras)
    return Piece(pages, chain, Part(first_block=start // step, **chosen), page_ids, end - start // step * step)


class Transport:
    """Made on the model's thread. One other thread loads or saves, each time after an event from `mark`."""

    def __init__(
        self, layers: list[Pages], direct: dict[Pages, list[Direct]], device: Any, step_tokens: int, store: BestEffort
    ) -> None:
        """Every transfer ends at a multiple of `step_tokens`."""
        self._direct, self._store, self._step_tokens = direct, store, step_tokens
        self._by_group: dict[int, list[Pages]] = {}
        # Full groups come first, since the others are worth nothing without them.
        for pages in sorted(layers, key=lambda pages: pages.format.group.kind != "full"):
            self._by_group.setdefault(pages.format.cache_group, []).append(pages)
        self._row_bytes = max((self._step_bytes(pages) for pages in layers), default=1)
        self._staged = _Staged(device, store, self._row_bytes)

    def _step_bytes(self, pages: Pages) -> int:
        return pages.bytes * (1 if pages.format.group.kind == "state" else self._step_tokens // pages.tokens)

    def connect(self) -> None:
        """So that the server maps the pages while vLLM warms up, and not in the first load."""
        with contextlib.suppress(Error):
            self._paths()

    def _paths(self) -> dict[Pages, Direct]:
        """Those that are open to this attempt's server."""
        server = self._store.clients.index(self._store.client)
        return {pages: paths[server] for pages, paths in self._direct.items() if paths[server].is_open()}

    def _pieces(self, transfer: Transfer, paths: dict[Pages, Direct], full_tokens: int = 0) -> Iterator[list[Piece]]:
        """For each run of pages, a piece of each set of layers.

        It leaves out the full groups' pages before `full_tokens`.
        """
        end, room = np.size(transfer.chain.tokens), rows_at_a_time(self._row_bytes) * self._row_bytes
        for number, layers in self._by_group.items():
            page_ids, tokens = transfer.page_ids.get(number, []), layers[0].tokens
            if layers[0].format.group.kind == "full":
                page_ids = page_ids[max(len(page_ids) - (end - full_tokens) // tokens, 0) :]
            step_pages = self._step_tokens // tokens
            count = room // max(map(self._step_bytes, layers)) * step_pages
            if all(pages in paths for pages in layers):
                most = (
                    len(page_ids) if transfer.overlaps else int(CALL_SHARE * layers[0].count) // step_pages * step_pages
                )
                count = max(count, most)
            for stop in range(len(page_ids), 0, -count)[::-1]:
                some, last = page_ids[max(stop - count, 0) : stop], end - (len(page_ids) - stop) * tokens
                yield [_piece(transfer, pages, some, last) for pages in layers]

    def load(self, transfer: Transfer, after: Any, missing: set[int]) -> None:
        """Takes each page out of `missing` once it is in place."""
        paths = self._paths()
        runs = list(self._pieces(transfer, paths))
        missing.clear()  # an attempt on another server may have got some way
        missing.update(page_id for pieces in runs for page_id in pieces[0].page_ids)
        after.synchronize()
        with self._store.counters.timing("load") as moved:
            if sum(map(len, runs)) > 1 and not all(piece.pages in paths for pieces in runs for piece in pieces):
                self._store.client.prefetch(transfer.chain, first_block=min(run[0].part.first_block for run in runs))
            for pieces in runs:
                found = min(paths.get(piece.pages, self._staged).get(piece) for piece in pieces)
                moved.bytes += found * sum(piece.pages.bytes for piece in pieces)
                missing.difference_update(pieces[0].page_ids[:found])
                if found < len(pieces[0].page_ids):
                    self._store.counters.failed("lost")
                    return

    def load_by_layer(self, transfer: Transfer, after: Any) -> ByLayer | None:
        """On the model's thread, which then takes the layers as it needs them. None if some are staged."""
        paths = self._paths()
        pieces = [piece for run in self._pieces(transfer, paths) for piece in run]
        if not all(piece.pages in paths for piece in pieces):
            return None
        after.synchronize()
        return ByLayer(self._store, [(paths[piece.pages], piece) for piece in pieces])

    def save(self, transfer: Transfer, after: Any, write_id: int) -> None:
        # Requests that arrive together all miss the prefix that they share, and only the first need store it.
        stored = self._store.client.lookup(transfer.chain, before_put=True)
        if stored.tokens == np.size(transfer.chain.tokens):
            return
        paths = self._paths()
        after.synchronize()
        with self._store.counters.timing("save") as moved:
            for pieces in self._pieces(transfer, paths, stored.full_tokens - stored.full_tokens % self._step_tokens):
                for piece in (piece for piece in pieces if piece.pages.share.is_writer):
                    paths.get(piece.pages, self._staged).put(piece, write_id)
                    moved.bytes += len(piece.page_ids) * piece.pages.bytes
