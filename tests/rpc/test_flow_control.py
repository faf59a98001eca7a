"""A put that keeps to HTTP/2's rules is never reset, whatever the server's buffers hold meanwhile."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from support.binary import PATIENCE_S, Binary
from support.grpc_client import BLOCK_TOKENS, KIB, MIB, Client, context

RUNNING, CLIENTS, BLOCK_BYTES = 64, 48, 128 * KIB


def test_a_waiting_put_may_end_its_stream_late(helixkv: Binary) -> None:
    """Clients end a stream with an empty frame. gRPC's server takes that for an overflow if it has narrowed the window
    to below what the call has sent, which by default it does once a tenth of its buffers are in use."""
    server = helixkv.serve(dram="256MiB")
    clients = [Client(server.address, [("grpc.use_local_subchannel_pool", 1)]) for _ in range(CLIENTS)]
    clients[0].create(BLOCK_BYTES)
    data = bytes(3 * MIB)
    may_end, may_run = threading.Event(), threading.Event()
    puts: list[tuple[Any, int]] = []

    def start_put(client: Client, blocks: int, before_end: threading.Event) -> None:
        tokens = context(blocks, 0, len(puts))[0]

        def requests() -> Iterator[Any]:
            yield from client.put_requests(tokens, data[: blocks * BLOCK_BYTES])
            before_end.wait(PATIENCE_S)

        puts.append((client.stub.Put.future(requests(), timeout=PATIENCE_S), blocks))

    for _ in range(RUNNING):
        start_put(clients[0], 1, may_run)
    for client in clients:
        start_put(client, len(data) // BLOCK_BYTES, may_end)
    for _ in range(6):  # a window is reconsidered only when data arrives, and at most every 100 ms
        time.sleep(0.25)
        for client in clients[1::6]:
            start_put(client, 1, may_end)
    may_end.set()
    time.sleep(0.25)
    may_run.set()
    assert [put.result().stored_tokens // BLOCK_TOKENS for put, _ in puts] == [blocks for _, blocks in puts]
