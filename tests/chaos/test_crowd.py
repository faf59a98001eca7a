"""Many more clients at once than the server has threads."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.binary import PATIENCE_S, Binary, Server, wait_until
from support.grpc_client import BLOCK_TOKENS, KIB, Client, context

CLIENTS, BLOCK_BYTES, DRAM_MIB = 256, 128 * KIB, 64


def memory_mib(server: Server, field: str) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) // 1024


def test_256_clients_are_served_in_bounded_memory(helixkv: Binary, sanitized: bool, long: bool) -> None:
    """Each has a connection of its own. One in eight walks away from its get."""
    blocks = 64 if long else 4
    server = helixkv.serve(dram=f"{DRAM_MIB}MiB", disk="3GiB" if long else "256MiB")
    observer = Client(server.address)
    observer.create(BLOCK_BYTES)
    noise = context(blocks + 1, BLOCK_BYTES)[1]
    clients = [Client(server.address, [("grpc.use_local_subchannel_pool", 1)]) for _ in range(CLIENTS)]

    def context_of(number: int) -> tuple[list[int], bytes]:
        return context(blocks, 0, number)[0], noise[number : number + blocks * BLOCK_BYTES]

    def put(number: int) -> int:
        return clients[number].put(*context_of(number)).stored_tokens // BLOCK_TOKENS

    def get(number: int) -> int:
        client, (tokens, data) = clients[number], context_of(number)
        with client.channel:
            if number % 8:
                return client.exact_prefix(tokens, data)
            next(client.call("Get", chain=client.chain(tokens)))
            return blocks

    def all_at_once(call: Callable[[int], int]) -> list[int]:
        everybody = threading.Barrier(CLIENTS, timeout=PATIENCE_S)
        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(pool.map(lambda _: call(everybody.wait()), range(CLIENTS)))

    assert all_at_once(put) == [blocks] * CLIENTS
    assert all_at_once(get) == [blocks] * CLIENTS
    wait_until(lambda: observer.stats()["rpc_leases"] == 0 and observer.stats()["pinned_blocks"] == 0)
    peak_mib = memory_mib(server, "VmHWM")
    print(f"peak memory: {peak_mib} MiB")
    if not sanitized:  # a sanitizer's own dwarfs it
        assert peak_mib < DRAM_MIB + 2 * 66 + 64 * 4  # the disk's buffers, and a few MiB for each running call
