"""helixkv check, on directories that a real server wrote."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from support.binary import Binary
from support.grpc_client import KIB, Client, context
from xxhash import xxh3_64_intdigest as xxh3

BLOCKS, BLOCK_BYTES = 12, 16 * KIB
TOKENS, DATA = context(BLOCKS, BLOCK_BYTES)


def fill(helixkv: Binary, *arguments: str) -> None:
    server = helixkv.serve(*arguments, disk="8MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    client.put(TOKENS, DATA, durable=True)
    client.put(*context(3, BLOCK_BYTES, seed=1), durable=True)
    server.stop()


@pytest.fixture(scope="module")
def original(build_dir: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    binary = Binary(build_dir / "helixkv", tmp_path_factory.mktemp("check"))
    fill(binary)
    binary.close()
    return binary.data_dir


@pytest.fixture
def data(helixkv: Binary, original: Path) -> Path:
    return Path(shutil.copytree(original, helixkv.data_dir))


def snapshot(directory: Path) -> dict[Path, tuple[int, int]]:
    paths = [directory, *directory.rglob("*")]
    return {path: (path.stat().st_mtime_ns, xxh3(path.read_bytes()) if path.is_file() else 0) for path in paths}


def flip(path: Path, offset: int) -> None:
    content = bytearray(path.read_bytes())
    content[offset] ^= 4
    path.write_bytes(content)


def damage(helixkv: Binary) -> str:
    """What a check finds, having made sure that it changes nothing."""
    before = snapshot(helixkv.data_dir)
    report = helixkv.json("check", "--data-dir=data", status=1)
    assert snapshot(helixkv.data_dir) == before
    assert not report["ok"] and report["problems"] == len(report["damage"])
    return "\n".join(report["damage"])


def served_blocks(helixkv: Binary) -> int:
    server = helixkv.serve(disk="8MiB")
    blocks = Client(server.address).exact_prefix(TOKENS, DATA)
    server.stop()
    return blocks


def test_a_sound_directory_passes_untouched(helixkv: Binary, data: Path) -> None:
    (data / "contexts" / "cut-short.new").write_text("left by a crash")
    before = snapshot(data)
    report = helixkv.json("check", "--data-dir=data")
    assert (report["ok"], report["namespaces"], report["blocks"], report["unindexed_runs"]) == (True, 1, BLOCKS + 3, 0)
    assert helixkv.run("check", "--data-dir=data").stdout.endswith("no damage\n")
    assert snapshot(data) == before


def test_a_flipped_bit_is_named_by_block_and_layer(helixkv: Binary, data: Path) -> None:
    helixkv.flip_bit(DATA[5 * BLOCK_BYTES + 2 * 4 * KIB :][:64])
    found = damage(helixkv)
    assert "blocks.dat: block 5 " in found and "layer 2 fails" in found and "\n" not in found
    assert found in helixkv.run("check", "--data-dir=data", status=1).stdout
    assert served_blocks(helixkv) == 5
    helixkv.run("check", "--data-dir=data")


@pytest.mark.parametrize(
    ("name", "offset", "expected"), [("blocks.dat", 100, "header fails"), ("catalog.log", 40, "catalog.log has")]
)
def test_damaged_records(helixkv: Binary, data: Path, name: str, offset: int, expected: str) -> None:
    flip(data / name, offset)
    assert expected in damage(helixkv)


def test_tokens_that_are_not_the_keys(helixkv: Binary, data: Path) -> None:
    """With every checksum made good again, as a bug in the writer would leave them."""
    blocks, catalog = (data / "blocks.dat").read_bytes(), bytearray((data / "catalog.log").read_bytes())
    size = 88 + BLOCKS * (32 + 4 * 8 + 16 * 4)
    flip(data / "blocks.dat", size - 1)
    old, new = (struct.pack("<Q", xxh3(header[:size])) for header in (blocks, (data / "blocks.dat").read_bytes()))
    while (at := catalog.find(old)) >= 0:
        catalog[at : at + 8] = new
        catalog[at + 40 : at + 48] = struct.pack("<Q", xxh3(bytes(catalog[at - 48 : at + 40])))
    (data / "catalog.log").write_bytes(catalog)
    assert f"block {BLOCKS - 1} " in (found := damage(helixkv)) and "not that of its tokens" in found


def test_lost_files(helixkv: Binary, data: Path) -> None:
    (data / "blocks.dat").write_bytes((data / "blocks.dat").read_bytes()[:8192])
    (data / "contexts" / "junk").write_text("junk")
    found = damage(helixkv)
    assert found.count("past the end of the file") == 2 and "contexts/junk" in found
    (data / "catalog.log").unlink()
    assert "catalog.log is missing" in damage(helixkv)


@pytest.mark.parametrize(("pattern", "offset"), [("*.sst", 60), ("*.sst", -3), ("MANIFEST-*", 10)])
def test_a_damaged_index_is_named_and_harmless(helixkv: Binary, data: Path, pattern: str, offset: int) -> None:
    flip(next((data / "index.rocksdb").glob(pattern)), offset)
    assert "--rebuild-index" in damage(helixkv)
    assert served_blocks(helixkv) == BLOCKS
    assert helixkv.json("check", "--data-dir=data")["unindexed_runs"] == 0


def test_rebuilding_changes_only_the_index(helixkv: Binary, data: Path) -> None:
    shutil.rmtree(data / "index.rocksdb")
    before = snapshot(data)
    assert helixkv.json("check", "--data-dir=data")["unindexed_runs"] == 2 and snapshot(data) == before
    assert helixkv.json("check", "--data-dir=data", "--rebuild-index")["rebuilt_index"]
    assert helixkv.json("check", "--data-dir=data")["unindexed_runs"] == 0
    after = snapshot(data)
    assert [path for path in before if before[path] != after[path]] == [data]


def test_stripes(helixkv: Binary) -> None:
    fill(helixkv, "--data-dir=second")
    assert "striped" in helixkv.error("check", "--data-dir=data")
    assert json.loads(helixkv.run("check", "--data-dir=second", "--data-dir=data", "--json").stdout)["runs"] >= 2


def test_refusals(helixkv: Binary, data: Path) -> None:
    assert "needs --data-dir" in helixkv.error("check", status=2)
    assert "No such file" in helixkv.error("check", "--data-dir=absent/dir", "--rebuild-index")
    assert not (helixkv.directory / "absent").exists()
    (helixkv.directory / "empty").mkdir()
    assert "not a helixkv data directory" in helixkv.error("check", "--data-dir=empty")
    assert not list((helixkv.directory / "empty").iterdir())
    helixkv.serve(disk="8MiB")
    assert "locked" in helixkv.error("check", "--data-dir=data", "--rebuild-index")
