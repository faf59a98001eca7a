"""Rings of shared memory, through which a server on this host moves bytes to and from any other memory.

The server and the client each copy on a core of their own, and the ring stays in the CPU's cache between them.
"""

import contextlib
import select
import struct
import threading
from collections.abc import Callable, Iterator

import numpy as np

from ._shared import Buffer, SharedMemory
from ._types import Bytes
from ._wire import Message, pb

RING_BYTES = 8 << 20
_PIECES = 4
_MAX_IDLE_RINGS = 4
_START_MS = 2
_CHECK_MS = 50  # between looks at whether the call has been cancelled
_PACKET = struct.Struct(
    "<QQQ"
)  # the transfer, the bytes that the sender has moved, and whether the server has finished


class Ring(Buffer):
    """It belongs to one call at a time, and is thrown away after one that fails."""

    kind = b"\3"

    def begin(self, is_over: Callable[[], bool]) -> Message:
        """The region of the next call. Once that `is_over`, nothing waits for the server."""
        self._is_over, self._link = is_over, self._links[0]
        self._poller = select.poll()
        self._poller.register(self._link, select.POLLIN)
        self._moved = self._server_moved = 0
        self._has_ended = False
        self._transfers += 1
        return pb.Region(handle=self._handle, transfer=self._transfers, size=len(self), ring=True)

    def _await_server(self) -> None:
        """If it has gone or is silent, the call knows why."""
        while True:
            try:
                _, self._server_moved, self._has_ended = _PACKET.unpack(self._link.recv(_PACKET.size))
                return
            except BlockingIOError:
                if self._poller.poll(_CHECK_MS) or not self._is_over():
                    continue
            except (OSError, struct.error):
                pass
            self._has_ended = True
            return

    def _next(self, end: int) -> tuple[slice, Bytes]:
        """The next bytes of the transfer that lie side by side in the ring, and their place there."""
        first, place = self._moved, self._moved % len(self)
        size = min(end - first, len(self) - place)
        self._moved += size
        return slice(first, first + size), np.frombuffer(self, np.uint8, size, place)

    def _tell_server(self) -> None:
        with contextlib.suppress(OSError):  # the next wait finds that it has gone
            self._link.send(_PACKET.pack(self._transfers, self._moved, False))

    def is_under_way(self) -> bool:
        """Whether the server starts on the ring within a moment. If not, only the call can tell that it has."""
        return bool(self._poller.poll(_START_MS))

    def copy_out(self, target: Bytes) -> int:
        """Once the call has started: what the server writes while the target has room, and how much that was."""
        while not self._has_ended:
            self._await_server()
            if self._server_moved > target.size:
                break
            while self._moved < self._server_moved:
                stretch, memory = self._next(self._server_moved)
                target[stretch] = memory
            if not self._has_ended:
                self._tell_server()
        return self._moved

    def copy_in(self, data: Bytes) -> None:
        """As much as there is room for."""
        while self._moved < (room_end := min(data.size, self._server_moved + len(self))):
            stretch, memory = self._next(min(room_end, self._moved + len(self) // _PIECES))
            memory[:] = data[stretch]
            self._tell_server()

    def copy_rest_in(self, data: Bytes) -> None:
        """Once the call has started."""
        while not self._has_ended:
            self.copy_in(data)
            self._await_server()


class Rings:
    """A client's. Any thread."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._lock = threading.Lock()
        self._idle: list[Ring] = []

    @contextlib.contextmanager
    def lend(self, deadline: float) -> Iterator[Ring | None]:
        """None if the server is elsewhere, or takes no rings."""
        with self._lock:
            ring = self._idle.pop() if self._idle else None
        if ring is None and self._shared.may_offer(Ring.kind):
            with contextlib.suppress(OSError):
                ring = Ring(RING_BYTES)
        yield ring if ring is not None and self._shared.offer(ring, deadline) else None
        with self._lock:
            if ring is not None and len(self._idle) < _MAX_IDLE_RINGS:
                self._idle.append(ring)

    def close(self) -> None:
        with self._lock:
            self._idle.clear()
