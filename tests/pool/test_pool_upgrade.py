"""A pool in the middle of an upgrade, with members of the first release beside those of this build."""

import json

import pytest
from fixtures.test_release import release_dir  # noqa: F401
from pool.load import patiently
from pool.samples import BLOCK_BYTES, BLOCKS, Code, check_contexts, is_on_disk, names, put_contexts, sample
from pool.test_pool_data_path import joined
from pool.test_pool_groups import MIXED, TOKENS, await_contact, client_of, named, read_context
from pool.test_pool_store import fetch, put
from support.binary import Binary, wait_until
from support.groups import Model
from support.grpc_client import failure, pb
from support.pool import get_context, put_context

pytestmark = pytest.mark.long_only


@pytest.fixture
def start_old(pool, release_dir):  # noqa: F811
    def start():
        node = pool.prepare()
        node.binary.path = release_dir / "helixkv"
        node.start()
        pool.await_members()
        return node

    pool.peer_timeout_s = 2
    return start


def upgrade(pool, node):
    node.stop()
    node.binary.path = pool.program
    node.start()
    pool.await_replicated()


def test_groups_wait_for_the_last_old_member_and_all_else_works_meanwhile(pool, start_old):
    old, new = start_old(), pool.start(1)[0]
    model = Model(MIXED, "groups")
    code, text = failure(client_of(new).create_groups, model)
    assert code == Code.INVALID_ARGUMENT and old.address in text and "upgrade" in text
    assert failure(client_of(old).create_groups, model)[0] == Code.INVALID_ARGUMENT
    assert (new.binary.data_dir / "FORMAT").read_text() == "helixkv-data 1\n"
    new.client.create(BLOCK_BYTES)
    for seed, (writer, other) in enumerate([(old.client, new.client), (new.client, old.client)]):
        put_contexts(writer, range(seed, seed + 1))
        assert "named context" in failure(other.call, "Delete", chain=other.chain(sample(seed)[0]))[1]
        writer.put(*sample(9))
        assert other.call("Delete", chain=other.chain(sample(9)[0]), first_block=70).deleted_blocks == BLOCKS - 70
        assert writer.exact_prefix(*sample(9)) == 70
    check_contexts([old, new], range(2))

    upgrade(pool, old)
    client_of(new).create_groups(model)
    client_of(old).save(model, TOKENS, **named("c"))
    assert read_context(client_of(new), model, "c") == len(TOKENS)
    check_contexts([old, new], range(2))


def test_an_old_member_that_joins_later_has_no_share_of_groups_until_it_is_upgraded(pool, start_old):
    first, second = pool.start(2)
    model, client = Model(MIXED, "groups"), client_of(first)
    client.create_groups(model)
    client.create(BLOCK_BYTES)
    client.save(model, TOKENS, **named("before"))
    put_contexts(client, range(1))
    old = start_old()
    pool.await_replicated()
    client.save(model, TOKENS[::-1], **named("after"))
    client.save(model, TOKENS[4:], **named("purged"))
    assert old.address not in {owner for run in first.owners(TOKENS, namespace="groups") for owner in run}
    assert failure(old.client.get, TOKENS, namespace="groups")[0] == Code.NOT_FOUND
    assert failure(client_of(old).save, Model(MIXED, "groups"), TOKENS)[0] == Code.NOT_FOUND
    # It takes the name for free, but only for itself.
    old.client.create(BLOCK_BYTES, "groups")
    assert old.client.get(TOKENS, namespace="groups") == (0, b"")
    old.client.call("Delete", chain=old.client.chain(TOKENS, "groups"), purge=True)
    assert failure(put_context, old.client, "plain", *sample(2), namespace="groups")[0] == Code.NOT_FOUND
    assert client.resume(model, TOKENS) == len(TOKENS)
    assert names(old.client) == ["after", "before", "c0", "purged"] and "'groups'" in old.server.log
    check_contexts(pool.nodes, range(1))

    mark = model.row(TOKENS[4:], 1, 138, 0)[:32]
    assert is_on_disk(first, mark)
    old.client.call("DeleteContext", name="purged", purge=True)  # it tells nobody, so they learn of it from etcd
    wait_until(lambda: not any(is_on_disk(node, mark) for node in pool.nodes))

    assert [read_context(client_of(second), model, name) for name in ["before", "after"]] == [len(TOKENS)] * 2

    upgrade(pool, old)
    wait_until(lambda: old.client.call("GetNamespace", name="groups").namespace.blocks)
    first.kill()
    assert [patiently(read_context, client_of(old), model, name) for name in ["before", "after"]] == [len(TOKENS)] * 2


def test_what_the_first_release_stored_is_served_through_an_upgrade(pool, start_old, release_dir, tmp_path):  # noqa: F811
    nodes, old_client = [start_old() for _ in range(4)], Binary(release_dir / "helixkv", tmp_path)
    nodes[0].client.create(BLOCK_BYTES)
    nodes[0].client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=BLOCK_BYTES))
    contexts, cached, lists = {}, [], []

    def fill(seed, client):
        for nth in range(5):
            contexts[f"{seed}.{nth}"] = joined(sample(0, 70), sample(seed + nth, 70))
            put_context(client, f"{seed}.{nth}", *contexts[f"{seed}.{nth}"])
        cached.append(sample(seed + 5))
        client.put(*cached[-1], durable=True)
        lists.append(
            (pb.Chain(namespace="pages", keys=[b"%d" % (seed + nth) for nth in range(40)]), sample(seed, 40)[1])
        )
        put(client, *lists[-1], durable=True)

    def check(node):
        assert [name for name, whole in contexts.items() if get_context(node.client, name) != whole] == []
        assert [node.client.exact_prefix(*whole) for whole in cached] == [BLOCKS] * len(cached)
        assert [fetch(node.client, chain) == data for chain, data in lists] == [True] * len(lists)
        (tmp_path / "tokens").write_text(json.dumps(cached[0][0]))
        wanted = [(["--namespace=ns", "--tokens=tokens"], cached[0][1])]
        for flags, data in wanted + [([f"--name={name}"], contexts[name][1]) for name in list(contexts)[-5:]]:
            old_client.run("get", *flags, "--out=out", "--grpc-only", "--server", node.address)
            exact = (tmp_path / "out").read_bytes() == data
            assert exact, flags

    fill(100, nodes[0].client)
    for nth, node in enumerate(nodes):
        node.stop()
        check(nodes[nth - 1])
        node.binary.path = pool.program
        node.start()
        pool.await_members()
        check(node)
        await_contact(pool)
        fill(200 + 100 * nth, nodes[nth - nth % 2].client)
    pool.await_replicated()
    check(nodes[0])
    nodes[1].kill()
    check(nodes[2])
