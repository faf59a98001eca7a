"""etcd goes back to a snapshot, or loses everything, and the members rebuild its keys."""

import base64
import concurrent.futures
import itertools
import queue
import threading

import pytest
from pool.load import patiently
from pool.samples import BLOCK_BYTES, names, sample, start
from support.binary import wait_until
from support.etcd import Etcd
from support.grpc_client import pb
from support.pool import get_context, put_context


def small(seed):
    return sample(seed, 2)


def put(node, **seeds):
    for name, seed in seeds.items():
        patiently(put_context, node.client, name, *small(seed))


def call(node, method, **fields):
    return patiently(lambda: node.client.call(method, **fields))


def check(nodes, **seeds):
    """These are all the contexts."""
    for node in nodes:
        wait_until(lambda node=node: node.status().etcd_reachable and names(node.client) == sorted(seeds))
        for name, seed in seeds.items():
            assert patiently(get_context, node.client, name) == small(seed), name


def cached(node, seeds):
    return [seed for seed in seeds if node.client.exact_prefix(*small(seed))]


def lose(pool, how, snapshot):
    if how == "keys removed":
        bounds = [base64.b64encode(key).decode() for key in (b"/helixkv/", b"/helixkv0")]
        pool.etcd.call("kv/deleterange", key=bounds[0], range_end=bounds[1])
    else:
        pool.etcd.restore(None if how == "empty" else snapshot)
    for _ in range(100 * (how == "overtaken")):
        pool.etcd.put({"/of/others": ""})


@pytest.mark.parametrize(
    ("how", "killed"),
    [
        ("snapshot", True),
        ("snapshot", False),
        ("empty", True),
        ("empty", False),
        ("overtaken", True),
        ("keys removed", False),
    ],
)
def test_every_change_since_the_snapshot_holds(pool, how, killed):
    nodes = a, b = start(pool, 2)
    put(a, same=0, updated=1, replaced=2, deleted=3)
    for seed in (10, 11):
        a.client.put(*small(seed), durable=True)
    a.client.create(BLOCK_BYTES, "old")
    snapshot = pool.etcd.snapshot()
    call(a, "UpdateContext", name="updated", pin=pb.TIER_DRAM)
    call(b, "DeleteContext", name="deleted")
    call(b, "DeleteNamespace", name="old")
    b.client.create(BLOCK_BYTES, "new")
    put(b, replaced=4, added=5)
    for node in nodes * killed:
        node.kill()
    lose(pool, how, snapshot)
    for node in nodes * killed:
        node.start()
    check(nodes, same=0, updated=1, replaced=4, added=5)
    assert call(b, "ListContexts").contexts[-1].pin == pb.TIER_DRAM
    assert sorted(space.name for space in call(a, "ListNamespaces").namespaces) == ["new", "ns"]
    assert "/helixkv/contexts/|added" in pool.etcd.records("/helixkv/contexts/")
    wait_until(lambda: len(a.status().members) == 2)
    call(a, "Delete", chain=a.client.chain(small(10)[0]))
    put(a, later=6)
    assert [cached(node, [3, 10, 11]) for node in nodes] == [[11], [11]]
    assert pool.total("pool_missed_deletes") == 0


@pytest.mark.parametrize("first", ["stale", "current"])
@pytest.mark.parametrize("snapshot_at", ["never", "before", "after"])
def test_a_member_that_missed_changes_brings_nothing_back(pool, first, snapshot_at):
    """The snapshot is from before or after that member stopped. Whichever starts first makes more changes."""
    stale, *current = start(pool)
    snapshot = pool.etcd.snapshot() if snapshot_at == "before" else None
    # Seeds whose blocks the member has, so that it could serve them.
    seeds = [seed for seed in range(60) if stale.address in stale.owners(small(seed)[0])[0]]
    put(stale, replaced=seeds[0], deleted=seeds[1], dropped_later=70, same=71)
    for seed in seeds[2:5]:
        stale.client.put(*small(seed), durable=True)
    stale.stop()
    pool.await_members()
    if snapshot_at == "after":
        put(current[0], same=71)
        snapshot = pool.etcd.snapshot()
    put(current[0], replaced=72, added=73)
    call(current[0], "DeleteContext", name="deleted")
    call(current[0], "Delete", chain=stale.client.chain(small(seeds[2])[0]))
    for node in current:
        node.stop()
    pool.etcd.restore(snapshot)
    early, *late = [stale, *current] if first == "stale" else [*current, stale]
    early.start()
    early.client.create(BLOCK_BYTES, "meanwhile")
    call(early, "DeleteContext", name="dropped_later")
    call(early, "Delete", chain=early.client.chain(small(seeds[3])[0]))
    for node in late:
        node.start()
    pool.await_members()
    check(pool.nodes, replaced=72, added=73, same=71)
    for node in pool.nodes:
        wait_until(lambda node=node: cached(node, [70, *seeds[1:5]]) == [seeds[4]])
        assert len(call(node, "ListNamespaces").namespaces) == 2
    assert pool.total("pool_missed_deletes") == 0


def restore_between(pool, change, revisions_lost=0):
    """Returns two stopped members. The snapshot is newer than the first one's copy, and lacks the second's `change`."""
    pool.replicas = 1
    [stale] = start(pool, 1)
    put(stale, old=0)
    stale.client.put(*small(10), durable=True)
    stale.stop()
    current = pool.prepare().start()
    snapshot = pool.etcd.snapshot()
    for _ in range(revisions_lost):
        pool.etcd.put({"/of/others": ""})
    change(current)
    current.stop()
    pool.etcd.restore(snapshot)
    pool.etcd.put(dict.fromkeys(pool.etcd.records("/helixkv/members/")))
    return stale, current


def delete(node, seed):
    call(node, "Delete", chain=node.client.chain(small(seed)[0]))


@pytest.mark.parametrize("lost", ["context", "namespace", "delete"])
def test_a_lost_change_is_noticed_though_etcd_has_overtaken_the_copy(pool, lost):
    changes = {
        "context": lambda node: put(node, lost=1),
        "namespace": lambda node: node.client.create(BLOCK_BYTES, "lost"),
        "delete": lambda node: delete(node, 10),
    }
    stale, current = restore_between(pool, changes[lost])
    put(stale.start(), new=2, newer=3)
    delete(stale, 11)
    call(stale, "DeleteContext", name="old")
    current.start()
    assert ("/helixkv/contexts/|lost" in pool.etcd.records("/helixkv/contexts/")) == (lost == "context")
    assert len(call(current, "ListNamespaces").namespaces) == 1 + (lost == "namespace")
    check([current, stale], new=2, newer=3, **({"lost": 1} if lost == "context" else {}))
    wait_until(lambda: cached(stale, [10]) == [10] * (lost != "delete"))


def test_deletes_that_a_stopped_member_missed_start_no_rebuild(pool):
    away, other = start(pool, 2)
    put(away, deleted=0)
    away.client.create(BLOCK_BYTES, "gone")
    away.stop()
    call(other, "DeleteContext", name="deleted")
    call(other, "DeleteNamespace", name="gone")
    check([away.start()])
    assert not pool.etcd.records("/helixkv/epoch")


def test_a_delete_through_a_server_without_a_disk_outlasts_a_newer_copy(pool):
    stale, current = restore_between(pool, lambda node: put(node, lost=1), revisions_lost=50)
    call(pool.prepare(disk="0").start(), "DeleteContext", name="old")
    assert names(current.start().client) == ["lost"]
    check([stale.start()], lost=1)


def test_no_put_is_lost_while_a_newer_copy_is_merged(pool):
    stale, current = restore_between(pool, lambda node: put(node, lost=1), revisions_lost=50)
    stale.start()
    done, numbers, made = threading.Event(), itertools.count(), []

    def keep_putting():
        while not done.is_set() and (number := next(numbers)) < 400:
            put(stale, **{f"c{number}": 2})
            made.append(f"c{number}")

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        putters = [threads.submit(keep_putting) for _ in range(6)]
        try:
            wait_until(lambda: made)
            current.start()
        finally:
            done.set()
    for putter in putters:
        putter.result()
    assert {key.partition("|")[2] for key in pool.etcd.records("/helixkv/contexts/")} == {"old", "lost", *made}


def test_a_name_waits_for_a_rebuild_to_end(pool):
    pool.replicas = 1
    [node] = start(pool, 1)
    pool.etcd.put({"/helixkv/rebuilder": "somebody"})
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        putting = threads.submit(put_context, node.client, "late", *small(0))
        assert not concurrent.futures.wait([putting], timeout=1).done
        pool.etcd.put({"/helixkv/rebuilder": None})
        putting.result()
    check([node], late=0)


def test_changes_outlast_restarts_before_a_newer_copy_comes(pool):
    stale, current = restore_between(pool, lambda node: put(node, lost=1, also_lost=3), revisions_lost=50)
    put(stale.start(), new=2)
    for _ in range(2):
        stale.stop()
        stale.start()
    assert names(current.start().client) == ["also_lost", "lost", "new", "old"]
    check([current, stale], also_lost=3, lost=1, new=2, old=0)


def test_a_new_context_keeps_a_namespace_that_a_newer_copy_had_deleted(pool):
    def delete_namespace(node):
        call(node, "DeleteContext", name="old")
        call(node, "DeleteNamespace", name="ns")

    stale, current = restore_between(pool, delete_namespace)
    put(stale.start(), new=2)
    assert len(call(current.start(), "ListNamespaces").namespaces) == 1
    check([current, stale], new=2)


def test_a_put_that_never_ended_replaces_nothing(pool):
    nodes = a, _ = start(pool, 2)
    put(a, name=0)
    requests = queue.Queue()
    first = pb.PutRequest(chain=a.client.chain(small(1)[0]), total_bytes=len(small(1)[1]))
    first.context.name = "name"
    requests.put(first)
    unfinished = a.client.stub.Put.future(iter(requests.get, None))
    wait_until(lambda: all(member.contexts == 2 for member in a.status().members))
    for node in nodes:
        node.kill()
    unfinished.cancel()
    requests.put(None)
    pool.etcd.restore(None)
    check([node.start() for node in nodes], name=0)
    wait_until(lambda: all(member.contexts == 1 for member in a.status().members))


def test_a_start_with_the_wrong_etcd_undoes_nothing_in_the_right_one(pool):
    stray, *others = start(pool)
    put(stray, deleted=0, same=1)
    stray.stop()
    pool.etcds.append(Etcd(pool.directory))
    pool.etcds[1].start()
    right, stray.flags[0] = stray.flags[0], f"--etcd={pool.etcds[1].url}"
    stray.start().stop()
    put(others[0], added=2)
    call(others[0], "DeleteContext", name="deleted")
    stray.flags[0] = right
    check([stray.start(), *others], added=2, same=1)


def test_a_copy_does_not_grow_with_etcds_history(pool):
    [node] = start(pool, 1)
    for _ in range(10):
        pool.etcd.put({"/helixkv/large": "x" * 500_000})
    pool.etcd.put({"/helixkv/large": None})
    node.client.create(BLOCK_BYTES, "last")
    wait_until(lambda: b"last" in (node.binary.data_dir / "pool/etcd").read_bytes())
    assert (node.binary.data_dir / "pool/etcd").stat().st_size < 1_100_000


def test_a_copy_that_is_cut_short_or_damaged_costs_no_name(pool):
    nodes = a, b = start(pool, 2)
    put(a, first=0, second=1)
    for node in nodes:
        node.kill()
    cut, damaged = (node.binary.data_dir / "pool/etcd" for node in nodes)
    cut.write_bytes(cut.read_bytes()[:-5])
    damaged.write_bytes(b"\xff" * 40 + damaged.read_bytes()[40:])
    check([a.start(), b.start()], first=0, second=1)
    for node in nodes:
        node.stop()
    pool.etcd.restore(None)
    check([b.start(), a.start()], first=0, second=1)
