"""Where a pool puts forks and popular prefixes, and how many calls and bytes its puts, lookups and gets cost."""

import random

import helixkv as hx
import numpy as np
import pytest
from pool.samples import BLOCK_BYTES, BLOCKS, SHARD_BLOCKS, sample, start
from pool.test_pool_groups import SLIDING, client_of, named, read_context
from pool.test_pool_store import fetch, put
from support.binary import wait_until
from support.get_probe import DIRECT, Probe
from support.groups import Model
from support.grpc_client import BLOCK_TOKENS, pb
from support.paged_engine import PagedEngine
from support.pool import Pool, get_context

OWNERS, FORKS, PROMPT_BLOCKS, OWN_BLOCKS = 4, 30, 10, 20


@pytest.fixture(scope="module")
def pool(build_dir, tmp_path_factory):
    """The last member has no share. Each test has its own seeds."""
    pool = Pool(build_dir / "helixkv", tmp_path_factory.mktemp("pool"))
    pool.peer_timeout_s = 3600  # so that nothing is moved meanwhile
    try:
        start(pool, OWNERS, "--http=127.0.0.1:0")
        pool.start(1, disk="0")
        yield pool
    finally:
        pool.close()


def blocks_on(pool, namespace="ns"):
    return [node.client.call("GetNamespace", name=namespace).namespace.blocks for node in pool.nodes]


def gain(before, after):
    return [now - then for then, now in zip(before, after, strict=True)]


def moved_bytes(pool):
    return pool.total("pool_sent_bytes") + pool.total("pool_hit_bytes")


def joined(*parts):
    return [token for tokens, _ in parts for token in tokens], b"".join(data for _, data in parts)


def put_from(client, whole, first_block, **fields):
    tokens, data = whole
    part = pb.Part(first_block=first_block)
    return put(client, client.chain(tokens), data[first_block * BLOCK_BYTES :], part=part, **fields)


@pytest.mark.parametrize(("seed", "way"), [(1000, "whole"), (2000, "after a lookup"), (3000, "named")])
def test_the_forks_of_one_prompt_spread_over_all_members(pool, seed, way):
    forks = [joined(sample(seed, PROMPT_BLOCKS), sample(seed + 1 + nth, OWN_BLOCKS)) for nth in range(FORKS)]
    before = blocks_on(pool)
    for nth, fork in enumerate(forks):
        writer = pool.nodes[nth % len(pool.nodes)].client
        first = writer.lookup(fork[0]).matched_tokens // BLOCK_TOKENS if way == "after a lookup" else 0
        stored = put_from(writer, fork, first, **(named(f"fork{nth}") if way == "named" else {}))
        assert stored.stored_tokens == len(fork[0])
    shares = gain(before, blocks_on(pool))[:OWNERS]
    assert min(shares) > PROMPT_BLOCKS and sum(shares) == 2 * FORKS * OWN_BLOCKS + OWNERS * PROMPT_BLOCKS
    for nth, fork in enumerate(forks):
        reader = pool.nodes[(nth + 2) % len(pool.nodes)].client
        assert reader.lookup(fork[0]).matched_tokens == len(fork[0])
        exact = (get_context(reader, f"fork{nth}")[1] if way == "named" else reader.get(fork[0])[1]) == fork[1]
        assert exact

    for nth, fork in enumerate(forks[:8]):  # each stays where it is as it grows
        for turn in range(2):
            first, fork, sent = (
                len(fork[1]) // BLOCK_BYTES,
                joined(fork, sample(turn, 3)),
                pool.total("pool_sent_bytes"),
            )
            put_from(pool.nodes[turn].client, fork, first, **(named(f"fork{nth}") if way == "named" else {}))
            assert pool.total("pool_sent_bytes") - sent == 2 * 3 * BLOCK_BYTES
        listed = set(pool.nodes[0].owners(fork[0])[0])
        chain = pool.nodes[0].client.chain(fork[0])
        chain.run.parent = pool.nodes[0].call("Locate", chain=pool.nodes[0].client.chain(fork[0])).runs[0].parent
        holders = {node.address for node in pool.nodes if fetch(node.client, chain) == fork[1]}
        assert len(holders) == 2 and holders & listed
    assert pool.total("pool_restored_bytes") == 0


def test_forks_spread_with_layer_groups(pool):
    model, clients = Model(SLIDING, "forks"), [client_of(node) for node in pool.nodes]
    clients[0].create_groups(model)
    forks = [[*range(20), *[1000 + nth] * 40] for nth in range(FORKS)]
    for nth, tokens in enumerate(forks):
        fields = named(f"groups{nth}") if nth % 2 else {"durable": nth % 4 == 2}
        assert clients[nth % 5].save(model, tokens, 20 if nth else 0, **fields).stored_tokens == len(tokens)
    assert min(blocks_on(pool, "forks")[:OWNERS]) >= 60
    for nth, tokens in enumerate(forks):
        reader = clients[(nth + 1) % 5]
        assert (read_context(reader, model, f"groups{nth}") if nth % 2 else reader.resume(model, tokens)) == 60


@pytest.mark.parametrize(("seed", "fields"), [(10, {"durable": True}), (11, named("grows"))], ids=["durable", "named"])
def test_a_durable_put_sends_only_what_is_new(pool, seed, fields):
    tokens, data = sample(seed)
    client, had = pool.nodes[-1].client, 0
    for end, sends_all in (70, False), (SHARD_BLOCKS * 2, False), (150, False), (155, True), (BLOCKS, True):
        before = moved_bytes(pool)
        grown = tokens[: end * BLOCK_TOKENS], data[: end * BLOCK_BYTES]
        stored = put_from(client, grown, 0 if sends_all else had, **(fields if had else {}))
        assert (stored.stored_tokens, stored.new_tokens) == (end * BLOCK_TOKENS, (end - had) * BLOCK_TOKENS)
        assert moved_bytes(pool) - before == 2 * (end - had) * BLOCK_BYTES
        had = end
    assert client.exact_prefix(tokens, data) == BLOCKS


def test_opaque_blocks_cost_one_call_to_each_member(pool):
    client, count = pool.nodes[-1].client, 700
    client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=3000))
    keys, data = [b"%d" % nth for nth in range(count + 100)], random.Random(1).randbytes(3000 * (count + 100))
    chain = pb.Chain(namespace="pages", keys=keys[:count])

    def calls_for(work):
        before = [node.calls() for node in pool.nodes[:OWNERS]]
        work()
        return max(gain(before, [node.calls() for node in pool.nodes[:OWNERS]]))

    def check_put():
        assert put(client, chain, data[: count * 3000]).new_tokens == count

    def check_lookup():
        assert client.call("Lookup", chain=pb.Chain(namespace="pages", keys=keys)).matched_tokens == count

    def check_get():
        exact = fetch(client, chain) == data[: count * 3000]
        assert exact

    # A call is counted just after its answer, so the one before may be too.
    assert [calls_for(work) <= 2 for work in (check_put, check_lookup, check_get)] == [True] * 3
    assert sum(blocks_on(pool, "pages")) == 2 * count
    assert client.call("Prefetch", chain=chain).match.matched_tokens == count

    before, chain = moved_bytes(pool), pb.Chain(namespace="pages", keys=keys)
    assert put(client, chain, data[650 * 3000 :], part=pb.Part(first_block=650), durable=True).new_tokens == 100
    assert moved_bytes(pool) - before == 2 * 100 * 3000
    client.call("Delete", chain=pb.Chain(namespace="pages", keys=keys[500:501]))
    for node in pool.nodes:
        assert fetch(node.client, chain) == data[: 500 * 3000]
        assert fetch(node.client, chain, part=pb.Part(first_block=501)) == data[501 * 3000 :]


def test_a_popular_prefix_is_copied_to_its_readers_members_and_a_delete_reaches_them(pool):
    prompt, before = sample(20, 40), blocks_on(pool)
    pool.nodes[0].client.put(*prompt)

    def read_forks():
        for nth, node in enumerate(pool.nodes):
            assert node.client.get(prompt[0] + [nth] * 160) == (len(prompt[0]), prompt[1])
        return gain(before, blocks_on(pool))

    assert sum(read_forks()) == 2 * 40
    wait_until(lambda: read_forks() == [40] * len(pool.nodes))
    fetched = pool.total("pool_hit_bytes")
    assert [node.client.exact_prefix(*prompt) for node in pool.nodes] == [40] * len(pool.nodes)
    assert pool.total("pool_hit_bytes") == fetched

    deleter = pool.nodes[1].client
    assert deleter.call("Delete", chain=deleter.chain(prompt[0]), first_block=15).deleted_blocks == 25
    assert gain(before, blocks_on(pool)) == [15] * len(pool.nodes)
    assert [node.client.exact_prefix(*prompt) for node in pool.nodes] == [15] * len(pool.nodes)


def test_direct_reads_of_a_popular_prefix_spread_over_all_members(pool, helixkv):
    tokens, data = sample(21, 40)
    pool.nodes[0].client.put(tokens, data)
    before = [node.stat("dram_hit_bytes") for node in pool.nodes]
    with Probe(helixkv, pool.nodes[-1].address, tokens, data, (40, 4, 4)) as probe:

        def read_once():
            result = probe.get()
            assert (result.blocks, result.path) == (40, DIRECT)
            return min(gain(before, [node.stat("dram_hit_bytes") for node in pool.nodes]))

        wait_until(read_once)


def test_a_paged_load_streams_by_layer_and_stores_nothing(pool):
    entry, count = pool.nodes[-1], 150
    engine = PagedEngine(
        entry.server, [("lpbhtd", np.uint16)] * 2, {"l": 4, "p": count, "b": 1, "h": 4, "t": 16, "d": 4}
    )
    tokens, data = sample(22, count)
    entry.client.put(tokens[: 140 * BLOCK_TOKENS], data[: 140 * BLOCK_BYTES])
    before, pages = blocks_on(pool), random.Random(2).sample(range(count), count)
    with engine.buffer.load(hx.Chain("ns", tokens), hx.Part(), pages) as load:
        assert [load.wait(layers) for layers in range(1, 5)] == [140] * 4 and load.finish() == 140
    assert engine.rows(pages[:140]).tobytes() == data[: 140 * BLOCK_BYTES]
    assert blocks_on(pool) == before


def test_a_popular_resume_point_is_copied_in_all_its_groups(pool):
    model, client, tokens = Model(SLIDING, "popular"), client_of(pool.nodes[-1]), list(range(400))
    client.create_groups(model)
    client.save(model, tokens)
    wait_until(lambda: client.resume(model, tokens) == 400 and blocks_on(pool, "popular")[-1] == len(model.stored))
    fetched = pool.total("pool_hit_bytes")
    assert client.resume(model, tokens) == 400 and pool.total("pool_hit_bytes") == fetched
    client_of(pool.nodes[0]).call("Delete", chain=client.chain(tokens, "popular"))
    assert sum(blocks_on(pool, "popular")) == 0


def test_a_search_that_takes_several_calls_to_each_member_finds_every_block(pool):
    client, count = pool.nodes[-1].client, 5000
    client.call("CreateNamespace", name="many", spec=pb.NamespaceSpec(opaque_block_bytes=8))
    chain = pb.Chain(namespace="many", keys=[b"%d" % nth for nth in range(count)])
    assert put(client, chain, bytes(8 * count)).new_tokens == client.call("Lookup", chain=chain).matched_tokens == count
    client.call("Delete", chain=pb.Chain(namespace="many", keys=chain.keys[4000:4001]))
    assert client.call("Lookup", chain=chain).matched_tokens == 4000
