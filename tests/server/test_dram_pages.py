"""What the start-up line says of DRAM, against what the kernel says of the server."""

import os
import re
from pathlib import Path

import pytest
from support.binary import Binary, Server
from support.grpc_client import KIB, MIB, Client, context

BLOCK_BYTES = 64 * KIB


def fill(server: Server, mib: int) -> Client:
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    tokens, data = context(mib * MIB // BLOCK_BYTES, BLOCK_BYTES)
    client.put(tokens, data)
    assert client.exact_prefix(tokens, data) * BLOCK_BYTES == mib * MIB
    return client


def test_the_line_names_the_pages_that_blocks_are_on(helixkv: Binary) -> None:
    server = helixkv.serve(dram="32MiB")

    def huge_bytes() -> int:
        text = Path(f"/proc/{server.process.pid}/smaps_rollup").read_text()
        return KIB * sum(map(int, re.findall(r"(?:AnonHugePages|Private_Hugetlb): +(\d+)", text)))

    before = 0 if "reserved" in server.log else huge_bytes()
    fill(server, 32)
    if "dram is on small pages" in server.log:
        pytest.skip("this host gives no huge pages")
    assert "huge pages" in server.log and huge_bytes() > before


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="the described host has CPUs 0 and 1")
def test_blocks_fill_every_node_before_any_is_evicted(helixkv: Binary) -> None:
    server = helixkv.serve(dram="8MiB", env={"HWLOC_SYNTHETIC": "numa:2 pu:1"})
    if "placed by the kernel" in server.log:
        pytest.skip("the tests run under a memory policy")
    assert "2 NUMA nodes" in server.log
    assert fill(server, 8).stats()["dram_evicted_blocks"] == 0
