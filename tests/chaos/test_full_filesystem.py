"""A filesystem that really fills up: a small tmpfs in a mount namespace of the test's own."""

import errno
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import grpc
import pytest
from support.binary import Binary, wait_until
from support.grpc_client import KIB, Client, context

BLOCKS, BLOCK_BYTES = 4, 16 * KIB
KEPT = context(BLOCKS, BLOCK_BYTES)


@pytest.fixture
def volume(tmp_path: Path) -> Iterator[Path]:
    """Reached through the root of a process that holds the namespace until its input ends."""
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    mount_point = tmp_path / "volume"
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(mount_point)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        answer = holder.stdout.readline() if holder.stdout else ""
        if answer != "mounted\n":
            pytest.skip(f"this host allows no mount of our own: {answer.strip()}")
        yield Path(f"/proc/{holder.pid}/root{mount_point}")


def fill(path: Path) -> None:
    with path.open("ab", buffering=0) as ballast, pytest.raises(OSError) as full:
        for _ in range(1024):
            ballast.write(bytes(256 * KIB))
    assert full.value.errno == errno.ENOSPC


def put_until_refused(client: Client) -> tuple[int, str]:
    """The block file is preallocated, so puts go on until the catalog needs another page. Returns how many did."""
    for done in range(100):
        try:
            client.put(*context(BLOCKS, BLOCK_BYTES, seed=1 + done), durable=True)
        except grpc.RpcError as error:
            return done, error.details()
    raise AssertionError("no durable put was refused")


def test_serving_goes_on_while_it_is_full_and_writing_once_it_is_not(volume: Path, helixkv: Binary) -> None:
    helixkv.data_dir = volume / "data"
    server = helixkv.serve(disk="32MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    client.put(*KEPT, durable=True)
    fill(volume / "ballast")
    acknowledged, cause = put_until_refused(client)
    assert "No space left on device" in cause
    assert client.stats()["disk_degraded"] == 1
    in_memory = context(BLOCKS, BLOCK_BYTES, seed=1000)
    client.put(*in_memory)
    assert client.exact_prefix(*in_memory) == BLOCKS
    server.kill()

    fill(volume / "ballast")
    server = helixkv.serve(disk="32MiB")
    client = Client(server.address)
    for seed in range(1 + acknowledged):
        assert client.exact_prefix(*context(BLOCKS, BLOCK_BYTES, seed)) == BLOCKS
    (volume / "ballast").unlink()
    wait_until(lambda: client.stats()["disk_degraded"] == 0)
    client.put(*in_memory, durable=True)
    server.stop()
    helixkv.run("check", f"--data-dir={helixkv.data_dir}")


def test_a_budget_that_it_cannot_hold_is_refused_and_leaves_it_free(volume: Path, helixkv: Binary) -> None:
    message = helixkv.error("serve", "--listen=127.0.0.1:0", "--disk=1GiB", f"--data-dir={volume / 'data'}")
    assert "--disk" in message
    assert shutil.disk_usage(volume).used < 1024 * KIB
