"""How `serve` starts, and how it refuses to."""

import shutil
import socket
import stat

import pytest
from support.grpc_client import Client

MIB = 1 << 20
ANY_PORT = ("--listen", "127.0.0.1:0")


def test_it_picks_budgets_and_prints_them(helixkv):
    data_dir = helixkv.directory / "cache/helixkv/data"
    # The default disk budget is the directory's last one, which spares this test a share of the whole drive.
    helixkv.serve("--disk", "128MiB", disk=None).stop()
    server = helixkv.serve(dram=None, disk=None)
    assert server.ready["disk_bytes"] == 128 * MIB and server.ready["dram_bytes"] > 0
    budgets, index, listening = server.log.splitlines()
    assert f"for {Client(server.address).stats()['max_blocks']} blocks" in index and "the index may take" in index
    assert "128 MiB" in budgets and str(data_dir) in budgets
    assert listening == f"helixkv: listening on {server.address}" and not server.address.endswith(":0")
    server.stop()
    shutil.rmtree(data_dir)


def test_flag_beats_variable_beats_file(helixkv):
    (helixkv.directory / "c.yaml").write_text("dram: 16 MiB\nmax_tokens: 5\n")
    file, variable = {"HELIXKV_CONFIG": "c.yaml"}, {"HELIXKV_DRAM": "32MiB"}
    for dram, env, expected in [(None, file, 16), (None, file | variable, 32), ("48MiB", file | variable, 48)]:
        assert helixkv.serve(dram=dram, env=env).ready["dram_bytes"] == expected * MIB


def test_a_port_in_use(helixkv):
    server = helixkv.serve(listen="localhost:0")
    port = server.address.removeprefix("127.0.0.1:")
    for address in [server.address, f"localhost:{port}"]:
        line = helixkv.error("serve", "--listen", address, "--disk", "128MiB", "--data-dir", helixkv.data_dir)
        assert server.address in line and "in use" in line
    assert not helixkv.data_dir.exists()


def test_ipv6_loopback(helixkv):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    address = helixkv.serve(listen="[::1]:0").address
    assert address.startswith("[::1]:") and helixkv.json("stats", "--server", address)


def test_unix_sockets(helixkv):
    name = "odd %41?#.sock"
    server = helixkv.serve(listen=f"unix:{name}")
    assert stat.S_IMODE((helixkv.directory / name).stat().st_mode) == 0o600
    assert "in use" in helixkv.error("serve", "--listen", server.address, "--disk", "0")
    assert helixkv.json("stats", "--server", server.address)
    server.kill()
    assert helixkv.json("stats", "--server", helixkv.serve(listen=server.address).address)

    (helixkv.directory / "notes").write_text("mine")
    assert "exists" in helixkv.error("serve", "--listen", "unix:notes", "--disk", "0")
    assert (helixkv.directory / "notes").read_text() == "mine"
    assert "No such file" in helixkv.error("serve", "--listen", "unix:missing/kv.sock", "--disk", "0")


def test_a_locked_or_newer_data_directory(helixkv):
    second = ("serve", *ANY_PORT, "--dram", "64MiB", "--disk", "128MiB", "--data-dir", helixkv.data_dir)
    server = helixkv.serve(disk="128MiB")
    assert str(helixkv.data_dir) in helixkv.error(*second)
    server.stop()

    def files():
        return {path: path.stat().st_mtime_ns for path in helixkv.data_dir.rglob("*") if path.is_file()}

    assert (helixkv.data_dir / "FORMAT").read_text() == "helixkv-data 1\n"
    (helixkv.data_dir / "FORMAT").write_text("helixkv-data 3\n")
    before = files()
    assert "newer" in helixkv.error(*second)
    assert files() == before


def test_budgets_that_the_host_cannot_hold(helixkv):
    assert "--dram" in helixkv.error("serve", *ANY_PORT, "--dram", "900TiB", "--disk", "0")
    assert "--disk" in helixkv.error("serve", *ANY_PORT, "--disk", "900TiB", "--data-dir", helixkv.data_dir)
    assert helixkv.error("serve", *ANY_PORT, "--dram", "0", "--disk", "0")


def test_a_model_gives_serve_and_the_command_one_namespace(helixkv, tiny_models):
    model = helixkv.directory / "my model"
    shutil.copytree(tiny_models["qwen3"], model)
    server = helixkv.serve("--model", model, disk="128MiB")
    remote = ("--server", server.address)
    assert server.ready["namespace"] == "my_model"
    served = helixkv.json("namespace", "show", "my_model", *remote)
    assert helixkv.json("namespace", "create", "again", "--model", model, *remote) == served | {"name": "again"}
    other = helixkv.json("namespace", "create", "other", "--model", tiny_models["qwen2"], "--kv-dtype=bf16", *remote)
    assert other["dtype"] == "bf16" and other["fingerprint"] != served["fingerprint"]
    server.stop()

    server = helixkv.serve("--model", model, "--kv-dtype", "bf16", disk="128MiB")
    assert server.ready["namespace"].startswith("my_model@")
