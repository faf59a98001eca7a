"""helixkv bench store, at sizes that take no time. Nothing here asserts on speed."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import KIB, MIB, Client, context, services
from xxhash import xxh3_64_intdigest

SMALL = ("--block-size", "64KiB", "--total", "2MiB")


def bench(helixkv, path, *flags):
    return helixkv.json("bench", "store", "--path", path, "--data-dir", helixkv.data_dir, *flags)


def scratch_of(helixkv):
    return list(helixkv.data_dir.glob("bench-*"))


@pytest.mark.parametrize(
    ("path", "tier", "limit", "workload"),
    [
        ("local", "dram", "memcpy", "contexts"),
        ("grpc", "dram", "loopback TCP", "conversations"),
        ("disk", "disk", "O_DIRECT", "contexts"),
        ("disk", "disk", "O_DIRECT", "conversations"),
        ("device", "device", None, "contexts"),
    ],
)
def test_each_path_is_served_by_its_tier(helixkv, path, tier, limit, workload):
    sizes = ["--block-size", "256KiB", "--total", "16MiB", "--clients", 2]
    report = bench(helixkv, path, *sizes, "--workload", workload, "--device", "cpu")
    assert (report["tier"], report["limit"], report["workload"]) == (tier, limit, workload)
    assert (report["block_bytes"], report["layers"], report["total_bytes"]) == (256 * KIB, 32, 16 * MIB)
    for verb in "get", "put":
        assert report[f"{verb}_gb_per_s"] > 0 and 0 < report[f"{verb}_p50_ms"] <= report[f"{verb}_p99_ms"]
        assert (report[f"{verb}_limit_gb_per_s"] is None) == (limit is None)
    assert all(report["lock_ns_per_block"][verb] > 0 for verb in ("put", "lookup", "get"))
    assert len(report["cases"]) == 1 and report["cases"][0].items() <= report.items()
    if workload == "conversations":  # 16 turns, each of which puts a sixteenth and gets all so far
        assert (report["put_bytes"], report["get_bytes"]) == (16 * MIB, sum(range(1, 17)) * MIB)
    if path == "disk":
        assert report["tier_full"] == (workload == "contexts") and report["write_amplification"] >= 1
        assert report["disk"]["read_gb_per_s"] == report["get_gb_per_s"] and report["disk"]["raw_write_gb_per_s"] > 0
    assert not scratch_of(helixkv)


@pytest.mark.parametrize(
    ("size", "total", "block_bytes"), [("4KiB", "64KiB", 4096), ("100KB", "1MB", 99968), ("64MiB", "64MiB", 64 * MIB)]
)
def test_any_block_size_works(helixkv, size, total, block_bytes):
    report = bench(helixkv, "disk", "--block-size", size, "--total", total)
    assert (report["block_bytes"], report["tier"]) == (block_bytes, "disk")


def test_several_drives_are_striped(helixkv):
    second = helixkv.directory / "second"
    report = bench(helixkv, "disk", "--block-size", "64KiB", "--total", "16MiB", "--data-dir", second)
    assert (report["tier"], report["disk"]["drives"]) == ("disk", 2)
    assert not scratch_of(helixkv) and not list(second.iterdir())


def test_a_sweep_varies_what_was_not_given(helixkv):
    text = helixkv.run("bench", "store", "--path", "disk", "--total", "8MiB").stdout
    rows = [line.split("|")[0].split() for line in text.splitlines() if line.startswith("disk ")]
    assert [(row[1], row[3] == "growing", row[-1]) for row in rows] == [
        ("1", False, "1"),
        ("16", False, "1"),
        ("1", False, "4"),
        ("1", True, "4"),
    ]
    assert not list((helixkv.directory / "cache/helixkv").iterdir())


def test_a_users_server_and_store_are_left_as_they_were(helixkv):
    server = helixkv.serve(disk="64MiB")
    client = Client(server.address)
    client.create(4 * KIB)
    tokens, data = context(8, 4 * KIB)
    client.put(tokens, data, durable=True)
    files = set(helixkv.data_dir.iterdir())

    assert bench(helixkv, "disk", *SMALL)["tier"] == "disk"  # beside the running store
    flags = ["--server", server.address, "--path", "disk", *SMALL]
    result = helixkv.run("bench", "store", "--json", *flags)
    report = json.loads(result.stdout)
    assert "only 0% of the bytes read came from the disk tier" in result.stderr
    assert (report["tier"], report["tier_full"], report["disk"], report["limit"]) == ("dram", False, None, None)

    assert [space.name for space in client.call("ListNamespaces").namespaces] == ["ns"]
    assert client.exact_prefix(tokens, data) == client.stats()["blocks"] == 8
    assert set(helixkv.data_dir.iterdir()) == files


class Meddler(services.StoreServicer):
    """Passes calls on to a real server, but changes what gets return, checksums included, and shares no memory."""

    def __init__(self, address, meddle):
        self.stub = Client(address).stub
        self.meddle = meddle
        for name in "CreateNamespace", "DeleteNamespace", "Lookup", "Stats", "Put":
            setattr(self, name, lambda request, _, name=name: getattr(self.stub, name)(request))

    def Get(self, request, _):
        responses = list(self.stub.Get(request))
        data = self.meddle(b"".join(response.data for response in responses))
        for response in responses:
            if size := len(response.data):
                response.data, data = data[:size], data[size:]
                response.checksum = xxh3_64_intdigest(response.data)
            yield response


def flip_a_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def swap_pages(data):
    return data[4096:8192] + data[:4096] + data[8192:]


def repeat_the_first_answer():
    answers = {}
    return lambda data: answers.setdefault("first", data)


@pytest.mark.parametrize(
    ("path", "meddle", "words"),
    [
        ("grpc", flip_a_bit, "wrong byte, at offset 65535 of block 7"),
        ("grpc", swap_pages, "wrong byte, at offset 0 of block 0"),
        ("grpc", repeat_the_first_answer(), "wrong byte, at offset 0 of block 0"),
        ("local", bytes, "shares no memory with this process"),
    ],
)
def test_wrong_bytes_and_a_wrong_path_are_caught(helixkv, path, meddle, words):
    address = helixkv.serve().address
    with ThreadPoolExecutor(4) as pool:
        proxy = grpc.server(pool)
        services.add_StoreServicer_to_server(Meddler(address, meddle), proxy)
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            flags = ["--server", f"127.0.0.1:{port}", "--path", path, *SMALL, "--log-level=error"]
            assert words in helixkv.error("bench", "store", *flags)
        finally:
            proxy.stop(None).wait()
    assert not Client(address).call("ListNamespaces").namespaces


def test_an_interrupt_leaves_no_files_and_no_server(helixkv):
    process = helixkv.start("bench", "store", "--path", "disk", "--total", "64MiB", "--data-dir", helixkv.data_dir)
    children, servers = Path(f"/proc/{process.pid}/task/{process.pid}/children"), []
    wait_until(lambda: servers.extend(children.read_text().split()) or servers)
    assert scratch_of(helixkv)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, stdout) == (1, "") and "interrupted" in stderr
    assert not scratch_of(helixkv) and not Path(f"/proc/{servers[0]}").exists()


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--path nvme", 2, "not one of local|grpc|disk"),
        ("--block-size 1KiB", 2, "not from 4 KiB to 64 MiB"),
        ("--block-size 65MiB", 2, "not from 4 KiB to 64 MiB"),
        ("--total 0", 2, "less than one block"),
        ("--block-size 1MiB --total 3MiB --clients 4", 2, "give at least 4 MiB"),
        ("--clients 0", 2, "--clients"),
        ("--server nowhere", 2, "is not an address"),
        ("--server unix:missing.sock", 1, "missing.sock"),
        ("--path local --total 900TB", 1, "lower --total"),
        ("--path disk --total 900TB", 1, "lower --total"),
        ("--data-dir /dev/null/kv", 1, "/dev/null"),
    ],
)
def test_bad_options(helixkv, flags, status, words):
    assert words in helixkv.error("bench", "store", *flags.split(), "--log-level=error", status=status)


def test_a_server_without_the_tier_is_refused(helixkv):
    assert "has no disk tier" in helixkv.error("bench", "store", "--path", "disk", "--server", helixkv.serve().address)


def test_the_probes_of_the_targets_script_run(build_dir, tmp_path):
    for arguments in ["dram", "1000"], ["both", "1000", tmp_path], ["restart", "1000", tmp_path]:
        output = subprocess.check_output([build_dir / "bench/store_probe", *arguments], timeout=PATIENCE_S)
        assert json.loads(output)["get_ns"] > 0
    script = Path(__file__).parents[2] / "bench/store.py"
    assert b"--only" in subprocess.check_output([sys.executable, script, "--help"])
