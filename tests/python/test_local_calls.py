"""Calls over the local socket: that they take it, and that the server treats them as it does gRPC's."""

import contextlib
import os
import resource
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import helixkv as hx
import numpy as np
import pytest
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import KIB, Client, context, pb
from support.tenants import serve_tenants, tenant, token_of

BLOCK = 256 * KIB
SPEC = hx.Spec(layers=4, kv_heads=4, head_dim=256, dtype="fp16")
TOKENS, DATA = context(4, BLOCK)
CHAIN = hx.Chain("ns", TOKENS)
LOOKUP, GET = 0, 2
INVALID, NOT_FOUND, DENIED, UNAUTHENTICATED = 3, 5, 7, 16


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(hx._local_calls, "_CONNECT_S", PATIENCE_S)


def filled(server, **options):
    client = hx.Client(server.address, timeout=PATIENCE_S, **options)
    client.create_namespace("ns", SPEC)
    client.put(CHAIN, DATA)
    return client


def takes_socket(client, call=None):
    before = client.stats()["rpc_socket_calls"]
    assert (call or (lambda: client.lookup(CHAIN)))().tokens == len(TOKENS)
    return client.stats()["rpc_socket_calls"] > before


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)


class Raw:
    """A connection that is written from the protocol's description alone."""

    def __init__(self, place):
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.settimeout(PATIENCE_S)
        self.link.connect("\0" + place.name)
        self.link.send(b"\5" + place.ticket)
        self.answer = self.receive()

    def receive(self):
        return self.link.recv(16 * KIB)

    def send(self, method, request, token=None, timeout_s=10 * PATIENCE_S):
        header = f"Bearer {token}".encode() if token else b""
        body = request if isinstance(request, bytes) else request.SerializeToString()
        self.link.send(struct.pack("<IHH", int(1000 * timeout_s), method, len(header)) + header + body)

    def failure(self):
        while (packet := self.receive())[0] == 0:
            pass
        assert packet[0] == 2
        return packet[1], packet[2:].decode()


@pytest.fixture
def raw():
    with contextlib.ExitStack() as links:

        def connect(place):
            made = Raw(place)
            links.enter_context(made.link)
            return made

        yield connect


def place_of(server, token=None):
    return Client(server.address, token=token).call("GetLocalSocket")


def lookup_in(namespace):
    return pb.LookupRequest(chain=pb.Chain(namespace=namespace, token_ids=TOKENS))


def long_get(client):
    """A request with more reports than the socket holds, and the memory that it fills."""
    client.create_namespace("deep", hx.Spec(layers=1024, kv_heads=1, head_dim=16, dtype="fp16"))
    client.put(hx.Chain("deep", TOKENS[:16]), DATA)
    memory = client.empty(len(DATA))
    region = pb.Region(handle=client._shared.owner_of(memory)._handle, size=len(DATA))
    return pb.GetRequest(chain=pb.Chain(namespace="deep", token_ids=TOKENS[:16]), by_layer=True, region=region), memory


def test_the_four_methods_take_it_and_share_a_connection(helixkv):
    server = helixkv.serve()
    client = filled(server)
    memory, descriptors = client.empty(len(DATA)), len(os.listdir(f"/proc/{server.process.pid}/fd"))
    for _ in range(20):
        assert takes_socket(client) and takes_socket(client, lambda: client.prefetch(CHAIN))
        assert takes_socket(client, lambda: client.get(CHAIN, memory))
        assert takes_socket(client, lambda: client.put(CHAIN, memory))
        with pytest.raises(hx.NotFoundError, match="absent"):
            client.lookup(hx.Chain("absent"))
    assert memory.tobytes() == DATA
    assert len(os.listdir(f"/proc/{server.process.pid}/fd")) <= descriptors
    assert not takes_socket(filled(server, local=False))


def test_requests_on_both_sides_of_a_packets_size(helixkv):
    client = filled(helixkv.serve())
    chains = [hx.Chain("ns", np.append(TOKENS, np.zeros(32768 - 64 - less, int))) for less in range(12)]
    taken = [takes_socket(client, lambda chain=chain: client.lookup(chain)) for chain in chains]
    assert taken == sorted(taken) and not taken[0] and taken[-1]


def test_a_server_that_takes_no_calls_there_gets_grpc(helixkv, monkeypatch):
    monkeypatch.setattr(hx._local_calls, "_KIND", b"\x09")  # as the real one is to an older server
    client = filled(helixkv.serve())
    assert not takes_socket(client)
    found = client.get(CHAIN)
    assert found.local and found.data.tobytes() == DATA


def test_a_server_elsewhere_is_asked_for_its_socket_once(helixkv, monkeypatch):
    server = helixkv.serve()
    filled(server, local=False)

    def refuse(*_):
        raise ConnectionError

    monkeypatch.setattr(hx._local_calls, "connect", refuse)
    client = hx.Client(server.address)
    before = client.stats()["rpc_calls_started"]
    assert all(client.lookup(CHAIN).tokens for _ in range(10))
    assert client.stats()["rpc_calls_started"] == before + 1 + 10 + 1


def test_it_is_taken_again_after_a_restart(helixkv):
    address = f"unix:{helixkv.directory}/s"
    server = helixkv.serve(listen=address, disk="64MiB")
    client = filled(server)
    assert takes_socket(client)
    server.stop()
    helixkv.serve(listen=address, disk="64MiB")
    assert client.lookup(CHAIN).tokens == len(TOKENS)
    wait_until(lambda: takes_socket(client))


def test_a_late_response_reaches_no_other_call(helixkv):
    server = helixkv.serve()
    client = filled(server)
    freeze(server)
    with pytest.raises(hx.DeadlineError, match=server.address):
        client.lookup(CHAIN, timeout=0.05)
    server.process.send_signal(signal.SIGCONT)
    assert client.lookup(hx.Chain("ns", TOKENS[:16])).tokens == 16


def test_a_close_ends_a_call_that_waits(helixkv):
    server = helixkv.serve()
    client = filled(server)
    freeze(server)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.lookup, CHAIN, timeout=10 * PATIENCE_S)
        wait_until(lambda: client._channel._local._running)
        client.close()
        assert isinstance(waiting.exception(PATIENCE_S), hx.UnavailableError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connection_alone(helixkv):
    client = filled(helixkv.serve())
    [link] = client._channel._local._idle
    if not (child := os.fork()):
        try:
            is_right = client.lookup(hx.Chain("ns", TOKENS[:16])).tokens == 16 and link.fileno() < 0
            client._channel._local.close()
            os._exit(not is_right)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert takes_socket(client) and client._channel._local._idle == [link]


def test_each_calls_token_decides(helixkv, raw):
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")])
    filled(server, token=token_of("a"))
    link = raw(place_of(server, token_of("a")))
    for token, namespace, code in [
        (None, "ns", UNAUTHENTICATED),
        ("unknown", "ns", UNAUTHENTICATED),
        (token_of("b"), "ns", NOT_FOUND),
        (token_of("a", "scoped"), "other", DENIED),
    ]:
        link.send(LOOKUP, lookup_in(namespace), token)
        assert link.failure()[0] == code
    link.send(LOOKUP, lookup_in("ns"), token_of("a", "read"))
    packet = link.receive()
    assert packet[0] == 1 and pb.LookupResponse.FromString(packet[1:]).matched_tokens == len(TOKENS)
    with pytest.raises(hx.DeniedError, match="write"):
        hx.Client(server.address, token=token_of("a", "read")).put(CHAIN, DATA)


def test_it_takes_a_ticket_and_so_a_certificate(helixkv, pki, raw):
    server = helixkv.serve(
        f"--tls-cert={pki}/server.pem", f"--tls-key={pki}/server.key", f"--tls-client-ca={pki}/ca.pem"
    )
    client = filled(server, tls=hx.Tls(ca=pki / "ca.pem", cert=pki / "client.pem", key=pki / "client.key"))
    assert takes_socket(client)
    with pytest.raises(hx.UnavailableError):
        hx.Client(server.address, tls=hx.Tls(ca=pki / "ca.pem")).lookup(CHAIN)
    link = raw(pb.GetLocalSocketResponse(name=client._channel._local._place.name, ticket=bytes(16)))
    assert link.answer.startswith(b"\1the ticket is not") and not link.receive()


def test_a_packet_that_is_no_request_ends_its_connection(helixkv, raw):
    server = helixkv.serve()
    client, place = filled(server), place_of(server)
    for packet in [b"short", *(struct.pack("<IHH", 9, *rest) for rest in [(4, 0), (0, 1)]), bytes(128 * KIB + 1)]:
        link = raw(place)
        link.link.send(packet)
        assert not link.receive()
    link = raw(place)
    link.send(LOOKUP, b"\xff\xff")
    assert link.failure()[0] == INVALID
    assert takes_socket(client)


def test_a_tenant_beyond_its_share_of_connections_gets_grpc(helixkv, raw):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))

    server = serve_tenants(helixkv, [tenant(name) for name in "abcd"], preexec_fn=few_files)
    place = place_of(server, token_of("a"))
    links = [raw(place) for _ in range(33)]
    assert [link.answer[0] for link in links] == [0] * 32 + [1]
    full, other = (filled(server, token=token_of(name, "operator")) for name in "ab")
    assert not takes_socket(full) and takes_socket(other)
    links[0].link.close()
    wait_until(lambda: takes_socket(full))


def test_reports_wait_for_a_client_that_reads_late(helixkv, raw):
    server = helixkv.serve()
    client, link = filled(server), raw(place_of(server))
    request, memory = long_get(client)
    link.send(GET, request)
    wait_until(lambda: client.stats()["rpc_calls_stalled"] == 1)
    reports = []
    while (packet := link.receive())[0] == 0:
        reports.append(pb.GetResponse.FromString(packet[1:]))
    assert packet[0] == 1 and memory.tobytes() == DATA
    assert [each.layer_end.layer for each in reports if each.HasField("layer_end")] == list(range(1024))


@pytest.mark.parametrize("event", ["close", "packet", "deadline", "stall", "stop"])
def test_a_call_that_waits_for_its_client_is_ended(helixkv, raw, event):
    server = helixkv.serve(f"--stall-timeout={1 if event == 'stall' else 1000}")
    client, link = filled(server), raw(place_of(server))
    request, _memory = long_get(client)
    link.send(GET, request, timeout_s=0.3 if event == "deadline" else 1000)
    if event not in ("deadline", "stall"):
        wait_until(lambda: client.stats()["rpc_calls_stalled"] == 1)
    if event == "stop":
        server.stop()
        return
    if event == "close":
        link.link.close()
    if event == "packet":
        link.send(LOOKUP, lookup_in("ns"))
    wait_until(lambda: client.stats()["rpc_calls_failed"] == 1 and client.stats()["rpc_leases"] == 0)
    with contextlib.suppress(ConnectionResetError):
        while event != "close" and (packet := link.receive()):
            assert packet[0] != 1


def test_the_tenants_quota_of_calls_holds(helixkv, raw):
    server = serve_tenants(helixkv, [tenant("a", running_calls=1, waiting_calls=1), tenant("b")])
    client, observer = filled(server, token=token_of("a")), filled(server, token=token_of("b", "operator"))
    request, _memory = long_get(client)
    place = place_of(server, token_of("a"))
    wait_until(lambda: observer.stats()["rpc_calls_running"] == 1)
    for state in ("stalled", "waiting"):  # as the connections are of one process, they share its running calls
        raw(place).send(GET, request, token_of("a"))
        wait_until(lambda state=state: observer.stats()[f"rpc_calls_{state}"] == 1)
    with pytest.raises(hx.BusyError, match="this tenant has 1 calls"):
        client.get(CHAIN)
