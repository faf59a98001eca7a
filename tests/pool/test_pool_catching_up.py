"""What a member keeps when it has missed deletes, and what it refuses in order to keep its share."""

import queue
import random
import shutil

import grpc
import pytest
from support.binary import wait_until
from support.grpc_client import BLOCK_TOKENS, KIB, pb
from support.pool import Node, Pool, get_context, put_context

BLOCKS = 3


def sample(seed: int) -> tuple[list[int], bytes]:
    return [seed] * BLOCKS * BLOCK_TOKENS, random.Random(seed).randbytes(BLOCKS * 4 * KIB)


def fill_and_miss_deletes(pool: Pool) -> tuple[Node, Node]:
    """Both own everything. Of five samples, the first three are deleted."""
    away, other = pool.start(2)
    other.client.create(4 * KIB)
    for seed in range(5):
        other.client.put(*sample(seed), durable=True)
    put_context(other.client, "named", *sample(0))
    put_context(other.client, "kept", *sample(4))
    away.kill()
    other.client.call("DeleteContext", name="named")
    for seed in (1, 2):
        other.client.call("Delete", chain=other.client.chain(sample(seed)[0]), purge=seed == 2)
    return away, other


def present(node: Node) -> list[int]:
    chains = [node.client.chain(sample(seed)[0]) for seed in range(5)]
    return [seed for seed, chain in enumerate(chains) if node.client.call("Lookup", chain=chain).matched_tokens]


@pytest.mark.parametrize("sender", ["running", "restarted", "dead"])
def test_missed_deletes_cost_nothing_else_whatever_became_of_their_sender(pool: Pool, sender: str) -> None:
    away, other = fill_and_miss_deletes(pool)
    if sender != "running":
        other.stop()
    if sender == "restarted":
        other.start()
    away.start()
    if other.is_running:
        other.stop()
    assert present(away) == [3, 4]
    assert away.stat("pool_missed_deletes") == 0
    stored = (away.binary.data_dir / "blocks.dat").read_bytes()
    assert sample(3)[1][:64] in stored
    assert sample(2)[1][:64] not in stored


def test_deletes_that_have_left_the_log_cost_that_members_unnamed_blocks(pool: Pool) -> None:
    away, other = fill_and_miss_deletes(pool)
    pool.etcd.put(dict.fromkeys(pool.etcd.records("/helixkv/log/")))
    away.start()
    assert present(away) == [3, 4]
    other.stop()
    assert present(away) == [4]
    assert away.stat("pool_missed_deletes") == 1
    assert sample(2)[1][:64] not in (away.binary.data_dir / "blocks.dat").read_bytes()


def test_a_share_of_named_contexts_is_not_left_to_eviction(pool: Pool) -> None:
    node, other = pool.start(2)
    other.client.create(4 * KIB)
    put_context(other.client, "named", *sample(0))
    node.stop()
    node.budgets["disk"] = "64MiB"
    assert "drain it before lowering --disk from 128 MiB" in node.refusal()
    node.flags = []
    assert "serve it with --etcd" in node.refusal()


def test_blocks_that_a_failed_put_kept_from_a_delete_go_with_it(pool: Pool) -> None:
    node, _ = pool.start(2)
    node.client.create(4 * KIB)
    put_context(node.client, "named", *sample(0))
    requests: queue.Queue = queue.Queue()
    first = pb.PutRequest(chain=node.client.chain(sample(0)[0]), total_bytes=len(sample(0)[1]))
    first.context.name = "never"
    requests.put(first)
    call = node.client.stub.Put.future(iter(requests.get, None))
    wait_until(lambda: all(member.contexts == 2 for member in node.status().members))
    wait_until(lambda: node.stat("rpc_calls_running") == 2)  # the put and this call: the holds are taken
    node.client.call("DeleteContext", name="named", purge=True)
    assert present(node) == [0]
    call.cancel()
    requests.put(None)
    wait_until(lambda: present(node) == [])
    wait_until(lambda: sample(0)[1][:64] not in (node.binary.data_dir / "blocks.dat").read_bytes())


def test_a_new_node_at_a_dead_ones_address_is_not_two_replicas(pool: Pool) -> None:
    first, second = pool.start(2)
    first.client.create(4 * KIB)
    first.stop()
    second.kill()
    shutil.rmtree(second.binary.data_dir)
    second.start()
    assert second.stat("pool_members") == 2
    with pytest.raises(grpc.RpcError, match="needs 2 members"):
        put_context(second.client, "named", *sample(0))


def test_a_damaged_manifest_is_written_again(pool: Pool) -> None:
    pool.peer_timeout_s = 2
    node, other = pool.start(2)
    node.client.create(4 * KIB)
    put_context(node.client, "named", *sample(0))
    [manifest] = (node.binary.data_dir / "pool/manifests").iterdir()
    good = manifest.read_bytes()
    manifest.write_bytes(good[:-1])
    assert get_context(node.client, "named") == sample(0)
    other.stop()
    other.start()
    wait_until(lambda: manifest.read_bytes() == good)


def test_a_member_that_is_behind_on_one_tenants_deletes_is_not_taken_for_dead(pool: Pool) -> None:
    owner, _ = pool.start(2)
    [gateway] = pool.start(1, disk="0")
    owner.client.create(4 * KIB)
    owner.client.put(*sample(0))
    pool.etcd.put({"/helixkv/deletes/|": b""})  # a delete that is in no log
    wait_until(lambda: not gateway.client.call("Lookup", chain=gateway.client.chain(sample(0)[0])).matched_tokens)
    assert gateway.stat("pool_peer_failures") == 0


def test_a_chain_from_before_a_delete_is_refused_whatever_its_owners_still_hold(pool: Pool) -> None:
    node, _ = pool.start(2)
    node.client.create(4 * KIB)
    put_context(node.client, "named", *sample(0))
    [found] = node.client.call("GetContext", name="named")
    pool.etcd.put({"/helixkv/contexts/|named": None})  # no member is told to delete the blocks
    for read in [
        lambda: list(node.client.call("Get", chain=found.chain)),
        lambda: node.call("Locate", chain=found.chain),
    ]:
        with pytest.raises(grpc.RpcError, match="no context 'named'"):
            read()
