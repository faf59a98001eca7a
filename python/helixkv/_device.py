"""An engine's paged KV tensors, which a server on this host reads and writes; see docs/reference/protocols.md."""

import ctypes
import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._client import Client
from ._errors import Error, InvalidError, UnavailableError
from ._shared import Buffer, Registration
from ._types import Chain, Part
from ._wire import Message, pb

_TENSORS = b"\2"
_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_OFFER_AGAIN_S = 30
_REGISTER_S = 20  # the server may have to start CUDA first
# A killed server's socket may close before the driver has stopped its GPU work, of which it queues some milliseconds.
_LINGER_S = 0.25
_LONGEST_CALL_S = 3600  # the server's own limit


@dataclass(frozen=True)
class Tensors:
    """One for each layer, all alike. A row is a run of bytes for each index of `axes`, which are (count, stride).

    Transfers name a block by its offset in every tensor.
    """

    addresses: Sequence[int]
    size: int
    axes: Sequence[tuple[int, int]]
    run: int


@dataclass(frozen=True)
class Plane(Tensors):
    """One piece of every head, such as its keys or its fp8 scales. The axes and the run describe one head's."""

    _: KW_ONLY
    head_stride: int
    page_stride: int
    block_stride: int = 0


@dataclass(frozen=True)
class Paged:
    """A row is, for each head, each plane in turn.

    Transfers name a block by its number n, and it starts at
    n // page_blocks * page_stride + n % page_blocks * block_stride.
    """

    planes: Sequence[Plane]
    heads: int
    page_blocks: int = 1


class _Driver:
    """Torch's own sharing is private, and serves only another torch."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def _call(self, name: str, *arguments: Any) -> None:
        if error := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {error}")

    def export(self, address: int) -> dict[str, Any]:
        start, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.create_string_buffer(64)
        self._call("cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address))
        self._call("cuIpcGetMemHandle", handle, start)
        return {"ipc_handle": handle.raw, "offset": address - start.value}

    def bus_id(self, address: int) -> str:
        ordinal, device, bus_id = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
        self._call("cuPointerGetAttribute", ctypes.byref(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address))
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        self._call("cuDeviceGetPCIBusId", bus_id, len(bus_id), device)
        return bus_id.value.decode()


def _fields(tensors: Tensors, export: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    fields = {
        "tensors": [export(address) for address in tensors.addresses],
        "tensor_bytes": tensors.size,
        "axes": [{"count": count, "stride_bytes": stride} for count, stride in tensors.axes],
        "run_bytes": tensors.run,
    }
    if isinstance(tensors, Plane):
        fields |= {f"{name}_bytes": getattr(tensors, name) for name in ("head_stride", "page_stride", "block_stride")}
    return fields


def _message(tensors: Tensors | Paged, export: Callable[[int], dict[str, Any]]) -> Message:
    if isinstance(tensors, Tensors):
        return pb.DeviceBuffer(**_fields(tensors, export))
    planes = [_fields(plane, export) for plane in tensors.planes]
    return pb.DeviceBuffer(planes=planes, heads=tensors.heads, page_blocks=tensors.page_blocks)


def describe(tensors: Tensors | Paged, memory: Buffer | None = None) -> Message:
    """They lie in `memory`, or else on a GPU whose CUDA context is current. OSError if the driver cannot share them."""
    if memory is not None:

        def place(address: int) -> dict[str, Any]:
            if not 0 <= address - memory.address < len(memory):
                raise InvalidError("a tensor lies outside the shared buffer")
            return {"offset": address - memory.address}

        return _message(tensors, place)
    driver = _Driver()
    described = _message(tensors, driver.export)
    described.pci_bus_id = driver.bus_id((tensors if isinstance(tensors, Tensors) else tensors.planes[0]).addresses[0])
    return described


class Load:
    """A get that completes layer by layer. It needs no thread, and belongs to one at a time.

    After a failure, or a `close` before its end, the blocks are the server's until `DeviceBuffer.reclaim`.
    """

    def __init__(self, responses: Generator[Message, None, None], layers: range, skipped_tokens: int) -> None:
        self._responses, self._layers, self._skipped_tokens = responses, layers, skipped_tokens
        self._blocks = 0
        self._failure: Error | None = None
        self.layers = 0  # the first so many are known to be in place
        self.tokens = 0  # at the end, as `DeviceBuffer.get` gives them

    def wait(self, layers: int) -> int:
        """How many leading blocks have their first `layers` in place. The other blocks may hold anything.

        A later wait gives fewer if one of their later layers is damaged.
        """
        if self._failure:
            raise self._failure
        try:
            while self.layers < min(layers, len(self._layers)):
                self._note(next(self._responses, None))
        except Error as error:
            self._failure = error
            raise
        return self._blocks

    def _note(self, response: Message) -> None:
        if response is None:
            raise Error("the load was closed before its end")
        if response.HasField("layer_end"):
            self.layers = response.layer_end.layer - self._layers.start + 1
            self._blocks = response.layer_end.placed_blocks
        elif response.HasField("end"):
            next(self._responses, None)
            self.layers, self._blocks = len(self._layers), response.end.placed_blocks
            self.tokens = self._skipped_tokens + response.end.matched_tokens

    def finish(self) -> int:
        """How many leading blocks are whole."""
        return self.wait(len(self._layers))

    def close(self) -> None:
        """Cancels it, unless it has ended."""
        self._responses.close()

    def __enter__(self) -> "Load":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DeviceBuffer(Registration):
    """Any threads may transfer at once. The caller orders transfers against the GPU's other work.

    One call moves a whole context, so the client's timeout bounds the server's silence and not the call.

    With layer groups the tensors are one group's layers. The part names that group alone, and there is a block for
    each of its `Layout` blocks. A get then matches the part's end or nothing, so look the chain up first.
    """

    def __init__(self, client: Client, described: Message, memory: Buffer | None = None) -> None:
        super().__init__(_LINGER_S if memory is None else 0)
        self._client, self._channel, self._described = client, client._channel, described
        self._memory = memory
        planes = described.planes or [described]
        head_bytes = sum(plane.run_bytes * math.prod(axis.count for axis in plane.axes) for plane in planes)
        self._layers, self._row_bytes = len(planes[0].tensors), head_bytes * (described.heads or 1)
        self._next_offer = 0.0
        self.refusal = ""  # of the last offer

    def offer(self) -> bool:
        """Whether a transfer can start. A restarted server is given the tensors again."""
        if not self.is_registered() and time.monotonic() >= self._next_offer:
            deadline = self._client._deadline(None)
            place = self._channel.retrying(lambda: self._channel.local_socket(deadline))
            try:
                deadline = max(deadline, time.monotonic() + _REGISTER_S)
                fd = None if self._memory is None else self._memory.fd
                self.register(place, deadline, _TENSORS, self._described.SerializeToString(), fd)
                self.refusal = ""
            except OSError as error:
                self.refusal, self._next_offer = str(error), time.monotonic() + _OFFER_AGAIN_S
        return self.is_registered() and self.reclaim(0)

    def _call(self, method: str, request: Message, blocks: Sequence[int]) -> Generator[Message, None, None]:
        """None once the call has started, and then its responses."""
        now = time.monotonic()
        silence = self._client._deadline(None) - now
        with self.lend(**{"block_numbers" if self._described.planes else "block_offsets": blocks}) as region:
            if not region.handle:
                raise UnavailableError("the server has let go of the tensors")
            request.region.CopyFrom(region)
            with self._channel.stream(method, request, now + _LONGEST_CALL_S, silence) as responses:
                yield None
                yield from responses

    def _get(self, chain: Chain, part: Part, blocks: Sequence[int], by_layer: bool) -> Load:
        named = self._client._chain(chain, None)
        chosen, skipped_tokens = self._client._part(named, part, None)
        responses = self._call("GetLocal", pb.GetRequest(chain=named, part=chosen, by_layer=by_layer), blocks)
        next(responses)
        first_layer = (chosen.groups or [chosen])[0].first_layer
        return Load(responses, range(first_layer, first_layer + self._layers), skipped_tokens)

    def load(self, chain: Chain, part: Part, blocks: Sequence[int]) -> Load:
        """Starts a get by layer, and does not wait."""
        return self._get(chain, part, blocks, by_layer=True)

    def get(self, chain: Chain, part: Part, blocks: Sequence[int]) -> int:
        """The tokens that are in place on return. After a failure the blocks are the server's until `reclaim`."""
        with self._get(chain, part, blocks, by_layer=False) as load:
            load.finish()
        return load.tokens

    def put(self, chain: Chain, part: Part, blocks: Sequence[int], write_id: int = 0) -> int:
        """The chain's cached tokens now. The same holds after a failure."""
        named = self._client._chain(chain, None)
        request = pb.PutRequest(
            chain=named,
            total_bytes=len(blocks) * self._layers * self._row_bytes,
            part=self._client._part(named, part, None)[0],
            write_id=write_id,
        )
        return int(list(self._call("PutLocal", request, blocks))[-1].stored_tokens)
