"""UCX as an operator meets it. tests/rpc/test_transports.c has its transfers."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import MIB, Client, context, failure
from support.tenants import serve_tenants, tenant, token_of, write_tenants

BLOCKS = 8
TOKENS, DATA = context(BLOCKS, MIB)
WIDE_OPEN = {"UCX_TLS": "all", "UCX_NET_DEVICES": "all", "UCX_RNDV_SCHEME": "put_zcopy"}


def transfer(helixkv, server, *flags, **options):
    """A put and a get by the command. Returns what they logged."""
    (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
    (helixkv.directory / "in").write_bytes(DATA)
    flags = [
        "--server",
        server.address,
        "--namespace=ns",
        "--tokens=tokens",
        "--grpc-only",
        "--log-level=debug",
        *flags,
    ]
    log = helixkv.run("put", *flags, "--data=in", **options).stderr
    log += helixkv.run("get", *flags, "--out=out", **options).stderr
    exact = (helixkv.directory / "out").read_bytes() == DATA
    assert exact
    return log


def serve(helixkv, *flags, **options):
    server = helixkv.serve(*flags, **options)
    server.client = Client(server.address)
    server.client.create(MIB)
    return server


def listening_hosts(pid):
    """The address of each TCP socket that it listens on, as the kernel prints it."""
    own = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(fd))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def start_stuck_get(helixkv, server, *flags):
    """A command that has a link, and has stopped in the middle of its get."""
    (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
    stats = server.client.stats
    wait_until(lambda: not stats()["rpc_ucx_links"])
    flags = ["--server", server.address, "--namespace=ns", "--tokens=tokens", "--grpc-only", *flags]
    process = helixkv.start("get", *flags, "--out=/dev/stdout", env=WIDE_OPEN)  # a pipe that nobody reads
    wait_until(lambda: stats()["rpc_calls_stalled"] == stats()["rpc_ucx_links"] == 1)
    return process


@pytest.mark.parametrize(("medium", "listeners"), [("shm", 0), ("loopback", 1)])
def test_no_variable_opens_tcp_beyond_loopback_and_a_killed_client_leaves_nothing(helixkv, medium, listeners):
    server = serve(helixkv, f"--ucx={medium}", env=WIDE_OPEN)
    assert "through UCX" in transfer(helixkv, server, f"--ucx={medium}", env=WIDE_OPEN)
    stats = server.client.stats()
    assert (stats["rpc_ucx_bytes"], stats["rpc_ucx_copied_bytes"]) == (2 * len(DATA), 0)
    stuck = start_stuck_get(helixkv, server, f"--ucx={medium}")
    for hosts, grpc_listeners in [(listening_hosts(server.process.pid), 1), (listening_hosts(stuck.pid), 0)]:
        assert [host[-8:] for host in hosts] == ["0100007F"] * (listeners + grpc_listeners)
    stuck.kill()
    wait_until(lambda: not (stats := server.client.stats())["rpc_leases"] and not stats["rpc_ucx_links"])


def test_a_frozen_client_loses_its_link_and_its_blocks(helixkv):
    server = serve(helixkv, "--ucx=shm", "--stall-timeout=3")
    server.client.put(TOKENS, DATA)
    (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
    flags = ["--server", server.address, "--namespace=ns", "--tokens=tokens", "--grpc-only", "--ucx=shm"]
    frozen = helixkv.start("get", *flags, "--out=/dev/stdout")
    wait_until(lambda: server.client.stats()["rpc_ucx_bytes"])
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: not (stats := server.client.stats())["rpc_leases"] and not stats["rpc_ucx_links"])


def test_a_server_stops_while_a_client_has_a_link(helixkv):
    server = serve(helixkv, "--ucx=shm")
    server.client.put(TOKENS, DATA)
    start_stuck_get(helixkv, server, "--ucx=shm")
    server.stop()


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "start it with --ucx"), (["--ucx=loopback"], "cannot reach the peer")]
)
def test_a_client_that_gets_no_link_says_so_and_uses_grpc(helixkv, flags, cause):
    server = serve(helixkv, *flags)
    log = transfer(helixkv, server, "--ucx=shm")
    assert "using gRPC in place of UCX" in log and cause in log and "through UCX" not in log
    assert ("libucp" in Path(f"/proc/{server.process.pid}/maps").read_text()) == bool(flags)


@pytest.mark.plain_only
def test_a_link_that_connects_and_carries_nothing_is_not_used(helixkv):
    server = serve(helixkv, "--ucx=shm")
    helixkv.launcher = ["strace", "-fqo", "trace", "--seccomp-bpf", "-etrace=process_vm_readv"]
    helixkv.launcher += ["-einject=process_vm_readv:error=EPERM"]
    assert "carries no data" in transfer(helixkv, server, "--ucx=shm")
    assert not server.client.stats()["rpc_ucx_bytes"]


def test_it_never_goes_with_tls_nor_its_trial_transports_with_the_network(helixkv, pki):
    tls = [f"--tls-cert={pki}/server.pem", f"--tls-key={pki}/server.key"]
    assert "does not encrypt" in helixkv.error("serve", "--ucx=shm", *tls, status=2)
    (helixkv.directory / "tokens").write_text("[1]")
    get = ["get", "--server=127.0.0.1:1", "--namespace=ns", "--tokens=tokens", "--out=out"]
    assert "does not encrypt" in helixkv.error(*get, "--ucx=shm", f"--tls-ca={pki}/ca.pem")
    for medium in ["shm", "loopback"]:
        flags = ["--listen=0.0.0.0:0", "--allow-unauthenticated", f"--ucx={medium}"]
        assert "only this host" in helixkv.error("serve", *flags, status=2)
    assert "--tenants" in helixkv.error("serve", "--ucx=loopback", f"--tenants={write_tenants(helixkv, '')}", status=2)
    assert "no active RDMA port" in helixkv.error("serve", "--ucx=lo", "--listen=127.0.0.1:0", "--disk=0")


def test_a_link_needs_a_token_and_an_intact_address(helixkv):
    server = serve_tenants(helixkv, [tenant("a")], "--ucx=shm")
    connect = Client(server.address).channel.unary_stream("/helixkv.internal.Ucx/Connect")
    token = [("authorization", f"Bearer {token_of('a')}")]
    assert failure(list, connect(b"", timeout=PATIENCE_S))[0] == StatusCode.UNAUTHENTICATED
    for request in [b"", b"\x0a\x03abc"]:
        assert failure(list, connect(request, timeout=PATIENCE_S, metadata=token))[0] == StatusCode.INVALID_ARGUMENT
    Client(server.address, token=token_of("a")).create(MIB)
    assert "through UCX" in transfer(helixkv, server, "--ucx=shm", f"--token={token_of('a')}")


def test_the_benchmark_measures_it(helixkv):
    report = helixkv.json("bench", "store", "--ucx=shm", "--block-size=1MiB", "--total=4MiB")
    assert [case["path"] for case in report["cases"]] == ["ucx"]
    flags = ["--server", helixkv.serve().address, "--ucx=shm", "--block-size=1MiB", "--total=4MiB"]
    assert "did not take UCX" in helixkv.run("bench", "store", *flags, status=1).stderr


@pytest.mark.parametrize(
    ("flag", "counter"), [("--ucx=shm", "rpc_ucx_bytes"), ("--stripes=3", "rpc_striped_bytes")], ids=["ucx", "stripes"]
)
def test_members_use_it_between_themselves(pool, flag, counter):
    pool.flags = [flag]
    owners = pool.start(2, dram="64MiB")
    (reader,) = pool.start(1, dram="64MiB", disk="0")
    reader.client.create(MIB)
    seeds = iter(range(1, 1000))

    def moves_both_ways():
        tokens, data = context(BLOCKS, MIB, next(seeds))
        before = sum(owner.stat(counter) for owner in owners)
        reader.client.put(tokens, data)
        between = sum(owner.stat(counter) for owner in owners)
        assert reader.client.exact_prefix(tokens, data) == BLOCKS
        return before < between < sum(owner.stat(counter) for owner in owners)

    wait_until(moves_both_ways)


def test_only_a_server_that_asks_for_it_needs_the_library(helixkv):
    (helixkv.directory / "libucp.so.0").write_text("no library")
    broken = {"LD_LIBRARY_PATH": str(helixkv.directory)}
    transfer(helixkv, serve(helixkv, env=broken), env=broken)
    assert "libucx0" in helixkv.error("serve", "--ucx=shm", "--listen=127.0.0.1:0", "--disk=0", env=broken)
