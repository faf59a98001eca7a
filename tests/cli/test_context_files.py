"""context export and import, against the safetensors package and NumPy."""

import json
import os
import resource
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import xxhash
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file
from support.binary import Binary

LAYERS, HEADS, DIM = 11, 3, 24
Tensors = dict[str, Any]


def serve(helixkv: Binary, disk: str = "64MiB") -> None:
    helixkv.env["HELIXKV_SERVER"] = helixkv.serve(disk=disk).address


def make_tensors(tokens: int, dtype: Any = np.float16, dim: int = DIM) -> Tensors:
    """As transformers would have them: with keys and values for the leftover tokens too."""
    generator = np.random.default_rng(tokens)
    tensors = {"token_ids": generator.integers(0, 2**32, tokens)}
    for name in (f"layers.{layer}.{plane}" for layer in range(LAYERS) for plane in ("keys", "values")):
        tensors[name] = generator.random((HEADS, tokens, dim), np.float32).astype(dtype)
    return tensors


def blocks_of(tensors: Tensors, block_tokens: int = 16) -> bytes:
    """In interchange order: [block][layer][head][plane][token][dim]."""
    blocks = len(tensors["token_ids"]) // block_tokens
    whole = np.array([[tensors[f"layers.{layer}.{plane}"] for plane in ("keys", "values")] for layer in range(LAYERS)])
    cut = whole[:, :, :, : blocks * block_tokens].reshape(LAYERS, 2, HEADS, blocks, block_tokens, whole.shape[-1])
    return cut.transpose(3, 0, 2, 1, 4, 5).tobytes()


def put(helixkv: Binary, tensors: Tensors, dtype: str = "fp16", block_tokens: int = 16) -> None:
    geometry = [f"--layers={LAYERS}", f"--kv-heads={HEADS}", f"--head-dim={DIM}", f"--block-tokens={block_tokens}"]
    helixkv.run("namespace", "create", "ns", *geometry, "--dtype", dtype)
    (helixkv.directory / "tokens.json").write_text(json.dumps(tensors["token_ids"].tolist()))
    (helixkv.directory / "kv.bin").write_bytes(blocks_of(tensors, block_tokens))
    helixkv.run("context", "create", "doc", "--namespace=ns", "--tokens=tokens.json", "--data=kv.bin", "--salt=pepper")


def export(helixkv: Binary, name: str = "doc") -> Path:
    helixkv.run("context", "export", name, "--out=doc.safetensors")
    return helixkv.directory / "doc.safetensors"


def forget(helixkv: Binary) -> None:
    helixkv.run("context", "delete", "doc")
    helixkv.run("namespace", "delete", "ns")


def fetch(helixkv: Binary, name: str, tensors: Tensors, block_tokens: int = 16) -> Any:
    got = helixkv.json("get", "--name", name, "--out=out.bin")
    exact = (helixkv.directory / "out.bin").read_bytes() == blocks_of(tensors, block_tokens)
    assert exact and got["token_ids"] == tensors["token_ids"].tolist()
    return got


def metadata_of(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return dict(file.metadata())


def test_other_tools_read_an_export_and_a_resaved_one_comes_back(helixkv: Binary) -> None:
    serve(helixkv)
    tensors = make_tensors(103)
    put(helixkv, tensors, block_tokens=32)
    before = fetch(helixkv, "doc", tensors, 32)
    path = export(helixkv)
    loaded, metadata = load_file(path), metadata_of(path)
    assert loaded.keys() == tensors.keys() and loaded["token_ids"].dtype == np.int64
    assert all(
        np.array_equal(loaded[name], value[:, :96] if value.ndim > 1 else value) for name, value in tensors.items()
    )
    for key in [
        "name",
        "namespace",
        "layers",
        "kv_heads",
        "head_dim",
        "dtype",
        "block_tokens",
        "fingerprint",
        "salt_hex",
    ]:
        assert metadata[key] == str(before[key])
    identity = b"doc\0ns\0" + bytes.fromhex(before["fingerprint"]) + b"pepper"
    covered = identity + tensors["token_ids"].astype("<u4").tobytes() + blocks_of(tensors, 32)
    assert metadata["xxh3_128"] == xxhash.xxh3_128_hexdigest(covered)

    save_file(loaded, helixkv.directory / "resaved", metadata)  # which puts layers.10 before layers.2
    for file in [path, "resaved"]:
        forget(helixkv)
        assert helixkv.json("context", "import", file)["new_tokens"] == 96
        after = fetch(helixkv, "doc", tensors, 32)
        assert after | {"created_unix_ms": 0} == before | {"created_unix_ms": 0}


def test_a_file_with_only_the_tensors_imports(helixkv: Binary) -> None:
    serve(helixkv)
    for tokens, dtype in [(37, np.float32), (5, np.float16), (0, np.float16)]:
        tensors = make_tensors(tokens, dtype)
        tensors["token_ids"] = (tensors["token_ids"] // 2).astype(np.int32)
        save_file(tensors, helixkv.directory / "plain")
        helixkv.run("context", "import", "plain", "--name=mine", f"--namespace=n{tokens}", "--ttl=1h", "--grpc-only")
        assert fetch(helixkv, "mine", tensors)["expires_unix_ms"]
        assert load_file(export(helixkv, "mine"))["layers.0.keys"].shape == (HEADS, tokens // 16 * 16, DIM)
    assert "give --name" in helixkv.error("context", "import", "plain")
    assert "give --namespace" in helixkv.error("context", "import", "plain", "--name=mine")


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("fp16", ["latents"]),
        ("fp8", ["latents", "latent_scales"]),
        ("fp8", ["keys", "values", "key_scales", "value_scales"]),
    ],
)
def test_latents_and_scales_have_tensors_of_their_own(helixkv: Binary, dtype: str, names: list[str]) -> None:
    serve(helixkv)
    heads, kind = (1, ["--latent-dim=5"]) if "latents" in names else (HEADS, [])
    plane = ("F16", 7, 14) if dtype == "fp16" else ("F8_E4M3", 7, 7)
    forms = [("F32", 1, 4) if "scales" in name else plane for name in names]
    generator = np.random.default_rng(1)
    strips = [generator.integers(0, 256, (3, 2, heads, 16 * size), np.uint8) for _, _, size in forms]
    blocks = np.concatenate(strips, axis=3).tobytes()
    (helixkv.directory / "tokens.json").write_text(json.dumps(list(range(50))))
    (helixkv.directory / "kv.bin").write_bytes(blocks)
    geometry = ["--layers=2", f"--kv-heads={heads}", "--head-dim=7", f"--dtype={dtype}", *kind]
    before = helixkv.json("namespace", "create", "ns", *geometry)
    helixkv.run("context", "create", "doc", "--namespace=ns", "--tokens=tokens.json", "--data=kv.bin")
    tensors = dict(deserialize(export(helixkv).read_bytes()))  # type: ignore[no-untyped-call, unused-ignore]
    assert len(tensors) == 1 + 2 * len(names)
    for name, (type_name, width, _), strip in zip(names, forms, strips, strict=True):
        data = strip[:, 1].transpose(1, 0, 2).tobytes()
        assert tensors[f"layers.1.{name}"] == {"dtype": type_name, "shape": [heads, 48, width], "data": data}
    forget(helixkv)
    helixkv.run("context", "import", "doc.safetensors")
    assert helixkv.json("namespace", "show", "ns") == before | {"blocks": 3}
    helixkv.run("get", "--name=doc", "--out=out.bin")
    assert (helixkv.directory / "out.bin").read_bytes() == blocks


def test_bf16_keeps_its_type(helixkv: Binary) -> None:
    serve(helixkv)
    tensors = make_tensors(16)
    put(helixkv, tensors, dtype="bf16")
    with safe_open(export(helixkv), "numpy") as file:
        assert file.get_slice("layers.3.values").get_dtype() == "BF16"
    forget(helixkv)
    helixkv.run("context", "import", "doc.safetensors")
    assert fetch(helixkv, "doc", tensors)["dtype"] == "bf16"


def test_a_context_larger_than_the_window(helixkv: Binary) -> None:
    serve(helixkv, disk="160MiB")
    tensors = make_tensors(1043, np.float32, dim=250)
    save_file(tensors, helixkv.directory / "large")
    helixkv.run("context", "import", "large", "--name=doc", "--namespace=ns")
    assert fetch(helixkv, "doc", tensors)["bytes"] > 64 << 20
    loaded = load_file(export(helixkv))
    assert all(np.array_equal(loaded[name], value[:, :1040]) for name, value in tensors.items() if value.ndim > 1)
    for name in ["large", "out.bin", "doc.safetensors"]:
        (helixkv.directory / name).unlink()


def test_a_bad_file_is_refused_by_its_cause_and_changes_nothing(helixkv: Binary) -> None:
    serve(helixkv)
    put(helixkv, make_tensors(35))
    path = export(helixkv)
    good, tensors, metadata = path.read_bytes(), load_file(path), metadata_of(path)
    forget(helixkv)

    def flip(offset: int) -> Callable[[], Any]:
        return lambda: path.write_bytes(good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :])

    def resave(changed: Tensors, **notes: str) -> Callable[[], Any]:
        kept = {name: value for name, value in (tensors | changed).items() if value is not None}
        return lambda: save_file(kept, path, metadata | notes)

    keys, ids = tensors["layers.0.keys"], tensors["token_ids"]
    cases = [
        ("truncated", lambda: path.write_bytes(good[:-1])),
        ("truncated", lambda: path.write_bytes(good[:100])),
        ("after its last tensor", lambda: path.write_bytes(good + b"\0")),
        ("not a safetensors file", lambda: path.write_text("[1, 2, 3, 4]")),
        ("checksum", flip(len(good) - 1)),
        ("checksum", flip(8 + struct.unpack_from("<Q", good)[0] + 8 * 34)),  # a leftover token
        ("checksum", resave({}, salt_hex="00")),
        ("checksum", resave({}, fingerprint="ab" * 32)),
        ("no tensor token_ids", resave({"token_ids": None})),
        ("no tensor layers.10.values", resave({"layers.10.values": None})),
        ("layers, '11', does not match", resave({"layers.10.keys": None, "layers.10.values": None})),
        ("dtype and shape of", resave({"layers.4.keys": keys.astype(np.float32)})),
        ("[kv heads, tokens, head dim]", resave({"layers.0.keys": keys[None]})),
        ("48 token ids, but keys and values for 32", resave({"token_ids": np.arange(48)})),
        ("31 token ids", resave({"token_ids": np.arange(31)})),
        ("negative", resave({"token_ids": np.full(35, -1, np.int32)})),
        ("integers", resave({"token_ids": ids.astype(np.float64)})),
        ("hexadecimal", resave({}, salt_hex="xy")),
        ("tokens in a block", resave({}, block_tokens="100000")),
        ("upgrade", resave({}, helixkv_context="3")),
        ("a context's name is", resave({}, name="a b")),
        ("No such file", path.unlink),
        ("not a regular file", lambda: os.mkfifo(path)),
    ]
    for cause, spoil in cases:
        spoil()
        assert cause in helixkv.error("context", "import", path)
    assert helixkv.json("namespace", "list")["namespaces"] == []

    path.unlink()
    path.write_bytes(good)
    for cause, dim in [("head dim", 8), ("fingerprint", DIM)]:
        name = f"dim{dim}"
        helixkv.run("namespace", "create", name, "--layers=11", "--kv-heads=3", f"--head-dim={dim}", "--dtype=fp16")
        assert cause in helixkv.error("context", "import", path, "--namespace", name)
    assert helixkv.json("stats")["dram_used_bytes"] == 0 and helixkv.json("context", "list")["contexts"] == []


def test_a_failed_export_keeps_the_old_file(helixkv: Binary) -> None:
    def limit_files() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    serve(helixkv)
    put(helixkv, make_tensors(32))
    out = helixkv.directory / "old"
    out.write_text("old")
    assert "too large" in helixkv.error("context", "export", "doc", "--out", out, preexec_fn=limit_files)
    assert "no context" in helixkv.error("context", "export", "absent", "--out", out)
    assert "regular file" in helixkv.error("context", "export", "doc", "--out", helixkv.directory)
    assert out.read_text() == "old" and not list(helixkv.directory.glob("*.part"))
