"""What the card can do, measured with torch alone, so that no change to helixkv can flatter its own figures.

In a rehearsal torch's tensors are on the CPU.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .report import Ceiling
from .worker import Session

_ROUNDS, _ROUND_S = 5, 0.02


def device_of(session: Session, index: int = 0) -> Any:
    return torch.device("cpu") if session.host.emulated else torch.device("cuda", index)


def finish(device: Any) -> None:
    torch.get_device_module(device).synchronize(device)


def release_memory() -> None:
    """So that helixkv finds the GPU's memory free. It does nothing unless torch has used a GPU."""
    torch.cuda.empty_cache()


def seconds_of(device: Any, work: Callable[[], object]) -> float:
    """The median of several rounds, each long enough to hide the wait at its end."""

    def repeat(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        finish(device)
        return (time.perf_counter() - start) / count

    repeat(1)
    count = 1 + int(_ROUND_S / repeat(1))
    return statistics.median(repeat(count) for _ in range(_ROUNDS))


@functools.cache
def hbm_copy(session: Session) -> Ceiling:
    """In GB/s, of bytes read and written."""
    device = device_of(session)
    source = torch.randn(session.size(1 << 28, 1 << 16), device=device)
    target = torch.empty_like(source)
    return Ceiling("an HBM copy", 2 * source.nbytes / seconds_of(device, lambda: target.copy_(source)) / 1e9)


@functools.cache
def cublas_peak(session: Session) -> Ceiling:
    """In TFLOP/s. Zeros would run faster than real weights do."""
    device, size = device_of(session), session.size(8192, 64)
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    return Ceiling("cuBLAS's bf16 peak", 2 * size**3 / seconds_of(device, lambda: left @ right.T) / 1e12)


@functools.cache
def pinned_copies(session: Session, gpus: int) -> tuple[Ceiling, Ceiling]:
    """In GB/s, for so many GPUs at once: to them, and from them."""
    on_devices = [torch.randn(session.size(1 << 28, 1 << 16), device=device_of(session, gpu)) for gpu in range(gpus)]
    pinned = [torch.empty(each.shape, pin_memory=not session.host.emulated).copy_(each) for each in on_devices]

    def rate(targets: list[Any], sources: list[Any]) -> Ceiling:
        def copy() -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            for each in on_devices:
                finish(each.device)

        return Ceiling("a pinned copy", gpus * pinned[0].nbytes / seconds_of(device_of(session), copy) / 1e9)

    return rate(on_devices, pinned), rate(pinned, on_devices)
