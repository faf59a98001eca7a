"""Pages that the server copies into and out of by itself: on a GPU by CUDA IPC, and on a CPU in shared memory."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator, Sequence

from .._client import Client
from .._device import DeviceBuffer, Load, describe
from .._errors import Error
from .._failover import BestEffort
from .._shared import Buffer
from ._pages import Pages, Piece

log = logging.getLogger("vllm.helixkv")

# Freeing memory that another process has mapped is undefined in CUDA, so these last until the process ends.
_still_shared: list[Pages] = []


class Direct:
    """One set of layers, and one server. Any thread, once the device's earlier work on the pages has ended."""

    def __init__(self, pages: Pages, buffer: DeviceBuffer) -> None:
        self._pages, self._buffer = pages, buffer
        self._lent: set[int] = set()
        self._lock = threading.Lock()
        self._told: str | None = None

    def is_open(self) -> bool:
        is_open, refusal = self._buffer.offer(), self._buffer.refusal
        if refusal != self._told:
            self._told = refusal
            log.info("helixkv: %s", f"the KV is staged: {refusal}" if refusal else "the server has mapped the KV")
        return is_open

    @contextlib.contextmanager
    def _lending(self, piece: Piece) -> Iterator[Sequence[int]]:
        try:
            yield self._pages.blocks(piece.page_ids)
        except BaseException:
            with self._lock:
                self._lent.update(piece.page_ids)
            raise

    def get(self, piece: Piece) -> int:
        with self._lending(piece) as blocks:
            return piece.found(self._buffer.get(piece.chain, piece.part, blocks))

    @contextlib.contextmanager
    def load(self, piece: Piece) -> Iterator[Load]:
        """By layer. The caller must finish it, or raise."""
        with self._lending(piece) as blocks, self._buffer.load(piece.chain, piece.part, blocks) as load:
            yield load

    def put(self, piece: Piece, write_id: int) -> None:
        with self._lending(piece) as blocks:
            self._buffer.put(piece.chain, piece.part, blocks, write_id)

    def lent_pages(self) -> list[int]:
        """Those that a stalled server may yet read or write, after their transfer has failed."""
        with self._lock:
            if self._lent and self._buffer.reclaim(0):
                self._lent.clear()
            return list(self._lent)

    def close(self) -> None:
        if not self._buffer.unregister():
            _still_shared.append(self._pages)


class ByLayer:
    """A call for each set of layers, all at once. It reads their progress only when it must wait, since a thread that
    followed it would take the model's time. It stays on one server, and never raises once it has started."""

    def __init__(self, store: BestEffort, pieces: list[tuple[Direct, Piece]]) -> None:
        """In an attempt."""
        self._store, self._client, self._is_whole = store, store.client, True
        with contextlib.ExitStack() as stack:
            self._moved = stack.enter_context(store.counters.timing("load"))
            self._loads = [(stack.enter_context(path.load(piece)), piece) for path, piece in pieces]
            self._calls = stack.pop_all()
        self._places = {
            name: (load, index + 1, len(piece.page_ids) * piece.pages.page_blocks)
            for load, piece in self._loads
            for index, name in enumerate(piece.pages.format.names)
        }

    def _give_up(self, error: Exception) -> None:
        self._is_whole, self._loads, self._places = False, [], {}
        self._calls.__exit__(type(error), error, error.__traceback__)
        self._store.blame(self._client, error)

    def wait(self, names: Collection[str]) -> None:
        try:
            for load, layers, blocks in filter(None, map(self._places.get, names)):
                self._is_whole = self._is_whole and load.wait(layers) == blocks
        except Exception as error:
            self._give_up(error)

    def finish(self) -> bool:
        try:
            for load, piece in self._loads:
                load.finish()
                self._moved.bytes += (found := piece.found(load.tokens)) * piece.pages.bytes
                self._is_whole &= found == len(piece.page_ids)
            self._calls.close()
        except Exception as error:
            self._give_up(error)
        if self._loads and not self._is_whole:
            self._store.counters.failed("lost")
        return self._is_whole


def share(layers: list[Pages], clients: Sequence[Client], buffers: Sequence[Buffer]) -> dict[Pages, list[Direct]]:
    """On the model's thread. For each set of layers that a server could map, a path to each server."""
    paths = {}
    for pages in layers:
        memory = next((each for each in buffers if 0 <= pages.address - each.address < len(each)), None)
        try:
            if pages.on_gpu or memory is not None:
                described = describe(pages.tensors(), memory)
                paths[pages] = [Direct(pages, DeviceBuffer(client, described, memory)) for client in clients]
        except (OSError, Error) as error:
            log.info("helixkv: the KV is staged: %s", error)
    return paths
