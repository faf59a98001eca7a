"""A pool in the middle of an upgrade, with members of the first release beside those of this build."""

import pytest
from fixtures.test_release import release_dir  # noqa: F401
from pool.load import patiently
from pool.samples import BLOCK_BYTES, BLOCKS, Code, check_contexts, is_on_disk, names, put_contexts, sample
from pool.test_pool_groups import MIXED, TOKENS, client_of, named, read_context
from support.binary import wait_until
from support.groups import Model
from support.grpc_client import failure
from support.pool import put_context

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
