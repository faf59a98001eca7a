"""Saves and loads over CUDA IPC between a server and torch tensors that are paged as vLLM's are."""

import contextlib
import ctypes
import mmap
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from helixkv import Chain, Client, Part, Spec
from helixkv._device import DeviceBuffer, Tensors, describe

from .ceilings import device_of, finish, pinned_copies, release_memory
from .report import Ceiling, Check, Figure
from .worker import Session

TARGET = 0.9
_BLOCK_TOKENS, _HEAD_DIM = 16, 128
# The order in memory of page, head, K or V, token and dimension.
_LAYOUTS = {"NHD": "pthkd", "HND": "phtkd", "K and V apart": "kpthd"}
_ROUNDS, _TIMEOUT_S = 3, 120
_adopted: list[object] = []  # the emulator never forgets memory


class Geometry:
    """That of Llama 3.1 8B, whose block is 2 MiB."""

    def __init__(self, session: Session, tokens: int) -> None:
        self.layers, self.heads = session.size((32, 8), (3, 2))
        self.tokens, self.blocks = tokens, tokens // _BLOCK_TOKENS
        self.bytes = tokens * self.layers * self.heads * 2 * _HEAD_DIM * 2
        self.spec = Spec(layers=self.layers, kv_heads=self.heads, head_dim=_HEAD_DIM, dtype="fp16")
        self._ids = torch.randint(1 << 17, (tokens,)).numpy()

    def chain(self, salt: str = "") -> Chain:
        return Chain("kit", self._ids, salt=salt)

    def contents(self, layer: int, device: Any) -> Any:
        """Always the same for a layer, as [block][head][K, V][token][dim]."""
        generator = torch.Generator(device).manual_seed(layer)
        shape = (self.blocks, self.heads, 2, _BLOCK_TOKENS, _HEAD_DIM)
        return torch.randint(-(1 << 15), 1 << 15, shape, generator=generator, dtype=torch.int16, device=device)


class Cache:
    """An engine's KV: a tensor for each layer. The context has most of the pages, in random order."""

    def __init__(self, session: Session, geometry: Geometry, layout: str) -> None:
        self.geometry, self.device = geometry, device_of(session)
        pages, order = geometry.blocks + 5, _LAYOUTS[layout]
        sizes = {"p": pages, "h": geometry.heads, "k": 2, "t": _BLOCK_TOKENS, "d": _HEAD_DIM}
        shape = [sizes[axis] for axis in order]
        self.layers = [self._zeros(session, shape).permute(*map(order.index, "phktd")) for _ in range(geometry.layers)]
        self._strides = [2 * stride for stride in self.layers[0].stride()]
        self.move()

    def _zeros(self, session: Session, shape: list[int]) -> Any:
        tensor = torch.zeros(shape, dtype=torch.int16, device=self.device)
        if session.host.emulated:
            _adopted.append(memory := mmap.mmap(-1, tensor.nbytes))
            tensor = torch.frombuffer(memory, dtype=torch.int16).view(shape)
            emulator = ctypes.CDLL(str(session.host.kit / "emulator/libcuda.so.1"))
            emulator.hx_emulated_adopt(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), 0)
        return tensor

    def move(self) -> None:
        """Empties it, and gives the context other pages."""
        self._pages = random.sample(range(len(self.layers[0])), self.geometry.blocks)
        self.offsets = [page * self._strides[0] for page in self._pages]
        for layer in self.layers:
            layer.zero_()
        finish(self.device)

    def fill(self) -> None:
        for number, layer in enumerate(self.layers):
            layer[self._pages] = self.geometry.contents(number, self.device)
        finish(self.device)

    def wrong_values(self) -> int:
        """In the context's pages, and in the others, which must still be empty."""
        wrong = 0
        for number, layer in enumerate(self.layers):
            wanted = torch.zeros_like(layer)
            wanted[self._pages] = self.geometry.contents(number, self.device)
            wrong += int((layer != wanted).sum())
        return wrong

    @contextlib.contextmanager
    def shared_with(self, client: Client) -> Iterator[DeviceBuffer]:
        axes = list(zip(self.layers[0].shape[1:4], self._strides[1:4], strict=True))
        tensors = Tensors([layer.data_ptr() for layer in self.layers], self.layers[0].nbytes, axes, 2 * _HEAD_DIM)
        buffer = DeviceBuffer(client, describe(tensors))
        if not buffer.offer():
            raise RuntimeError(f"the server refuses the tensors: {buffer.refusal}")
        yield buffer
        buffer.unregister()


@contextlib.contextmanager
def _store(session: Session, geometry: Geometry, on_disk: bool = False) -> Iterator[Client]:
    budget = geometry.bytes * 5 // 4 + (64 << 20)
    disk = (f"--disk={budget}", f"--data-dir={session.host.on_disk / 'kv'}") if on_disk else ("--disk=0",)
    with session.server(f"--dram={budget}", *disk) as ready, Client(ready["listen"], timeout=_TIMEOUT_S) as client:
        client.create_namespace("kit", geometry.spec)
        yield client
    release_memory()


def _rate(geometry: Geometry, transfer: Callable[[Chain, Part, list[int]], int], offsets: list[int]) -> float:
    start = time.perf_counter()
    tokens = transfer(geometry.chain(), Part(), offsets)
    seconds = time.perf_counter() - start
    if tokens != geometry.tokens:
        raise RuntimeError(f"a transfer moved {tokens} of {geometry.tokens} tokens")
    return geometry.bytes / seconds / 1e9


def _save(client: Client, cache: Cache, buffer: DeviceBuffer) -> float:
    client.delete(cache.geometry.chain())
    return _rate(cache.geometry, buffer.put, cache.offsets)


def _check_saved(session: Session, client: Client, geometry: Geometry) -> None:
    """Reads some blocks by the host's path, so that a save and a load cannot be wrong in the same way."""
    blocks = [0, geometry.blocks // 2, geometry.blocks - 1]
    wanted = torch.stack([geometry.contents(n, device_of(session))[blocks] for n in range(geometry.layers)], 1)
    stored = b"".join(client.get(geometry.chain(), part=Part(first_block=n, blocks=1)).data.tobytes() for n in blocks)
    session.add(Check("saved blocks, read on the host", stored == wanted.cpu().numpy().tobytes()))


def _loads(session: Session, name: str, cache: Cache, loads: Iterator[float]) -> float:
    """Each round goes to other pages, and every value is checked. Gives the median rate."""
    rates, wrong = [], 0
    cache.move()
    for rate in loads:
        rates.append(rate)
        wrong += cache.wrong_values()
        cache.move()
    session.add(Check(f"{name}: every value", not wrong, f"{wrong} are wrong" if wrong else ""))
    return statistics.median(rates)


def _save_and_load(session: Session, geometry: Geometry, layout: str, target: float | None) -> None:
    to_gpu, from_gpu = pinned_copies(session)
    cache, what = Cache(session, geometry, layout), f"{geometry.tokens} tokens, {layout}"
    cache.fill()
    with _store(session, geometry) as client, cache.shared_with(client) as buffer:
        rates = [_save(client, cache, buffer) for _ in range(1 + _ROUNDS)]
        session.add(Figure(f"first save of {what}", rates[0], "GB/s", from_gpu))
        session.add(Figure(f"save of {what}", statistics.median(rates[1:]), "GB/s", from_gpu, target))
        _check_saved(session, client, geometry)
        name = f"load from DRAM of {what}"
        rate = _loads(session, name, cache, (_rate(geometry, buffer.get, cache.offsets) for _ in range(_ROUNDS)))
        session.add(Figure(name, rate, "GB/s", to_gpu, target))


def dram(session: Session) -> None:
    _save_and_load(session, Geometry(session, session.size(131072, 160)), "NHD", TARGET)


def layouts(session: Session) -> None:
    """The short context shows what a call costs."""
    for layout in ("HND", "K and V apart"):
        _save_and_load(session, Geometry(session, session.size(32768, 80)), layout, TARGET)
    _save_and_load(session, Geometry(session, session.size(1024, 16)), "NHD", None)


def _drive(session: Session) -> Ceiling:
    """Direct reads of a new file, by several threads."""
    chunk, chunks, threads = session.size(8 << 20, 1 << 16), session.size(256, 16), 16
    path, data = session.host.on_disk / "drive", os.urandom(chunk)
    with path.open("wb") as writer:
        writer.writelines([data] * chunks)
        writer.flush()
        os.fsync(writer.fileno())
    try:
        file, name = os.open(path, os.O_RDONLY | os.O_DIRECT), "the drive's direct reads"
    except OSError:
        file, name = os.open(path, os.O_RDONLY), "the page cache, as the drive has no direct reads"

    def read(first: int) -> int:
        memory = mmap.mmap(-1, chunk)
        return sum(os.preadv(file, [memory], number * chunk) for number in range(first, chunks, threads))

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        rate = sum(pool.map(read, range(threads))) / (time.perf_counter() - start) / 1e9
    os.close(file)
    path.unlink()
    return Ceiling(name, rate)


def disk(session: Session) -> None:
    """Each load is a restarted server's first, and goes into another layout than the save came from."""
    geometry = Geometry(session, session.size(32768, 160))
    source, cache = Cache(session, geometry, "HND"), Cache(session, geometry, "NHD")
    source.fill()
    with _store(session, geometry, on_disk=True) as client, source.shared_with(client) as buffer:
        _save(client, source, buffer)

    def loads() -> Iterator[float]:
        for _ in range(session.size(_ROUNDS, 1)):
            with _store(session, geometry, on_disk=True) as client, cache.shared_with(client) as buffer:
                if (tokens := client.lookup(geometry.chain()).disk_tokens) != geometry.tokens:
                    raise RuntimeError(f"after a restart, {tokens} of {geometry.tokens} tokens are on disk")
                yield _rate(geometry, buffer.get, cache.offsets)

    name = f"load from disk of {geometry.tokens} tokens, NHD"
    rate = _loads(session, name, cache, loads())
    session.add(Figure(name, rate, "GB/s", pinned_copies(session)[0], TARGET))
    session.add(Figure(name, rate, "GB/s", _drive(session)))
