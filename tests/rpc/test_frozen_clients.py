"""Beside a client that has stopped, others are served. The stall timeout is an hour, so no test can wait it out."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from grpc import RpcError, StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, KIB, MIB, Client, context
from support.tenants import client_of, serve_tenants, tenant, token_of

NEVER = "--stall-timeout=3600"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
BLOCK_BYTES, BLOCKS = 256 * KIB, 32
DATA = context(BLOCKS, BLOCK_BYTES)[1]

# Starts its gets, and stops. With a large window the server's write sticks in the kernel, and otherwise in gRPC.
FREEZING_CLIENT = f"""
import os, signal, sys, time
from support.grpc_client import Client
address, (window, connections, calls, contexts) = sys.argv[1], map(int, sys.argv[2:])
options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window), ("grpc.use_local_subchannel_pool", 1)]
clients = [Client(address, options) for _ in range(connections)]
for client in clients:
    client.stats()
chains = [Client.chain(range(n, n + {BLOCKS * BLOCK_TOKENS})) for n in range(contexts)]
gets = [clients[n % connections].call("Get", chain=chains[n % contexts]) for n in range(calls)]
for client in clients if window < {MIB} else []:  # these are sent after the gets, however busy the host is
    client.lookup([])
time.sleep(0.2)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def tokens_of(number):
    return range(number, number + BLOCKS * BLOCK_TOKENS)


def succeeds(call):
    with contextlib.suppress(RpcError):
        return bool(call())
    return False


@contextlib.contextmanager
def frozen(server, *settings):
    command = [sys.executable, "-c", FREEZING_CLIENT, server.address, *map(str, settings)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as process:
        try:
            wait_until(lambda: "stopped" in Path(f"/proc/{process.pid}/status").read_text())
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def silent_calls(clients, each, **options):
    """Calls whose request does not come until the end."""
    released = threading.Event()

    def silence():
        released.wait(PATIENCE_S)
        yield b""

    methods = [client.channel.stream_unary("/helixkv.v1.Store/Stats") for client in clients]
    try:
        yield [method.future(silence(), **options) for method in methods for _ in range(each)]
    finally:
        released.set()


@pytest.mark.skipif(os.cpu_count() > 32, reason="the limits are higher on such a host")
@pytest.mark.parametrize("connections", [1, 100])
def test_frozen_gets_hold_no_threads_that_others_need(helixkv, connections):
    server = helixkv.serve(NEVER, dram="1GiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    client.put(tokens_of(0), DATA)

    def all_are_stuck():
        """A connection starts no call once 64 have stalled, but those that run by then stall too."""
        stats = client.stats()
        stalled, waiting = stats["rpc_calls_stalled"], stats["rpc_calls_waiting"]
        return stalled >= max(connections, 64) and stalled + waiting == 100

    with frozen(server, 64 * KIB, connections, 100, 1):
        wait_until(all_are_stuck)
        client.put(tokens_of(1), DATA)
        assert client.exact_prefix(tokens_of(1), DATA) == BLOCKS
        assert all_are_stuck(), "nothing was taken from it"


@pytest.mark.parametrize("window", [64 * KIB, 1024 * MIB])
@pytest.mark.parametrize("unix", [False, True])
def test_frozen_gets_lose_the_dram_that_others_need(helixkv, tmp_path_factory, unix, window):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/kv" if unix else "127.0.0.1:0"
    server = helixkv.serve(NEVER, dram="8MiB", disk="128MiB", listen=listen)
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    for number in range(9):
        client.put(tokens_of(number), DATA, durable=True)
    with frozen(server, window, 1, 32, 8):
        assert client.exact_prefix(tokens_of(8), DATA) == BLOCKS
        assert client.put(tokens_of(9), DATA, durable=True).stored_tokens == BLOCKS * BLOCK_TOKENS


@pytest.mark.parametrize("connections", [1, 6])
def test_a_frozen_client_gives_up_places_in_a_full_queue(helixkv, connections):
    server = serve_tenants(helixkv, [tenant("a", running_calls=2, waiting_calls=4), tenant("b")], NEVER)
    observer, token = client_of(server, "b", "operator"), token_of("a")
    stuck = [Client(server.address, OWN_CONNECTION) for _ in range(connections)]
    other = Client(server.address, OWN_CONNECTION, token=token)
    with silent_calls(stuck, 6 // connections, metadata=[("authorization", f"Bearer {token}")]) as calls:
        wait_until(lambda: (stats := observer.stats())["rpc_calls_stalled"] + stats["rpc_calls_waiting"] == 6)
        wait_until(lambda: succeeds(other.stats))
        wait_until(lambda: any(call.done() for call in calls))
    codes = [call.code() for call in calls]
    assert (codes.count(StatusCode.RESOURCE_EXHAUSTED), codes.count(StatusCode.OK)) == (1, 5)


@pytest.mark.plain_only
def test_frozen_gets_lose_the_buffers_of_a_pool(pool):
    (node,) = pool.start(1, "--replicas=1", NEVER)
    node.client.create(BLOCK_BYTES)
    node.client.put(tokens_of(0), DATA)
    with frozen(node.server, 64 * KIB, 2, 100, 1):
        wait_until(lambda: node.client.stats()["rpc_calls_stalled"] or not node.client.stats()["rpc_leases"])
        assert node.client.exact_prefix(tokens_of(0), DATA) == BLOCKS
