"""Three nodes and two replicas, while nodes and etcd fail."""

import itertools
import time

import pytest
from pool.load import Load, patiently
from pool.samples import BLOCK_BYTES, BLOCKS, Code, check_contexts, names, put_contexts, sample, start
from pool.test_pool_store import fetch, put
from support.binary import wait_until
from support.grpc_client import failure, pb
from support.pool import put_context


def without(pool, node):
    return [other for other in pool.nodes if other is not node]


def kill_node(pool, load, node, outlives_lease):
    node.kill()
    load.check_all(without(pool, node))
    if outlives_lease:
        pool.await_replicated()
        load.await_more()
    node.start()


def restart_etcd(pool, load):
    # A member that hears of a delete which etcd had no time to show it refuses named contexts until etcd is back.
    with load.paused():
        time.sleep(1)
        pool.etcd.kill()
    load.await_more("get_kept")
    load.check_kept(pool.nodes)
    pool.etcd.start()


def freeze_node(pool, load, node):
    with load.paused():
        load.targets = without(pool, node)
    node.freeze()
    load.check_kept(load.targets)
    pool.await_members(load.targets)
    load.await_more()
    load.check_all(load.targets)
    node.thaw()
    load.targets = pool.nodes


def test_under_load_each_node_is_killed_etcd_is_restarted_and_a_node_freezes(pool, long):
    pool.peer_timeout_s = 1
    with Load(start(pool), pause_s=0.001 if long else 0.15) as load:
        for lap in range(10 if long else 1):
            for number, node in enumerate(pool.nodes):
                load.await_more()
                kill_node(pool, load, node, outlives_lease=(lap + number) % 2)
                pool.await_replicated()
            restart_etcd(pool, load)
            load.await_more()
            freeze_node(pool, load, pool.nodes[lap % 3])
            pool.await_replicated()
        load.check_all(pool.nodes)


@pytest.mark.plain_only
def test_no_call_fails_for_one_dead_node(pool):
    """Its lease is still running, so the others find out for themselves."""
    *others, dead = start(pool)
    put_contexts(dead.client, range(3))
    dead.client.put(*sample(10))
    dead.kill()
    put_contexts(others[0].client, range(3, 5))
    check_contexts(others, range(5))
    assert [node.client.exact_prefix(*sample(10)) for node in others] == [BLOCKS] * 2
    status = others[0].status()
    assert [member.address for member in status.members if not member.reachable] == [dead.address]
    assert not status.replicated
    others[0].kill()
    check_contexts(others[1:], range(3, 5))


def test_reads_go_on_while_etcd_is_down_and_changes_are_refused(pool):
    nodes = start(pool)
    client = nodes[0].client
    put_contexts(client, range(2))
    check_contexts(nodes, range(2))
    pool.etcd.kill()
    for node in nodes:
        wait_until(lambda node=node: not node.status().etcd_reachable)
    check_contexts(nodes, range(2))
    client.put(*sample(10))
    assert nodes[1].client.exact_prefix(*sample(10)) == BLOCKS and names(nodes[2].client) == ["c0", "c1"]
    for code, text in [
        failure(put_context, client, "c0", *sample(2)),
        failure(client.call, "UpdateContext", name="c0", ttl_ms=1),
        failure(client.call, "DeleteContext", name="c0"),
        failure(client.call, "Delete", chain=client.chain(sample(10)[0])),
        failure(client.create, BLOCK_BYTES, "new"),
    ]:
        assert code == Code.UNAVAILABLE and "etcd" in text, text
    nodes[2].kill()
    check_contexts(nodes[:2], range(2))
    pool.etcd.start()
    put_contexts(client, range(2, 3))
    check_contexts(nodes[:2], range(3))


def behind_relay(pool):
    """A node that has all blocks, one that has none, and the relay between them."""
    pool.replicas = 1
    owner = pool.prepare()
    relay = pool.relay_members(owner)
    return owner.start(), start(pool, 1, disk="0")[0], relay


@pytest.mark.plain_only
def test_connections_that_a_network_has_forgotten_are_replaced(pool):
    pool.peer_timeout_s = 1
    _, front, relay = behind_relay(pool)
    patiently(put_contexts, front.client, range(1))
    relay.lose_connections()
    patiently(check_contexts, [front], range(1))
    patiently(put_contexts, front.client, range(1, 2))


def test_a_bit_flipped_between_nodes_is_caught(pool):
    owner, front, relay = behind_relay(pool)

    def mark(seed):
        """Unless a frame happens to end within them."""
        relay.marker = sample(seed)[1][100 * BLOCK_BYTES + 500 :][:8]

    for seed in itertools.takewhile(lambda _: not relay.flips, range(5)):
        front.client.put(*sample(seed), durable=True)
        mark(seed)
        blocks = front.client.exact_prefix(*sample(seed))
    assert relay.flips and blocks <= 100 and front.stat("pool_checksum_failures")
    relay.marker, relay.flips = None, 0
    wait_until(lambda: front.client.exact_prefix(*sample(seed)) == BLOCKS)

    mark(9)
    assert failure(put_context, front.client, "c9", *sample(9))[0] in (Code.UNAVAILABLE, Code.DATA_LOSS)
    assert relay.flips and owner.client.exact_prefix(*sample(9)) <= 100 and names(owner.client) == []


@pytest.mark.long_only
def test_damage_on_one_disk_is_mended_from_the_other_replica(pool):
    pool.peer_timeout_s = 2
    damaged, other = start(pool, 2)
    put_contexts(other.client, range(1))
    damaged.stop()
    damaged.binary.flip_bit(sample(0)[1][100 * BLOCK_BYTES :][:64])
    check_contexts([damaged.start()], range(1))
    wait_until(lambda: damaged.stat("corrupt_blocks") and damaged.stat("pool_restored_bytes"))
    pool.await_replicated()
    other.kill()
    check_contexts([damaged], range(1))


def test_a_pool_without_disks_says_that_it_stored_nothing(pool):
    assert start(pool, 1, disk="0")[0].client.put(*sample(0)).stored_tokens == 0


def test_opaque_blocks_that_their_first_owner_lacks_cost_few_calls(pool):
    pool.peer_timeout_s = 3600
    old, [entry] = pool.start(2, "--http=127.0.0.1:0"), pool.start(1, disk="0")
    entry.client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=BLOCK_BYTES))
    chain, data = pb.Chain(namespace="pages", keys=[b"%d" % nth for nth in range(BLOCKS)]), sample(0)[1]
    put(entry.client, chain, data)
    pool.start(1)  # nothing moves to it within the peer timeout
    before = sum(node.calls() for node in old)
    exact = fetch(entry.client, chain) == data
    assert exact and sum(node.calls() for node in old) - before <= 12
