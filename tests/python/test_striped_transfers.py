"""The Python client's transfers over several connections, as it makes them to a server that is not on loopback."""

import asyncio
import os
import signal
import threading

import grpc
import helixkv as hx
import numpy as np
import pytest
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import KIB, MIB, Client, context
from support.relay import Relay
from support.tenants import serve_tenants, tenant, token_of

BLOCK = 256 * KIB
SPEC = hx.Spec(layers=4, kv_heads=4, head_dim=256, dtype="fp16")
TOKENS, DATA = context(99, BLOCK)
CHAIN = hx.Chain("ns", TOKENS)


@pytest.fixture(autouse=True)
def far_away(monkeypatch):
    monkeypatch.setattr(hx._channel, "_is_loopback", lambda _: False)
    monkeypatch.setattr(hx._stripes, "_JOIN_S", PATIENCE_S)


def connect(address, **options):
    client = hx.Client(address, local=False, timeout=PATIENCE_S, **options)
    client.create_namespace("ns", SPEC)
    return client


def relay_to(server):
    return Relay(int(server.address.rpartition(":")[2]))


def gets_exactly(client, out=None):
    return client.get(CHAIN, out).data.tobytes() == DATA


def striped_bytes(client):
    return client.stats()["rpc_striped_bytes"]


def test_large_transfers_use_stripes_and_leave_no_thread(helixkv):
    server = serve_tenants(helixkv, [tenant("a")])
    threads, client = threading.active_count(), connect(server.address, token=token_of("a", "operator"))
    client.put(hx.Chain("ns", TOKENS[:64], salt="small"), DATA[:MIB])
    assert striped_bytes(client) == 0
    assert client.put(CHAIN, DATA).tokens == len(TOKENS)
    assert striped_bytes(client) > 0
    assert Client(server.address, token=token_of("a")).exact_prefix(TOKENS, DATA) == 99
    for out in (None, np.empty(len(DATA), np.uint8)):
        before = striped_bytes(client)
        for _ in range(100):  # a get does not wait for its stripes
            assert gets_exactly(client, out)
            if striped_bytes(client) > before:
                break
        assert striped_bytes(client) > before
        assert client.get(hx.Chain("ns", TOKENS, salt="other"), out).tokens == 0
    with pytest.raises(hx.InvalidError, match="total_bytes"):
        client.put(CHAIN, DATA[:-1])
    with pytest.raises(hx.NotFoundError):
        client.get(hx.Chain("none", TOKENS), out)
    wait_until(lambda: threading.active_count() <= threads and client.stats()["rpc_calls_running"] == 1)


@pytest.mark.parametrize(("stripes", "is_loopback", "connections"), [(1, False, 1), (3, True, 4), (0, True, 1)])
def test_the_number_of_stripes_can_be_set(helixkv, monkeypatch, stripes, is_loopback, connections):
    monkeypatch.setattr(hx._channel, "_is_loopback", lambda _: is_loopback)
    client = connect(helixkv.serve().address, stripes=stripes)
    client.put(CHAIN, DATA)
    assert gets_exactly(client) and len(client._channel._connections) == connections
    with pytest.raises(hx.InvalidError, match="stripes is 17"):
        hx.Client(stripes=17)


def test_misses_open_no_stripes_after_the_first(helixkv, monkeypatch):
    client, opened = connect(helixkv.serve().address), []
    client.put(CHAIN, DATA)
    absent, open_stripe = hx.Chain("ns", TOKENS, salt="absent"), hx._stripes.Stripes._open
    client.get(absent)
    monkeypatch.setattr(hx._stripes.Stripes, "_open", lambda *given: opened.append(1) or open_stripe(*given))
    assert client.get(absent).tokens == client.get(absent, np.empty(len(DATA), np.uint8)).tokens == 0 and not opened
    assert gets_exactly(client) and len(opened) == 8


@pytest.mark.parametrize("right", ["read", "write"])
def test_a_reader_gives_up_stripes_that_an_older_server_refuses(helixkv, monkeypatch, right):
    server = serve_tenants(helixkv, [tenant("a")])
    connect(server.address, token=token_of("a")).put(CHAIN, DATA)
    start = grpc._channel.Channel.stream_stream
    monkeypatch.setattr(grpc._channel.Channel, "stream_stream", lambda own, path, *rest: start(own, path + "X", *rest))
    client = hx.Client(server.address, local=False, token=token_of("a", right))
    wait_until(lambda: gets_exactly(client) and client._channel.stripes_from > 0)


def test_damage_on_a_stripe_is_found(helixkv):
    server = helixkv.serve()
    relay = relay_to(server)
    client = connect(relay.address)
    relay.marker, relay.max_flips = DATA[20 * MIB + 1000 :][:8], 1
    client.put(CHAIN, DATA)
    assert Client(server.address).exact_prefix(TOKENS, DATA) == 99
    relay.max_flips = 2
    assert gets_exactly(client) and relay.flips == 2
    relay.close()


def test_a_stripe_that_breaks_costs_a_second_try(helixkv):
    server = helixkv.serve()
    relay = relay_to(server)
    client = connect(relay.address)
    relay.last_words = DATA[20 * MIB + 1000 :][:8]
    with pytest.raises(hx.UnavailableError):
        client.put(CHAIN, DATA)
    Client(server.address).put(TOKENS, DATA)
    with pytest.raises(hx.UnavailableError):
        client.get(CHAIN)
    relay.last_words = None
    assert gets_exactly(client)
    relay.close()


def test_stripes_that_reach_another_server_are_given_up(helixkv, monkeypatch):
    monkeypatch.setattr(hx._stripes, "_JOIN_S", 0.05)
    server = helixkv.serve()
    relay = relay_to(server)
    client = connect(relay.address)
    relay.target = ("127.0.0.1", int(helixkv.serve().address.rpartition(":")[2]))
    Client(server.address).put(TOKENS[:800], DATA[: 50 * BLOCK])
    assert client.get(CHAIN).tokens == 800
    assert client.put(CHAIN, DATA).tokens == len(TOKENS)
    assert gets_exactly(client) and striped_bytes(client) == 0 and client._channel.stripes_from > 0
    relay.close()


def test_a_cancel_reaches_a_get_that_waits_on_a_stripe(helixkv, monkeypatch):
    server = helixkv.serve()
    connect(server.address).put(CHAIN, DATA)
    piece, frozen = hx._stripes.GetStripes.piece, threading.Event()

    def freeze_and_wait(stripes, response, rest):
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
        frozen.set()
        for _ in stripes._responses[response.stripe]:
            pass
        return piece(stripes, response, rest)

    async def get_until_frozen(client):
        while True:
            await client.get(CHAIN)

    async def main():
        async with hx.AsyncClient(server.address, local=False, timeout=10 * PATIENCE_S) as client:
            task = asyncio.create_task(get_until_frozen(client))
            assert await asyncio.to_thread(frozen.wait, PATIENCE_S)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    monkeypatch.setattr(hx._stripes.GetStripes, "piece", freeze_and_wait)
    asyncio.run(main())
