"""Measures the host's work in moving Llama-8B's KV to and from an engine's GPU: `./run bench --gpu-loads`.

The server runs on the CUDA emulator with every copy and kernel dropped, so this needs no GPU. A rate is the bytes moved
for each second of CPU time, of the server and this client together. It leaves out the driver's own time.
"""

import argparse
import ctypes
import json
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from helixkv import Chain, Client, Part, Spec
from helixkv._device import DeviceBuffer, Tensors, describe
from store_peers import running

LAYERS, HEADS, DIM, PAGES = 32, 8, 128, 4
HEAD_BYTES = 2 * 16 * DIM * 2
BLOCK_BYTES = LAYERS * HEADS * HEAD_BYTES
_kept: list[object] = []  # the emulator never forgets memory


def register(client: Client, emulator: Path, heads: int, gpu: int) -> DeviceBuffer:
    """Pages of [token][head][K, V][dim], as vLLM has them. No byte moves, so a few serve all blocks."""
    layer_bytes = PAGES * heads * HEAD_BYTES
    memory = np.frombuffer(mmap.mmap(-1, LAYERS * layer_bytes), np.uint8)
    _kept.append(memory)
    ctypes.CDLL(str(emulator)).hx_emulated_adopt(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size), gpu)
    addresses = [memory.ctypes.data + layer * layer_bytes for layer in range(LAYERS)]
    axes = [(heads, 4 * DIM), (2, 2 * DIM), (16, heads * 4 * DIM)]
    buffer = DeviceBuffer(client, describe(Tensors(addresses, layer_bytes, axes, 2 * DIM)))
    if not buffer.offer():
        raise SystemExit(buffer.refusal)
    return buffer


class Case:
    """One context, and the ranks that share its heads."""

    def __init__(self, client: Client, server_clock: int, ranks: list[DeviceBuffer], tokens: int) -> None:
        self.client, self.server_clock, self.ranks = client, server_clock, ranks
        self.chain, heads = Chain("llama", np.arange(tokens)), HEADS // len(ranks)
        self.parts = [Part(first_head=rank * heads, heads=heads) for rank in range(len(ranks))]
        self.offsets = [block % PAGES * heads * HEAD_BYTES for block in range(tokens // 16)]
        self.write_id = 0

    def forget(self) -> None:
        self.client.delete(self.chain)

    def save(self) -> None:
        self.write_id += 1
        for rank, part in zip(self.ranks, self.parts, strict=True):
            tokens = rank.put(self.chain, part, self.offsets, self.write_id)
        assert tokens == 16 * len(self.offsets)

    def get(self) -> None:
        for rank, part in zip(self.ranks, self.parts, strict=True):
            assert rank.get(self.chain, part, self.offsets) == 16 * len(self.offsets)

    def load(self) -> None:
        loads = [rank.load(self.chain, part, self.offsets) for rank, part in zip(self.ranks, self.parts, strict=True)]
        for layers in range(1, LAYERS + 1):
            for load in loads:
                assert load.wait(layers) == len(self.offsets)

    def measure(self, work: Callable[[], None], rounds: int, prepare: Callable[[], None] = lambda: None) -> str:
        samples = []
        for _ in range(rounds):
            prepare()
            copies = self.client.stats().get("rpc_device_copies", 0)
            server, own = time.clock_gettime(self.server_clock), time.process_time()
            work()
            samples.append((time.process_time() - own, time.clock_gettime(self.server_clock) - server))
            copies = self.client.stats().get("rpc_device_copies", 0) - copies
        own, server = median(each for each, _ in samples), median(each for _, each in samples)
        rate = len(self.offsets) * BLOCK_BYTES / median(map(sum, samples)) / 1e9
        return f"{rate:8.1f}{1e3 * server:11.2f}{1e3 * own:11.2f}{copies:8}"


def scatter(client: Client, buffer: DeviceBuffer, blocks: int) -> None:
    """Fills an empty DRAM, and frees every other block, so that no two of the next context's are adjacent."""
    chains = [Chain("llama", np.arange(16), salt=str(number)) for number in range(blocks)]
    for chain in chains:
        buffer.put(chain, Part(), [0])
    for number in np.random.default_rng(0).permutation(blocks // 2):
        client.delete(chains[2 * number])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024, 4096, 131072])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8], help="tensor-parallel sizes")
    parser.add_argument("--scattered", action="store_true", help="no two blocks are adjacent; needs twice the DRAM")
    options = parser.parse_args()
    emulated = options.build_dir / "tests/cuda/emulated"
    dram_blocks = max(options.tokens) // 8 if options.scattered else max(options.tokens) // 16 + 1024
    environment = [f"LD_LIBRARY_PATH={emulated}", f"LD_PRELOAD={options.build_dir / 'bench/libno_copies.so'}"]
    flags = ["--listen=127.0.0.1:0", f"--dram={dram_blocks * BLOCK_BYTES}", "--disk=0", "--log-level=warning"]
    with running(
        "env", "EMULATED_GPUS=8", *environment, options.build_dir / "helixkv", "serve", "--json", *flags
    ) as server:
        assert server.stdout
        client, clock = Client(json.loads(server.stdout.readline())["listen"]), ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(clock))
        client.create_namespace("llama", Spec(layers=LAYERS, kv_heads=HEADS, head_dim=DIM, dtype="bf16"))
        whole = register(client, emulated / "libcuda.so.1", HEADS, 0)
        while client.stats().get("rpc_pinned_bytes", 1 << 62) < dram_blocks * BLOCK_BYTES:
            time.sleep(0.05)
        if options.scattered:
            scatter(client, whole, dram_blocks)
        print(f"{'tokens':>7}{'ranks':>6}  {'':14}{'GB/s':>8}{'server ms':>11}{'client ms':>11}{'copies':>8}")
        for count in options.ranks:
            ranks = [register(client, emulated / "libcuda.so.1", HEADS // count, gpu) for gpu in range(count)]
            for tokens in options.tokens:
                case, rounds = Case(client, clock.value, ranks, tokens), max(5, min(50, 100_000 // tokens))
                print(f"{tokens:7}{count:6}  {'save':14}{case.measure(case.save, rounds, case.forget)}")
                print(f"{tokens:7}{count:6}  {'get':14}{case.measure(case.get, rounds)}")
                print(f"{tokens:7}{count:6}  {'load by layer':14}{case.measure(case.load, rounds)}", flush=True)
                case.forget()


if __name__ == "__main__":
    main()
