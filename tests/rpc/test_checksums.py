"""Checksums on the wire, against Python's xxhash."""

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S
from support.grpc_client import KIB, MIB, Client, context, failure, part_of, pb
from xxhash import xxh3_64_intdigest as xxh3

BLOCK_BYTES, BLOCKS = 360 * KIB, 8


@pytest.fixture
def client(helixkv):
    client = Client(helixkv.serve().address)
    client.create(BLOCK_BYTES)
    return client


def test_a_checked_get_has_a_checksum_with_all_data(client):
    tokens, data = context(BLOCKS, BLOCK_BYTES)
    client.put(tokens, data)
    some_heads = part_of(data, range(BLOCKS), range(4), range(1, 3), (BLOCKS, 4, 4))
    for part, expected in [(None, data), (pb.Part(first_head=1, heads=2), some_heads)]:
        pieces = [each for each in client.call("Get", chain=client.chain(tokens), part=part, checked=True) if each.data]
        assert [piece.checksum for piece in pieces] == [xxh3(piece.data) for piece in pieces]
        assert xxh3(b"".join(piece.data for piece in pieces)) == xxh3(expected)
    assert not any(each.checksum for each in client.call("Get", chain=client.chain(tokens)))


@pytest.mark.parametrize("damaged", [0, 2])
def test_a_put_verifies_each_message(client, damaged):
    tokens, data = context(BLOCKS, BLOCK_BYTES)
    requests = [pb.PutRequest(data=data[at : at + MIB]) for at in range(0, len(data), MIB)]
    requests[0].MergeFrom(pb.PutRequest(chain=client.chain(tokens), total_bytes=len(data)))
    for request in requests:
        request.checksum = xxh3(request.data)
    sound = requests[damaged].data
    requests[damaged].data = bytes([sound[0] ^ 1]) + sound[1:]
    code, text = failure(client.stub.Put, iter(requests), timeout=PATIENCE_S)
    assert code == StatusCode.DATA_LOSS and "checksum" in text
    assert client.exact_prefix(tokens, data) <= damaged * MIB // BLOCK_BYTES
    requests[damaged].data = sound
    client.stub.Put(iter(requests), timeout=PATIENCE_S)
    assert client.exact_prefix(tokens, data) == BLOCKS


def test_a_request_with_its_own_checksum_is_verified_and_answered_in_kind(client):
    tokens, data = context(BLOCKS, BLOCK_BYTES)
    client.put(tokens, data)
    lookup = client.channel.unary_unary("/helixkv.v1.Store/Lookup")
    request = pb.LookupRequest(chain=client.chain(tokens)).SerializeToString()

    def checksum_field(rest):
        return b"\xf9\x7f" + xxh3(rest).to_bytes(8, "little")

    plain = lookup(request, timeout=PATIENCE_S)
    assert pb.LookupResponse.FromString(plain).matched_tokens == len(tokens)
    assert lookup(checksum_field(request) + request, timeout=PATIENCE_S) == checksum_field(plain) + plain
    for place in range(0, len(request), 37):
        damaged = bytearray(request)
        damaged[place] ^= 1 << place % 8
        assert failure(lookup, checksum_field(request) + damaged, timeout=PATIENCE_S)[0] == StatusCode.DATA_LOSS
