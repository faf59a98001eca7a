"""Tenants' quotas, and who gives way when a tier is full."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from grpc import RpcError, StatusCode
from support.binary import PATIENCE_S, Binary, Server
from support.grpc_client import KIB, MIB, Client, context, failure, part_of, pb
from support.tenants import client_of, put_named, serve_tenants, tenant

BLOCK_BYTES = 64 * KIB
MIB_BLOCKS = MIB // BLOCK_BYTES
# A 16 MiB tier that is the only one.
TIERS = {
    "device": (["--device-mem=16MiB", "--device=cpu"], {"dram": "0"}),
    "dram": ([], {"dram": "16MiB"}),
    "disk": ([], {"dram": "0", "disk": "16MiB"}),
}


@functools.cache
def numbered(seed: int, mib: int = 1) -> tuple[list[int], bytes]:
    return context(mib * MIB_BLOCKS, BLOCK_BYTES, seed)


class User:
    """A tenant whose contexts are numbered."""

    def __init__(self, server: Server, name: str, durable: bool = False) -> None:
        self.client, self.durable = client_of(server, name), durable
        self.client.create(BLOCK_BYTES)

    def put(self, *seeds: int, mib: int = 1) -> None:
        for seed in seeds:
            self.client.put(*numbered(seed, mib), durable=self.durable and mib == 1)

    def has(self, *seeds: int, mib: int = 1) -> float:
        """How many MiB of these contexts it gets back."""
        return sum(self.client.exact_prefix(*numbered(seed, mib)) for seed in seeds) / MIB_BLOCKS


def start(helixkv: Binary, tier: str, *tenants: dict) -> list[User]:
    flags, budgets = TIERS[tier]
    server = serve_tenants(helixkv, list(tenants), *flags, **budgets)
    return [User(server, entry["name"], durable=tier == "disk") for entry in tenants]


@pytest.mark.parametrize("tier", TIERS)
def test_a_quota_holds_while_the_tier_has_room(helixkv: Binary, tier: str) -> None:
    (a,) = start(helixkv, tier, tenant("a", **{tier.replace("device", "device_mem"): "4MiB"}))
    a.put(*range(7))
    assert a.has(*range(7)) == 4 and a.has(6) == 1
    a.put(100, mib=6)
    assert 3 <= a.has(100, mib=6) <= 4, "a context larger than the quota keeps its start"
    stats = a.client.stats()
    assert stats[f"{tier}_used_bytes"] <= stats[f"{tier}_capacity_bytes"] == 4 * MIB


@pytest.mark.parametrize("tier", TIERS)
def test_eviction_takes_from_the_tenant_over_its_share(helixkv: Binary, tier: str) -> None:
    a, b = start(helixkv, tier, tenant("a"), tenant("b"))
    b.put(0, 1, 2)
    a.put(*range(16))
    assert a.has(*range(16)) >= 9, "a may use what b leaves idle"
    a.put(100, mib=18)
    b.put(3, 4)
    a.put(16, 17)
    assert b.has(*range(5)) == 5 and a.has(16, 17) == 2


def test_shares_follow_quotas_and_a_removed_tenant_goes_first(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("gone")], disk="16MiB")
    User(server, "gone", durable=True).put(*range(4))
    server.stop()
    server = serve_tenants(helixkv, [tenant("a", disk="15MiB"), tenant("b", disk="5MiB")], dram="0", disk="16MiB")
    a, b = (User(server, name, durable=True) for name in "ab")
    for seed in range(14):
        b.put(seed)
        a.put(seed)
    kept_a, kept_b = a.has(*range(14)), b.has(*range(14))
    assert 2.5 <= kept_b <= 4 and kept_a >= 9
    assert client_of(server, "a", "operator").stats()["blocks"] == (kept_a + kept_b) * MIB_BLOCKS


def test_contexts_larger_than_a_dram_quota_pass_through_it(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant(name, dram="1MiB") for name in "ab"], disk="64MiB")
    users = [User(server, name) for name in "ab"]

    def work(seed: int) -> float:
        users[seed % 2].put(seed, mib=6)
        return users[seed % 2].has(seed, mib=6)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 1])) == [6, 6]
    assert client_of(server, "a", "operator").stats()["dram_used_bytes"] <= 2 * MIB


def test_a_tenants_stats_do_not_move_with_anothers_traffic(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], dram="8MiB", disk="16MiB")
    a, b = (User(server, name, durable=True) for name in "ab")
    b.put(0)
    b.has(0, 1)

    def figures() -> dict[str, int]:  # but for its own last call, which may not have ended
        return {name: value for name, value in b.client.stats().items() if name != "rpc_calls_running"}

    before = figures()
    assert [before[name] for name in ["blocks", "dram_hit_blocks", "missed_blocks"]] == [MIB_BLOCKS] * 3
    a.put(*range(18))
    a.has(*range(18))
    assert figures() == before
    assert client_of(server, "b", "operator").stats()["written_blocks"] == 19 * MIB_BLOCKS


def test_pins_have_quotas(helixkv: Binary) -> None:
    tenants = [tenant("a", pinned="2MiB", dram="2MiB", disk="4MiB"), tenant("b"), tenant("c")]
    server = serve_tenants(helixkv, tenants, dram="8MiB", disk="16MiB")
    a, b, c = (User(server, name, durable=True) for name in "abc")

    def pin(user: User, seed: int, tier: str = "disk") -> None:
        put_named(user.client, f"c{seed}", *numbered(seed), tier)

    pin(a, 0, "dram")
    assert "dram tier, where this tenant may pin 1 MiB" in failure(pin, a, 1, "dram")[1]
    pin(a, 1)
    assert "disk tier, where this tenant may pin 2 MiB" in failure(pin, a, 2)[1]
    assert a.has(2) == 0
    a.put(*range(3, 7))
    assert a.has(0, 1) == 2 and a.has(*range(3, 7)) == 2
    a.client.call("DeleteContext", name="c1")
    pin(a, 2)
    for user in [b, c]:  # a third each of the 3/4 of the disk, less headers, that pins may take
        for seed in range(3):
            pin(user, seed)
        assert "this tenant may pin" in failure(pin, user, 3)[1]


def put_layers(client: Client, tokens: list[int], data: bytes, layers: range) -> None:
    blocks = len(data) // BLOCK_BYTES
    part = part_of(data, range(blocks), layers, range(4), (blocks, 4, 4))
    first, *rest = client.put_requests(tokens, part)
    first.MergeFrom(pb.PutRequest(part=pb.Part(first_layer=layers.start, layers=len(layers)), write_id=7))
    client.stub.Put(iter([first, *rest]), timeout=PATIENCE_S)


def test_slices_and_namespaces_are_each_tenants_own(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant(f"t{i}") for i in range(128)], "--stall-timeout=3600")
    a, b = (User(server, name).client for name in ["t0", "t1"])
    tokens, data = context(2, BLOCK_BYTES)
    put_layers(a, tokens, data, range(2))
    put_layers(b, tokens, bytes(len(data)), range(2, 4))
    assert a.lookup(tokens).matched_tokens == b.lookup(tokens).matched_tokens == 0
    put_layers(a, tokens, data, range(2, 4))
    assert a.exact_prefix(tokens, data) == 2

    for i in range(1024 // 128 - 1):
        a.create(BLOCK_BYTES, f"more{i}")
    code, text = failure(a.create, BLOCK_BYTES, "last")
    assert code == StatusCode.FAILED_PRECONDITION and "limit of 8 namespaces" in text
    a.create(BLOCK_BYTES)
    b.create(BLOCK_BYTES, "last")


def leave_slices(client: Client, pin: str) -> None:
    with suppress(RpcError):
        put_layers(client, *numbered(100, mib=18), range(1))


def scatter_pins(client: Client, pin: str) -> None:
    """One small block in every 640 KiB, all over the tier."""
    for seed in range(30):
        with suppress(RpcError):
            put_named(client, f"small{seed}", *context(1, BLOCK_BYTES, 1000 + seed), pin)
        client.put(*context(9, BLOCK_BYTES, 2000 + seed), durable=True)


def pin_the_most(client: Client, pin: str) -> None:
    with suppress(RpcError):
        for seed in range(16):
            put_named(client, f"large{seed}", *numbered(seed), pin)


@pytest.mark.parametrize("other_quota", [None, "6MiB"])
@pytest.mark.parametrize("crowd", [leave_slices, scatter_pins, pin_the_most])
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.sanitized_with(other_quota=[None])
def test_a_tenant_gets_all_of_its_quota(helixkv: Binary, tier: str, crowd, other_quota: str | None) -> None:
    key, flags = tier.replace("device", "device_mem"), TIERS[tier][0]
    tenants = [tenant("a", **{key: other_quota} if other_quota else {}), tenant("b", **{key: "8MiB"})]
    budgets = {"dram": "16MiB", "disk": "16MiB" if tier == "disk" else "64MiB"} | ({"dram": "0"} if flags else {})
    server = serve_tenants(helixkv, tenants, *flags, "--stall-timeout=3600", **budgets)
    a, b = (client_of(server, name) for name in "ab")
    a.create(BLOCK_BYTES)
    b.create(MIB)
    crowd(a, tier)
    pinned, cached = context(4, MIB, seed=200), context(4, MIB, seed=201)
    put_named(b, "pinned", *pinned, tier)
    b.put(*cached, durable=True)
    with suppress(RpcError):
        a.put(*numbered(100, mib=18))
    assert b.exact_prefix(*pinned) == b.exact_prefix(*cached) == 4
    stats = b.stats()
    assert (stats[f"{tier}_used_bytes"], stats[f"{tier}_evicted_blocks"]) == (8 * MIB, 0)
    if crowd is scatter_pins:
        assert a.exact_prefix(*context(1, BLOCK_BYTES, 1000)) == 1


def test_quotas_that_exceed_the_tier_reserve_half_of_it(helixkv: Binary) -> None:
    a, b = start(helixkv, "dram", tenant("a", dram="16MiB"), tenant("b", dram="16MiB"))
    a.put(*range(16))
    assert a.has(*range(16)) == 16, "b lends what it leaves idle"
    leave_slices(a.client, "dram")
    b.put(*range(4))
    assert b.has(*range(4)) == 4
