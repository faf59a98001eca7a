"""Ranges, slices and layer-by-layer gets, as a stock client sees them."""

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, KIB, Client, context, failure, part_of, pb

BLOCKS, BLOCK_BYTES = 60, 256 * KIB
SHAPE, ALL = (BLOCKS, 4, 4), range(4)
TOKENS, DATA = context(BLOCKS, BLOCK_BYTES)


def part(blocks: range, layers: range, heads: range):
    counts = {"blocks": len(blocks), "layers": len(layers), "heads": len(heads)}
    return pb.Part(first_block=blocks.start, first_layer=layers.start, first_head=heads.start, **counts)


def get(client: Client, **fields) -> list:
    return list(client.call("Get", chain=client.chain(TOKENS), **fields))


def put(client: Client, blocks: range, layers: range, heads: range, data: bytes = DATA, **fields):
    data = part_of(data, blocks, layers, heads, SHAPE)
    head, *rest = client.put_requests(TOKENS, data)
    head.MergeFrom(pb.PutRequest(part=part(blocks, layers, heads), **fields))
    return client.stub.Put(iter([head, *rest]), timeout=PATIENCE_S)


def serve(helixkv, *arguments: str, **options):
    server = helixkv.serve(*arguments, **options)
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    return server, client


@pytest.mark.parametrize("dram", ["64MiB", "1MiB", "0"])
def test_any_part_from_any_tier(helixkv, dram: str) -> None:
    _, client = serve(helixkv, dram=dram, disk="128MiB")
    client.put(TOKENS[: 50 * BLOCK_TOKENS], DATA[: 50 * BLOCK_BYTES], durable=True)
    for blocks, layers, heads in [
        (range(60), ALL, ALL),
        (range(7, 41), range(1, 3), ALL),
        (range(49, 70), range(1, 4), range(2, 3)),
        (range(55, 56), ALL, ALL),
    ]:
        cached = range(blocks.start, min(blocks.stop, 50))
        for by_layer in [False, True]:
            responses = get(client, part=part(blocks, layers, heads), by_layer=by_layer)
            exact = b"".join(r.data for r in responses) == part_of(DATA, cached, layers, heads, SHAPE, by_layer)
            assert exact and responses[-1].end.matched_tokens == len(cached) * BLOCK_TOKENS
            start = responses[0].start
            assert (start.blocks, start.row_bytes) == (min(blocks.stop, 60) - blocks.start, len(heads) * 16 * KIB)
            assert [r.layer_end.layer for r in responses if r.HasField("layer_end")] == list(layers) * by_layer


def test_a_block_damaged_in_one_layer_shortens_the_layers_from_there(helixkv) -> None:
    server, client = serve(helixkv, disk="128MiB")
    client.put(TOKENS, DATA, durable=True)
    server.stop()
    helixkv.flip_bit(part_of(DATA, [21], [2], [0], SHAPE)[:32])

    _, client = serve(helixkv, disk="128MiB")
    layer_data, counts = b"", []
    responses = get(client, by_layer=True)
    for response in responses:
        layer_data += response.data
        if response.HasField("layer_end"):
            counts.append(response.layer_end.matched_tokens // BLOCK_TOKENS)
            exact = layer_data == part_of(DATA, range(counts[-1]), [response.layer_end.layer], ALL, SHAPE)
            assert exact
            layer_data = b""
    assert counts[2:] == [21, 21] and counts == sorted(counts, reverse=True)
    assert responses[-1].end.matched_tokens == 21 * BLOCK_TOKENS


def test_slices_join_only_under_one_write_id(helixkv) -> None:
    _, client = serve(helixkv)
    blocks, other = range(BLOCKS), bytes(len(DATA))
    assert put(client, blocks, ALL, range(1), write_id=1).stored_tokens == 0
    assert put(client, blocks, ALL, range(1, 4), other, write_id=2).stored_tokens == 0
    assert put(client, blocks, range(3), range(1, 4), write_id=1).stored_tokens == 0
    assert put(client, blocks, range(3, 4), range(1, 4), write_id=1).new_tokens == len(TOKENS)
    assert client.exact_prefix(TOKENS, DATA) == BLOCKS


def test_a_lone_slice_gives_its_room_back(helixkv) -> None:
    _, client = serve(helixkv, "--stall-timeout", "1", dram="15MiB")
    put(client, range(BLOCKS), ALL, range(1), write_id=1)
    whole = context(BLOCKS, BLOCK_BYTES, seed=1)
    wait_until(lambda: client.stub.Put.future(client.put_requests(*whole)).code() == StatusCode.OK)
    assert client.exact_prefix(*whole) == BLOCKS


def test_a_put_goes_on_from_the_cached_prefix(helixkv) -> None:
    _, client = serve(helixkv, disk="128MiB")
    client.put(TOKENS[: 20 * BLOCK_TOKENS], DATA[: 20 * BLOCK_BYTES])
    assert put(client, range(21, BLOCKS), ALL, ALL).new_tokens == 0
    stored = put(client, range(20, BLOCKS), ALL, ALL, durable=True)
    assert (stored.stored_tokens, stored.new_tokens) == (len(TOKENS), 40 * BLOCK_TOKENS)
    assert client.exact_prefix(TOKENS, DATA) == BLOCKS


def test_bad_parts(helixkv) -> None:
    _, client = serve(helixkv)
    for fields in [{"first_layer": 4}, {"layers": 5}, {"first_head": 1, "heads": 2**32 - 1}]:
        assert failure(get, client, part=pb.Part(**fields))[0] == StatusCode.INVALID_ARGUMENT
    assert get(client, part=pb.Part(first_block=2**64 - 1, blocks=2**64 - 1))[-1].end.matched_tokens == 0
    assert "write id" in failure(put, client, range(BLOCKS), range(1), ALL)[1]
    assert "reach the end" in failure(put, client, range(5), ALL, ALL)[1]
    put(client, range(BLOCKS), range(2), ALL, write_id=1)
    assert "overlaps" in failure(put, client, range(BLOCKS), range(1, 3), ALL, write_id=1)[1]
