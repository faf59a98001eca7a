"""The commands on namespaces with layer groups, against support/groups.py and the safetensors package."""

import json
import mmap
import os
import struct
import subprocess
from dataclasses import asdict, replace

import helixkv as hx
import numpy as np
import pytest
import yaml
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file
from support.binary import PATIENCE_S
from support.groups import MIXED, RECURRENT, SLIDING, Group, GroupClient, Model

TOKENS = list(range(1000, 1490))
CHAIN = ["--namespace=ns", "--tokens=tokens.json"]


def serve(helixkv):
    server = helixkv.serve(disk="64MiB")
    helixkv.env["HELIXKV_SERVER"] = server.address
    return server


def create(helixkv, groups, name="ns"):
    (helixkv.directory / "groups.yaml").write_text(yaml.safe_dump({"groups": [asdict(group) for group in groups]}))
    return helixkv.json("namespace", "create", name, "--groups=groups.yaml")


def use(helixkv, tokens, data=b""):
    (helixkv.directory / "tokens.json").write_text(json.dumps(tokens))
    (helixkv.directory / "kv.bin").write_bytes(data)


def put(helixkv, tokens, data, *flags):
    use(helixkv, tokens, data)
    return helixkv.json("put", *CHAIN, "--data=kv.bin", *flags)["stored_tokens"]


def get(helixkv, expected, *flags):
    report = helixkv.json("get", "--out=out.bin", *flags)
    exact = (helixkv.directory / "out.bin").read_bytes() == expected
    assert exact and report["bytes"] == len(expected), flags
    return report


def test_a_description_makes_the_namespace_and_what_is_printed_feeds_back(helixkv):
    stock = GroupClient(serve(helixkv).address)
    shown = create(helixkv, MIXED)
    stock.create_groups(Model(MIXED))  # which another spec would refuse
    assert (shown["block_tokens"], shown["token_bytes"]) == (24, 2 * 36 + 3 * 20)
    assert shown["resume_bytes"] == 6 * 4 * 4 * 40 + 6 * 33 + 12 * 2 * 256
    assert "ns: 5 layer groups, 132 B a token" in helixkv.run("namespace", "list").stdout
    table = helixkv.run("namespace", "show", "ns").stdout.splitlines()[-6:]
    assert " ".join(table[2].split()) == "2 window 1 2 8 fp16 8 - 6 KiB chunks of 96 tokens"

    helixkv.run("namespace", "create", "opaque", "--block-size=4KiB")
    assert create(helixkv, SLIDING[:1], "plain")["layers"] == 3
    listed = helixkv.json("namespace", "list")
    for each in listed["namespaces"]:
        for printed in (each, listed):
            (helixkv.directory / "printed.json").write_text(json.dumps(printed))
            helixkv.run("namespace", "delete", each["name"])
            assert helixkv.json("namespace", "create", each["name"], "--groups=printed.json") == each
    assert "none is called 'copy'" in helixkv.error("namespace", "create", "copy", "--groups=printed.json")
    (helixkv.directory / "printed.json").write_text(json.dumps(shown))
    assert "shares its blocks" in helixkv.run("namespace", "create", "copy", "--groups=printed.json").stderr


def test_a_bad_description_is_refused_by_field(helixkv):
    serve(helixkv)
    good = {"kind": "window", "layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": "fp16", "window_tokens": 32}
    changes = [{"kind": "ring"}, {"dtype": "int4"}, {"layers": -1}, {"layers": [0, 2]}, {"layers": 1025}]
    changes += [{"head_dim": 1.5}, {"kv_heads": 2**32}, {"chunked": "often"}, {"window": 3}, {"window_tokens": 0}]
    cases = [({"groups": [good, good | change]}, f"groups[1].{next(iter(change))}") for change in changes]
    cases += [({"groups": [{k: v for k, v in good.items() if k != key}]}, f"groups[0].{key}") for key in good]
    cases += [({"groups": [good] * 33}, "at most 32"), ({"groups": []}, "no groups"), ([good], "groups:")]
    cases += [({"groups": [good], "layers": 2}, "in each group"), ({"groups": [good], "fingerprint": 1}, "fingerprint")]
    texts = [(json.dumps(description), words) for description, words in cases]
    for text, words in [*texts, ("groups:\n- kind: full\n  kind: state\n", "line 3: groups[0].kind is set twice")]:
        (helixkv.directory / "bad").write_text(text)
        assert words in helixkv.error("namespace", "create", "ns", "--groups=bad"), text
    assert "--groups" in helixkv.error("namespace", "create", "ns", "--groups=bad", "--layers=2", status=2)
    assert helixkv.json("namespace", "list") == {"namespaces": []}


def test_a_model_gives_its_groups_and_its_weights_give_the_fingerprint(helixkv):
    serve(helixkv)
    config = {"model_type": "gpt_oss", "num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
    config |= {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 128}
    config["layer_types"] = ["sliding_attention"] * 3 + ["full_attention"]
    (model := helixkv.directory / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    created = helixkv.run("namespace", "create", "a", "--model=model", "--kv-dtype=bf16", "--block-tokens=32")
    assert "no safetensors weights" in created.stderr and "last 128 tokens" in created.stdout
    shape = {"dtype": "bf16", "kv_heads": 2, "head_dim": 16, "block_tokens": 32}
    groups = [{"kind": "full", "layers": 1, **shape}, {"kind": "window", "layers": 3, "window_tokens": 128, **shape}]
    assert helixkv.json("namespace", "show", "a")["groups"] == groups

    def fingerprints(*names):
        return {helixkv.json("namespace", "create", name, "--model=model")["fingerprint"] for name in names}

    assert len(fingerprints("b", "c")) == 2
    save_file({"weight": np.ones((2, 2), np.float16)}, model / "model.safetensors")
    assert len(fingerprints("d", "e")) == 1
    os.truncate(model / "model.safetensors", 70)
    assert "model.safetensors" in helixkv.error("namespace", "create", "f", "--model=model")


def test_put_lookup_get_prefetch_and_delete(helixkv):
    serve(helixkv)
    model = Model(RECURRENT)
    create(helixkv, RECURRENT)
    assert put(helixkv, TOKENS, model.data(TOKENS, 160), "--block-range=:10") == 160
    assert put(helixkv, TOKENS, model.data(TOKENS, 480, 160), "--block-range=10:", "--grpc-only") == 480
    assert "layer groups need" in helixkv.error("put", *CHAIN, "--data=kv.bin")
    for flags in ([], ["--grpc-only"], ["--grpc-only", "--connections=3"]):
        report = get(helixkv, model.data(TOKENS), *CHAIN, *flags)
    layout = [tuple(each.values()) for each in report["layout"]]
    assert layout == [(0, 0, 30, 0, 491520), (1, 29, 1, 491520, 49152), (2, 29, 1, 540672, 450)]
    assert get(helixkv, model.data(TOKENS, 160, 32), *CHAIN, "--block-range=2:29")["matched_tokens"] == 128
    rows = b"".join(model.row(TOKENS, 0, block, layer, [1]) for layer in range(2) for block in range(30))
    rows += b"".join(model.row(TOKENS, 1, 29, layer, [1]) for layer in range(2))
    get(helixkv, rows, *CHAIN, "--group-range=:2", "--layer-range=:2", "--head-range=1:2", "--by-layer")
    assert "group 2's" in helixkv.error("get", *CHAIN, "--out=out.bin", "--head-range=1:2")
    assert "0:3" in helixkv.error("get", *CHAIN, "--out=out.bin", "--group-range=3:")
    assert helixkv.json("prefetch", *CHAIN)["matched_tokens"] == 480

    use(helixkv, TOKENS[:300])
    assert helixkv.run("lookup", *CHAIN).stdout == "matched 160 of 300 tokens; the full groups reach 288\n"
    states = model.data(TOKENS, 288, numbers=[1, 2])
    assert helixkv.json("lookup", *CHAIN, "--group-range=1:")["put_bytes"] == len(states)
    assert put(helixkv, TOKENS[:300], states, "--group-range=1:") == 288
    helixkv.run("delete", *CHAIN, "--first-block=5")
    assert get(helixkv, b"", *CHAIN)["matched_tokens"] == 0


@pytest.mark.parametrize("out", ["file", "pipe"])
def test_a_lost_get_rewrites_a_file_and_fails_on_a_pipe(helixkv, out):
    server, model = serve(helixkv), Model(RECURRENT)
    create(helixkv, RECURRENT)
    for end in (64, 480):
        put(helixkv, TOKENS[:end], model.data(TOKENS, end), "--durable")
    server.stop()
    helixkv.flip_bit(model.row(TOKENS, 1, 29, 2)[:32])
    serve(helixkv)
    if out == "pipe":
        command = [helixkv.path, "get", *CHAIN, "--out=/dev/stdout"]
        ran = subprocess.run(command, cwd=helixkv.directory, env=helixkv.env, capture_output=True, timeout=PATIENCE_S)
        assert ran.returncode == 1 and b"discard" in ran.stderr
    assert get(helixkv, model.data(TOKENS, 64), *CHAIN)["matched_tokens"] == 64


def test_a_get_that_is_lost_eight_times_is_a_miss(helixkv):
    server, model = helixkv.serve(disk="64MiB"), Model(RECURRENT)
    stock = GroupClient(server.address)
    stock.create_groups(model)
    for end in range(16, 18 * 16, 16):
        stock.save(model, TOKENS[:end], end - 16, durable=True)
    server.stop()
    with (helixkv.data_dir / "blocks.dat").open("r+b") as file, mmap.mmap(file.fileno(), 0) as stored:
        for block in range(1, 17):
            stored[stored.find(model.row(TOKENS, 1, block, 2)[:32])] ^= 1
    helixkv.env["HELIXKV_SERVER"] = address = helixkv.serve(disk="64MiB").address
    use(helixkv, TOKENS)
    assert get(helixkv, b"", *CHAIN)["layout"] == []
    with hx.Client(address) as client:
        found = client.get(hx.Chain("ns", TOKENS))
        assert found.tokens == found.data.size == 0
    assert get(helixkv, model.data(TOKENS, 16), *CHAIN)["matched_tokens"] == 16


def export(helixkv, groups, length):
    serve(helixkv)
    create(helixkv, groups)
    data = Model(groups).data(TOKENS[:length])
    use(helixkv, TOKENS[:length], data)
    helixkv.run("context", "create", "doc", *CHAIN, "--data=kv.bin", "--salt=pepper")
    shown = helixkv.json("context", "show", "doc")
    assert (shown["bytes"], len(shown["groups"])) == (len(data), len(groups))
    helixkv.run("context", "export", "doc", "--out=doc.safetensors")
    helixkv.run("context", "delete", "doc")
    helixkv.run("namespace", "delete", "ns")
    return helixkv.directory / "doc.safetensors", data


@pytest.mark.parametrize("length", [5, 96, 250])
def test_an_export_has_each_plane_as_a_tensor_and_comes_back(helixkv, length):
    groups = [*MIXED, Group("state", 1, 2, 5, "fp8")]
    path, data = export(helixkv, groups, length)
    model, tensors = Model(groups), dict(deserialize(path.read_bytes()))
    names = [["keys", "values", "key_scales", "value_scales"], ["states"], ["keys", "values"], ["latents"]]
    names += [["keys", "key_scales"], ["states", "state_scales"]]
    assert len(tensors) == 1 + sum(len(own) * group.layers for own, group in zip(names, groups, strict=True))
    for n, group in enumerate(groups):
        blocks = group.needs(length // model.step * model.step)
        for layer in range(group.layers if blocks else 0):
            planes = [tensors[f"groups.{n}.layers.{layer}.{name}"]["data"] for name in names[n]]
            cut = [np.frombuffer(plane, np.uint8).reshape(group.kv_heads, len(blocks), -1) for plane in planes]
            rows = np.concatenate(cut, 2).transpose(1, 0, 2).tobytes()
            assert rows == b"".join(model.row(TOKENS, n, block, layer) for block in blocks)
    header = json.loads(path.read_bytes()[8:][: struct.unpack("<Q", path.read_bytes()[:8])[0]])
    widths = {"F32": 4, "F16": 2}
    assert not any(header[name]["data_offsets"][0] % widths.get(header[name]["dtype"], 1) for name in tensors)
    helixkv.run("context", "import", path)
    assert get(helixkv, data, "--name=doc")["token_ids"] == TOKENS[:length]


def test_a_resaved_export_comes_back_and_a_wrong_one_is_refused(helixkv):
    path, data = export(helixkv, [*SLIDING, MIXED[1], MIXED[3]], 250)
    tensors = load_file(path)
    assert tensors["groups.1.layers.2.values"].shape == (2, 48, 64)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    key = "groups.1.layers.0.keys"
    for changed, about, words in [
        ({key: tensors[key][:, :32].copy()}, {}, key),
        ({key: tensors[key][::-1].copy()}, {}, "checksum"),
        ({"extra": tensors[key]}, {}, "all of the tensors"),
        ({}, {"groups": metadata["groups"].replace('tokens": 40', 'tokens": 41')}, "checksum"),
        ({}, {"groups": metadata["groups"].replace("state", "stale")}, "groups[2].kind"),
    ]:
        save_file(tensors | changed, path, metadata | about)
        assert words in helixkv.error("context", "import", path)
    save_file(tensors, path, metadata)
    create(helixkv, [replace(SLIDING[0], layers=1), SLIDING[1]], "other")
    assert "layer groups" in helixkv.error("context", "import", path, "--namespace=other")
    helixkv.run("context", "import", path)
    get(helixkv, data, "--name=doc")
