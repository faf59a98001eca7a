"""Named contexts in a pool."""

import struct

import pytest
from pool.samples import (
    BLOCK_BYTES,
    BLOCKS,
    SIZE,
    Code,
    check_contexts,
    holds,
    is_on_disk,
    names,
    put_contexts,
    sample,
    start,
)
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import BLOCK_TOKENS, failure, pb
from support.pool import get_context, put_context


def named_bytes(nodes) -> int:
    return sum(member.named_bytes for member in nodes[0].status().members)


def test_names_are_the_same_through_every_node(pool):
    nodes = start(pool)
    a, b, c = (node.client for node in nodes)
    put_contexts(a, range(3))
    check_contexts(nodes, range(3))
    page = b.call("ListContexts", page_size=2)
    assert [(each.name, each.size_bytes) for each in page.contexts] == [("c0", SIZE), ("c1", SIZE)]
    assert [each.name for each in c.call("ListContexts", after=page.next_after).contexts] == ["c2"]
    assert named_bytes(nodes) == 2 * 3 * SIZE
    assert failure(c.call, "Delete", chain=c.chain(sample(0)[0]))[0] != Code.OK
    assert failure(c.call, "DeleteNamespace", name="ns")[0] != Code.OK

    put_context(b, "c0", *sample(9))
    assert holds(a, "c0", 9) and holds(c, "c0", 9)
    wait_until(lambda: named_bytes(nodes) == 2 * 3 * SIZE)

    c.call("UpdateContext", name="c1", pin=pb.TIER_DRAM, ttl_ms=10**8)
    updated = a.call("ListContexts").contexts[1]
    assert updated.pin == pb.TIER_DRAM and updated.expires_unix_ms >= updated.created_unix_ms + 10**8
    assert holds(b, "c1", 1)

    a.call("UpdateContext", name="c1", ttl_ms=1)
    put_context(a, "brief", *sample(8), ttl_ms=500)
    assert b.call("DeleteContext", name="c2").deleted_blocks == BLOCKS
    assert [client.get(sample(2)[0])[0] for client in (a, b, c)] == [0, 0, 0]
    wait_until(lambda: names(c) == ["c0"] and named_bytes(nodes) == 2 * SIZE)
    assert [failure(get_context, c, name)[0] for name in ["c1", "c2", "brief"]] == [Code.NOT_FOUND] * 3


@pytest.mark.plain_only
def test_a_fork_shares_its_parents_blocks_and_outlives_it(pool):
    nodes = start(pool)
    a, b, c = (node.client for node in nodes)
    shared = 100  # into the second shard
    put_context(a, "parent", *sample(1))
    tail = sample(2)[1][shared * BLOCK_BYTES :]
    tokens = sample(1)[0][: shared * BLOCK_TOKENS] + sample(2)[0][shared * BLOCK_TOKENS :] + [1, 2, 3]
    request = pb.PutRequest(chain=b.chain(tokens), part=pb.Part(first_block=shared), total_bytes=len(tail), data=tail)
    request.context.name = "fork"
    b.stub.Put(iter([request]), timeout=PATIENCE_S)
    put_context(c, "alias", tokens, b"")
    assert named_bytes(nodes) == 2 * (SIZE + len(tail))
    assert c.call("DeleteContext", name="parent").deleted_blocks == BLOCKS - shared
    assert a.call("DeleteContext", name="alias").deleted_blocks == 0
    for client in (a, b, c):
        exact = get_context(client, "fork") == (tokens, sample(1)[1][: shared * BLOCK_BYTES] + tail)
        assert exact and client.exact_prefix(*sample(1)) == shared
    assert failure(put_context, a, "unknown", sample(3)[0], b"")[0] == Code.NOT_FOUND


@pytest.mark.plain_only
def test_a_context_is_on_two_disks_when_its_put_returns_and_etcd_never_sees_its_tokens(pool):
    nodes = start(pool, disk="64MiB")
    tokens, data = sample(1)
    put_context(nodes[0].client, "c1", tokens, data)
    for node in nodes:
        node.kill()
    held = b"".join(path.read_bytes()[: 1 << 20] for path in pool.etcd.data_dir.rglob("*") if path.is_file())
    assert b"c1" in held and not any(struct.pack("<2I", *tokens[i : i + 2]) in held for i in range(0, len(tokens), 100))
    assert max(len(record["value"]) for record in pool.etcd.records("/helixkv/").values()) < 256
    for block in (0, BLOCKS - 1):
        assert sum(is_on_disk(node, data[block * BLOCK_BYTES :][:64]) for node in nodes) == 2
    check_contexts([node.start() for node in nodes[1:]], range(1, 2))


def test_a_context_needs_as_many_members_as_replicas(pool):
    client = start(pool, 1)[0].client
    code, text = failure(put_context, client, "c1", *sample(1))
    assert code == Code.UNAVAILABLE and "member" in text and names(client) == []
    client.put(*sample(1))
    assert client.exact_prefix(*sample(1)) == BLOCKS


@pytest.mark.plain_only
@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.long_only)])
def test_deletes_hold_for_a_node_that_was_away(pool, how):
    pool.peer_timeout_s = 1 if how == "frozen" else 30
    *others, away = nodes = start(pool, disk="64MiB")
    # Seeds whose first shard the node has, so that it alone could serve them.
    seeds = [seed for seed in range(1, 60) if away.address in away.owners(sample(seed, 1)[0])[0]]
    named, purged, cached, kept = (sample(seed, 1) for seed in seeds[:4])
    client = others[0].client
    for name, content in {"named": named, "purged": purged, "kept": kept}.items():
        put_context(client, name, *content)
    client.put(*cached, durable=True)
    assert is_on_disk(away, purged[1][:64])
    away.kill() if how == "killed" else away.freeze()
    client.call("DeleteContext", name="named")
    client.call("DeleteContext", name="purged", purge=True)
    client.call("Delete", chain=client.chain(cached[0]))
    away.start() if how == "killed" else away.thaw()
    for node in nodes:
        if node is away and how == "frozen":  # it has to hear of them first
            wait_until(lambda: not any(away.client.get(tokens)[0] for tokens, _ in (named, purged, cached)))
        assert [node.client.get(tokens)[0] for tokens, _ in (named, purged, cached)] == [0, 0, 0]
        assert names(node.client) == ["kept"] and get_context(node.client, "kept") == kept
    for trace in (purged[1][:64], struct.pack("<16I", *purged[0])):
        wait_until(lambda trace=trace: not any(is_on_disk(node, trace) for node in nodes))
