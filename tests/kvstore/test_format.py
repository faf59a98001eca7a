"""docs/reference/formats.md against an independent reader: the key vectors, and a server's data directory."""

import json
import random
import struct
from pathlib import Path

from key_reference import (
    child,
    group_bytes,
    group_digest,
    group_key,
    name_fingerprint,
    namespace_digest,
    opaque_key,
    root,
)
from support.groups import Group, GroupClient, Model
from xxhash import xxh3_64_intdigest as xxh3

HERE = Path(__file__).parent


def vectors():
    fingerprint = name_fingerprint("demo")
    digest = namespace_digest(fingerprint, 30, 3, 64, 16, "fp16")
    first = child(root(digest), range(16))
    salted = child(root(digest, b"pepper"), range(16))
    opaque = namespace_digest(fingerprint, 1, 1, 4096, 1, "opaque")
    return [
        opaque,
        opaque_key(root(opaque), b"page-1"),
        fingerprint,
        digest,
        root(digest),
        first,
        child(first, range(16, 32)),
        salted,
        child(first, range(16), b"x"),
    ]


def test_the_docs_and_the_c_test_hold_the_true_vectors():
    for path in (HERE / "test_key.c", HERE.parent.parent / "docs/reference/formats.md"):
        assert [vector.hex() for vector in vectors() if vector.hex() not in path.read_text()] == []


def records(catalog):
    while catalog:
        magic, kind, size, _sequence = struct.unpack_from("<4sHHQ", catalog)
        length = 16 + size + 8
        assert magic == b"HXKC" and catalog[:length] == catalog[length : 2 * length]
        assert struct.unpack_from("<Q", catalog, 16 + size) == (xxh3(catalog[: 16 + size]),)
        yield kind, catalog[16 : 16 + size]
        catalog = catalog[2 * length :]


def test_a_latent_fp8_namespace_is_recorded_as_documented_and_outlives_a_restart(helixkv, tmp_path):
    data = random.Random(2).randbytes(2 * 16 * (19 + 4))
    (tmp_path / "tokens.json").write_text(json.dumps(list(range(16))))
    (tmp_path / "data.bin").write_bytes(data)
    server = helixkv.serve(disk="8MiB")
    helixkv.env["HELIXKV_SERVER"] = server.address
    create = ["namespace", "create", "n", "--layers=2", "--head-dim=19", "--dtype=fp8"]
    assert "needs 1 KV head" in helixkv.error(*create, "--kv-heads=2", "--latent-dim=13")
    assert "needs 1 KV head" in helixkv.error(*create, "--kv-heads=1", "--latent-dim=19")
    made = helixkv.json(*create, "--kv-heads=1", "--latent-dim=13")
    assert (made["latent_dim"], made["block_bytes"]) == (13, len(data))
    helixkv.run("put", "--namespace=n", "--tokens=tokens.json", "--data=data.bin", "--durable")
    server.stop()

    (_, name), (_, run), _clean_stop = records((helixkv.data_dir / "catalog.log").read_bytes())
    assert name == name_fingerprint("n") + struct.pack("<4I2H132s64s", 2, 1, 19, 16, 4, 13, b"n", b"")
    assert run[-32:] == namespace_digest(name_fingerprint("n"), 2, 1, 19, 16, "fp8", 13)
    helixkv.env["HELIXKV_SERVER"] = helixkv.serve(disk="8MiB").address
    assert helixkv.json("namespace", "show", "n") == made | {"blocks": 1}
    helixkv.run("get", "--namespace=n", "--tokens=tokens.json", "--out=out.bin")
    assert (tmp_path / "out.bin").read_bytes() == data


def test_a_data_directory_reads_as_documented(helixkv, tmp_path):
    layers, layer_bytes, blocks = 3, 2 * 2 * 16 * 24 * 2, 5
    tokens = list(range(1000, 1000 + 16 * blocks))
    data = random.Random(1).randbytes(blocks * layers * layer_bytes)
    (tmp_path / "tokens.json").write_text(json.dumps(tokens))
    (tmp_path / "data.bin").write_bytes(data)
    server = helixkv.serve(disk="8MiB")
    address = f"--server={server.address}"
    helixkv.run("namespace", "create", "n", address, "--layers=3", "--kv-heads=2", "--head-dim=24", "--dtype=bf16")
    helixkv.run("put", address, "--namespace=n", "--tokens=tokens.json", "--data=data.bin", "--salt=s", "--durable")
    server.stop()

    assert (helixkv.data_dir / "FORMAT").read_text() == "helixkv-data 1\n"
    (name_kind, name), (run_kind, run), clean_stop = records((helixkv.data_dir / "catalog.log").read_bytes())
    assert (name_kind, run_kind) == (1, 3)
    assert clean_stop == (3, bytes(72))
    assert name == name_fingerprint("n") + struct.pack("<5I132s64s", layers, 2, 24, 16, 2, b"n", b"")
    digest = namespace_digest(name_fingerprint("n"), layers, 2, 24, 16, "bf16")
    run_id, offset, slots, drive, depth, live, header_checksum, run_digest = struct.unpack("<2Q2HI2Q32s", run)
    assert (slots, drive, depth, live, run_digest) == (blocks, 0, 0, 0b11111, digest)

    keys = [root(digest, b"s")]
    for block in range(blocks):
        keys.append(child(keys[-1], tokens[16 * block : 16 * block + 16]))
    pieces = [data[start : start + layer_bytes] for start in range(0, len(data), layer_bytes)]
    checksums = [xxh3(piece, xxh3(keys[1 + i // layers], i % layers)) for i, piece in enumerate(pieces)]
    header = struct.pack("<8sQ32s32sII", b"HXKVRUN1", run_id, digest, keys[0], 0, blocks) + b"".join(keys[1:])
    header += struct.pack(f"<{len(checksums)}Q{len(tokens)}I", *checksums, *tokens)
    expected = header.ljust(4096, b"\0") + b"".join(b"".join(pieces[layer::layers]) for layer in range(layers))
    assert xxh3(header) == header_checksum
    assert (helixkv.data_dir / "blocks.dat").read_bytes()[offset : offset + len(expected)] == expected


def test_layer_groups_are_recorded_and_keyed_as_documented(helixkv):
    model = Model(
        [Group("full", 1, 2, 8), Group("window", 2, 1, 8, "fp32", block_tokens=8, value_dim=4, window_tokens=20)]
    )
    tokens = list(range(48))
    server = helixkv.serve(disk="8MiB")
    client = GroupClient(server.address)
    client.create_groups(model)
    client.save(model, tokens, durable=True)
    server.stop()

    groups = [group_bytes("full", 1, 2, 8, 16, "fp16", 8), group_bytes("window", 2, 1, 8, 8, "fp32", 4, 20)]
    *names, first, second, _clean_stop = records((helixkv.data_dir / "catalog.log").read_bytes())
    name = name_fingerprint("ns") + struct.pack("<5I132s64s", 2, 0, 0, 0, 0, b"ns", b"")
    assert names == [(4, groups[0]), (4, groups[1]), (1, name)]
    digests = [group_digest(name_fingerprint("ns"), groups, number) for number in range(2)]
    steps = [root(digests[0])]
    for start in range(0, 48, 16):
        steps.append(child(steps[-1], tokens[start : start + 16]))
    window = [
        group_key(steps[2], 1, 1),
        group_key(steps[2], 1, 0),
        group_key(steps[3], 1, 1),
        group_key(steps[3], 1, 0),
    ]
    expected = {digests[0]: (0, steps), digests[1]: (3, window)}
    for _, record in [first, second]:
        segment_id, offset, *_, digest = struct.unpack("<2Q2HI2Q32s", record)
        depth, (parent, *keys) = expected.pop(digest)
        header = struct.pack("<8sQ32s32sII", b"HXKVRUN1", segment_id, digest, parent, depth, 3) + b"".join(keys)
        assert (helixkv.data_dir / "blocks.dat").read_bytes()[offset:].startswith(header)
