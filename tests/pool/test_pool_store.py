"""What is put through one node is got through any other."""

import pytest
from pool.samples import BLOCK_BYTES, BLOCKS, SHARD_BLOCKS, SIZE, Code, sample, start
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, MIB, context, failure, part_of, pb
from support.pool import Pool

SHAPE = (BLOCKS, 4, 4)


def fetch(client, chain, **fields) -> bytes:
    return b"".join(response.data for response in client.call("Get", chain=chain, **fields))


def put(client, chain, data, **fields):
    request = pb.PutRequest(chain=chain, total_bytes=len(data), data=data, **fields)
    return client.stub.Put(iter([request]), timeout=PATIENCE_S)


@pytest.fixture(scope="module")
def nodes(build_dir, tmp_path_factory):
    """Three with a share and one without, for all tests here, each of which has its own seeds."""
    pool = Pool(build_dir / "helixkv", tmp_path_factory.mktemp("pool"))
    try:
        yield start(pool) + pool.start(1, disk="0")
    finally:
        pool.close()


@pytest.fixture
def clients(nodes):
    return [node.client for node in nodes]


def test_whole_chains_and_their_prefixes(nodes, clients):
    for seed, writer in enumerate(clients):
        tokens, data = sample(seed)
        stored = writer.put(tokens, data, durable=seed % 2)
        assert stored.stored_tokens == stored.new_tokens == len(tokens)
        for reader in clients:
            assert reader.exact_prefix(tokens, data) == BLOCKS
            assert reader.lookup(tokens).matched_tokens == len(tokens)
    reader, branch = clients[0], tokens[: 70 * BLOCK_TOKENS] + [7] * 2000
    assert reader.put(tokens, data).new_tokens == 0
    assert reader.get(branch) == (70 * BLOCK_TOKENS, data[: 70 * BLOCK_BYTES])
    assert reader.get(tokens, salt=b"pepper") == reader.get([7] * 2000) == (0, b"")
    assert nodes[3].stat("pool_hit_bytes") >= 3 * SIZE


def test_each_shard_is_on_its_two_owners_and_no_other(nodes, clients):
    tokens, data = sample(10)
    clients[3].put(tokens, data, durable=True)
    located = nodes[0].call("Locate", chain=clients[0].chain(tokens))
    assert located.run_blocks == SHARD_BLOCKS and len(located.runs) == 4
    for number, owners in enumerate(nodes[1].owners(tokens)):
        chain = clients[0].chain(tokens[number * SHARD_BLOCKS * BLOCK_TOKENS :][: SHARD_BLOCKS * BLOCK_TOKENS])
        chain.run.parent = located.runs[number].parent
        own = data[number * SHARD_BLOCKS * BLOCK_BYTES :][: SHARD_BLOCKS * BLOCK_BYTES]
        holders = {node.address for node in nodes[:3] if fetch(node.client, chain) == own}
        assert holders == set(owners) and len(holders) == 2


@pytest.mark.parametrize("by_layer", [False, True])
def test_parts(clients, by_layer):
    tokens, data = sample(11)
    clients[0].put(tokens, data)
    parts = [(range(BLOCKS), range(4), range(4)), (range(60, 131), range(1, 3), range(2, 3))]
    parts += [(range(64, 128), range(3, 4), range(4)), (range(199, 200), range(4), range(1, 4))]
    for reader, (blocks, layers, heads) in zip(clients, parts, strict=True):
        part = pb.Part(first_block=blocks.start, blocks=len(blocks), first_layer=layers.start, layers=len(layers))
        part.first_head, part.heads = heads.start, len(heads)
        got = fetch(reader, reader.chain(tokens), part=part, by_layer=by_layer)
        exact = got == part_of(data, blocks, layers, heads, SHAPE, by_layer)
        assert exact, part


def test_a_chain_grows_through_different_nodes(clients):
    tokens, data = sample(12)
    for writer, first, end in zip(clients, [0, 10, 64, 130], [10, 64, 130, BLOCKS], strict=True):
        chain, tail = writer.chain(tokens[: end * BLOCK_TOKENS]), data[first * BLOCK_BYTES : end * BLOCK_BYTES]
        stored = put(writer, chain, tail, part=pb.Part(first_block=first))
        assert (stored.stored_tokens, stored.new_tokens) == (end * BLOCK_TOKENS, (end - first) * BLOCK_TOKENS)
        assert [reader.exact_prefix(tokens, data) for reader in clients] == [end] * 4


def test_slices_through_different_nodes_join(clients):
    tokens, data = sample(13)
    for head, writer in enumerate(clients):
        assert clients[0].get(tokens) == (0, b"")
        piece = part_of(data, range(BLOCKS), range(4), [head], SHAPE)
        put(writer, writer.chain(tokens), piece, part=pb.Part(first_head=head, heads=1), write_id=5)
    assert [reader.exact_prefix(tokens, data) for reader in clients] == [BLOCKS] * 4


def test_extras_set_blocks_apart(clients):
    tokens, data = sample(14)

    def chain(value):
        return pb.Chain(namespace="ns", token_ids=tokens, extras=[pb.BlockExtra(block=70, value=value)])

    put(clients[0], chain(b"cat"), data)
    for reader in clients:
        exact = fetch(reader, chain(b"cat")) == data
        assert exact and len(fetch(reader, chain(b"dog"))) == 70 * BLOCK_BYTES
        assert reader.exact_prefix(tokens, data) == 70


def test_opaque_blocks(clients):
    clients[1].call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=1000))
    keys, data = [b"page %d" % i for i in range(12)], sample(15)[1][:12000]
    put(clients[0], pb.Chain(namespace="pages", keys=keys), data)
    for first, reader in enumerate(clients):
        assert fetch(reader, pb.Chain(namespace="pages", keys=[*keys[first:], b"no", keys[0]])) == data[first * 1000 :]
    assert clients[2].call("Delete", chain=pb.Chain(namespace="pages", keys=keys[5:6])).deleted_blocks == 1
    assert fetch(clients[3], pb.Chain(namespace="pages", keys=keys)) == data[:5000]


def test_a_context_larger_than_a_nodes_dram(clients):
    clients[0].create(MIB, "large")
    tokens, data = context(20, MIB)
    clients[0].put(tokens, data, durable=True, namespace="large")
    assert clients[1].exact_prefix(tokens, data, namespace="large") == 20


def test_a_delete_reaches_every_node(clients):
    tokens, data = sample(16)
    clients[0].put(tokens, data)
    assert clients[1].call("Delete", chain=clients[1].chain(tokens), first_block=100).deleted_blocks == BLOCKS - 100
    assert [reader.exact_prefix(tokens, data) for reader in clients] == [100] * 4


def test_namespaces_are_the_pools(clients):
    tokens, data = sample(17)
    clients[0].create(BLOCK_BYTES, "brief")
    assert failure(clients[1].create, 2 * BLOCK_BYTES, "brief")[0] == Code.ALREADY_EXISTS
    clients[2].put(tokens, data, namespace="brief")
    clients[3].call("DeleteNamespace", name="brief")
    for client in clients:
        wait_until(lambda c=client: "brief" not in [space.name for space in c.call("ListNamespaces").namespaces])
    clients[1].create(BLOCK_BYTES, "brief")
    assert [reader.get(tokens, namespace="brief")[0] for reader in clients] == [0] * 4


def test_data_of_the_wrong_size_is_refused(clients):
    tokens, data = sample(18)
    assert failure(clients[0].put, tokens, data[:-1])[0] == Code.INVALID_ARGUMENT
    assert failure(clients[0].put, tokens, data, namespace="none")[0] == Code.NOT_FOUND
