"""namespace, put, get, prefetch, delete and stats, against a real server."""

import json
import os
import resource

import pytest
from support.binary import wait_until
from support.grpc_client import KIB, MIB, Client, context, part_of

GEOMETRY = ("--layers", "2", "--kv-heads", "4", "--head-dim", "128", "--dtype", "fp16")
BLOCK_BYTES = 64 * KIB
TOKENS, DATA = context(50, BLOCK_BYTES)
CHAIN = ("--namespace", "ns", "--tokens", "tokens.json")
PUT, GET = ("put", *CHAIN, "--data", "kv.bin"), ("get", *CHAIN, "--out", "out.bin")


def serve(helixkv, **options):
    server = helixkv.serve(**options)
    helixkv.env["HELIXKV_SERVER"] = server.address
    helixkv.run("namespace", "create", "ns", *GEOMETRY)
    (helixkv.directory / "tokens.json").write_text(json.dumps([*TOKENS, 1, 2, 3]))
    (helixkv.directory / "kv.bin").write_bytes(DATA)
    return server


def test_namespace_commands(helixkv):
    serve(helixkv)
    made = helixkv.json("namespace", "create", *GEOMETRY, "--block-tokens", "32", "a", env={"HELIXKV_MODEL": "unused"})
    assert (made["name"], made["kv_heads"], made["block_bytes"], made["blocks"]) == ("a", 4, 2 * BLOCK_BYTES, 0)
    assert helixkv.json("namespace", "list")["namespaces"] == [made, helixkv.json("namespace", "show", "ns")]
    assert made["fingerprint"] in helixkv.run("namespace", "show", "a").stdout
    assert "'a'" in helixkv.error("namespace", "create", "a", *GEOMETRY)
    assert helixkv.json("namespace", "delete", "a") == {"deleted": "a"}
    assert helixkv.run("namespace", "list").stdout.startswith("ns: 2 layers")
    assert "'a'" in helixkv.error("namespace", "delete", "a")


def test_put_get_delete(helixkv):
    server = serve(helixkv, disk="128MiB")
    out = helixkv.directory / "out.bin"
    assert helixkv.json(*GET)["matched_tokens"] == 0 and out.read_bytes() == b""
    assert helixkv.json(*PUT, "--durable") == {"tokens": 803, "stored_tokens": 800, "new_tokens": 800}
    again = helixkv.run(*PUT)
    assert (again.stdout, again.stderr) == ("stored 800 of 803 tokens (0 new)\n", "")
    assert Client(server.address).exact_prefix(TOKENS, DATA) == 50
    assert helixkv.json(*GET)["matched_tokens"] == 800 and out.read_bytes() == DATA
    assert helixkv.json(*GET, "--salt", "other")["matched_tokens"] == 0
    assert helixkv.json("stats")["dram_used_bytes"] == len(DATA)
    assert "dram_used_bytes" in helixkv.run("stats").stdout

    assert helixkv.json("delete", *CHAIN, "--first-block", "10") == {"deleted_blocks": 40}
    assert helixkv.json(*GET)["matched_tokens"] == 160 and out.read_bytes() == DATA[: 10 * BLOCK_BYTES]


@pytest.mark.parametrize("path", [(), ("--grpc-only",), ("--grpc-only", "--connections", "3")])
def test_parts(helixkv, path):
    server = serve(helixkv)
    out, shape = helixkv.directory / "out.bin", (50, 2, 4)
    for blocks, heads in [(range(9), range(4)), (range(9, 45), range(1)), (range(9, 45), range(1, 4))]:
        (helixkv.directory / "kv.bin").write_bytes(part_of(DATA, blocks, range(2), heads, shape))
        ranges = f"--block-range={blocks.start}:{blocks.stop}", f"--head-range={heads.start}:{heads.stop}"
        assert not helixkv.run(*PUT, *ranges, "--write-id=7", *path[:1]).stderr
    assert Client(server.address).exact_prefix(TOKENS, DATA) == 45

    for flags, blocks, layers, heads in [
        ("", range(45), range(2), range(4)),
        ("--by-layer", range(45), range(2), range(4)),
        ("--block-range 3: --head-range 1: --by-layer", range(3, 45), range(2), range(1, 4)),
        ("--block-range 3:7 --layer-range 1:2 --head-range :2", range(3, 7), range(1, 2), range(2)),
        ("--block-range 46: --by-layer", [], [], []),
    ]:
        assert helixkv.json(*GET, *path, *flags.split())["matched_tokens"] == 16 * len(blocks)
        exact = out.read_bytes() == part_of(DATA, blocks, layers, heads, shape, "--by-layer" in flags)
        assert exact, flags
    assert (helixkv.json("stats")["rpc_local_calls"] > 0) == (not path)
    assert "0:2 and 0:4" in helixkv.error(*GET, *path, "--layer-range", "1:3")


def test_prefetch(helixkv):
    server = serve(helixkv, disk="128MiB")
    helixkv.run(*PUT, "--durable")
    server.stop()
    server = serve(helixkv, disk="128MiB")
    asked = helixkv.json("prefetch", *CHAIN, "--block-range", ":20")
    assert (asked["matched_tokens"], asked["disk_tokens"]) == (320, 320)
    client = Client(server.address)
    wait_until(lambda: client.lookup(TOKENS).dram_tokens == 320)
    assert helixkv.run("prefetch", *CHAIN).stdout == "matched 800 of 803 tokens; loading 480 from disk\n"
    assert client.exact_prefix(TOKENS, DATA) == 50


def test_put_checks_the_size_first(helixkv):
    serve(helixkv)
    (helixkv.directory / "kv.bin").write_bytes(DATA[:-BLOCK_BYTES])
    assert f"803 tokens need {len(DATA)}" in helixkv.error(*PUT)
    os.mkfifo(helixkv.directory / "pipe")
    assert "not a regular file" in helixkv.error(*PUT, "--data", "pipe")
    assert helixkv.json(*GET)["matched_tokens"] == 0


def test_put_warns_when_not_all_is_kept(helixkv):
    serve(helixkv, dram="2MiB")
    result = helixkv.run(*PUT, "--json")
    stored_tokens = json.loads(result.stdout)["stored_tokens"]
    assert 0 < stored_tokens < 800 and f"warning: the server kept only {stored_tokens} of 800" in result.stderr


def test_a_failed_get_leaves_the_old_file(helixkv):
    server = serve(helixkv)
    helixkv.run(*PUT)
    (helixkv.directory / "out.bin").write_text("old")
    before = set(helixkv.directory.iterdir())

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    assert "cannot write out.bin" in helixkv.error(*GET, preexec_fn=limit_files)
    assert "'nope'" in helixkv.error(*GET, "--namespace", "nope")
    assert "missing/out.bin" in helixkv.error(*GET, "--out", "missing/out.bin")
    assert "No space left" in helixkv.error(*GET, "--out", "/dev/full")
    server.stop()
    assert f"cannot reach the server at {server.address}: Connection refused" in helixkv.error(*GET)
    assert (helixkv.directory / "out.bin").read_text() == "old" and set(helixkv.directory.iterdir()) == before


def test_get_writes_through_a_link_and_keeps_the_mode(helixkv):
    serve(helixkv)
    helixkv.run(*PUT)
    target = helixkv.directory / "target"
    target.touch(0o600)
    (helixkv.directory / "out.bin").symlink_to(target)
    helixkv.run(*GET)
    assert target.read_bytes() == DATA and target.stat().st_mode & 0o777 == 0o600


def test_proxy_variables_are_ignored(helixkv):
    serve(helixkv)
    not_a_proxy = f"http://{helixkv.serve().address}"
    env = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], not_a_proxy)
    assert helixkv.json("namespace", "list", env=env | {"no_proxy": "", "no_grpc_proxy": ""})["namespaces"]


def test_token_files_as_people_save_them(helixkv):
    serve(helixkv)
    helixkv.run(*PUT)
    for text in [
        "\ufeff" + json.dumps(TOKENS, indent=2).replace("\n", "\r\n") + "\r\n\r\n",
        json.dumps({"text": "a\0b", "token_ids": TOKENS}),
        json.dumps([float(token) for token in TOKENS]),
    ]:
        (helixkv.directory / "tokens.json").write_bytes(text.encode())
        assert helixkv.json(*GET)["matched_tokens"] == 800


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[1, -2]", "-2 at index 1 is negative"),
        (b"[1.5]", "1.5 at index 0 is fractional"),
        (b"[4294967296]", "4294967296 at index 0 is too large"),
        (b"[99999999999999999999999]", "too large"),
        (b'[1, "2"]', "index 1 is not a number"),
        (b"[[1, 2]]", "nested list"),
        (b'{"tokens": [1]}', "token_ids"),
        (b"[1,\n2,", "line 2"),
        (b"", "expected a JSON array"),
    ],
)
def test_bad_token_files(helixkv, content, words):
    (helixkv.directory / "tokens.json").write_bytes(content)
    line = helixkv.error(*GET, "--server", "unix:absent.sock")
    assert "tokens.json" in line and words in line
