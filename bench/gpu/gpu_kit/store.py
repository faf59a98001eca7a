"""Saves and loads over CUDA IPC, between a server and an engine's pages."""

import contextlib
import mmap
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from helixkv import Client, Part

from .ceilings import device_of, pinned_copies, release_memory
from .paged import Cache, Context
from .report import Ceiling, Check, Figure
from .worker import Session

TARGET = 0.9
_TIMEOUT_S, _PIN_STALL_S = 120, 3
_COUNTERS = ("rpc_bounced_bytes", "rpc_device_copies", "rpc_direct_read_bytes")


def _await_pinning(client: Client, dram_bytes: int) -> None:
    """A server pins its DRAM in the background once it has a GPU's tensors, while a real engine warms up."""
    pinned, changed = 0, time.monotonic()
    while pinned < dram_bytes and time.monotonic() < changed + _PIN_STALL_S:
        time.sleep(0.02)
        if (now := client.stats()["rpc_pinned_bytes"]) > pinned:
            pinned, changed = now, time.monotonic()


@contextlib.contextmanager
def _store(session: Session, caches: list[Cache], on_disk: bool = False) -> Iterator[Client]:
    release_memory()
    start, budget = time.perf_counter(), caches[0].context.bytes * 5 // 4 // 2**20 * 2**20 + (64 << 20)
    disk = (f"--disk={budget}", f"--data-dir={session.host.on_disk / 'kv'}") if on_disk else ("--disk=0",)
    with contextlib.ExitStack() as stack:
        ready = stack.enter_context(session.server(f"--dram={budget}", *disk))
        client = stack.enter_context(Client(ready["listen"], timeout=_TIMEOUT_S))
        client.create_namespace("kit", caches[0].context.spec)
        for cache in caches:
            stack.enter_context(cache.shared_with(client))
        _await_pinning(client, ready["dram_bytes"])
        seconds, before = time.perf_counter() - start, client.stats()
        yield client
        bounced, copies, direct = (client.stats()[name] - before[name] for name in _COUNTERS)
        pinned = f"{before['rpc_pinned_bytes'] >> 20} MiB were pinned {seconds:.1f} s after the start"
        detail = f"{pinned}; {copies} copies; {bounced} bytes bounced; {direct} came by GPUDirect Storage"
        session.add(Check("no bytes pass through a host buffer", not bounced, detail))


def _rate(caches: list[Cache], transfer: Callable[[Cache], object]) -> float:
    """Of all the ranks at once."""
    with ThreadPoolExecutor(len(caches)) as pool:
        start = time.perf_counter()
        list(pool.map(transfer, caches))
        return caches[0].context.bytes / (time.perf_counter() - start) / 1e9


def _get(cache: Cache) -> None:
    if (tokens := cache.buffer.get(cache.context.chain, cache.part, cache.offsets)) != cache.context.tokens:
        raise RuntimeError(f"a load gave {tokens} of {cache.context.tokens} tokens")


def _get_by_layer(cache: Cache) -> None:
    with cache.buffer.load(cache.context.chain, cache.part, cache.offsets) as load:
        blocks = min(load.wait(layer + 1) for layer in range(cache.context.layers))
    if blocks != cache.context.blocks:
        raise RuntimeError(f"a load gave {blocks} of {cache.context.blocks} blocks")


def _save(client: Client, caches: list[Cache]) -> float:
    context = caches[0].context
    client.delete(context.chain)
    write_id = random.randrange(1, 1 << 63) if len(caches) > 1 else 0
    rate = _rate(caches, lambda cache: cache.buffer.put(context.chain, cache.part, cache.offsets, write_id))
    if (tokens := client.lookup(context.chain).tokens) != context.tokens:
        raise RuntimeError(f"a save stored {tokens} of {context.tokens} tokens")
    return rate


def _saves(
    session: Session, what: str, client: Client, caches: list[Cache], ceiling: Ceiling, target: float | None
) -> None:
    """Some blocks are read back by the host's path, so that a save and a load cannot be wrong in the same way."""
    context = caches[0].context
    for cache in caches:
        cache.fill()
    rates = [_save(client, caches) for _ in range(session.size(4, 2))]
    blocks = [0, context.blocks // 2, context.blocks - 1]
    wanted = torch.stack([context.contents(layer)[blocks] for layer in range(context.layers)], 1)
    stored = b"".join(client.get(context.chain, part=Part(first_block=n, blocks=1)).data.tobytes() for n in blocks)
    session.add(Check("saved blocks, read on the host", stored == wanted.cpu().numpy().tobytes()))
    session.add(Figure(f"save of {what}", statistics.median(rates[1:]), "GB/s", ceiling, target))


def _loads(
    session: Session,
    name: str,
    caches: list[Cache],
    load: Callable[[], float],
    ceiling: Ceiling,
    target: float | None = TARGET,
) -> float:
    """Each round goes to other pages, and every value is checked."""
    rates, wrong = [], 0
    for _ in range(session.size(3, 1)):
        for cache in caches:
            cache.move()
        rates.append(load())
        wrong += sum(cache.wrong_values() for cache in caches)
    session.add(Check(f"{name}: every value", not wrong, f"{wrong} are wrong" if wrong else ""))
    session.add(Figure(name, statistics.median(rates), "GB/s", ceiling, target))
    return statistics.median(rates)


def _save_and_load(
    session: Session, how: str, caches: list[Cache], gpus: int = 1, target: float | None = TARGET
) -> None:
    to_gpu, from_gpu = pinned_copies(session, gpus)
    what = f"{caches[0].context.tokens} tokens, {how}"
    with _store(session, caches) as client:
        _saves(session, what, client, caches, from_gpu, target)
        name = f"load from DRAM of {what}"
        _loads(session, name, caches, lambda: _rate(caches, _get), to_gpu, target)
        _loads(session, f"{name}, by layer", caches, lambda: _rate(caches, _get_by_layer), to_gpu, target)


def dram(session: Session) -> None:
    _save_and_load(session, "NHD", [Cache(session, Context(session, session.size(131072, 160)), "NHD")])


def layouts(session: Session) -> None:
    """The short context shows what a call costs."""
    for layout in ("HND", "K and V apart"):
        _save_and_load(session, layout, [Cache(session, Context(session, session.size(32768, 80)), layout)])
    _save_and_load(session, "NHD", [Cache(session, Context(session, session.size(1024, 16)), "NHD")], target=None)


def ranks(session: Session) -> None:
    """Each has some of the heads, and a GPU of its own unless there is only one."""
    context = Context(session, session.size(32768, 80))
    gpus = min(1 << (session.json("gpu_probe", "card")["count"].bit_length() - 1), context.heads)
    count = max(gpus, 2)
    caches = [Cache(session, context, "NHD", rank, count, rank % gpus) for rank in range(count)]
    _save_and_load(session, f"{count} ranks at once", caches, gpus)


def in_service(session: Session) -> None:
    """As after hours of serving: the blocks are scattered in DRAM, and the engine keeps the GPU busy."""
    cache = Cache(session, context := Context(session, session.size(32768, 320)), "NHD")
    to_gpu, size = pinned_copies(session, 1)[0], session.size(8192, 16)
    factor = torch.randn(size, size, dtype=torch.bfloat16, device=device_of(session))

    def beside_products() -> float:
        for _ in range(session.size(400, 1)):  # half a second on an H100, several times the load's
            torch.mm(factor, factor)
        return _rate([cache], _get_by_layer)

    cache.fill()
    with _store(session, [cache]) as client:
        others = [replace(context.first_blocks(1), salt=str(number)) for number in range(context.blocks)]
        for other in others:
            cache.buffer.put(other, Part(), cache.offsets[:1])
        for block, other in enumerate(random.sample(others, len(others))):  # each takes the place of another
            client.delete(other)
            cache.buffer.put(context.first_blocks(block + 1), Part(first_block=block), [cache.offsets[block]])
        name = f"load from DRAM of {context.tokens} scattered tokens, by layer"
        _loads(session, name, [cache], lambda: _rate([cache], _get_by_layer), to_gpu)
        _loads(session, f"{name}, on a busy GPU", [cache], beside_products, to_gpu)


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
    context = Context(session, session.size(32768, 160))
    source, cache = Cache(session, context, "HND"), Cache(session, context, "NHD")
    source.fill()
    with _store(session, [source], on_disk=True) as client:
        _save(client, [source])

    def load() -> float:
        with _store(session, [cache], on_disk=True) as client:
            if (tokens := client.lookup(context.chain).disk_tokens) != context.tokens:
                raise RuntimeError(f"after a restart, {tokens} of {context.tokens} tokens are on disk")
            return _rate([cache], _get_by_layer)

    name = f"load from disk of {context.tokens} tokens, NHD, by layer"
    rate = _loads(session, name, [cache], load, pinned_copies(session, 1)[0])
    session.add(Figure(name, rate, "GB/s", _drive(session)))
