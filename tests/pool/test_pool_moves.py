"""Unnamed cache follows its owners through joins, drains and deaths."""

import json
import random
import threading
import time

import pytest
from pool.load import patiently
from pool.samples import BLOCK_BYTES, BLOCKS, SHARD_BLOCKS, SIZE, is_on_disk, sample, start
from pool.test_pool_groups import SHAPES, client_of
from pool.test_pool_store import fetch, put
from support.binary import Binary, wait_until
from support.groups import Model
from support.grpc_client import MIB, pb
from support.pool import put_context
from support.tenants import tenant, token_of, write_tenants

PAGE_BYTES, PAGES, FORKS = 1000, 150, 12


def fork(prompt_seed, seed):
    """30 blocks of a prompt that others share, and 10 of its own."""
    return tuple(shared + own for shared, own in zip(sample(prompt_seed, 30), sample(seed, 10), strict=True))


class Cache:
    """One tenant's blocks in every kind of namespace. Tenants have the same tokens and keys, and other bytes."""

    def __init__(self, node, name):
        self.name, self.seed = name, sum(name.encode())
        self.models = [Model(groups, shape) for shape, groups in SHAPES.items()]
        self.tokens = random.Random(self.seed).choices(range(1000), k=400)
        self.pages = pb.Chain(namespace="pages", keys=[b"page %d" % number for number in range(PAGES)])
        self.page_data = random.Random(self.seed).randbytes(PAGES * PAGE_BYTES)
        self.contexts = [(sample(seed)[0], sample(self.seed + seed)[1]) for seed in range(3)]
        self.contexts += [fork(10, self.seed + 20 + number) for number in range(FORKS)]
        client = self.client(node)
        client.create(BLOCK_BYTES)
        put_context(client, "prompt", *sample(10, 30), ttl_ms=3_600_000)
        self.expiry = self.expiry_at(client)
        for context in self.contexts:
            client.put(*context)
        client.put(*sample(40))
        client.call("Delete", chain=client.chain(sample(40)[0]), first_block=70)
        client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=PAGE_BYTES))
        put(client, self.pages, self.page_data)
        for model in self.models:
            client.create_groups(model)
            for end in 100, 260, 400:
                client.save(model, self.tokens[:end])

    def client(self, node):
        return client_of(node, token=token_of(self.name))

    @staticmethod
    def expiry_at(client):
        return next(client.call("GetContext", name="prompt")).context.expires_unix_ms

    def check(self, node):
        client = self.client(node)
        assert self.expiry_at(client) == self.expiry
        assert [client.exact_prefix(*context) for context in self.contexts] == [BLOCKS] * 3 + [40] * FORKS
        assert client.exact_prefix(*sample(40)) == 70
        assert fetch(client, self.pages) == self.page_data
        for model in self.models:
            assert [client.resume(model, self.tokens[:end]) for end in (110, 270, 400)] == [
                model.match(self.tokens[:end]) for end in (110, 270, 400)
            ], model.name


def restart_all(pool):
    nodes = pool.running
    for node in nodes:
        node.stop()
    for node in nodes:
        node.start()
    pool.await_replicated()


def drain(node, *flags):
    return node.binary.run("cluster", "drain", "--server", node.address, *flags)


@pytest.mark.parametrize("way", ["drain", pytest.param("kill", marks=pytest.mark.long_only)])
def test_all_is_there_after_every_member_has_been_replaced(pool, way):
    binary = Binary(pool.program, pool.directory)
    path = write_tenants(binary, json.dumps({"tenants": [tenant("ann"), tenant("bob")]}))
    token = binary.directory / "token"
    token.touch(0o600)
    token.write_text(token_of("ann", "operator"))
    pool.flags, pool.access = [f"--tenants={path}", pool.secret_flag()], {"token": token.read_text()}
    pool.peer_timeout_s = 3
    old = pool.start(3, disk="256MiB")
    caches = [Cache(old[0], "ann")]
    restart_all(pool)
    caches.append(Cache(old[1], "bob"))
    for leaving in old:
        if way == "kill":
            leaving.kill()
        pool.start(1, disk="256MiB")
        if way == "drain":
            drain(leaving, f"--token-file={token}")
            assert leaving.stat("blocks") == 0
            leaving.stop()
        else:
            pool.await_replicated()
    for cache, node in zip(caches, pool.running, strict=False):
        cache.check(node)

    first, second, third = pool.running
    first.kill()
    second.stop()
    second.binary.run("check", f"--data-dir={second.binary.data_dir}")
    second.start()
    for cache in caches:
        cache.check(second)
    assert third.stat("pool_adopted_bytes")


def shares(node, seeds):
    """The blocks that each address should have."""
    found = {}
    for seed in seeds:
        for number, owners in enumerate(node.owners(sample(seed)[0])):
            for owner in owners:
                found[owner] = found.get(owner, 0) + min(SHARD_BLOCKS, BLOCKS - number * SHARD_BLOCKS)
    return found


def test_a_join_takes_over_its_share_and_nothing_else_moves(pool):
    old = start(pool)
    for seed in range(12):
        old[0].client.put(*sample(seed))
    [new] = pool.start(1)
    pool.await_replicated()
    expected = shares(new, range(12))
    assert {node.address: node.stat("blocks") for node in pool.nodes} == expected
    assert [node.stat("pool_adopted_bytes") for node in pool.nodes] == [0, 0, 0, expected[new.address] * BLOCK_BYTES]
    assert pool.total("pool_moved_bytes") == pool.total("pool_adopted_bytes")
    assert [new.client.exact_prefix(*sample(seed)) for seed in range(12)] == [BLOCKS] * 12


@pytest.mark.plain_only
def test_moved_opaque_blocks_share_segments(pool):
    """Each member that stays already has a random half of them."""
    leaving, *staying = pool.start(3)
    leaving.client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=BLOCK_BYTES))
    pages = pb.Chain(namespace="pages", keys=[b"%d" % number for number in range(BLOCKS * 4)])
    put(leaving.client, pages, sample(0)[1] * 4, durable=True)
    drain(leaving)
    for node in staying:
        assert 4 * SIZE == node.stat("disk_live_bytes") > 0.92 * node.stat("disk_used_bytes")


def test_a_purge_erases_moved_blocks_that_were_deleted_before(pool):
    pool.replicas = 1
    [old] = start(pool, 1)
    tokens, data = sample(1)
    old.client.put(tokens, data)
    [new] = pool.start(1)
    drain(old)
    mark = data[(BLOCKS - 1) * BLOCK_BYTES :][:64]
    new.client.call("Delete", chain=new.client.chain(tokens), first_block=BLOCKS - 1)
    assert is_on_disk(new, mark)
    new.client.call("Delete", chain=new.client.chain(tokens), first_block=BLOCKS - 1, purge=True)
    assert not is_on_disk(new, mark) and not is_on_disk(old, mark)
    assert new.client.exact_prefix(tokens, data) == BLOCKS - 1


@pytest.mark.plain_only
@pytest.mark.parametrize("has_history", [False, pytest.param(True, marks=pytest.mark.long_only)])
def test_what_does_not_fit_is_the_least_valuable(pool, has_history):
    pool.replicas, pool.flags = 1, ["--policy=lru"]
    [old] = start(pool, 1)
    cold, hot = range(10, 100), range(10)
    for seed in [*hot, *cold]:
        old.client.put(*sample(seed))
    for seed in hot:
        old.client.exact_prefix(*sample(seed))
    small = pool.prepare("--repair-bandwidth=0", disk="48MiB", dram="4MiB")
    small.start()
    for seed in range(600 * has_history):
        small.client.put(*sample(1000 + seed, 1))
    drain(old)
    old.stop()
    assert small.stat("disk_evicted_blocks") and len(cold) * SIZE > 48 * MIB
    assert [small.client.exact_prefix(*sample(seed)) for seed in hot] == [BLOCKS] * len(hot)
    assert small.client.exact_prefix(*sample(cold[-1])) == BLOCKS


@pytest.mark.plain_only
@pytest.mark.parametrize("limited", ["sender", "receiver"])
def test_moves_keep_to_the_bandwidth_and_show_their_progress(pool, limited):
    pool.replicas = 1
    flags = {side: [f"--repair-bandwidth={'2MiB' if side == limited else 0}"] for side in ["sender", "receiver"]}
    [old] = start(pool, 1, *flags["sender"])
    for seed in range(8):
        old.client.put(*sample(seed))
    began = time.monotonic()
    [new] = pool.start(1, *flags["receiver"])
    command = old.binary.start("cluster", "drain", "--server", old.address)
    seen = []
    while command.poll() is None:
        seen.append(old.binary.json("cluster", "status", "--server", old.address))
        assert new.stat("pool_adopted_bytes") <= 2 * MIB * (time.monotonic() - began + 0.5)
        time.sleep(0.1)
    assert command.returncode == 0 and "handing over" in command.stderr.read()
    assert new.stat("pool_adopted_bytes") == old.member().moved_bytes == 8 * SIZE
    moving = [status for status in seen if any(member["unmoved_shards"] for member in status["members"])]
    assert moving and not any(status["replicated"] for status in moving)


def test_a_copy_that_a_delete_has_overtaken_is_refused(pool):
    pool.replicas = 1
    [old] = start(pool, 1)
    for seed in 1, 2:
        old.client.put(*sample(seed, 8))
    new = pool.prepare()
    relay = pool.relay_members(new)
    relay.held_words = sample(1, 8)[1][:8]
    new.start()
    pool.await_members()
    old.call("Drain")
    wait_until(lambda: relay.is_holding)
    new.client.call("Delete", chain=new.client.chain(sample(1, 8)[0]))
    relay.held_words = None
    drain(old)
    assert [new.client.exact_prefix(*sample(seed, 8)) for seed in (1, 2)] == [0, 8]


@pytest.mark.plain_only
def test_nothing_that_is_deleted_during_a_move_comes_back(pool, long):
    """Each is put again with other bytes, so a late copy of the old ones shows even if it is no more than a block."""
    pool.flags = ["--repair-bandwidth=8MiB"]
    nodes = start(pool, 2)
    client, seeds = nodes[0].client, range(60 if long else 16)
    for seed in seeds:
        client.put(*sample(seed))
    put_context(client, "kept", *sample(99))
    deleted, ending = [], threading.Event()

    def delete():
        for seed in random.Random(0).sample(seeds, len(seeds) * 3 // 4):
            patiently(lambda seed=seed: client.call("Delete", chain=client.chain(sample(seed)[0])))
            deleted.append(seed)
            if seed % 2:
                client.put(sample(seed)[0], sample(seed + 100)[1])
            ending.wait(0.05)

    deleter = threading.Thread(target=delete)
    pool.prepare().start()
    client.call("DeleteContext", name="kept")
    nodes[1].call("Drain")
    wait_until(lambda: pool.nodes[2].stat("pool_adopted_bytes"))
    deleter.start()
    drain(nodes[1])
    ending.set()
    deleter.join()
    assert len(deleted) == len(seeds) * 3 // 4
    for node in nodes:
        node.kill()
    last = pool.nodes[2].client
    assert last.get(sample(99)[0]) == (0, b"")
    for seed in seeds:
        data = sample(seed + 100 * (seed in deleted))[1]
        assert last.exact_prefix(sample(seed)[0], data) == (0 if seed in deleted and not seed % 2 else BLOCKS)
