"""Peers that stall, freeze or die hold nothing for ever, and cannot keep a server from stopping."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, MIB, Client, context, failure, pb

BLOCKS = 48  # far more than socket buffers hold
TOKENS, DATA = list(range(BLOCKS * BLOCK_TOKENS)), context(BLOCKS, MIB)[1]
NEVER = ("--stall-timeout", "3600")
# Without this, a client that reads nothing still takes megabytes.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]

# Invites the whole context at once and then stops reading its socket, as a suspended process does. The server's write
# then sticks in the kernel, where cancelling the call does not reach it.
FREEZING_CLIENT = f"""
import os, signal, sys
from support.grpc_client import Client
client = Client(sys.argv[1], [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1 << 30)])
responses = client.call("Get", chain=client.chain(range({len(TOKENS)})))
next(responses)
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(params=["tcp", "unix"])
def listen(request, tmp_path_factory):
    return "127.0.0.1:0" if request.param == "tcp" else f"unix:{tmp_path_factory.mktemp('s')}/kv.sock"


def serve(helixkv, *arguments, **options):
    server = helixkv.serve(*arguments, **options)
    client = Client(server.address)
    client.create(MIB)
    client.put(TOKENS, DATA)
    return server, client


def holds_nothing(client):
    stats = client.stats()
    return stats["rpc_leases"] == 0 and stats["rpc_calls_running"] == 1  # Stats itself


def stalled_get(server, timeout=None):
    reader = Client(server.address, SMALL_WINDOW)
    responses = reader.stub.Get(pb.GetRequest(chain=reader.chain(TOKENS)), timeout=timeout)
    next(responses)
    return reader, responses


@contextlib.contextmanager
def stalled_put(client):
    """Sends a block and a half, with no deadline."""
    tokens, data = context(4, MIB, seed=1)
    released = threading.Event()

    def requests():
        yield from list(client.put_requests(tokens, data, chunk=MIB // 2))[:4]
        released.wait(PATIENCE_S)

    call = client.stub.Put.future(requests())
    try:
        yield tokens, data, call
    finally:
        released.set()


@contextlib.contextmanager
def frozen_get(server, client):
    command = [sys.executable, "-c", FREEZING_CLIENT, server.address]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as process:
        try:
            wait_until(lambda: "stopped" in Path(f"/proc/{process.pid}/status").read_text())
            assert not holds_nothing(client)
            yield process
        finally:
            process.kill()


def test_a_reader_with_no_deadline_is_ended_when_it_stalls(helixkv):
    server, client = serve(helixkv, "--stall-timeout", "1")
    _, responses = stalled_get(server)
    wait_until(lambda: holds_nothing(client))
    assert failure(list, responses) == (StatusCode.DEADLINE_EXCEEDED, "the client made no progress for 1 s")


def test_leases_end_at_the_deadline_and_on_cancel(helixkv):
    server, client = serve(helixkv, *NEVER)
    _, responses = stalled_get(server)
    assert not holds_nothing(client)
    responses.cancel()
    wait_until(lambda: holds_nothing(client))

    _, responses = stalled_get(server, timeout=1.5)
    wait_until(lambda: holds_nothing(client))
    assert failure(list, responses)[0] == StatusCode.DEADLINE_EXCEEDED


def test_a_stalled_writer_is_ended_and_leaves_only_whole_blocks(helixkv):
    _, client = serve(helixkv, "--stall-timeout", "1")
    with stalled_put(client) as (tokens, data, call):
        assert failure(call.result, PATIENCE_S)[0] == StatusCode.DEADLINE_EXCEEDED
    assert client.exact_prefix(tokens, data) == 1


def test_a_frozen_reader_loses_its_leases(helixkv, listen):
    server, client = serve(helixkv, "--stall-timeout", "2", listen=listen)
    with frozen_get(server, client):
        wait_until(lambda: holds_nothing(client))
        assert client.exact_prefix(TOKENS, DATA) == BLOCKS


def test_a_dead_reader_loses_its_leases(helixkv):
    server, client = serve(helixkv, *NEVER)
    with frozen_get(server, client) as process:
        process.kill()
        wait_until(lambda: holds_nothing(client))


def test_a_reader_waits_for_room_that_another_has_leased(helixkv):
    server, client = serve(helixkv, *NEVER, dram="2MiB", disk="128MiB")
    other = context(4, MIB, seed=2)
    client.put(*other, durable=True)
    _, responses = stalled_get(server)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.exact_prefix, *other)
        wait_until(lambda: waiting.done() or client.stats()["rpc_calls_running"] == 3)
        responses.cancel()
        assert waiting.result() == 4


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_no_client_keeps_a_server_from_stopping(helixkv, listen, signal_number):
    server, client = serve(helixkv, *NEVER, listen=listen)
    host, _, place = server.address.partition(":")
    _, responses = stalled_get(server)
    family, address = (socket.AF_UNIX, place) if host == "unix" else (socket.AF_INET, (host, int(place)))
    with frozen_get(server, client), stalled_put(client), socket.socket(family) as silent:
        silent.connect(address)
        wait_until(lambda: client.stats()["rpc_calls_running"] == 4)
        server.stop(signal_number)
    assert failure(list, responses)[0] != StatusCode.OK
    assert all(line.startswith("helixkv: ") for line in server.log.splitlines())


@pytest.mark.skipif(os.cpu_count() > 32, reason="the limits are higher on such a host")
def test_calls_past_the_limit_wait_and_then_are_refused(helixkv):
    server = helixkv.serve(*NEVER)
    clients = [Client(server.address, SMALL_WINDOW) for _ in range(10)]
    released = threading.Event()

    def silence():
        released.wait(PATIENCE_S)
        yield b""

    methods = [client.channel.stream_unary("/helixkv.v1.Store/Stats") for client in clients]
    try:
        calls = [method.future(silence()) for method in methods for _ in range(110)]
        wait_until(lambda: sum(call.done() for call in calls) >= 1100 - 64 - 1024)
        assert failure(clients[0].lookup, TOKENS)[0] == StatusCode.NOT_FOUND, "lookups have places of their own"
    finally:
        released.set()
    codes = [call.code() for call in calls]
    assert codes.count(StatusCode.OK) == 64 + 1024
    assert codes.count(StatusCode.RESOURCE_EXHAUSTED) == clients[0].stats()["rpc_calls_refused"] == 12


def test_bytes_that_are_not_grpc(helixkv):
    server, client = serve(helixkv)
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), PATIENCE_S) as raw, contextlib.suppress(ConnectionResetError):
        raw.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while raw.recv(4096):
            pass
    assert client.exact_prefix(TOKENS, DATA) == BLOCKS


def test_the_command_gives_up_on_a_server_that_freezes_in_a_put(helixkv, listen):
    server = helixkv.serve(listen=listen)
    client = Client(server.address)
    client.create(MIB)
    blocks = 16384
    (helixkv.directory / "tokens.json").write_text(str(list(range(blocks * BLOCK_TOKENS))))
    with (helixkv.directory / "sparse.bin").open("wb") as data:
        data.truncate(blocks * MIB)
    files = ["--namespace", "ns", "--tokens", "tokens.json", "--data", "sparse.bin"]
    put = helixkv.start("put", "--server", server.address, "--timeout", "1", "--log-level", "error", *files)
    wait_until(lambda: client.lookup(range(32 * BLOCK_TOKENS)).matched_tokens == 32 * BLOCK_TOKENS)
    server.process.send_signal(signal.SIGSTOP)
    assert put.wait(PATIENCE_S) == 1
    assert put.stderr.read() == f"helixkv: error: the server at {server.address} made no progress for 1 s\n"
