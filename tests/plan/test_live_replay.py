"""replay --server and serve --record-trace."""

import json
import resource

import pytest
from support.binary import wait_until

from plan import models, traces

CAPACITY = 300


@pytest.mark.parametrize("policy", ["learned", pytest.param("lru", marks=pytest.mark.plain_only)])
def test_a_server_its_recording_and_the_offline_replay_agree(helixkv, tmp_path, policy, sanitized):
    requests = traces.conversations(120 if sanitized else 500, 200)
    trace = traces.write(tmp_path / "trace.jsonl", requests)
    server = helixkv.serve("--policy", policy, "--record-trace", "own.jsonl", dram=f"{CAPACITY * 4}KiB")
    live = helixkv.json("replay", trace, "--server", server.address)
    assert helixkv.json("namespace", "list", "--server", server.address)["namespaces"] == []
    server.stop()
    options = ("--capacity-blocks", CAPACITY, "--policy", policy)
    offline, recorded = helixkv.json("replay", trace, *options), helixkv.json("replay", "own.jsonl", *options)
    assert live["hit_tokens"] == offline["hit_tokens"] == recorded["hit_tokens"] > 0
    assert traces.pack(traces.read(tmp_path / "own.jsonl")) == traces.pack(requests)
    assert live["tiers"]["dram"]["hit_tokens"] == live["hit_tokens"]
    assert live["tiers"]["disk"] == {"hit_rate": 0, "hit_tokens": 0, "gets": 0, "p50_ms": None, "p99_ms": None}


def test_hits_and_latency_are_reported_by_tier(helixkv, tmp_path):
    first, second, third = (list(range(start, start + 8)) for start in (0, 10, 20))
    trace = traces.write(tmp_path / "trace.jsonl", traces.of_contexts([first, second, third, third, first]))
    server = helixkv.serve(dram="128KiB", disk="16MiB")
    tiers = helixkv.json("replay", trace, "--server", server.address, "--block-size", "8KiB")["tiers"]
    for tier in (tiers["dram"], tiers["disk"]):
        assert (tier["hit_tokens"], tier["gets"]) == (8 * 512, 1) and tier["p99_ms"] >= tier["p50_ms"] > 0


def use_a_context(helixkv, server, tokens):
    """A miss, a put and then a hit, in blocks of 16 tokens."""
    helixkv.env["HELIXKV_SERVER"] = server.address
    helixkv.run("namespace", "create", "ns", "--layers", 1, "--kv-heads", 1, "--head-dim", 1, "--dtype", "fp16")
    (helixkv.directory / "tokens.json").write_text(json.dumps(tokens))
    (helixkv.directory / "kv.bin").write_bytes(bytes(len(tokens) // 16 * 64))
    chain = ("--namespace", "ns", "--tokens", "tokens.json")
    helixkv.run("get", *chain, "--out", "out.bin")
    helixkv.run("put", *chain, "--data", "kv.bin")
    assert helixkv.json("get", *chain, "--out", "out.bin")["matched_tokens"] == len(tokens) // 16 * 16


def test_a_recording_tells_only_which_prefixes_are_equal(helixkv, tmp_path):
    for _ in range(2):
        server = helixkv.serve("--record-trace", "own.jsonl")
        use_a_context(helixkv, server, list(range(1100)))
        server.stop()
    lines = [json.loads(line) for line in (tmp_path / "own.jsonl").read_text().splitlines()]
    assert [list(line) for line in lines] == [["timestamp", "input_length", "output_length", "hash_ids"]] * 4
    assert [(line["input_length"], len(line["hash_ids"])) for line in lines] == [(1100, 3)] * 4
    ids = [line["hash_ids"][:2] for line in lines]
    assert ids[0] == ids[1] and ids[2] == ids[3]
    assert not set(ids[0]) & set(ids[2])  # so a guess at the prompt cannot be checked against them


def test_a_trace_that_cannot_grow_fails_no_request(helixkv, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    server = helixkv.serve("--record-trace", "own.jsonl", preexec_fn=limit_files)
    use_a_context(helixkv, server, list(range(100 * 512)))
    wait_until(lambda: helixkv.json("stats")["unrecorded_requests"] == 1)
    server.stop()
    assert server.log.count("left out of the trace") == 1
    assert (tmp_path / "own.jsonl").read_text() == ""  # and not part of a line


def test_a_trace_that_cannot_be_opened_stops_the_start(helixkv):
    message = helixkv.error("serve", "--listen", "127.0.0.1:0", "--disk", 0, "--record-trace", "no/such/file")
    assert "cannot record a trace in no/such/file" in message


@pytest.mark.parametrize("model", models.NAMES)
@pytest.mark.parametrize("policy", ["learned", pytest.param("lru", marks=pytest.mark.plain_only)])
def test_they_agree_on_a_models_groups(helixkv, tmp_path, model, policy, sanitized):
    trace = traces.write(tmp_path / "trace.jsonl", traces.conversations(100 if sanitized else 400, 60))
    command = ("replay", trace, "--model", models.write(tmp_path, model), "--block-tokens", 256)
    server = helixkv.serve("--policy", policy, dram="3MiB")
    live = helixkv.json(*command, "--server", server.address)["hit_rate"]
    offline = helixkv.json(*command, "--capacity", "3MiB", "--policy", policy)["hit_rate"]
    assert 0 < offline < helixkv.json(*command, "--capacity", "1GiB")["hit_rate"]
    assert abs(live - offline) <= 0.02
