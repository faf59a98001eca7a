"""Named contexts in the bucket, deletes of every kind, and servers that die or share it."""

import concurrent.futures
import functools
import json
import random
import struct
import threading

import helixkv
import pytest
from object_site import BLOCK_BYTES, SPEC, chain_of, noise, read, read_context
from support.binary import PATIENCE_S, wait_until
from support.tenants import tenant, token_of, write_tenants


def names(client):
    return [(context.name, context.pin) for context in client.list_contexts()]


def start_member(site, pool):
    node = pool.prepare(*site.flags())
    node.binary.env = site.environment(node.binary.env)
    node.start()
    return helixkv.Client(node.address, timeout=PATIENCE_S)


def at_once(*calls):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return [future.exception() for future in [threads.submit(call) for call in calls]]


def test_an_empty_deployment_serves_the_contexts_and_their_namespaces(site):
    data = noise(1, 200)
    chain = helixkv.Chain("ns", range(3205), salt="pepper")
    writer = site.start(dram="1MiB", budget="64MiB")  # smaller than the context
    writer.client.create_context("manual", chain, data, pin="object")
    writer.server.kill()

    client = site.start(spec=None).client
    context, found = client.get_context("manual")
    assert (context.pin, context.tokens, list(found.tokens), found.salt) == ("object", 3205, [*range(3205)], b"pepper")
    assert read(client, found) == data
    assert [space.name for space in site.start(spec=None).client.list_namespaces()] == ["ns"]
    for refused in [lambda: client.delete(chain, first_block=199), lambda: client.delete_namespace("ns")]:
        with pytest.raises(helixkv.InvalidError, match="named context"):
            refused()


def test_a_context_moves_forks_and_is_replaced(site):
    host, other = site.start(disk="64MiB"), site.start()
    client, data = host.client, noise(1, 10)
    client.create_context("b", chain_of(1, 10), data)
    client.create_context("a", chain_of(2, 2), noise(2, 2), pin="object")
    client.create_context("c", chain_of(3, 2), noise(3, 2))
    client.update_context("b", pin="object")
    assert names(client) == [("a", "object"), ("b", "object"), ("c", "disk")]
    assert read_context(other.client, "b") == data

    fork = helixkv.Chain("ns", [*chain_of(1, 6).tokens, *range(32)])
    other.client.put(fork, noise(4, 2), part=helixkv.Part(first_block=6))
    other.client.create_context("fork", fork, pin="object")
    assert client.delete_context("b") == 4
    assert read(other.client, chain_of(1, 10)) == data[: 6 * BLOCK_BYTES]
    client.update_context("fork", pin="disk")
    client.create_context("a", chain_of(5, 1), noise(5, 1))
    assert names(other.client) == []
    assert client.lookup(fork).object_tokens == 0
    assert read_context(client, "fork") == data[: 6 * BLOCK_BYTES] + noise(4, 2)
    with pytest.raises(helixkv.NotFoundError, match="put the rest"):
        client.create_context("none", chain_of(6, 2), pin="object")


def test_deletes_and_expiry_reach_the_bucket_and_the_other_servers(site):
    host, other = site.start(disk="64MiB"), site.start()
    client = host.client
    client.create_namespace("gone", SPEC)
    for number in (1, 2):
        client.put(chain_of(number, 6), noise(number, 6))
    client.put(chain_of(3, 6, "gone"), noise(3, 6))
    client.create_context("local", chain_of(4, 6), noise(4, 6))
    client.create_context("remote", chain_of(5, 6), noise(5, 6), pin="object")
    client.create_context("secret", chain_of(6, 6), noise(6, 6), pin="object")
    host.settle()
    other.refresh()
    other.client.prefetch(chain_of(1, 6))
    wait_until(lambda: other.client.lookup(chain_of(1, 6)).dram_tokens == 96)
    tokens = struct.pack("<8I", *chain_of(6, 6).tokens[:8])
    assert all(site.prefix.holds(noise(number, 6)[-64:]) for number in range(1, 7)) and site.prefix.holds(tokens)

    assert other.client.delete(chain_of(2, 6), first_block=4, purge=True) == 2
    assert not site.prefix.holds(noise(2, 6)[-64:])
    client.delete_context("secret", purge=True)
    assert not site.prefix.holds(noise(6, 6)[-64:]) and not site.prefix.holds(tokens)
    client.delete(chain_of(1, 6))
    client.delete_namespace("gone")
    for name in ["local", "remote"]:
        client.update_context(name, ttl=0.05)
    wait_until(lambda: not any(site.prefix.holds(noise(number, 6)[-64:]) for number in (1, 3, 4, 5)))
    for each in [host, other, site.start()]:
        each.client.create_namespace("gone", SPEC)
        assert names(each.client) == []
        assert [each.client.lookup(chain_of(number, 6)).tokens for number in (1, 2, 4, 5, 6)] == [0, 64, 0, 0, 0]
        assert read(each.client, chain_of(3, 6, "gone")) == b""
        assert read(each.client, chain_of(2, 6)) == noise(2, 6)[: 4 * BLOCK_BYTES]


def test_deletes_wait_for_a_bucket_that_is_away_across_a_crash(site):
    writer, relay = site.start(), site.relay()
    writer.client.create_namespace("gone", SPEC)
    for number, namespace in enumerate(["ns", "ns", "ns", "gone"]):
        writer.client.put(chain_of(number, 4, namespace), noise(number, 4))
    writer.client.create_context("doc", chain_of(4, 4), noise(4, 4), pin="object")
    writer.server.stop()
    host, diskless = site.start(disk="64MiB", relay=relay, timeout=1), site.start(relay=relay, timeout=1)
    host.client.create_namespace("gone", SPEC)
    host.settle()

    relay.cut()
    host.client.delete(chain_of(1, 4))
    host.client.delete_context("doc")
    host.client.delete_namespace("gone")
    with pytest.raises(helixkv.Error, match="once it is back"):
        host.client.delete(chain_of(2, 4), purge=True)
    with pytest.raises(helixkv.UnavailableError, match="without --disk"):
        diskless.client.delete(chain_of(9, 4))
    assert names(host.client) == []
    host.server.kill()
    assert host.start().stat("pending_deletes") >= 4 and "without the object tier" in host.server.log
    assert site.prefix.holds(noise(1, 4)[-64:])

    relay.mend()
    host.client.create_namespace("gone", SPEC)
    deleted = [chain_of(1, 4), chain_of(2, 4), chain_of(3, 4, "gone"), chain_of(4, 4)]
    while read(host.client, chain_of(0, 4)) != noise(0, 4) or host.stat("pending_deletes"):
        assert not any(read(host.client, chain) for chain in deleted)
    assert not any(read(host.client, chain) for chain in deleted) and names(site.start().client) == []
    wait_until(lambda: not any(site.prefix.holds(noise(number, 4)[-64:]) for number in range(1, 5)))


def test_a_server_that_was_stopped_drops_its_copies_of_what_was_deleted(site):
    sleeper, host = site.start(disk="64MiB"), site.start(budget="64MiB")
    for number in (1, 2):
        sleeper.client.put(chain_of(number, 4), noise(number, 4))
    sleeper.server.stop()
    host.client.delete(chain_of(1, 4))
    for _ in range(140):  # a checkpoint comes in between
        host.client.delete(chain_of(9, 1))
    sleeper.start()
    assert [sleeper.client.lookup(chain_of(number, 4)).disk_tokens for number in (1, 2)] == [0, 64]

    sleeper.server.stop()
    host.client.delete(chain_of(2, 4))
    host.client.delete(chain_of(9, 9000))  # more keys than a checkpoint lists
    host.client.create_context("doc", chain_of(3, 1), noise(3, 1), pin="object")
    host.client.delete_context("doc", purge=True)
    assert len(site.prefix.sizes("log/")) < 20
    assert sleeper.start().client.lookup(chain_of(2, 4)).tokens == 0 and "missed deletes" in sleeper.server.log


def test_tenants_share_nothing(site):
    host = site.prepare(budget="64MiB")
    host.flags += ["--tenants", write_tenants(host.binary, json.dumps({"tenants": [tenant("a"), tenant("b")]}))]
    a = host.start(token=token_of("a")).client
    a.create_namespace("ns", SPEC)
    a.create_context("doc", chain_of(1, 4), noise(1, 4), pin="object")
    with helixkv.Client(host.server.address, token=token_of("b"), timeout=PATIENCE_S) as b:
        assert names(b) == [] and b.list_namespaces() == []
        b.create_namespace("ns", SPEC)
        assert b.lookup(chain_of(1, 4)).tokens == 0 and b.delete(chain_of(1, 4)) == 0
        with pytest.raises(helixkv.NotFoundError):
            b.delete_context("doc")
        with pytest.raises(helixkv.Error, match="no room"):  # more than its half
            b.create_context("doc", chain_of(2, 800), bytes(800 * BLOCK_BYTES), pin="object")
        b.delete_namespace("ns")
    assert read_context(a, "doc") == noise(1, 4)


@pytest.mark.plain_only
def test_servers_that_are_killed_lose_no_context_and_revive_no_block(site, long):
    """Each has names of its own, and knows what it was told is done."""
    hosts = [site.start(disk="64MiB", budget="64MiB") for _ in range(2)]
    kept, deleted, failures, chance = {}, set(), [], random.Random(19)
    numbers = iter(range(1, 40_000))

    def work(host, chance):
        own = []
        try:
            for _ in range(10_000):
                number, name = next(numbers), f"{hosts.index(host)}-{chance.randrange(4)}"
                chain, old = chain_of(number, 5), kept.pop(name, None)
                if old and chance.random() < 0.4:
                    assert read_context(host.client, name) == noise(old, 5)
                    host.client.delete_context(name, purge=chance.random() < 0.2)
                    deleted.add(old)
                else:
                    host.client.create_context(name, chain, noise(number, 5), pin="object")
                    kept[name] = number
                own.append(next(numbers))
                host.client.put(chain_of(own[-1], 5), noise(own[-1], 5))
                host.client.delete(chain_of(victim := chance.choice(own), 5))
                deleted.add(victim)
        except Exception as error:
            if not killed.is_set() or isinstance(error, AssertionError):
                failures.append(error)

    for _ in range(40 if long else 3):
        killed, before = threading.Event(), len(deleted)
        threads = [threading.Thread(target=work, args=[host, random.Random(chance.random())]) for host in hosts]
        for thread in threads:
            thread.start()
        goal = before + chance.randrange(3, 12)
        wait_until(lambda goal=goal: len(deleted) >= goal or failures)
        killed.set()
        for host, thread in zip(hosts, threads, strict=True):
            host.server.kill()
            thread.join()
            host.start()
        assert not failures
    for host in [*hosts, site.start(budget="64MiB")]:
        assert all(read_context(host.client, name) == noise(number, 5) for name, number in kept.items())
        assert not any(read(host.client, chain_of(number, 5)) for number in deleted)
    slot_bytes = 1.02 * BLOCK_BYTES  # with its checksums, and the header of a pack that has unfilled slots
    wait_until(lambda: sum(site.prefix.sizes("packs/").values()) <= hosts[0].stat("blocks") * slot_bytes)


def test_a_pool_reads_below_its_members_and_deletes_there(site, pool):
    data, writer = noise(1, 150), site.start()
    writer.client.put(chain_of(1, 150), data)
    writer.client.create_context("doc", chain_of(2, 70), noise(2, 70), pin="object")
    writer.server.stop()
    with start_member(site, pool) as a, start_member(site, pool) as b:
        pool.await_members()
        assert read_context(a, "doc") == noise(2, 70)
        a.put(chain_of(1, 80), data[: 80 * BLOCK_BYTES])
        match = b.lookup(chain_of(1, 150))
        assert (match.pool_tokens, match.object_tokens) == (16 * 80, 16 * 70)
        assert read(b, chain_of(1, 150)) == data and b.stats()["object_hit_blocks"] == 70
        binary = pool.nodes[0].binary
        (binary.directory / "tokens.json").write_text(str(list(chain_of(1, 150).tokens)))
        binary.run("get", "--server", pool.nodes[0].address, "--namespace=ns", "--tokens=tokens.json", "--out=out")
        assert (binary.directory / "out").read_bytes() == data

        b.put(chain_of(3, 70), noise(3, 70))
        b.create_context("pooled", chain_of(2, 70))  # from the bucket's blocks
        a.create_context("moved", chain_of(4, 70), noise(4, 70))
        b.update_context("moved", pin="object")
        wait_until(lambda: not pool.total("object_queued_blocks"))
        reader = site.start().client
        assert read(reader, chain_of(3, 70)) == noise(3, 70) and read_context(reader, "moved") == noise(4, 70)

        a.delete(chain_of(1, 150), first_block=10, purge=True)
        b.delete_context("doc")
        a.delete_context("moved")
        assert not site.prefix.holds(data[-64:]) and names(b) == [("pooled", "disk")]
        assert read_context(a, "pooled") == noise(2, 70)
        for client in [a, b, reader]:
            assert read(client, chain_of(1, 150)) == data[: 10 * BLOCK_BYTES] and not read(client, chain_of(4, 70))


@pytest.mark.plain_only
def test_changes_of_one_name_at_once_leave_the_last_version(site):
    client = site.start(disk="64MiB").client

    for turn in range(0, 15, 3):
        old, new, other = (chain_of(turn + offset, 60) for offset in range(3))
        put = functools.partial(client.create_context, "doc")
        put(old, noise(0, 60))
        at_once(lambda: client.update_context("doc", pin="object"), functools.partial(put, new, noise(1, 60)))
        assert read_context(client, "doc") == noise(1, 60)
        puts = [functools.partial(put, old, noise(0, 60)), functools.partial(put, other, noise(2, 60), pin="object")]
        assert at_once(*puts) == [None, None] and read_context(client, "doc") in (noise(0, 60), noise(2, 60))
        client.update_context("doc", pin="object")
        assert not at_once(lambda: client.update_context("doc", pin="disk"), lambda: client.delete_context("doc"))[1]
        assert names(client) == []


@pytest.mark.plain_only
def test_a_bucket_that_is_away_does_not_stop_a_member_without_a_disk(site, pool):
    relay, pool.replicas = site.relay(), 1
    for disk in ["128MiB", "0"]:
        node = pool.prepare(*site.flags(timeout=1), disk=disk)
        node.binary.env = site.environment(node.binary.env, relay)
        node.start()
    pool.await_members()
    with helixkv.Client(node.address, timeout=PATIENCE_S) as client:
        client.create_namespace("ns", SPEC)
        client.put(chain_of(1, 4), noise(1, 4))
        wait_until(lambda: client.put(chain_of(1, 4), noise(1, 4)) and node.stat("object_blocks") == 4)
        relay.cut()
        client.delete(chain_of(1, 4))
        client.create_context("doc", chain_of(2, 4), noise(2, 4))
        assert read(client, chain_of(2, 4)) == noise(2, 4)
        relay.mend()
        wait_until(lambda: not site.prefix.holds(noise(1, 4)[-64:]))


@pytest.mark.plain_only
def test_two_members_that_put_one_name_in_both_places_leave_one_version(site, pool):
    with start_member(site, pool) as a, start_member(site, pool) as b:
        pool.await_members()
        a.create_namespace("ns", SPEC)
        for turn in range(0, 30, 3):
            a.create_context("doc", chain_of(turn, 2), noise(0, 2))
            to_bucket = functools.partial(a.create_context, "doc", chain_of(turn + 1, 2), noise(1, 2), pin="object")
            to_disk = functools.partial(b.create_context, "doc", chain_of(turn + 2, 2), noise(2, 2))
            assert at_once(to_bucket, to_disk) == [None, None]
            assert read_context(a, "doc") in (noise(1, 2), noise(2, 2))
