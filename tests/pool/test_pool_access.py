"""Tenants, the pool's secret and TLS."""

import json

import grpc
import pytest
from pool.load import patiently
from pool.samples import BLOCK_BYTES, BLOCKS, Code, check_contexts, holds, names, put_contexts, sample, start
from support.binary import PATIENCE_S, Binary, wait_until
from support.etcd import Etcd, start_group
from support.grpc_client import BLOCK_TOKENS, Client, failure
from support.pool import put_context
from support.tenants import tenant, token_of, write_tenants

peer_pb, peer_services = grpc.protos_and_services("helixkv/internal/peer.proto")


def test_tenants_stay_apart(pool):
    path = write_tenants(Binary(pool.program, pool.directory), json.dumps({"tenants": [tenant("ann"), tenant("bob")]}))
    pool.flags, pool.access = [f"--tenants={path}"], {"token": token_of("ann", "operator")}
    assert "--pool-secret-file" in pool.prepare().refusal(status=2)
    nodes = start(pool, 3, pool.secret_flag())
    anns, bobs = ([Client(node.address, token=token_of(name)) for node in nodes] for name in ["ann", "bob"])
    tokens, data = sample(1)
    put_context(anns[0], "mine", tokens, data)
    assert failure(bobs[1].get, tokens)[0] == Code.NOT_FOUND
    bobs[1].create(BLOCK_BYTES)
    for bob in bobs:
        assert bob.get(tokens) == (0, b"") and names(bob) == []

    # Nor by naming a shard, as members do.
    shard = anns[0].chain(tokens[: 64 * BLOCK_TOKENS])
    shard.run.parent, shard.run.tenant = nodes[0].call("Locate", chain=anns[0].chain(tokens)).runs[0].parent, "ann"
    assert [
        sum(each.call("Lookup", chain=shard).matched_tokens > 0 for each in clients) for clients in (anns, bobs)
    ] == [
        2,
        0,
    ]
    for metadata in [[], [("authorization", f"Bearer {token_of('ann', 'operator')}")]]:
        describe = peer_services.PeerStub(anns[0].channel).Describe
        code, _ = failure(describe, peer_pb.DescribeRequest(), metadata=metadata, timeout=PATIENCE_S)
        assert code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED)

    put_context(bobs[2], "mine", tokens, sample(2)[1])
    assert all(bob.exact_prefix(tokens, sample(2)[1]) == BLOCKS for bob in bobs)
    bobs[0].call("DeleteContext", name="mine", purge=True)
    assert all(holds(ann, "mine", 1) for ann in anns)
    assert "secret" in pool.prepare(pool.secret_flag("another-pools-secret")).refusal()


def test_a_member_record_without_the_secret_is_ignored(pool):
    node = start(pool, 1, pool.secret_flag())[0]
    ((key, record),) = pool.etcd.records("/helixkv/members/").items()
    pool.etcd.put({key[:-16] + "0" * 15 + "1": record["value"]})
    wait_until(lambda: "ignoring the member" in node.server.log)
    assert len(node.status().members) == 1


@pytest.mark.plain_only
def test_tls_between_members_and_to_three_etcds(pool, pki):
    pool.etcds = [Etcd(pool.directory, pki) for _ in range(3)]
    start_group(pool.etcds)
    ca, certificate, key = (pki / name for name in ["ca.pem", "client.pem", "client.key"])
    pool.flags = [f"--etcd-ca={ca}", f"--etcd-cert={certificate}", f"--etcd-key={key}"]
    pool.flags += [f"--tls-cert={pki / 'server.pem'}", f"--tls-key={pki / 'server.key'}", f"--tls-client-ca={ca}"]
    pool.access = {"tls": grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), certificate.read_bytes())}
    nodes = start(pool)
    put_contexts(nodes[0].client, range(2))
    pool.etcd.kill()
    patiently(put_contexts, nodes[1].client, range(2, 4))
    check_contexts(nodes, range(4))
    assert pool.total("pool_hit_bytes") and failure(Client(nodes[0].address).stats)[0] == Code.UNAVAILABLE
