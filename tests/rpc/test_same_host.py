"""The same-host protocol, spoken by the standard library and stock grpcio."""

import contextlib
import fcntl
import mmap
import os
import queue
import resource
import socket
import struct
from pathlib import Path

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, KIB, MIB, Client, context, failure, part_of, pb

BLOCKS, BLOCK_BYTES = 40, 256 * KIB
TOKENS, DATA = context(BLOCKS, BLOCK_BYTES)


def memfd(size: int, seals: int = fcntl.F_SEAL_SHRINK) -> int:
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def offer(place, fds: list[int], packet: bytes | None = None) -> tuple[socket.socket, bytes]:
    """The connection and the server's answer. It closes `fds`."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect("\0" + place.name)
    link.settimeout(PATIENCE_S)
    with contextlib.suppress(BrokenPipeError):  # if it is refused at once
        socket.send_fds(link, [packet or b"\1" + place.ticket], fds)
    for fd in fds:
        os.close(fd)
    return link, link.recv(1024)


class Buffer:
    def __init__(self, client: Client, size: int, kind: bytes = b"\1") -> None:
        fd = memfd(size)
        self.client, self.bytes = client, mmap.mmap(fd, size)
        place = client.call("GetLocalSocket")
        self.link, answer = offer(place, [fd], kind + place.ticket)
        assert answer[0] == 0, answer
        self.handle = answer[1:]

    def region(self, **fields):
        return pb.Region(**{"handle": self.handle, "size": len(self.bytes), **fields})

    def get(self, by_layer: bool = False, **region) -> int:
        request = pb.GetRequest(chain=self.client.chain(TOKENS), by_layer=by_layer, region=self.region(**region))
        return list(self.client.stub.GetLocal(iter([request]), timeout=PATIENCE_S))[-1].end.matched_tokens

    def put(self, *later, **region):
        chain = self.client.chain(TOKENS, salt=b"local")
        first = pb.PutRequest(chain=chain, total_bytes=len(DATA), region=self.region(**region))
        return list(self.client.stub.PutLocal(iter([first, *later]), timeout=PATIENCE_S))[-1]

    def open_ring(self, **region):
        """The requests' queue, which None ends, and the responses."""
        requests: queue.Queue = queue.Queue()
        requests.put(pb.GetRequest(chain=self.client.chain(TOKENS), region=self.region(ring=True, **region)))
        return requests, self.client.stub.GetLocal(iter(requests.get, None), timeout=PATIENCE_S)


class SocketRing(Buffer):
    def __init__(self, client: Client, size: int) -> None:
        super().__init__(client, size, b"\3")

    def start(self, method: str, transfer: int = 0):
        region = self.region(ring=True, transfer=transfer)
        if method == "GetLocal":
            request = pb.GetRequest(chain=self.client.chain(TOKENS), region=region)
        else:
            request = pb.PutRequest(
                chain=self.client.chain(TOKENS, salt=b"local"), total_bytes=len(DATA), region=region
            )
        return getattr(self.client.stub, method)(iter([request]), timeout=PATIENCE_S)

    def tell(self, moved: int, transfer: int = 0) -> None:
        self.link.send(struct.pack("<QQQ", transfer, moved, 0))

    def hear(self) -> tuple[int, int, int]:
        return struct.unpack("<QQQ", self.link.recv(100))


@pytest.fixture
def client(helixkv):
    """Its server holds one context, which must outlast the test."""
    client = Client(helixkv.serve("--stall-timeout", "3600").address)
    client.create(BLOCK_BYTES)
    client.put(TOKENS, DATA)
    yield client
    assert client.exact_prefix(TOKENS, DATA) == BLOCKS


def test_round_trip_at_an_odd_offset_past_4_gib(client: Client) -> None:
    offset = (1 << 32) + 13
    buffer = Buffer(client, offset + len(DATA) + 1)
    assert buffer.get(offset=offset, size=len(DATA)) == len(TOKENS)
    exact = buffer.bytes[offset - 1 :] == b"\0" + DATA + b"\0"
    assert exact
    assert buffer.put(offset=offset, size=len(DATA)).new_tokens == len(TOKENS)
    assert client.exact_prefix(TOKENS, DATA, salt=b"local") == BLOCKS


def test_a_ring_of_any_size(client: Client) -> None:
    buffer, got = Buffer(client, 300_007), bytearray()
    requests, responses = buffer.open_ring()
    for response in responses:
        if response.moved_bytes > len(got):
            place = len(got) % len(buffer.bytes)
            got += (buffer.bytes[:] * 2)[place : place + response.moved_bytes - len(got)]
            requests.put(pb.GetRequest(moved_bytes=len(got)))
        if response.HasField("end"):
            requests.put(None)
    exact = got == DATA
    assert exact


def test_a_ring_with_positions_on_its_socket(client: Client) -> None:
    ring, got, is_last = SocketRing(client, 300_007), bytearray(), False
    size, responses = len(ring.bytes), ring.start("GetLocal", transfer=4)
    while not is_last:
        transfer, moved, is_last = ring.hear()
        assert transfer == 4 and len(got) <= moved <= len(got) + size
        got += (ring.bytes[:] * 2)[len(got) % size :][: moved - len(got)]
        ring.tell(moved, transfer=4)
    exact = got == DATA
    assert exact and list(responses)[-1].end.matched_tokens == len(TOKENS)

    responses, sent, taken, is_last = ring.start("PutLocal", transfer=5), 0, 0, False
    while not is_last:  # the get's last packet is still on the socket, and must not count
        while piece := DATA[sent : min(taken + size, sent - sent % size + size)]:
            ring.bytes[sent % size : sent % size + len(piece)] = piece
            sent += len(piece)
            ring.tell(sent, transfer=5)
        _, taken, is_last = ring.hear()
    assert list(responses)[-1].new_tokens == len(TOKENS)
    assert client.exact_prefix(TOKENS, DATA, salt=b"local") == BLOCKS


@pytest.mark.parametrize("method", ["GetLocal", "PutLocal"])
def test_misuse_of_such_a_ring(client: Client, method: str) -> None:
    for misuse, code in [
        (lambda ring: ring.tell(2 * MIB), StatusCode.INVALID_ARGUMENT),
        (lambda ring: ring.link.send(bytes(8)), StatusCode.UNAVAILABLE),
        (lambda ring: ring.link.close(), StatusCode.UNAVAILABLE),
    ]:
        ring = SocketRing(client, MIB)
        assert "as a ring" in failure(ring.get)[1]
        responses = ring.start(method)
        wait_until(lambda: client.stats()["rpc_calls_stalled"] == 1)
        assert "one call at a time" in failure(list, ring.start(method, transfer=1))[1]
        misuse(ring)
        assert failure(list, responses)[0] == code
        ring.link.close()
    wait_until(lambda: client.stats()["rpc_leases"] == client.stats()["rpc_buffers"] == 0)
    assert client.stats()["rpc_calls_stalled"] == client.lookup(TOKENS, salt=b"local").matched_tokens == 0


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_damaged_block_ends_the_match(helixkv, by_layer: bool) -> None:
    server = helixkv.serve(disk="128MiB")
    Client(server.address).create(BLOCK_BYTES)
    Client(server.address).put(TOKENS, DATA, durable=True)
    server.stop()
    shape = (BLOCKS, 4, 4)
    helixkv.flip_bit(part_of(DATA, [21], [2], [0], shape)[:32])
    buffer = Buffer(Client(helixkv.serve(disk="128MiB").address), len(DATA))
    assert buffer.get(by_layer) == 21 * BLOCK_TOKENS
    expected = part_of(DATA, range(BLOCKS), range(4), range(4), shape, by_layer)
    pieces = 4 if by_layer else 1
    for start in range(0, len(DATA), len(DATA) // pieces):
        matched = slice(start, start + 21 * BLOCK_BYTES // pieces)
        exact = buffer.bytes[matched] == expected[matched]
        assert exact


def test_bad_registrations(client: Client, tmp_path: Path) -> None:
    place = client.call("GetLocalSocket")
    for fds, packet, words in [
        ([memfd(MIB, fcntl.F_SEAL_GROW)], None, "F_SEAL_SHRINK"),
        ([os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)], None, "memfd"),
        ([memfd(0)], None, "empty"),
        ([memfd(MIB, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)], None, "for writing"),
        ([memfd(1 << 50)], None, "more than this host's"),
        ([memfd(MIB)], b"\1" + bytes(16), "ticket"),
        ([memfd(MIB)], b"\2" + place.ticket, "a registration is"),
        ([memfd(MIB)], b"\1" + place.ticket + b"more", "a registration is"),
        ([], None, "one descriptor"),
    ]:
        link, answer = offer(place, fds, packet)
        with link:
            assert answer[0] == 1 and words in answer.decode() and link.recv(1) == b""
    assert client.stats()["rpc_buffer_bytes"] == 0


def test_registrations_are_capped_and_end_with_their_sockets(helixkv) -> None:
    server = helixkv.serve()
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (4 * 600, 4 * 600))
    client = Client(server.address)
    place = client.call("GetLocalSocket")
    links, answers = zip(*(offer(place, [memfd(4 * KIB)]) for _ in range(601)), strict=True)
    assert [answer[0] for answer in answers] == [0] * 600 + [1] and b"600 buffers" in answers[-1]
    wait_until(lambda: len(os.listdir(f"/proc/{server.process.pid}/task")) < 300)  # a buffer keeps no thread
    for link in links:
        link.close()
    wait_until(lambda: client.stats()["rpc_buffers"] == client.stats()["rpc_buffer_bytes"] == 0)


def test_bad_regions(client: Client) -> None:
    buffer = Buffer(client, len(DATA))
    for region in [
        {"offset": 1},
        {"offset": 2**64 - 1, "size": 2},
        {"offset": 2, "size": 2**64 - 1},
        {"size": len(DATA) - 1},
        {"size": 0, "ring": True},
        {"size": MIB, "ring": True},  # and no more requests
        {"handle": b"short"},
    ]:
        assert failure(buffer.get, **region)[0] == failure(buffer.put, **region)[0] == StatusCode.INVALID_ARGUMENT
    assert failure(buffer.get, handle=bytes(16))[0] == StatusCode.UNAVAILABLE
    for later in [pb.PutRequest(moved_bytes=MIB + 1), pb.PutRequest(data=b"x")]:
        assert failure(buffer.put, later, size=MIB, ring=True)[0] == StatusCode.INVALID_ARGUMENT
    requests, responses = buffer.open_ring(size=MIB)
    requests.put(pb.GetRequest(moved_bytes=2 * MIB))
    assert failure(list, responses)[0] == StatusCode.INVALID_ARGUMENT
    requests.put(None)
    assert client.lookup(TOKENS, salt=b"local").matched_tokens == 0


def test_a_cancel_is_confirmed_only_when_the_call_has_let_go(client: Client) -> None:
    buffer = Buffer(client, len(DATA))
    requests, responses = buffer.open_ring(size=MIB, transfer=5)
    while next(responses).moved_bytes < MIB:
        pass
    buffer.bytes[:MIB] = bytes(MIB)
    for transfer in [5, 6]:
        buffer.link.send(struct.pack("<Q", transfer))
    assert buffer.link.recv(8) == struct.pack("<Q", 6)
    requests.put(pb.GetRequest(moved_bytes=MIB))
    assert buffer.link.recv(8) == struct.pack("<Q", 5)
    assert failure(list, responses)[0] == StatusCode.UNAVAILABLE
    requests.put(None)

    assert "was cancelled" in failure(buffer.get, transfer=6)[1]  # the cancel overtook it
    assert not any(buffer.bytes[:MIB])
    assert buffer.get(transfer=7) == len(TOKENS)


def test_a_cancel_with_a_descriptor_ends_the_registration(client: Client) -> None:
    buffer = Buffer(client, MIB)
    socket.send_fds(buffer.link, [bytes(8)], [buffer.link.fileno()])
    with contextlib.suppress(ConnectionResetError):
        assert buffer.link.recv(8) == b""
    assert client.stats()["rpc_buffers"] == 0


def test_a_client_that_goes_in_mid_get_leaves_nothing(client: Client) -> None:
    buffer = Buffer(client, MIB)
    requests, responses = buffer.open_ring()
    next(responses)
    assert client.stats()["rpc_leases"] > 0
    buffer.link.close()
    responses.cancel()
    requests.put(None)
    wait_until(lambda: client.stats()["rpc_leases"] == client.stats()["rpc_buffers"] == 0)


def test_a_stalled_ring_is_ended_and_its_buffer_cannot_hold_up_a_stop(helixkv) -> None:
    server = helixkv.serve("--stall-timeout", "1")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    client.put(TOKENS, DATA)
    buffer = Buffer(client, MIB)
    requests, responses = buffer.open_ring()
    assert failure(list, responses)[0] == StatusCode.DEADLINE_EXCEEDED
    requests.put(None)
    ring = SocketRing(client, MIB)
    assert failure(list, ring.start("GetLocal"))[0] == StatusCode.DEADLINE_EXCEEDED
    while not ring.hear()[2]:
        pass
    server.stop()
    assert buffer.link.recv(8) == b""
