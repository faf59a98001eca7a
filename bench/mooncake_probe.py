"""Times Mooncake Store's puts and gets over TCP, as `helixkv bench store` times ours, and prints GB/s as JSON.

`mooncake_probe.py BLOCK_BYTES TOTAL_BYTES` starts a master and a process that owns the memory. They listen on every
address, so store_peers.py runs it in namespaces of its own.
"""

import ctypes
import json
import mmap
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from store_peers import MIB, running

BATCH_BYTES = 64 * MIB
MASTER_PORT, START_S = 50051, 30


def join(segment_bytes: int) -> Any:
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    if store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 * MIB, "tcp", "", f"127.0.0.1:{MASTER_PORT}"):
        sys.exit("Mooncake's setup failed")
    return store


def await_master() -> None:
    for _ in range(START_S * 20):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", MASTER_PORT)):
                return
        time.sleep(0.05)
    sys.exit("Mooncake's master did not start")


def measure(store: Any, block_bytes: int, total_bytes: int) -> dict[str, float]:
    blocks = max(min(BATCH_BYTES, total_bytes) // block_bytes, 1)
    size = blocks * block_bytes
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer[:] = noise = random.randbytes(size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    store.register_buffer(address, size)
    places, sizes = list(range(address, address + size, block_bytes)), [block_bytes] * blocks
    batches = [[f"{batch}-{block}" for block in range(blocks)] for batch in range(max(total_bytes // size, 1))]

    def seconds_of(call: Callable[..., list[int]], keys: list[str], result: int) -> float:
        start = time.perf_counter()
        results = call(keys, places, sizes)
        elapsed = time.perf_counter() - start
        if set(results) != {result}:
            sys.exit(f"Mooncake's {call.__name__} gave {set(results)}")
        return elapsed

    for _ in range(2):  # the first pass touches the owner's pages
        store.remove_all(True)
        put_s = sum(seconds_of(store.batch_put_from, keys, 0) for keys in batches)
    get_s = 0.0
    for keys in batches:
        ctypes.memset(address, 0, size)
        get_s += seconds_of(store.batch_get_into, keys, block_bytes)
        if not noise.startswith(buffer):
            sys.exit("Mooncake returned other bytes")
    return {"put": len(batches) * size / put_s / 1e9, "get": len(batches) * size / get_s / 1e9}


def main() -> None:
    if sys.argv[1] == "own":
        owner = join(int(sys.argv[2]))
        print(flush=True)
        time.sleep(3600)
        owner.close()
        return
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Mooncake listens on every address, so this runs only in a network namespace with just loopback")
    import mooncake

    block_bytes, total_bytes = map(int, sys.argv[1:])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with running(Path(mooncake.__file__).with_name("mooncake_master"), f"--rpc_port={MASTER_PORT}"):
        await_master()
        # With room to spare, so that nothing is evicted.
        with running(sys.executable, __file__, "own", total_bytes * 5 // 4 + 2 * BATCH_BYTES) as process:
            assert process.stdout
            if not process.stdout.readline():
                sys.exit("the process that owns Mooncake's memory did not start")
            speeds = measure(join(0), block_bytes, total_bytes)
    print(json.dumps(speeds), flush=True)
    os._exit(0)  # or its client would wait for the master


if __name__ == "__main__":
    main()
