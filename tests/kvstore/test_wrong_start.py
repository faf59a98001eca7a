"""An operator's slips at a start, and `helixkv drive drop`."""

import os
import shutil
from pathlib import Path

import pytest
from pool.samples import check_contexts, put_contexts, start
from support.binary import Binary
from support.grpc_client import KIB, Client, context
from support.tenants import client_of, put_named, serve_tenants, tenant

BLOCKS, BLOCK_BYTES = 4, 16 * KIB
# Each is one run, and they take the three drives in turn.
CONTEXTS = {f"c{seed}": context(BLOCKS, BLOCK_BYTES, seed) for seed in range(6)}
DRIVES = ["data", "b", "c"]


def flags(names):
    return [f"--data-dir={name}" for name in names]


def serve(helixkv, others=DRIVES[1:]):
    server = helixkv.serve(*flags(others), disk="12MiB")
    return server, Client(server.address)


def refusal(helixkv, names=DRIVES):
    return helixkv.error("serve", "--listen=127.0.0.1:0", "--dram=16MiB", "--disk=12MiB", *flags(names), timeout=30)


def whole(helixkv, others=DRIVES[1:]):
    """The contexts that a start lists, having checked that it has all of their bytes."""
    server, client = serve(helixkv, others)
    names = [entry.name for entry in client.call("ListContexts").contexts]
    assert [client.exact_prefix(*CONTEXTS[name]) for name in names] == [BLOCKS] * len(names)
    server.stop()
    return names


def files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*") if path.suffix != ".log"}


@pytest.fixture(scope="module")
def original(build_dir, tmp_path_factory):
    """Three drives, and `old-*`: copies of them from before the contexts, made while the server ran."""
    binary = Binary(build_dir / "helixkv", tmp_path_factory.mktemp("drives"))
    _, client = serve(binary)
    client.create(BLOCK_BYTES)
    for name in DRIVES:
        shutil.copytree(binary.directory / name, binary.directory / f"old-{name}", ignore=lambda *_: ["index.rocksdb"])
    for name, stored in CONTEXTS.items():
        put_named(client, name, *stored)
    binary.close()
    return binary.directory


@pytest.fixture
def root(helixkv, original) -> Path:
    return shutil.copytree(original, helixkv.directory, dirs_exist_ok=True)


def test_wrong_directories_are_refused_and_left_alone(helixkv, root):
    (root / "unmounted").mkdir()
    shutil.copytree(root / "b", root / "clone")
    before = files(root)
    for names, cause in [
        (["data", "b"], "another is missing"),
        (["data", "b", "unmounted"], "unmounted has no STRIPE"),
        (["data", "unmounted/kv", "c"], "unmounted/kv has no STRIPE"),
        (["data", "typo/one", "typo/two", "more"], "more than one is missing"),
        (["unmounted/kv", "b", "c"], "holds the catalog is missing"),
        (["data", "old-b", "c"], "old-b is an older copy"),
        (["old-data", "b", "c"], "old-data is an older copy"),
        (["data", "b", "clone"], "copies of one drive"),
    ]:
        assert cause in refusal(helixkv, names)
        helixkv.error("check", "--rebuild-index", *flags(names))
    assert files(root) == before
    assert whole(helixkv) == list(CONTEXTS)


def cut(path):
    os.truncate(path, min(path.stat().st_size // 2, 4096))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def make_unreadable(path):
    """Modes do not stop root."""
    remove(path)
    path.symlink_to(path.name)


@pytest.mark.parametrize(
    "pattern", ["data/blocks.dat", "b/blocks.dat", "data/catalog.log", "data/STRIPE", "b/STRIPE", "data/contexts"]
)
def test_a_file_that_is_away_for_one_start(helixkv, root, original, pattern):
    path = root / pattern
    for damage in [remove, make_unreadable] + [cut] * path.is_file():
        damage(path)
        refusal(helixkv)
        refusal(helixkv)  # the first has not covered the damage up
        path.unlink(missing_ok=True)
        (shutil.copytree if (original / pattern).is_dir() else shutil.copy)(original / pattern, path)
    assert whole(helixkv) == list(CONTEXTS)


def test_a_block_file_that_is_blank_or_another_drives(helixkv, root, original):
    size = (root / "b/blocks.dat").stat().st_size
    for wrong in [(root / "c/blocks.dat").read_bytes(), bytes(size)]:
        (root / "b/blocks.dat").write_bytes(wrong)
        assert "b/blocks.dat is blank, or is another drive's" in refusal(helixkv)
    shutil.copy(original / "b/blocks.dat", root / "b")
    assert whole(helixkv) == list(CONTEXTS)
    (root / "b/blocks.dat").write_bytes(bytes(size))
    assert len(helixkv.json("drive", "drop", "--yes", *flags(DRIVES))["lost_contexts"]) == 2
    assert len(whole(helixkv)) == 4


def test_a_mistyped_path_gives_up_no_drive(helixkv, root):
    for names in [["dat", "b", "c"], ["data", "b", "see"]]:
        assert "holds no drive" in helixkv.error("drive", "drop", "--yes", *flags(names))
    assert whole(helixkv) == list(CONTEXTS)


def test_a_context_file_that_cannot_be_read_and_a_first_drive_without_its_stripe(helixkv, root):
    (root / "data/STRIPE").rename(root / "STRIPE")
    assert "lists blocks on drive" in refusal(helixkv, ["data"])
    (root / "STRIPE").rename(root / "data/STRIPE")
    make_unreadable(next((root / "data/contexts").iterdir()))
    assert "could lose named contexts" in refusal(helixkv)
    helixkv.run("drive", "drop", "--yes", *flags(DRIVES))
    assert len(whole(helixkv)) == len(CONTEXTS) - 1


def test_a_catalog_that_is_cut_after_a_kill(helixkv, root):
    server, client = serve(helixkv)
    size = (root / "data/catalog.log").stat().st_size
    put_named(client, "late", *context(BLOCKS, BLOCK_BYTES, seed=100))
    server.kill()
    os.truncate(root / "data/catalog.log", size)
    assert "has lost its end" in refusal(helixkv)
    assert helixkv.json("drive", "drop", "--yes", *flags(DRIVES))["lost_contexts"] == ["the context 'late'"]
    assert whole(helixkv) == list(CONTEXTS)


def test_other_budgets_and_tenants_lose_nothing(helixkv, root):
    helixkv.serve(*flags(["typo"]), disk="0").stop()
    server = serve_tenants(helixkv, [tenant("other", disk="3MiB", dram="64MiB")], *flags(DRIVES[1:]), disk="3MiB")
    client = client_of(server, "other")
    client.create(BLOCK_BYTES)
    client.put(*context(400, BLOCK_BYTES, seed=100))
    server.stop()
    assert whole(helixkv) == list(CONTEXTS)


@pytest.mark.parametrize("others", [["c"], ["new", "c"], ["c", "b"]])
def test_a_drop_lists_the_loss_and_acts_only_on_yes(helixkv, root, others):
    before = files(root)
    listed = helixkv.run("drive", "drop", *flags(["c", "data"])).stdout
    assert "'c1'" in listed and "'c4'" in listed and "2 lost, 4 whole" in listed and "8 lost (128 KiB)" in listed
    assert files(root) == before
    report = helixkv.json("drive", "drop", "--yes", *flags(["c", "data"]))
    assert (report["dropped"], report["missing_drives"], len(report["lost_contexts"])) == (True, 1, 2)
    server, client = serve(helixkv, others)
    put_named(client, "c1", *CONTEXTS["c1"])
    server.stop()
    assert whole(helixkv, others) == ["c0", "c1", "c2", "c3", "c5"]
    helixkv.run("check", *flags(["data", *others]))


@pytest.mark.parametrize(("name", "kept"), [("b/blocks.dat", 4), ("data/catalog.log", 0), ("data/contexts", 0)])
def test_a_drop_accepts_a_lost_file(helixkv, root, name, kept):
    remove(root / name)
    assert helixkv.json("drive", "drop", "--yes", *flags(DRIVES))["whole_contexts"] == kept
    assert len(whole(helixkv)) == kept


def test_a_drop_of_the_drive_with_the_catalog_starts_again(helixkv, root):
    remove(root / "data")
    assert helixkv.json("drive", "drop", *flags(DRIVES[1:]))["everything"]
    assert "holds the catalog" in refusal(helixkv)
    helixkv.run("drive", "drop", "--yes", *flags(DRIVES[1:]))
    assert whole(helixkv) == []


def test_a_member_of_a_pool(pool):
    pool.peer_timeout_s = 3
    node, other = start(pool, 2, "--data-dir=second")
    put_contexts(node.client, range(3))
    member_id, directory = node.member().id, node.binary.directory
    node.stop()
    (directory / "second").rename(directory / "away")
    assert "another is missing" in node.refusal()
    (directory / "away").rename(directory / "second")
    (directory / "second/blocks.dat").rename(directory / "blocks.dat")
    assert "blocks.dat is missing" in node.refusal()
    assert "member of a pool" in node.binary.run("drive", "drop", "--data-dir=data", "--yes").stdout
    remove(directory / "second")
    node.flags[-1], node.binary.data_dir = "--data-dir=data", directory / "second"  # the replacement comes first
    assert node.start().member().id == member_id
    pool.await_replicated()
    other.stop()
    check_contexts([node], range(3))
