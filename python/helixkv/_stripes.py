"""Spreads a large transfer's bytes over several connections; see docs/reference/protocols.md.

One connection is limited by its socket's buffers, and one stream of a put moves 1 MiB in each round trip.
"""

import contextlib
import os
import queue
import time
from collections.abc import Iterator

import grpc
from xxhash import xxh3_64_intdigest

from ._channel import Channel
from ._errors import DamagedError, Error
from ._types import Bytes
from ._wire import Message, data_message, pb, stripe_message, verified

_PIECE_BYTES = 1 << 20
_LEAST_BYTES = 4 << 20
# Stripes that have not joined a put by then lead elsewhere, as behind a balancer.
_FIRST_PAUSE_S, _JOIN_S = 0.002, 0.5
_SILENT_S = 1


class Stripes(contextlib.ExitStack):
    """Those of one call, which must have `headers`. They end when this does."""

    usual: int

    def __init__(self, channel: Channel, deadline: float) -> None:
        super().__init__()
        self._channel, self._deadline = channel, deadline
        self.headers = [("helixkv-stripes", os.urandom(16).hex())] if time.monotonic() >= channel.stripes_from else []
        self._responses: dict[int, Iterator[Bytes]] = {}

    def _numbers(self, size: int) -> range:
        count = min(self._channel.stripes or self.usual, size // _PIECE_BYTES)
        return range(1, count + 1) if self.headers and size >= _LEAST_BYTES else range(0)

    def _open(self, number: int, requests: Iterator[bytes]) -> Iterator[Bytes]:
        headers = [*self.headers, ("helixkv-stripe", str(number))]
        stream = self._channel.stream("Stripe", requests, self._deadline, headers=headers, connection=number)
        self._responses[number] = self.enter_context(stream)
        return self._responses[number]


class GetStripes(Stripes):
    """The server uses those that have come, and sends all other bytes on the call."""

    usual = 8

    def guess(self, size: int) -> None:
        """Before the call, or its first megabytes would all crowd its own connection. That is wasted on a miss, so
        after a short get the next waits until it has shown its size."""
        if not self._channel.last_get_was_short:
            self._expect(size)

    def note_progress(self, moved: int, size: int) -> None:
        """The `size` that the server has announced is only an upper bound, even for a miss."""
        if moved >= _PIECE_BYTES:
            self._expect(size - moved)

    def note_end(self, moved: int) -> None:
        self._channel.last_get_was_short = moved < _LEAST_BYTES

    def _expect(self, size: int) -> None:
        if not self._responses:
            for number in self._numbers(size):
                self._open(number, iter(()))

    def piece(self, response: Message, rest: Iterator[Message]) -> Bytes:
        """The bytes that one of the call's responses stands for."""
        if response.stripe not in self._responses:
            raise DamagedError("the network damaged a GetResponse: it names a stripe that the call does not have")
        data = next(self._responses[response.stripe], None)
        if data is None:
            for _ in rest:  # the call has the cause
                pass
            raise Error("the server ended a stripe before its data")
        return verified(data, response.checksum)


class PutStripes(Stripes):
    """grpcio runs each stream's requests on a thread of its own. A stripe's asks the call's for each piece."""

    usual = 16

    def __init__(self, channel: Channel, deadline: float, data: Bytes) -> None:
        super().__init__(channel, deadline)
        self._data = data
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()  # a 0 says that the put has ended
        self._inboxes: dict[int, queue.SimpleQueue[Message]] = {}
        self._failed: list[int] = []

    def start(self) -> None:
        for number in self._numbers(self._data.size):
            inbox = self._inboxes.setdefault(number, queue.SimpleQueue())
            self.callback(inbox.put, None)
            inbox.put(self._open(number, self._stripe_requests(number)))
        self.callback(self._free.put, 0)

    def _stripe_requests(self, number: int) -> Iterator[bytes]:
        """Its inbox gets its responses, and then pieces until None."""
        inbox = self._inboxes[number]
        try:
            next(inbox.get() or iter(()))  # it has joined the put
        except (grpc.RpcError, Error, StopIteration):
            self._failed.append(number)
            return
        self._free.put(number)
        while (piece := inbox.get()) is not None:
            yield stripe_message(piece)
            self._free.put(number)

    def _take_free(self, seconds: float) -> int | None:
        try:
            return self._free.get(timeout=seconds)
        except queue.Empty:
            return None

    def requests(self, first: Message) -> Iterator[Message]:
        """All of the call's."""
        yield first
        number, pause_s = None, _FIRST_PAUSE_S
        while len(self._failed) < len(self._inboxes) and pause_s < _JOIN_S:
            if (number := self._take_free(pause_s)) is not None:
                break
            pause_s *= 2
            yield pb.PutRequest()  # the server looks for stripes at each message
        is_striped = bool(number)
        if pause_s >= _JOIN_S:
            self._channel.do_without_stripes()
        for start in range(0, self._data.size, _PIECE_BYTES):
            piece = self._data[start : start + _PIECE_BYTES]
            if start and is_striped:
                number = self._take_free(_SILENT_S)
            if number == 0:
                return
            if number is None:
                yield data_message(piece)
            else:
                self._inboxes[number].put(piece)
                yield pb.PutRequest(stripe=number, checksum=xxh3_64_intdigest(piece.data))
