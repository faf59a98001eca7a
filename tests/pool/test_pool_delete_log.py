"""Deletes that cannot be sent: members learn them from etcd, and serve nothing while they cannot know."""

import concurrent.futures
import random
import time

import pytest
from pool.load import patiently
from pool.samples import BLOCK_BYTES, Code, names, sample, start
from support.binary import wait_until
from support.grpc_client import BLOCK_TOKENS, failure, pb
from support.pool import get_context, put_context

LOG = "/helixkv/log/"
BATCH_BLOCKS = 8192


def small(seed):
    return sample(seed, 2)


def fill(node, seeds, **chain):
    for seed in seeds:
        patiently(lambda seed=seed: node.client.put(*small(seed), durable=True, **chain))


def delete(node, tokens, **fields):
    return patiently(lambda: node.client.call("Delete", chain=node.client.chain(tokens), **fields))


def present(node, seeds, **chain):
    return [seed for seed in seeds if node.client.exact_prefix(*small(seed), **chain)]


@pytest.mark.plain_only
def test_a_sender_that_reaches_no_owner_deletes_only_what_it_names(pool):
    pool.peer_timeout_s = 2
    owners = [pool.prepare() for _ in range(2)]
    relays = [pool.relay_members(owner) for owner in owners]
    for owner in owners:
        owner.start()
    [sender] = start(pool, 1, disk="0")
    fill(sender, range(3))
    patiently(put_context, sender.client, "named", *small(3))
    for relay in relays:
        relay.cut()
    delete(sender, small(0)[0])
    sender.client.call("DeleteContext", name="named")  # whose manifest it cannot get
    sender.kill()
    for owner in owners:
        wait_until(lambda owner=owner: present(owner, range(4)) == [1, 2])
    assert pool.total("pool_missed_deletes") == 0


@pytest.mark.parametrize("again_as", ["gone", "renamed"])
def test_a_namespace_that_was_deleted_and_made_again_is_empty_and_others_are_whole(pool, again_as):
    away, other = start(pool, 2)
    other.client.create(BLOCK_BYTES, "gone")
    spec, shared = (other.client.call("GetNamespace", name=name).namespace.spec for name in ["gone", "ns"])
    other.client.call("CreateNamespace", name="alias", spec=shared)
    fill(other, [0])
    fill(other, [1], namespace="gone")
    away.stop()
    for name in ["gone", "alias"]:
        other.client.call("DeleteNamespace", name=name)
    other.client.call("CreateNamespace", name=again_as, spec=spec)
    other.stop()
    away.start()
    assert present(away, [0]) == [0] and present(away, [1], namespace=again_as) == []


def test_a_long_log_is_kept_for_a_stopped_member_and_trimmed_once_it_is_applied(pool):
    away, other = start(pool, 2)
    other.client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=8))
    keys = [b"%d" % i for i in range(10 * BATCH_BLOCKS)]

    def page(index):
        return pb.Chain(namespace="pages", keys=[keys[index]])

    edges = [0, BATCH_BLOCKS - 1, BATCH_BLOCKS, len(keys) - 2, len(keys) - 1]
    for index in edges:
        other.client.stub.Put(iter([pb.PutRequest(chain=page(index), total_bytes=8, data=b"8 bytes!", durable=True)]))
    away.stop()
    for half in [keys[: len(keys) // 2], keys[len(keys) // 2 : -1]]:
        other.client.call("Delete", chain=pb.Chain(namespace="pages", keys=half))
    wait_until(lambda: pool.etcd.records("/helixkv/applied/"))
    time.sleep(2.5)  # the next round would trim it
    assert len(pool.etcd.records(LOG)) == 10
    away.start()
    wait_until(lambda: len(pool.etcd.records(LOG)) < 8)
    other.stop()
    assert [away.client.call("Lookup", chain=page(index)).matched_tokens for index in edges] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.long_only)])
def test_deletes_through_two_members_at_once_all_reach_one_that_was_stopped(pool, count):
    pool.replicas = 3
    away, *others = start(pool)
    fill(away, range(8))
    away.stop()
    doomed = [small(seed)[0] for seed in range(6)] + [[i] * BLOCK_TOKENS for i in range(count - 6)]
    random.Random(0).shuffle(doomed)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(delete, others * (count // 2), doomed))
    for other in others:
        other.stop()
    assert present(away.start(), range(8)) == [6, 7]


def test_the_log_does_not_show_the_keys_of_blocks(pool):
    [node] = start(pool, 1, pool.secret_flag())
    tokens = sample(1)[0]
    known_key = node.call("Locate", chain=node.client.chain(tokens)).runs[1].parent
    delete(node, tokens)
    [entry] = pool.etcd.records(LOG).values()
    assert len(entry["value"]) > len(tokens) // BLOCK_TOKENS * 32 and known_key not in entry["value"]


def start_with_relays(pool):
    """Both have everything. The relays carry the first's calls to etcd, and to the second."""
    pool.peer_timeout_s = 2
    lonely, other = pool.prepare("--http=127.0.0.1:0"), pool.prepare()
    relays = pool.relay_etcd(lonely), pool.relay_members(other)
    lonely.start(), other.start()
    pool.await_members()
    other.client.create(BLOCK_BYTES)
    fill(other, range(2))
    for seed in (2, 3):
        patiently(put_context, other.client, f"c{seed}", *small(seed))
    return lonely, other, relays


@pytest.mark.plain_only
def test_a_member_that_hears_nobody_serves_nothing_and_loses_nothing(pool):
    lonely, other, relays = start_with_relays(pool)
    for relay in relays:
        relay.cut()
    wait_until(lambda: lonely.health()["pool"]["isolated"])
    assert present(lonely, range(4)) == []
    code, text = failure(get_context, lonely.client, "c3")
    assert code == Code.UNAVAILABLE and "heard from neither" in text
    for relay in relays:
        relay.mend()
    wait_until(lambda: lonely.health()["status"] == "ok")
    other.stop()
    wait_until(lambda: present(lonely, range(4)) == [0, 1, 2, 3])


def test_a_member_without_etcd_learns_deletes_from_the_others(pool):
    lonely, other, (to_etcd, _) = start_with_relays(pool)
    to_etcd.cut()
    pool.await_members([other])  # so it is sent none
    wait_until(lambda: present(lonely, range(4)) == [0, 1, 2, 3])
    assert patiently(get_context, lonely.client, "c2") == small(2)
    delete(other, small(0)[0])
    wait_until(lambda: present(lonely, range(2)) == [1])
    other.client.call("DeleteContext", name="c2")
    wait_until(lambda: not present(lonely, [2]))
    assert failure(get_context, lonely.client, "c2")[0] == Code.UNAVAILABLE
    to_etcd.mend()
    wait_until(lambda: present(lonely, range(4)) == [1, 3])
    assert names(lonely.client) == ["c3"] and lonely.stat("pool_missed_deletes") == 0
