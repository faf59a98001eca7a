"""Hosts that allow less: no io_uring, no O_DIRECT, or no privileges."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from support.binary import Binary
from support.grpc_client import KIB, MIB, Client, context


@pytest.fixture
def open_directory() -> Iterator[Path]:
    """One that any user can reach, which pytest's are not."""
    directory = Path(tempfile.mkdtemp(prefix="helixkv-"))
    directory.chmod(0o777)
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("how", "path"), [("no-io-uring", "(threads, "), ("no-direct", ", buffered)"), ("ordinary", "")]
)
def test_it_serves_from_disk_across_a_kill(
    helixkv: Binary, build_dir: Path, open_directory: Path, how: str, path: str
) -> None:
    helixkv.launcher = [build_dir / "tests/confine", how]
    helixkv.data_dir = open_directory / "data"
    sizes = {"aligned": MIB, "unaligned": 12 * KIB}
    contexts = {name: context(24, size) for name, size in sizes.items()}

    server = helixkv.serve(dram="32MiB", disk="128MiB")
    client = Client(server.address)
    for name, size in sizes.items():
        client.create(size, name)
        client.put(*contexts[name], durable=True, namespace=name)
    assert path in server.log + str(server.ready)
    if how == "ordinary":
        assert (helixkv.data_dir / "blocks.dat").stat().st_uid == (os.geteuid() or 65534)
    server.kill()

    server = helixkv.serve(dram="32MiB", disk="128MiB")
    client = Client(server.address)
    for name in sizes:
        assert client.exact_prefix(*contexts[name], namespace=name) == 24
    stats = client.stats()
    assert (stats["disk_hit_blocks"], stats["disk_errors"]) == (48, 0)
    server.stop()
