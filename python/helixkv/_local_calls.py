"""Calls over the local socket of a server on this host, at a fraction of gRPC's cost; see docs/reference/protocols.md.

A connection carries one call at a time, and the caller's thread does all its work.
"""

import contextlib
import math
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable

from ._errors import DeadlineError, UnavailableError, error_of
from ._local_socket import ask, connect
from ._watchdog import silence_error
from ._wire import Message

METHODS = {name: number for number, name in enumerate(["Lookup", "Prefetch", "GetLocal", "PutLocal"])}
_KIND = b"\5"
_HEAD = struct.Struct("<IHH")  # the timeout in ms, the method, and the size of the authorization header
_RESPONSE, _LAST_RESPONSE = 0, 1
_REQUEST_BYTES, _RESPONSE_BYTES = 128 << 10, 16 << 10
_LONGEST_MS = 3_600_000
_MAX_IDLE = 8
_CONNECT_S = 0.1  # a load must start without waiting for a stalled server
_AGAIN_S, _ELSEWHERE_AGAIN_S = 1, 60


def _ms_until(deadline: float) -> int:
    return min(max(math.ceil(1000 * (deadline - time.monotonic())), 0), _LONGEST_MS)


def _close(idle: list[socket.socket]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


class LocalCall:
    """Its responses, for one thread at a time. Any thread may cancel."""

    def __init__(self, calls: "LocalCalls", link: socket.socket, deadline: float, silence: float | None) -> None:
        self._calls, self._link, self._deadline, self._silence = calls, link, deadline, silence
        self._process = calls.process
        self._lock = threading.Lock()
        self._has_ended = self._is_over = False  # the first by the server, and the second by this side

    def __iter__(self) -> "LocalCall":
        return self

    def __next__(self) -> bytes:
        if self._has_ended:
            raise StopIteration
        packet = self._receive()
        self._has_ended = bool(packet) and packet[0] != _RESPONSE
        if packet and packet[0] <= _LAST_RESPONSE:
            return packet[1:]
        if packet and not packet[1]:
            raise StopIteration
        if time.monotonic() >= self._deadline:  # at which the server cancels it
            raise DeadlineError(f"{self._calls.address}: the call's time ran out")
        if packet:
            raise error_of(packet[1], packet[2:].decode(errors="replace"), self._calls.address)
        cause = "the call was cancelled" if self._is_over else "the server closed the connection"
        raise UnavailableError(f"{self._calls.address}: {cause}")

    def _receive(self) -> bytes:
        """Nothing at the connection's end, or at the deadline."""
        until = min(self._deadline, time.monotonic() + (self._silence or math.inf))
        while True:
            try:
                return self._link.recv(_RESPONSE_BYTES)
            except BlockingIOError:
                waiter = select.poll()
                waiter.register(self._link, select.POLLIN)
            except OSError:
                return b""
            if not waiter.poll(_ms_until(until)) and time.monotonic() >= until:
                if self._silence and until < self._deadline:
                    raise silence_error(self._calls.address, self._silence)
                return b""

    def cancel(self) -> None:
        if os.getpid() != self._process:  # a forked child must leave its parent's call alone
            return
        with self._lock, contextlib.suppress(OSError):
            if not self._is_over:
                self._is_over = True
                self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Cancels it, unless it has ended."""
        is_reusable = False
        if self._has_ended and os.getpid() == self._process:
            with self._lock:
                is_reusable, self._is_over = not self._is_over, True
        else:
            self.cancel()
        self._calls.release(self, self._link, is_reusable)


class LocalCalls:
    """A channel's connections. Any thread."""

    def __init__(self, address: str, authorization: str) -> None:
        self.address, self._authorization = address, authorization.encode()
        self.process = os.getpid()
        self._idle: list[socket.socket] = []
        self._running: set[LocalCall] = set()
        self._place: Message = None
        self._is_place_doubtful, self._is_closed = True, False
        self._next_try = 0.0
        weakref.finalize(self, _close, self._idle)

    def learn(self, place: Message) -> None:
        """Where the server has just said that it listens."""
        if self._place is None or place.name != self._place.name:
            self._next_try = 0
            _close(self._idle)
        self._place, self._is_place_doubtful = place, False

    def _connect(self, deadline: float, find_place: Callable[[float], Message] | None) -> socket.socket | None:
        if time.monotonic() < self._next_try:
            return None
        fresh = find_place(deadline) if find_place and self._is_place_doubtful else None
        if (place := self._place) is None:
            return None
        link, deadline = None, min(deadline, time.monotonic() + _CONNECT_S)
        try:
            link = connect(place, deadline)
            ask(link, _KIND + place.ticket, None, deadline)
        except OSError:
            if link:
                link.close()
            is_elsewhere = fresh is not None and not link and time.monotonic() < deadline
            self._next_try = time.monotonic() + (_ELSEWHERE_AGAIN_S if is_elsewhere else _AGAIN_S)
            self._is_place_doubtful = not link
            return None
        link.setblocking(False)
        return link

    def start(
        self,
        method: str,
        request: bytes,
        deadline: float,
        silence: float | None,
        find_place: Callable[[float], Message] | None,
    ) -> LocalCall | None:
        """None if the server has not got the request, so that gRPC must take it. `find_place` asks it, and `learn`s."""
        if _HEAD.size + len(self._authorization) + len(request) > _REQUEST_BYTES or len(self._authorization) >> 16:
            return None
        if (process := os.getpid()) != self.process:  # or a forked child would take its parent's responses
            _close(self._idle)
            self.process = process
        try:
            link = self._idle.pop()
        except IndexError:
            if (fresh := self._connect(deadline, find_place)) is None:
                return None
            link = fresh
        call = LocalCall(self, link, deadline, silence)
        self._running.add(call)
        if self._is_closed:
            call.cancel()
        head = _HEAD.pack(_ms_until(deadline), METHODS[method], len(self._authorization))
        try:
            link.send(head + self._authorization + request, socket.MSG_NOSIGNAL)
        except BaseException as error:
            call.close()
            if not isinstance(error, OSError):
                raise
            _close(self._idle)  # if the server has gone, so have they
            return None
        return call

    def release(self, call: LocalCall, link: socket.socket, is_reusable: bool) -> None:
        self._running.discard(call)
        if is_reusable and len(self._idle) < _MAX_IDLE and not self._is_closed:
            self._idle.append(link)
        else:
            link.close()

    def close(self) -> None:
        self._is_closed = True
        for call in self._running.copy():
            call.cancel()
        _close(self._idle)
