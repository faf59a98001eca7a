"""Moves a get's or a put's bytes by the fastest path: directly, through a ring of shared memory, or in messages."""

import functools
from dataclasses import dataclass

import numpy as np

from ._channel import Channel
from ._errors import DeadlineError, Error, InvalidError
from ._layout import Fetched, Layout
from ._ring import Ring, Rings
from ._shared import Buffer, SharedMemory, address_of
from ._stripes import GetStripes, PutStripes
from ._types import Bytes, Part, Stored
from ._wire import Message, read_spec

_SMALL_BLOCK_BYTES, _SMALL_TOKEN_BYTES = 64 << 10, 4 << 10
_LOST_TRIES = 8  # docs/guides/clients.md states this


@dataclass
class Get:
    channel: Channel
    shared: SharedMemory
    rings: Rings
    request: Message
    part: Part
    out: Bytes | None
    deadline: float
    skipped_tokens: int  # between the start of `part` and that of the request's
    _target: Bytes | None = None  # `out`, or else memory of this call's size
    _size = 0  # if all that the server announced comes
    _server_moved = 0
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
        with self.rings.lend(self.deadline) as ring:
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
            self._end, self._server_moved = response.end, response.moved_bytes

    def _directly(self, buffer: Buffer) -> None:
        assert self.out is not None
        with buffer.lend(offset=address_of(self.out) - buffer.address, size=self.out.size) as region:
            self.request.region.CopyFrom(region)
            with self.channel.stream("GetLocal", self.request, self.deadline) as responses:
                for response in responses:
                    self._note(response)

    def _through(self, ring: Ring) -> None:
        self.request.region.CopyFrom(ring.begin(functools.partial(self.channel.is_over, self.deadline)))
        with self.channel.stream("GetLocal", self.request, self.deadline) as responses:
            if self._target is None or not ring.is_under_way():
                self._note(next(responses))
            assert self._target is not None
            moved = ring.copy_out(self._target)
            for response in responses:
                self._note(response)
        if moved != self._server_moved:  # the server ended it just after this end had given up
            raise DeadlineError(f"{self.channel.address}: the get's time ran out")

    def _guess_size(self) -> int:
        return (
            len(self.request.chain.keys) * _SMALL_BLOCK_BYTES + len(self.request.chain.token_ids) * _SMALL_TOKEN_BYTES
        )

    def _in_messages(self) -> None:
        moved, stripes = 0, GetStripes(self.channel, self.deadline)
        with stripes:
            stripes.guess(self._guess_size() if self.out is None else self.out.size)
            responses = stripes.enter_context(
                self.channel.stream("Get", self.request, self.deadline, headers=stripes.headers)
            )
            for response in responses:
                if isinstance(response, np.ndarray):
                    data = response
                elif response.stripe:
                    data = stripes.piece(response, responses)
                else:
                    self._note(response)
                    continue
                assert self._target is not None
                self._target[moved : moved + data.size] = data
                moved += data.size
                stripes.note_progress(moved, self._size)
        stripes.note_end(moved)


@dataclass
class Put:
    channel: Channel
    shared: SharedMemory
    rings: Rings
    request: Message
    data: Bytes
    deadline: float

    def run(self) -> Stored:
        self.request.ClearField("region")
        buffer = self.shared.owner_of(self.data) if self.data.size else None
        if buffer is not None and self.shared.offer(buffer, self.deadline):
            result, local = self._directly(buffer), True
        else:
            with self.rings.lend(self.deadline) as ring:
                result, local = self._in_messages() if ring is None else self._through(ring), ring is not None
        return Stored(tokens=result.stored_tokens, new_tokens=result.new_tokens, local=local)

    def _directly(self, buffer: Buffer) -> Message:
        with buffer.lend(offset=address_of(self.data) - buffer.address, size=self.data.size) as region:
            self.request.region.CopyFrom(region)
            with self.channel.stream("PutLocal", self.request, self.deadline) as responses:
                return list(responses)[-1]

    def _through(self, ring: Ring) -> Message:
        self.request.region.CopyFrom(ring.begin(functools.partial(self.channel.is_over, self.deadline)))
        with self.channel.stream("PutLocal", self.request, self.deadline) as responses:
            ring.copy_in(self.data)
            if not ring.is_under_way():
                next(responses)
            ring.copy_rest_in(self.data)
            return list(responses)[-1]

    def _in_messages(self) -> Message:
        with PutStripes(self.channel, self.deadline, self.data) as stripes:
            stripes.start()
            requests = stripes.requests(self.request)
            with self.channel.stream("Put", requests, self.deadline, headers=stripes.headers) as responses:
                return list(responses)[-1]
