"""The protocol of stripes, spoken by stock grpcio, and our client's use of it with servers that take no stripes."""

import json
import mmap
import os
import queue
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest
import xxhash
from grpc import StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, MIB, Client, context, failure, pb, services
from support.relay import Relay
from support.tenants import serve_tenants, tenant, token_of

BLOCKS = 12
TOKENS, DATA = context(BLOCKS, MIB)
PIECES = [DATA[offset : offset + MIB] for offset in range(0, len(DATA), MIB)]
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class Stream:
    """A call on a connection of its own, whose requests are given one by one."""

    def __init__(self, address, method, name, number=None, token=None):
        headers = [("helixkv-stripes", name)] + [("helixkv-stripe", str(number))] * (number is not None)
        headers += [("authorization", f"Bearer {token}")] * (token is not None)
        self.channel = grpc.insecure_channel(address, OWN_CONNECTION)
        self.requests = queue.Queue()
        self.send = self.requests.put
        call = getattr(services.StoreStub(self.channel), method)
        start = call.future if method == "Put" else call
        self.call = start(iter(self.requests.get, None), timeout=PATIENCE_S, metadata=headers)


@pytest.fixture
def open_stream():
    streams = []
    yield lambda *arguments, **options: streams.append(Stream(*arguments, **options)) or streams[-1]
    for stream in streams:
        stream.send(None)
        stream.channel.close()


@pytest.fixture
def server(helixkv):
    server = helixkv.serve()
    server.client = Client(server.address)
    server.client.create(MIB)
    return server


def new_name():
    return os.urandom(16).hex()


def start_put(put):
    put.send(pb.PutRequest(chain=Client.chain(TOKENS), total_bytes=len(DATA)))


def refer(put, number, piece):
    put.send(pb.PutRequest(stripe=number, checksum=xxhash.xxh3_64_intdigest(piece)))


@pytest.mark.parametrize("stripes_first", [True, False])
def test_a_put_takes_its_pieces_in_the_order_of_its_own_messages(server, open_stream, stripes_first):
    name = new_name()
    places = [3, 1, 0, 16, 3, 3, 1, 0, 16, 1, 16, 3]  # 0 is the put itself

    def fill_stripes():
        stripes = {number: open_stream(server.address, "Stripe", name, number) for number in (16, 3, 1)}
        for number, piece in zip(places, PIECES, strict=True):
            if number:
                stripes[number].send(pb.StripeMessage(data=piece))
        return stripes

    stripes = fill_stripes() if stripes_first else None
    put = open_stream(server.address, "Put", name)
    start_put(put)
    for number, piece in zip(places, PIECES, strict=True):
        refer(put, number, piece) if number else put.send(pb.PutRequest(data=piece))
    put.send(None)
    if not stripes_first:
        wait_until(lambda: server.client.stats()["rpc_calls_stalled"] == 1)
        stripes = fill_stripes()
    assert put.call.result().stored_tokens == BLOCKS * BLOCK_TOKENS
    assert all(list(stripe.call) == [pb.StripeMessage()] for stripe in stripes.values())
    assert server.client.exact_prefix(TOKENS, DATA) == BLOCKS
    assert server.client.stats()["rpc_striped_bytes"] == 10 * MIB


def test_a_get_uses_the_stripes_that_have_come(server, open_stream):
    server.client.put(TOKENS, DATA)
    name = new_name()
    stripes = {number: open_stream(server.address, "Stripe", name, number) for number in (1, 2)}
    for number in stripes:  # the refusal of a twin shows that one of the two has arrived
        twins = [stripes[number], open_stream(server.address, "Stripe", name, number)]
        wait_until(lambda twins=twins: any(twin.call.done() for twin in twins))
        stripes[number], refused = sorted(twins, key=lambda twin: twin.call.done())
        assert "its own number" in refused.call.details()
    request = pb.GetRequest(chain=Client.chain(TOKENS), checked=True)
    responses = server.client.stub.Get(request, timeout=PATIENCE_S, metadata=[("helixkv-stripes", name)])
    pieces, used = [], set()
    for response in responses:
        if response.stripe:
            used.add(response.stripe)
            pieces.append(next(stripes[response.stripe].call).data)
            assert xxhash.xxh3_64_intdigest(pieces[-1]) == response.checksum
    assert (pieces == PIECES, used) == (True, {1, 2})
    assert all(not list(stripe.call) for stripe in stripes.values())


@pytest.mark.parametrize(
    ("number", "sent", "code", "cause"),
    [
        (1, PIECES[1], StatusCode.DATA_LOSS, "checksum"),
        (1, DATA[: 2 * MIB], StatusCode.INVALID_ARGUMENT, "more than 1 MiB"),
        (1, None, StatusCode.UNAVAILABLE, "stripe 1"),
        (17, PIECES[0], StatusCode.INVALID_ARGUMENT, "stripe 17"),
    ],
    ids=["another piece", "too large", "no piece", "no such stripe"],
)
def test_a_bad_piece_stores_nothing(server, open_stream, number, sent, code, cause):
    name = new_name()
    open_stream(server.address, "Stripe", name, 1).send(sent and pb.StripeMessage(data=sent))
    put = open_stream(server.address, "Put", name)
    start_put(put)
    refer(put, number, PIECES[0])
    found_code, details = failure(put.call.result)
    assert found_code == code and cause in details
    assert server.client.lookup(TOKENS).matched_tokens == 0


def test_a_put_without_the_header_cannot_skip_a_piece(server):
    first, _, *rest = server.client.put_requests(TOKENS, DATA)
    code, details = failure(server.client.stub.Put, iter([first, pb.PutRequest(stripe=1), *rest]))
    assert code == StatusCode.INVALID_ARGUMENT and "does not have" in details
    assert server.client.lookup(TOKENS).matched_tokens == 0


@pytest.mark.parametrize(
    ("name", "number"), [("abc", 1), (new_name(), 0), (new_name(), 17), (new_name(), "1x")], ids=range(4)
)
def test_a_stripe_needs_both_headers(server, open_stream, name, number):
    code, details = failure(list, open_stream(server.address, "Stripe", name, number).call)
    assert code == StatusCode.INVALID_ARGUMENT and "helixkv-stripe" in details


def test_only_stripes_with_the_calls_token_join_it(helixkv, open_stream):
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], "--stall-timeout=1")
    client = Client(server.address, token=token_of("a"))
    client.create(MIB)
    name = new_name()
    assert failure(list, open_stream(server.address, "Stripe", name, 1).call)[0] == StatusCode.UNAUTHENTICATED
    open_stream(server.address, "Stripe", name, 1, token_of("b")).send(pb.StripeMessage(data=PIECES[0]))
    put = open_stream(server.address, "Put", name, token=token_of("a"))
    start_put(put)
    refer(put, 1, PIECES[0])
    assert failure(put.call.result)[0] == StatusCode.DEADLINE_EXCEEDED
    assert client.lookup(TOKENS).matched_tokens == 0
    server.stop()  # with b's stripe still waiting


def test_neither_a_put_nor_a_stripe_waits_long_for_the_other(helixkv, server, open_stream):
    impatient = helixkv.serve("--stall-timeout=1")
    abandoned = open_stream(impatient.address, "Stripe", new_name(), 1)
    put = open_stream(server.address, "Put", new_name())
    start_put(put)
    refer(put, 1, PIECES[0])
    code, details = failure(put.call.result)
    assert code == StatusCode.UNAVAILABLE and "did not reach" in details
    wait_until(lambda: open_stream(impatient.address, "Stripe", new_name(), 1) and abandoned.call.done())
    assert abandoned.call.code() == StatusCode.CANCELLED


FREEZING_CLIENT = """
import os, signal, sys
from support.grpc_client import Client, pb
options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
name = [("helixkv-stripes", "ab" * 16)]
clients = [Client(sys.argv[1], options) for _ in range(3)]
stripes = [clients[n].stub.Stripe(iter([]), metadata=[*name, ("helixkv-stripe", str(n))]) for n in (1, 2)]
for client in clients:
    client.stats()
responses = clients[0].stub.Get(pb.GetRequest(chain=Client.chain(range(int(sys.argv[2])))), metadata=name)
assert next(responses).stripe
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_frozen_client_keeps_no_block_on_its_stripes(helixkv):
    server = helixkv.serve("--stall-timeout=1")
    client = Client(server.address)
    client.create(MIB)
    client.put(range(len(TOKENS)), DATA)
    command = [sys.executable, "-c", FREEZING_CLIENT, server.address, str(len(TOKENS))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as frozen:
        try:
            assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
            wait_until(lambda: (stats := client.stats())["rpc_calls_running"] == 1 and not stats["rpc_leases"])
        finally:
            frozen.kill()


class Balancer(Relay):
    """Its first connection goes to one server, and all later ones to another."""

    def __init__(self, first, later):
        self.ports = [int(server.address.rpartition(":")[2]) for server in (first, later)]
        super().__init__(0)

    target = property(lambda self: ("127.0.0.1", self.ports[self.accepted > 1]), lambda self, _: None)


def test_our_client_does_without_stripes_that_reach_another_server(helixkv, server):
    balancer = Balancer(server, helixkv.serve())
    (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
    (helixkv.directory / "in").write_bytes(DATA)
    flags = ["--server", balancer.address, "--namespace=ns", "--tokens=tokens", "--grpc-only", "--stripes=4"]
    helixkv.run("put", *flags, "--data=in")
    assert balancer.accepted == 5
    balancer.accepted = 0
    helixkv.run("get", *flags, "--out=out")
    balancer.close()
    assert ((helixkv.directory / "out").read_bytes() == DATA, server.client.stats()["rpc_striped_bytes"]) == (True, 0)


def test_our_client_stripes_under_tls(helixkv, pki):
    server = helixkv.serve(f"--tls-cert={pki}/server.pem", f"--tls-key={pki}/server.key")
    client = Client(server.address, tls=grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes()))
    client.create(MIB)
    (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
    (helixkv.directory / "in").write_bytes(DATA)
    flags = ["--server", server.address, "--namespace=ns", "--tokens=tokens", "--grpc-only", f"--tls-ca={pki}/ca.pem"]
    wait_until(lambda: helixkv.run("put", *flags, "--data=in", "--stripes=4") and client.stats()["rpc_striped_bytes"])
    assert client.exact_prefix(TOKENS, DATA) == BLOCKS


@pytest.mark.plain_only
def test_stripes_that_nobody_reads_take_at_most_one_message_each(server, open_stream):
    def resident_mib():
        return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / MIB

    before, joined, waiting = resident_mib(), new_name(), new_name()
    start_put(open_stream(server.address, "Put", joined))
    stripes = [open_stream(server.address, "Stripe", name, n) for name in (joined, waiting) for n in range(1, 9)]
    for stripe in stripes:
        for piece in PIECES[:8]:
            stripe.send(pb.StripeMessage(data=piece))
    wait_until(lambda: all(stripe.requests.qsize() < 7 for stripe in stripes[:8]))
    time.sleep(0.3)
    assert resident_mib() - before < 32  # of the 128 MiB that were offered
