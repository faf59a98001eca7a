"""An engine's KV cache as torch tensors, paged as vLLM's is, and a context with known contents to keep in it."""

import contextlib
import ctypes
import mmap
import random
from collections.abc import Iterator
from typing import Any

import torch
from helixkv import Chain, Client, Part, Spec
from helixkv._device import DeviceBuffer, Tensors, describe

from .ceilings import device_of, finish
from .worker import Session

_BLOCK_TOKENS, _HEAD_DIM, _VALUE_BYTES, _SPARE_PAGES = 16, 128, 2, 5
# The order in memory of page, head, K or V, token and dimension.
_LAYOUTS = {"NHD": "pthkd", "HND": "phtkd", "K and V apart": "kpthd"}
_adopted: list[object] = []  # the emulator never forgets memory


class Context:
    """It has the geometry of Llama 3.1 8B, whose block is 2 MiB."""

    def __init__(self, session: Session, tokens: int) -> None:
        self.layers, self.heads = session.size((32, 8), (3, 4))
        self.tokens, self.blocks = tokens, tokens // _BLOCK_TOKENS
        self.bytes = tokens * self.layers * self.heads * 2 * _HEAD_DIM * _VALUE_BYTES
        self.spec = Spec(layers=self.layers, kv_heads=self.heads, head_dim=_HEAD_DIM, dtype="fp16")
        self._ids, self._device = torch.randint(1 << 17, (tokens,)).numpy(), device_of(session)
        self.chain = self.first_blocks(self.blocks)

    def first_blocks(self, count: int) -> Chain:
        return Chain("kit", self._ids[: count * _BLOCK_TOKENS])

    def contents(self, layer: int) -> Any:
        """Always the same for a layer, as [block][head][K, V][token][dim]."""
        like = {"generator": torch.Generator(self._device).manual_seed(layer), "device": self._device}
        shape = (self.blocks, self.heads, 2, _BLOCK_TOKENS, _HEAD_DIM)
        return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, **like)


def _zeros(session: Session, shape: list[int], gpu: int) -> Any:
    tensor = torch.zeros(shape, dtype=torch.int16, device=device_of(session, gpu))
    if session.host.emulated:
        _adopted.append(memory := mmap.mmap(-1, tensor.nbytes))
        tensor = torch.frombuffer(memory, dtype=torch.int16).view(shape)
        emulator = ctypes.CDLL(str(session.host.kit / "emulator/libcuda.so.1"))
        emulator.hx_emulated_adopt(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), gpu)
    return tensor


class Cache:
    """One rank's heads, in a tensor for each layer. The context has most of the pages, in random order."""

    buffer: DeviceBuffer  # while it is shared

    def __init__(
        self, session: Session, context: Context, layout: str, rank: int = 0, ranks: int = 1, gpu: int = 0
    ) -> None:
        self.context, order, heads = context, _LAYOUTS[layout], context.heads // ranks
        self.part, self._heads = Part(first_head=rank * heads, heads=heads), slice(rank * heads, (rank + 1) * heads)
        sizes = {"p": context.blocks + _SPARE_PAGES, "h": heads, "k": 2, "t": _BLOCK_TOKENS, "d": _HEAD_DIM}
        shape, axes = [sizes[axis] for axis in order], [order.index(axis) for axis in "phktd"]
        self._layers = [_zeros(session, shape, gpu).permute(axes) for _ in range(context.layers)]
        self._device = self._layers[0].device
        self._strides = [_VALUE_BYTES * stride for stride in self._layers[0].stride()]
        self.move()

    def move(self) -> None:
        """Empties it, and gives the context other pages."""
        self._pages = random.sample(range(len(self._layers[0])), self.context.blocks)
        self.offsets = [page * self._strides[0] for page in self._pages]
        for layer in self._layers:
            layer.zero_()
        finish(self._device)

    def _write(self, tensor: Any, layer: int) -> Any:
        tensor[self._pages] = self.context.contents(layer)[:, self._heads].to(self._device)
        return tensor

    def fill(self) -> None:
        for number, layer in enumerate(self._layers):
            self._write(layer, number)
        finish(self._device)

    def wrong_values(self) -> int:
        """In the context's pages, and in the others, which must still be empty."""
        return sum(int((each != self._write(torch.zeros_like(each), n)).sum()) for n, each in enumerate(self._layers))

    @contextlib.contextmanager
    def shared_with(self, client: Client) -> Iterator[None]:
        first = self._layers[0]
        axes = list(zip(first.shape[1:4], self._strides[1:4], strict=True))
        tensors = Tensors([layer.data_ptr() for layer in self._layers], first.nbytes, axes, _VALUE_BYTES * _HEAD_DIM)
        torch.get_device_module(self._device).set_device(self._device)
        self.buffer = DeviceBuffer(client, describe(tensors))
        if not self.buffer.offer():
            raise RuntimeError(f"the server refuses the tensors: {self.buffer.refusal}")
        yield
        self.buffer.unregister()
