"""A member passes over a silent owner within its caller's deadline, however long the pool's own timeout is."""

import helixkv as hx
import numpy as np
import pytest
from support.binary import PATIENCE_S, has_halted, wait_until

GEOMETRY = {"layers": 1, "kv_heads": 1, "head_dim": 8, "dtype": "fp16"}
SPECS = {
    "plain": hx.Spec(**GEOMETRY),
    "groups": hx.Spec(groups=[hx.Group("full", **GEOMETRY), hx.Group("window", window_tokens=32, **GEOMETRY)]),
}
TOKENS = 16 * 64 * 24  # so many shards that each owner is the first of one


@pytest.mark.parametrize(("kind", "first_call"), [("plain", "lookup"), ("plain", "get"), ("groups", "get")])
def test_a_silent_owner_costs_no_hit_that_its_replica_has(pool, kind, first_call):
    [member] = pool.start(1, disk="0")
    silent, _ = pool.start(2)
    client = hx.Client(member.address, timeout=PATIENCE_S)
    client.create_namespace("ns", SPECS[kind])
    chain, longer = hx.Chain("ns", range(TOKENS)), hx.Chain("ns", range(TOKENS + 64))
    data = np.random.default_rng(0).bytes(hx.Layout(SPECS[kind], TOKENS).max_bytes)
    client.put(chain, data, durable=True)

    silent.freeze()
    wait_until(lambda: has_halted(silent.server.process.pid))
    assert getattr(client, first_call)(longer, timeout=4).tokens == TOKENS
    assert client.get(longer, timeout=4).data.tobytes() == data
    assert "passing over" not in member.server.log  # it is no suspect, so puts and deletes still wait for it

    silent.thaw()
    pool.nodes[2].kill()
    wait_until(lambda: client.lookup(chain, timeout=4).tokens == TOKENS)
