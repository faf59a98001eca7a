"""Moves a get's or a put's bytes by the fastest path: directly, through a ring of shared memory, or in messages."""

import contextlib
import queue
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from ._channel import Channel
from ._errors import DamagedError, Error, InvalidError
from ._layout import Fetched, Layout
from ._shared import Buffer, SharedMemory, address_of
from ._types import Bytes, Part, Stored
from ._wire import Message, pb, read_spec

_MESSAGE_BYTES = 1 << 20
_RING_PIECES = 4
_LOST_TRIES = 8  # docs/guides/clients.md states this


@contextlib.contextmanager
def _dialogue(channel: Channel, method: str, first: Message, deadline: float) -> Iterator[tuple[Message, Message]]:
    """The responses, and a queue of further requests that None ends."""
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    requests.put(first)
    try:
        with channel.stream(method, iter(requests.get, None), deadline) as responses:
            yield responses, requests
    finally:
        requests.put(None)


def _stretches(ring: Buffer, first: int, end: int) -> Iterator[tuple[slice, Bytes]]:
    """Those bytes of a transfer, and where they lie in the ring."""
    memory = np.frombuffer(ring, np.uint8)
    while first < end:
        place = first % len(ring)
        size = min(end - first, len(ring) - place)
        yield slice(first, first + size), memory[place : place + size]
        first += size


@dataclass
class Get:
    channel: Channel
    shared: SharedMemory
    request: Message
    part: Part
    out: Bytes | None
    deadline: float
    skipped_tokens: int  # between the start of `part` and that of the request's
    _target: Bytes | None = None  # `out`, or else memory of this call's size
    _size = 0  # if all that the server announced comes
    _start: Message = None
    _end: Message = None

    def run(self) -> Fetched:
        """With layer groups, a get that loses a block starts again, and finds an earlier resume point."""
        for _ in range(_LOST_TRIES):
            local = self._call()
            if self._end is None or not self._end.lost:
                break
        if self._end is None or self._target is None:
            raise Error("the server ended a get without its result")
        start, tokens = self._start, self._end.matched_tokens
        size = self._size if start.groups else tokens // start.spec.block_tokens * start.layers * start.row_bytes
        data = self._target[: size if tokens else 0]
        return Fetched(
            tokens=self.skipped_tokens + tokens, data=data, spec=read_spec(start.spec), local=local, part=self.part
        )

    def _call(self) -> bool:
        """Whether the bytes went through shared memory."""
        self.request.ClearField("region")
        self._target, self._end = self.out, None
        buffer = self.shared.owner_of(self.out) if self.out is not None and self.out.size else None
        if buffer is not None and self.shared.offer(buffer, self.deadline):
            self._directly(buffer)
            return True
        with self.shared.ring(self.deadline) as ring:
            if ring is None:
                self._in_messages()
            else:
                self._through(ring)
        return ring is not None

    def _note(self, response: Message) -> None:
        if response.HasField("start"):
            self._start = start = response.start
            if self.request.part.groups and not start.groups:
                own = Layout(read_spec(start.spec), 0, self.part).groups[0]
                if start.layers * start.row_bytes != own.block_bytes:
                    raise InvalidError("this server is too old for layer groups, and ignored the part's; upgrade it")
            self._size = sum(each.blocks * each.layers * each.row_bytes for each in start.groups or [start])
            if self._target is None:
                self._target = np.empty(self._size, np.uint8)
            if self._target.size < self._size:
                raise InvalidError(f"these blocks need {self._size} bytes, but out has {self._target.size}")
        if response.HasField("end"):
            self._end = response.end

    def _directly(self, buffer: Buffer) -> None:
        assert self.out is not None
        with buffer.lend(offset=address_of(self.out) - buffer.address, size=self.out.size) as region:
            self.request.region.CopyFrom(region)
            with self.channel.stream("GetLocal", self.request, self.deadline) as responses:
                for response in responses:
                    self._note(response)

    def _through(self, ring: Buffer) -> None:
        moved = 0
        with ring.lend(size=len(ring), ring=True) as region:
            self.request.region.CopyFrom(region)
            with _dialogue(self.channel, "GetLocal", self.request, self.deadline) as (responses, requests):
                for response in responses:
                    self._note(response)
                    assert self._target is not None
                    for stretch, memory in _stretches(ring, moved, response.moved_bytes):
                        self._target[stretch] = memory
                    if self._end is not None:
                        requests.put(None)
                    elif response.moved_bytes > moved:
                        requests.put(pb.GetRequest(moved_bytes=response.moved_bytes))
                    moved = response.moved_bytes

    def _in_messages(self) -> None:
        moved = 0
        with self.channel.stream("Get", self.request, self.deadline) as responses:
            for response in responses:
                self._note(response)
                assert self._target is not None
                data = np.frombuffer(response.data, np.uint8)
                if (data.size or response.checksum) and xxh3_64_intdigest(data.data) != response.checksum:
                    raise DamagedError("the network damaged the blocks: they do not match their checksum")
                self._target[moved : moved + data.size] = data
                moved += data.size


@dataclass
class Put:
    channel: Channel
    shared: SharedMemory
    request: Message
    data: Bytes
    deadline: float

    def run(self) -> Stored:
        self.request.ClearField("region")
        buffer = self.shared.owner_of(self.data) if self.data.size else None
        if buffer is not None and self.shared.offer(buffer, self.deadline):
            result, local = self._directly(buffer), True
        else:
            with self.shared.ring(self.deadline) as ring:
                result, local = self._in_messages() if ring is None else self._through(ring), ring is not None
        return Stored(tokens=result.stored_tokens, new_tokens=result.new_tokens, local=local)

    def _directly(self, buffer: Buffer) -> Message:
        with buffer.lend(offset=address_of(self.data) - buffer.address, size=self.data.size) as region:
            self.request.region.CopyFrom(region)
            with self.channel.stream("PutLocal", self.request, self.deadline) as responses:
                return list(responses)[-1]

    def _through(self, ring: Buffer) -> Message:
        moved, total = 0, self.data.size
        with ring.lend(size=len(ring), ring=True) as region:
            self.request.region.CopyFrom(region)
            with _dialogue(self.channel, "PutLocal", self.request, self.deadline) as (responses, requests):
                for response in responses:
                    while moved < (room_end := min(total, response.moved_bytes + len(ring))):
                        end = min(room_end, moved + len(ring) // _RING_PIECES)
                        for stretch, memory in _stretches(ring, moved, end):
                            memory[:] = self.data[stretch]
                        moved = end
                        requests.put(pb.PutRequest(moved_bytes=moved))
                    if moved == total:
                        requests.put(None)
                return response

    def _in_messages(self) -> Message:
        def requests() -> Iterator[Message]:
            yield self.request
            for first in range(0, self.data.size, _MESSAGE_BYTES):
                data = self.data[first : first + _MESSAGE_BYTES].tobytes()
                yield pb.PutRequest(data=data, checksum=xxh3_64_intdigest(data))

        with self.channel.stream("Put", requests(), self.deadline) as responses:
            return list(responses)[-1]
