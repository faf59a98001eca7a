"""Faults reported against other stores that no other test is about. docs/internals/testing.md has the whole list."""

from support.binary import Binary
from support.grpc_client import BLOCK_TOKENS, KIB, Client, context

BLOCK_BYTES = 12 * KIB


def test_a_salt_holds_on_disk_and_after_a_restart(helixkv: Binary) -> None:
    tokens, _ = context(5, 0)
    salted = {salt: context(5, BLOCK_BYTES, seed)[1] for seed, salt in enumerate([b"one", b"two"])}
    server = helixkv.serve(disk="16MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    for salt, data in salted.items():
        client.put(tokens, data, durable=True, salt=salt)
    server.kill()
    client = Client(helixkv.serve(disk="16MiB").address)
    assert client.get(tokens) == (0, b"")
    assert [client.exact_prefix(tokens, data, salt=salt) for salt, data in salted.items()] == [5, 5]
    assert client.stats()["disk_hit_blocks"] == 10


def test_what_a_lookup_lists_can_be_read_while_it_moves_to_disk(helixkv: Binary) -> None:
    client = Client(helixkv.serve(dram="1MiB", disk="64MiB").address)
    client.create(BLOCK_BYTES)
    contexts = [context(30, BLOCK_BYTES, seed) for seed in range(20)]
    for newest, each in enumerate(contexts):
        client.put(*each)
        for tokens, data in contexts[max(newest - 3, 0) : newest + 1]:
            assert client.lookup(tokens).matched_tokens == 30 * BLOCK_TOKENS
            assert client.exact_prefix(tokens, data) == 30
    assert client.stats()["disk_hit_blocks"] > 0
