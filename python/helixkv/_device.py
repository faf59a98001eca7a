"""KV tensors on an NVIDIA GPU that a server on this host reads and writes; see docs/reference/protocols.md."""

import ctypes
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._client import Client
from ._errors import UnavailableError
from ._shared import Registration, local_socket
from ._types import Chain, Part
from ._wire import Message, pb

_CUDA_IPC = b"\2"
_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_OFFER_AGAIN_S = 30
_REGISTER_S = 20  # the server may have to start CUDA first


@dataclass(frozen=True)
class Tensors:
    """One for each layer, all alike. A row is a run of bytes for each index of `axes`, which are (count, stride)."""

    addresses: Sequence[int]
    size: int
    axes: Sequence[tuple[int, int]]
    run: int


def describe(tensors: Tensors) -> Message:
    """On a thread where their CUDA context is current. OSError if the driver cannot share them.

    It asks the driver, since torch's own sharing is private and serves only another torch.
    """
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if error := getattr(driver, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {error}")

    axes = [{"count": count, "stride_bytes": stride} for count, stride in tensors.axes]
    described = pb.DeviceBuffer(tensor_bytes=tensors.size, axes=axes, run_bytes=tensors.run)
    for address in tensors.addresses:
        start, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.create_string_buffer(64)
        call("cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address))
        call("cuIpcGetMemHandle", handle, start)
        described.tensors.add(ipc_handle=handle.raw, offset=address - start.value)
    ordinal, device, bus_id = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    call("cuPointerGetAttribute", ctypes.byref(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(tensors.addresses[0]))
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDeviceGetPCIBusId", bus_id, len(bus_id), device)
    described.pci_bus_id = bus_id.value.decode()
    return described


class DeviceBuffer(Registration):
    """One thread transfers, and any may `reclaim`. The caller orders transfers against the GPU's other work.

    With layer groups the tensors are one group's layers. The part names that group alone, and there is an offset for
    each of its `Layout` blocks. A get then matches the part's end or nothing, so look the chain up first.
    """

    def __init__(self, client: Client, described: Message) -> None:
        super().__init__()
        self._client, self._channel, self._described = client, client._channel, described
        self._next_offer = 0.0
        self.refusal = ""  # of the last offer

    def offer(self) -> bool:
        """Whether a transfer can start. A restarted server is given the tensors again."""
        if not self.is_registered() and time.monotonic() >= self._next_offer:
            deadline = self._client._deadline(None)
            place = self._channel.retrying(lambda: local_socket(self._channel, deadline))
            try:
                deadline = max(deadline, time.monotonic() + _REGISTER_S)
                self.register(place, deadline, _CUDA_IPC, self._described.SerializeToString())
                self.refusal = ""
            except OSError as error:
                self.refusal, self._next_offer = str(error), time.monotonic() + _OFFER_AGAIN_S
        return self.is_registered() and self.reclaim(0)

    def _call(self, method: str, request: Message, block_offsets: Sequence[int]) -> Message:
        with self.lend(block_offsets=block_offsets) as region:
            if not region.handle:
                raise UnavailableError("the server has let go of the tensors")
            request.region.CopyFrom(region)
            with self._channel.stream(method, request, self._client._deadline(None)) as responses:
                return list(responses)[-1]

    def get(self, chain: Chain, part: Part, block_offsets: Sequence[int]) -> int:
        """The tokens that are in place on return. After a failure the blocks are the server's until `reclaim`."""
        named = self._client._chain(chain, None)
        chosen, skipped_tokens = self._client._part(named, part, None)
        end = self._call("GetLocal", pb.GetRequest(chain=named, part=chosen), block_offsets).end
        return skipped_tokens + int(end.matched_tokens)

    def put(self, chain: Chain, part: Part, block_offsets: Sequence[int], write_id: int = 0) -> int:
        """The chain's cached tokens now. The same holds after a failure."""
        described, named = self._described, self._client._chain(chain, None)
        row_bytes = described.run_bytes * math.prod(axis.count for axis in described.axes)
        request = pb.PutRequest(
            chain=named,
            total_bytes=len(block_offsets) * len(described.tensors) * row_bytes,
            part=self._client._part(named, part, None)[0],
            write_id=write_id,
        )
        return int(self._call("PutLocal", request, block_offsets).stored_tokens)
