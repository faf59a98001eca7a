"""Nodes that join, leave and drain, and what moves when they do."""

import pytest
from pool.samples import BLOCK_BYTES, BLOCKS, SHARD_BLOCKS, SIZE, check_contexts, put_contexts, sample, start
from support.binary import wait_until

SEEDS = range(8)


def shares(node) -> dict[str, int]:
    """The bytes that each address should have."""
    found: dict[str, int] = {}
    for seed in SEEDS:
        for number, owners in enumerate(node.owners(sample(seed)[0])):
            for owner in owners:
                found[owner] = found.get(owner, 0) + min(SHARD_BLOCKS, BLOCKS - number * SHARD_BLOCKS) * BLOCK_BYTES
    return found


def named(node) -> dict[str, int]:
    return {member.address: member.named_bytes for member in node.status().members if member.named_bytes}


@pytest.mark.plain_only
def test_lost_replicas_are_restored(pool):
    pool.peer_timeout_s = 2
    a, b, c = start(pool)
    put_contexts(a.client, SEEDS)
    lost = shares(a)[a.address]
    a.stop()
    pool.await_replicated()
    assert pool.total("pool_restored_bytes") == lost
    b.kill()
    check_contexts([c], SEEDS)


@pytest.mark.plain_only
def test_a_join_and_a_drain_move_only_their_share(pool):
    pool.peer_timeout_s = 2
    old = start(pool)
    put_contexts(old[0].client, SEEDS)
    new = pool.start(1)[0]
    pool.await_replicated()
    before = shares(new)
    assert [node.stat("pool_restored_bytes") for node in pool.nodes] == [0, 0, 0, before[new.address]]
    wait_until(lambda: named(new) == before)

    leaving, *staying = pool.nodes
    leaving.call("Drain")
    check_contexts([leaving], SEEDS)
    wait_until(lambda: leaving.member().draining and not leaving.member().contexts)
    assert pool.total("pool_restored_bytes") == before[new.address] + before[leaving.address]
    assert named(new) == shares(new) and sum(named(new).values()) == 2 * len(SEEDS) * SIZE
    leaving.kill()
    staying[0].kill()
    check_contexts(staying[1:], SEEDS)


@pytest.mark.long_only
def test_a_node_with_an_empty_disk_takes_an_old_ones_address(pool):
    pool.peer_timeout_s = 2
    a, b, _ = start(pool)
    put_contexts(a.client, SEEDS)
    a.kill()
    a.binary.data_dir = a.binary.directory / "new-disk"
    check_contexts([a.start()], SEEDS)
    wait_until(lambda: len(b.status().members) == 3)
    pool.await_replicated()
    b.kill()
    check_contexts([a], SEEDS)


def test_nodes_that_do_not_belong_are_refused(pool):
    member = start(pool, 1)[0]
    assert "--replicas" in pool.prepare("--replicas=3").refusal()
    assert "secret" in pool.prepare(pool.secret_flag()).refusal()
    assert member.stat("pool_members") == 1
    member.stop()
    pool.etcd.erase()
    pool.etcd.start()
    pool.start(1)
    assert "does not hold" in member.refusal()
