"""What the server makes of damage to its index, and how many files it keeps."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

from support.binary import Binary
from support.grpc_client import BLOCK_TOKENS, KIB, Client, context

BLOCK_BYTES = 4 * KIB


def each(pattern: str, change: Callable[[bytes], bytes | None]) -> Callable[[Path], None]:
    def damage(index: Path) -> None:
        paths = list(index.glob(pattern))
        assert paths
        for path in paths:
            changed = change(path.read_bytes())
            path.unlink()
            if changed is not None:
                path.write_bytes(changed)

    return damage


def flip_early_bit(data: bytes) -> bytes:
    return data[:200] + bytes([data[200] ^ 4]) + data[201:]


def replace_with_file(index: Path) -> None:
    shutil.rmtree(index)
    index.write_text("not a directory")


DAMAGE = {
    "deleted": shutil.rmtree,
    "tables deleted": each("*.sst", lambda data: None),
    "a bit of a table": each("*.sst", flip_early_bit),
    "tables cut short": each("*.sst", lambda data: data[: len(data) // 2]),
    "the manifest cut short": each("MANIFEST-*", lambda data: data[: len(data) // 2]),
    "all noise": each("*", lambda data: random.Random(0).randbytes(len(data))),
    "a file in its place": replace_with_file,
}


def test_no_damage_to_the_index_loses_or_revives_a_block(helixkv: Binary) -> None:
    server = helixkv.serve(disk="16MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    contexts = [context(10, BLOCK_BYTES, seed) for seed in range(len(DAMAGE))]
    for each_context in contexts:
        client.put(*each_context, durable=True)
    expected = [10] * len(contexts)
    for number, (name, damage) in enumerate(DAMAGE.items()):
        client.call("Delete", chain=client.chain(contexts[number][0]), first_block=number)
        expected[number] = number
        server.stop()
        damage(helixkv.data_dir / "index.rocksdb")
        server = helixkv.serve(disk="16MiB")
        client = Client(server.address)
        assert [client.exact_prefix(*each_context) for each_context in contexts] == expected, name


def test_many_blocks_make_few_files(helixkv: Binary) -> None:
    server = helixkv.serve(disk="64MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    for number in range(100):
        client.put([number] * 50 * BLOCK_TOKENS, bytes(50 * BLOCK_BYTES), durable=number == 99)
    assert client.stats()["disk_blocks"] == 5000
    assert len(list(helixkv.data_dir.rglob("*"))) < 30
