"""Memory that a server on this host reads and writes directly; see docs/reference/protocols.md. Any thread."""

import contextlib
import fcntl
import mmap
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._channel import Channel, call_limit
from ._errors import BusyError, DeadlineError, NoSpaceError
from ._local_socket import ask, connect
from ._types import Bytes
from ._wire import Message, pb

_CONFIRM_S, _OTHERS_CONFIRM_S, _OFFER_AGAIN_S = 1, 0.25, 5


def address_of(array: Bytes) -> int:
    return int(array.__array_interface__["data"][0])


def _close(held: list[Any]) -> None:
    for resource in held:
        resource.close()


class Registration:
    """The server's hold on some memory, and the calls to which that is lent."""

    def __init__(self, linger_s: float = 0) -> None:
        """`linger_s` is how long the copies of a server that has died may go on."""
        self._linger_s, self._free_at = linger_s, 0.0
        self._links: list[socket.socket] = []  # one while it is registered
        self._lock = threading.Lock()
        self._handle = b""
        self._transfers = self._unconfirmed = 0
        self._is_ending = False  # which only the socket's end confirms
        weakref.finalize(self, _close, self._links)

    def _hear_server(self) -> None:
        """A server closes the socket only when it is done with the buffer, or dead."""
        while self._handle:
            try:
                packet = self._links[0].recv(8)
            except BlockingIOError:
                return
            except OSError:
                packet = b""
            if packet:
                self._unconfirmed -= 1
                continue
            if self._unconfirmed:
                self._free_at = time.monotonic() + self._linger_s
            self._handle, self._unconfirmed, self._is_ending = b"", 0, False
            self._links.pop().close()

    def is_registered(self) -> bool:
        with self._lock:
            self._hear_server()
            return bool(self._handle)

    def register(self, place: Message, deadline: float, kind: bytes, rest: bytes = b"", fd: int | None = None) -> None:
        """OSError if the server is elsewhere, or will not have it."""
        with contextlib.ExitStack() as undo:
            link = undo.enter_context(connect(place, deadline))
            handle = ask(link, kind + place.ticket + rest, fd, deadline)
            link.setblocking(False)
            with self._lock:
                if not self._handle:  # or another thread came first
                    self._handle = handle
                    self._links.append(link)
                    undo.pop_all()

    def reclaim(self, timeout: float) -> bool:
        """Whether the server is done with the bytes of every call that failed."""
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                self._hear_server()
                now = time.monotonic()
                is_free = not (self._unconfirmed or self._is_ending) and now >= self._free_at
                if is_free or now >= deadline:
                    return is_free
                waiter = select.poll()
                for link in self._links:
                    waiter.register(link, select.POLLIN)
            waiter.poll(5)  # in steps, since another thread may take the packet

    @contextlib.contextmanager
    def lend(self, **fields: Any) -> Iterator[Message]:
        """A region for one call, which must have been cancelled by the time that a failure passes through here."""
        if not self.reclaim(_OTHERS_CONFIRM_S):
            raise BusyError("the server may still be using this array, after a call that failed; see Client.reclaim")
        with self._lock:
            region = pb.Region(handle=self._handle, transfer=self._transfers, **fields)
            self._transfers += 1
        try:
            yield region
        except BaseException as error:
            self._take_back(region, 0 if isinstance(error, DeadlineError) and call_limit.get() else _CONFIRM_S)
            raise

    def _take_back(self, region: Message, wait_s: float) -> None:
        with self._lock:
            if not self._handle or self._handle != region.handle:
                if region.handle:
                    self._free_at = time.monotonic() + self._linger_s
                return
            self._unconfirmed += 1
            try:
                self._links[0].send(struct.pack("<Q", region.transfer))
            except OSError:
                with contextlib.suppress(OSError):
                    self._links[0].shutdown(socket.SHUT_WR)
        self.reclaim(wait_s)

    def unregister(self) -> bool:
        """Whether the server has let go of the memory, for which this waits a moment."""
        with self._lock:
            for link in self._links:
                self._is_ending = True
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_WR)
        return self.reclaim(_CONFIRM_S)


class Buffer(mmap.mmap, Registration):
    """A sealed memfd. Arrays over it keep it alive, and registered."""

    kind = b"\1"  # of its registration
    fd: int

    def __new__(cls, size: int) -> "Buffer":
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise NoSpaceError(f"{size} bytes are more than this host's memory")
        file = os.fdopen(os.memfd_create("helixkv-buffer", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b", 0)
        file.truncate(size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        buffer = super().__new__(cls, file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        buffer.fd = file.fileno()
        weakref.finalize(buffer, file.close)
        return buffer

    def __init__(self, size: int) -> None:
        Registration.__init__(self)
        self.address = address_of(np.frombuffer(self, np.uint8))


class SharedMemory:
    """A client's buffers."""

    def __init__(self, channel: Channel, enabled: bool) -> None:
        self.enabled = enabled
        self._channel = channel
        self._lock = threading.Lock()
        self._buffers: list[weakref.ref[Buffer]] = []
        self._next_offers: dict[bytes, float] = {}  # by kind, as an older server refuses only some

    def allocate(self, size: int) -> Buffer:
        buffer = Buffer(size)
        with self._lock:
            self._buffers = [known for known in self._buffers if known() is not None] + [weakref.ref(buffer)]
        return buffer

    def owner_of(self, array: Bytes) -> Buffer | None:
        start = address_of(array)
        for known in self._buffers:
            buffer = known()
            if buffer is not None and buffer.address <= start <= buffer.address + len(buffer) - array.size:
                return buffer
        return None

    def may_offer(self, kind: bytes) -> bool:
        return self.enabled and time.monotonic() >= self._next_offers.get(kind, 0)

    def offer(self, buffer: Buffer, deadline: float) -> bool:
        """Whether the server has it."""
        if buffer.is_registered():
            return True
        if not self.may_offer(buffer.kind):
            return False
        place = self._channel.local_socket(deadline)
        try:
            buffer.register(place, deadline, buffer.kind, fd=buffer.fd)
        except OSError:
            self._next_offers[buffer.kind] = time.monotonic() + _OFFER_AGAIN_S
        return buffer.is_registered()
