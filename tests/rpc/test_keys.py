"""Blocks whose keys take more than tokens: extra bytes, and the callers' keys of an opaque namespace."""

import random
from collections.abc import Sequence
from typing import Any

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, Binary
from support.grpc_client import BLOCK_TOKENS, KIB, MIB, Client, context, failure, pb
from test_same_host import Buffer

TOKENS, DATA = context(6, 4 * KIB)
PAGE_BYTES = 20_011  # no multiple of a sector


def put(client: Client, chain: Any, data: bytes, **fields: Any) -> Any:
    request = pb.PutRequest(chain=chain, total_bytes=len(data), data=data, **fields)
    return client.stub.Put(iter([request]), timeout=PATIENCE_S)


def get(client: Client, chain: Any) -> bytes:
    return b"".join(response.data for response in client.call("Get", chain=chain))


def with_extras(*extras: tuple[int, bytes]) -> Any:
    listed = [pb.BlockExtra(block=block, value=value) for block, value in extras]
    return pb.Chain(namespace="ns", token_ids=TOKENS, extras=listed)


def test_extras_set_a_block_and_its_followers_apart_in_every_call_and_after_a_restart(helixkv: Binary) -> None:
    server = helixkv.serve(disk="8MiB")
    client = Client(server.address)
    client.create(4 * KIB)
    cat, dog = with_extras((2, b"cat"), (4, b"x" * 4096)), with_extras((2, b"dog"))
    dog_data = DATA[: 8 * KIB] + DATA[8 * KIB :][::-1]
    put(client, cat, DATA, durable=True)
    assert client.lookup(TOKENS).matched_tokens == 2 * BLOCK_TOKENS
    assert get(client, with_extras((2, b"cat"))) == DATA[: 16 * KIB]
    assert get(client, with_extras((3, b"cat"))) == DATA[: 8 * KIB]
    assert put(client, dog, dog_data, durable=True).new_tokens == 4 * BLOCK_TOKENS
    server.kill()

    helixkv.run("check", "--data-dir", helixkv.data_dir, "--rebuild-index")
    client = Client(helixkv.serve(disk="8MiB").address)
    assert client.call("Prefetch", chain=cat).match.disk_tokens == len(TOKENS)
    assert get(client, cat) == DATA
    assert client.call("Delete", chain=cat, first_block=2, purge=True).deleted_blocks == 4
    assert get(client, with_extras((2, b"dog"), (6, b"past the end"))) == dog_data


def page(key: int) -> bytes:
    return random.Random(key).randbytes(PAGE_BYTES)


def pages(keys: Sequence[int]) -> bytes:
    return b"".join(map(page, keys))


def keyed(keys: Sequence[int], parent: int | None = None, **fields: Any) -> Any:
    parent_key = b"" if parent is None else b"%d" % parent
    return pb.Chain(namespace="pages", keys=[b"%d" % key for key in keys], parent_key=parent_key, **fields)


def serve_pages(helixkv: Binary, **budgets: str) -> tuple[Any, Client]:
    server = helixkv.serve(**budgets)
    helixkv.env["HELIXKV_SERVER"] = server.address
    client = Client(server.address)
    client.call("CreateNamespace", name="pages", spec=pb.NamespaceSpec(opaque_block_bytes=PAGE_BYTES))
    return server, client


def test_an_opaque_block_is_found_by_its_own_key_alone(helixkv: Binary) -> None:
    server, client = serve_pages(helixkv, disk="16MiB")
    assert put(client, keyed(range(4, 10), parent=3), pages(range(4, 10)), durable=True).stored_tokens == 6
    assert put(client, keyed([1, 7, 2, 1]), pages([1, 99, 2, 99]), durable=True).new_tokens == 2
    server.kill()

    helixkv.run("check", "--data-dir", helixkv.data_dir)
    _, client = serve_pages(helixkv, disk="16MiB")
    assert client.call("Lookup", chain=keyed([8, 2, 3, 4])).disk_tokens == 2
    assert client.call("Lookup", chain=keyed([8], salt=b"other")).matched_tokens == 0
    assert client.call("Prefetch", chain=keyed([6, 5])).match.matched_tokens == 2
    assert get(client, keyed([9, 1, 7, 9, 3, 4], parent=55)) == pages([9, 1, 7, 9])

    buffer = Buffer(client, MIB)
    request = pb.GetRequest(chain=keyed([5, 2]), region=buffer.region())
    assert list(client.stub.GetLocal(iter([request]), timeout=PATIENCE_S))[-1].end.matched_tokens == 2
    request = pb.PutRequest(chain=keyed([20, 21]), total_bytes=2 * PAGE_BYTES, region=buffer.region())
    assert list(client.stub.PutLocal(iter([request]), timeout=PATIENCE_S))[-1].new_tokens == 2
    assert get(client, keyed([21, 20])) == pages([2, 5])

    assert client.call("Delete", chain=keyed([7])).deleted_blocks == 1
    assert client.call("Delete", chain=keyed([8, 7, 3]), purge=True).deleted_blocks == 1
    stored = (helixkv.data_dir / "blocks.dat").read_bytes()
    assert [key for key in range(4, 10) if page(key) in stored] == [4, 5, 6, 9]
    assert get(client, keyed([9, 6])) == pages([9, 6])


def test_a_parent_key_makes_eviction_take_a_contexts_end_first(helixkv: Binary) -> None:
    _, client = serve_pages(helixkv, dram="1MiB")
    for first in range(0, 40, 4):
        put(client, keyed(range(first, first + 4), first - 1 if first else None), pages(range(first, first + 4)))
    put(client, keyed(range(100, 125)), pages(range(100, 125)))
    cached = [key for key in range(40) if client.call("Lookup", chain=keyed([key])).matched_tokens]
    assert 10 < len(cached) < 40 and cached == list(range(len(cached)))


@pytest.mark.parametrize("disk", ["0", "4MiB"])
def test_keys_in_any_order_and_under_any_parent_never_wedge_a_full_store(
    helixkv: Binary, disk: str, long: bool
) -> None:
    _, client = serve_pages(helixkv, dram="1MiB", disk=disk)
    chance = random.Random(5)
    for _ in range(5000 if long else 250):
        start = chance.randrange(300)
        keys = chance.choices(range(start, start + 12), k=chance.randint(1, 8))
        chain, action = keyed(keys, chance.choice([None, start - 1, keys[-1]])), chance.random()
        if action < 0.6:
            put(client, chain, pages(keys), durable=disk != "0" and action < 0.03)
        elif action < 0.95:
            got = get(client, chain)
            exact = got == pages(keys[: len(got) // PAGE_BYTES])
            assert exact
        else:
            client.call("Delete", chain=chain)
    fresh = range(1000, 1045 if disk == "0" else 1140)  # nearly all that fits
    assert put(client, keyed(fresh), pages(fresh), durable=disk != "0").stored_tokens == len(fresh)


def test_the_command_creates_and_describes_an_opaque_namespace(helixkv: Binary) -> None:
    _, client = serve_pages(helixkv)
    made = helixkv.json("namespace", "create", "big", "--block-size=2MiB", env={"HELIXKV_MODEL": "none"})
    assert made.keys() == {"name", "dtype", "block_bytes", "fingerprint", "blocks"}
    assert (made["dtype"], made["block_bytes"]) == ("opaque", 2 * MIB)
    assert "big: opaque; 0 blocks of 2 MiB" in helixkv.run("namespace", "list").stdout
    assert "--layers" in helixkv.error("namespace", "create", "n", "--block-size=1MiB", "--layers=2", status=2)
    assert "1 byte to 64 MiB" in helixkv.error("namespace", "create", "n", "--block-size=65MiB", status=2)
    space = client.call("GetNamespace", name="big").namespace
    assert space.max_extra_bytes == 0
    assert client.call("CreateNamespace", name="alias", spec=space.spec).namespace.spec == space.spec


def test_what_cannot_be_keyed_is_refused(helixkv: Binary) -> None:
    _, client = serve_pages(helixkv, disk="8MiB")
    client.create(4 * KIB)
    assert client.call("GetNamespace", name="ns").namespace.max_extra_bytes == 4096
    for chain, cause in [
        (with_extras((1, b"")), "1 to 4096 extra bytes"),
        (with_extras((1, bytes(4097))), "1 to 4096 extra bytes"),
        (with_extras((1, b"a"), (1, b"b")), "rising order"),
        (pb.Chain(namespace="ns", keys=[b"a"]), "takes tokens"),
        (pb.Chain(namespace="pages", token_ids=[1]), "is opaque"),
        (pb.Chain(namespace="pages", keys=[b"a", b""]), "1 to 256 bytes"),
        (pb.Chain(namespace="pages", parent_key=bytes(257)), "1 to 256 bytes"),
        (keyed(range(65537)), "at most 65536 keys"),
        (keyed([1], context="c"), "named context"),
    ]:
        code, text = failure(client.call, "Lookup", chain=chain)
        assert code == StatusCode.INVALID_ARGUMENT and cause in text
    named = pb.ContextOptions(name="c")
    assert "cannot have extras" in failure(put, client, with_extras((5, b"a")), DATA, context=named)[1]
    assert "opaque" in failure(put, client, keyed([1]), page(1), context=named)[1]
    for spec in [pb.NamespaceSpec(opaque_block_bytes=1, layers=2), pb.NamespaceSpec(opaque_block_bytes=2**32 + 1)]:
        assert failure(client.call, "CreateNamespace", name="n", spec=spec)[0] == StatusCode.INVALID_ARGUMENT
