"""What an operator sees of a pool, and what a start refuses."""

import shutil
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pool.load import patiently
from pool.samples import BLOCK_BYTES, SHARD_BLOCKS, check_contexts, names, put_contexts, sample, start
from support.binary import PATIENCE_S, wait_until
from support.etcd import free_port
from support.pool import get_context, put_context

HTTP = "--http=127.0.0.1:0"
# Never dialled or listened on: each start that names it is refused first.
REMOTE = "192.0.2.1"


def is_serving(node, service=""):
    check = health_pb2_grpc.HealthStub(node.client.channel).Check
    return check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE_S).status == 1


def is_readable(node, name):
    try:
        return bool(get_context(node.client, name))
    except grpc.RpcError:
        return False


@pytest.mark.plain_only
def test_the_status_lists_dead_members_and_just_the_contexts_that_cannot_be_read(pool):
    pool.peer_timeout_s = 2
    survivor, *others = start(pool)
    for seed in range(16):
        patiently(put_context, survivor.client, f"c{seed}", *sample(seed, SHARD_BLOCKS + 1))
    ids = sorted(node.member().id for node in others)
    server = f"--server={survivor.address}"
    assert "still has its lease" in survivor.binary.run("cluster", "retire", ids[0], server, status=1).stderr
    for node in others:
        node.stop()
    whole = [name for name in names(survivor.client) if is_readable(survivor, name)]
    lost = sorted(set(names(survivor.client)) - set(whole))
    status = survivor.binary.json("cluster", "status", server)
    assert [each["name"] for each in status["lost_contexts"]] == lost and status["lost_context_count"] == len(lost) > 0
    assert [(each["name"], each["copies"]) for each in status["short_contexts"]] == [(name, 1) for name in whole]
    assert [(each["id"], each["state"]) for each in status["dead_members"]] == [(one, "dead") for one in ids]

    pool.start(1)
    wait_until(lambda: not survivor.status().short_context_count)
    assert [each.name for each in survivor.status().lost_contexts] == lost and not survivor.status().replicated
    text = survivor.binary.run("cluster", "status", server).stdout
    assert all(f"  {name}\n" in text for name in lost) and ids[0] in text and "all replicated" not in text
    wait_until(lambda: survivor.stat("pool_dead_members") == 2)

    survivor.binary.run("cluster", "retire", ids[0], server)
    assert [each.id for each in survivor.status().dead_members] == ids[1:]
    for unknown in [ids[0], "nonsense"]:
        assert "no dead member" in survivor.binary.run("cluster", "retire", unknown, server, status=1).stderr
    for node in others:
        node.start()
    pool.await_replicated()
    assert not survivor.status().dead_members and all(is_readable(survivor, name) for name in lost)


def test_health_tells_of_a_drain_and_of_a_lost_etcd(pool):
    pool.replicas, pool.peer_timeout_s = 1, 2
    leaving, staying = start(pool, 2, HTTP)
    patiently(put_contexts, leaving.client, range(1))
    assert leaving.health()["status"] == "ok" and is_serving(leaving) and is_serving(leaving, "helixkv.v1.Pool")
    leaving.call("Drain")
    assert leaving.health()["status"] in ("draining", "drained") and not is_serving(leaving)
    wait_until(lambda: leaving.health()["status"] == "drained")
    leaving.stop()
    assert not staying.status().dead_members
    pool.etcd.kill()
    wait_until(lambda: staying.health()["status"] == "degraded")
    assert "etcd" in staying.health()["pool"]["cause"] and not staying.health()["pool"]["etcd_reachable"]
    assert is_serving(staying) and not is_serving(staying, "helixkv.v1.Pool")
    pool.etcd.start()
    wait_until(lambda: staying.health()["status"] == "ok")


@pytest.mark.plain_only
def test_a_copy_of_a_data_directory_cannot_take_a_live_members_id(pool):
    pool.peer_timeout_s = 2
    original, clone = pool.prepare(), pool.prepare()
    relay = pool.relay_members(original)
    original.start().stop()
    shutil.copytree(original.binary.data_dir, clone.binary.data_dir)
    own_id = original.start().member().id
    assert f"a copy of the data directory of the member {own_id}" in clone.refusal()
    relay.cut()  # now only its lease shows that it runs
    assert "a copy of the data directory" in clone.refusal()
    relay.mend()
    assert [member.address for member in original.status().members] == [relay.address]


def test_a_member_whose_id_was_taken_while_it_was_away_stays_out(pool):
    pool.peer_timeout_s = 1
    original, clone = pool.prepare(HTTP), pool.prepare()
    original.start().stop()
    shutil.copytree(original.binary.data_dir, clone.binary.data_dir)
    original.start().freeze()
    wait_until(lambda: not pool.etcd.records("/helixkv/members/"))
    clone.start()
    original.thaw()
    wait_until(lambda: "another server has this one's id" in original.server.log)
    assert original.health()["status"] == "degraded" and clone.member().address == clone.address
    clone.stop()
    wait_until(lambda: [member.address for member in original.status().members] == [original.address])


def test_a_killed_member_restarts_at_once_at_another_address(pool):
    pool.peer_timeout_s = 3
    moved, other = start(pool, 2)
    patiently(put_contexts, moved.client, range(1))
    own_id = moved.member().id
    moved.kill()
    moved.address = f"127.0.0.1:{free_port()}"
    assert (moved.start().member().id, moved.member().address) == (own_id, moved.address)
    other.stop()
    check_contexts([moved], range(1))


def test_a_password_for_etcd_and_tokens_that_expire(pool):
    pool.etcd.flags = {"bcrypt-cost": 4, "auth-token-ttl": 1}
    pool.etcd.start()
    pool.etcd.require_password("kv", "pass word", "/helixkv/")
    password = pool.directory / "password"
    password.touch(0o600)
    password.write_text("wrong\n")
    assert "give --etcd-user" in pool.prepare().refusal()
    assert "give both" in pool.prepare("--etcd-user=kv").refusal(status=2)
    pool.flags = ["--etcd-user=kv", f"--etcd-password-file={password}"]
    assert "invalid user ID or password" in pool.prepare().refusal()
    password.write_text("pass word\n")
    a, b = start(pool, 2)
    put_contexts(a.client, range(1))
    time.sleep(3)
    put_contexts(b.client, range(1, 2))
    pool.etcd.kill()
    pool.etcd.launch()  # which forgets every token
    patiently(put_contexts, a.client, range(2, 3))
    check_contexts([a, b], range(3))
    b.stop()
    pool.await_members([a])  # so its watch works


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.plain_only
def test_etcd_is_compacted_soon_unless_others_use_it(pool, is_shared):
    pool.peer_timeout_s = 1
    [node] = start(pool, 1)
    before = pool.etcd.put({"/of/others" if is_shared else "/helixkv/own": ""})
    node.client.create(BLOCK_BYTES, "later")
    if is_shared:
        time.sleep(9)  # two rounds
        assert pool.etcd.has_revision(before)
        pool.etcd.put({"/of/others": None})
    wait_until(lambda: not pool.etcd.has_revision(before))
    pool.start(1)  # which the first hears of by its watch


def test_secrets_do_not_leave_the_host_in_the_clear(pool):
    secret = pool.secret_flag()
    refused = pool.prepare(secret, f"--advertise={REMOTE}:1").refusal(status=2)
    assert "--advertise" in refused and "--allow-plaintext" in refused
    node = pool.prepare("--etcd-user=kv", secret.replace("pool-secret", "etcd-password"))
    node.flags[0] += f",{REMOTE}:1"
    assert "etcd's password would cross the network" in node.refusal(status=2)
