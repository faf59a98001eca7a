import json
import shutil
import struct
from pathlib import Path

import pytest
from engine.model_tools import answer, complaint, probe
from reference import DATA
from reference import tiny_models as recipes


def test_tiny_models_are_those_that_the_references_came_from(tiny_models):
    recorded = json.loads((DATA / "sources.json").read_text())["fingerprints"]
    assert {name: recipes.fingerprint(directory) for name, directory in tiny_models.items()} == recorded


@pytest.mark.parametrize(
    ("name", "dtype", "has_head"), [("llama3", "bf16", 1), ("llama-bias", "fp32", 1), ("qwen2", "fp16", 0)]
)
def test_tensors_are_found_where_they_were_written(build_dir, tiny_models, name, dtype, has_head):
    config = recipes.MODELS[name].config
    for tensor in list(recipes.tensors_of(config))[:6]:
        found = answer(probe(build_dir, "tensor", tiny_models[name], tensor.name, *(1, *tensor.shape)[-2:]))
        assert (found["dtype"], found["has_head"]) == (dtype, has_head)
        assert (
            Path(found["path"]).read_bytes()[found["offset"] :].startswith(tensor.encode(name, config["torch_dtype"]))
        )


def entry(shape=(2, 3), offsets=(0, 24), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def safetensors(header, data_bytes=24):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


@pytest.fixture
def find_in(build_dir, tmp_path):
    def run(content):
        (tmp_path / "model.safetensors").write_bytes(content)
        return probe(build_dir, "tensor", tmp_path, "w", 2, 3)

    return run


def test_unused_tensors_may_be_of_any_kind(find_in):
    others = {"step": entry((), (24, 32), "I64"), "none": entry((0, 4), (24, 24)), "cube": entry((1, 1, 1), (32, 36))}
    assert answer(find_in(safetensors({"w": entry(), **others}, 36)))["dtype"] == "fp32"


BAD_FILES = {
    "empty": (b"", "truncated"),
    "cut in header": (safetensors({"w": entry()})[:20], "truncated"),
    "cut in data": (safetensors({"w": entry()}, 23), "truncated"),
    "too long": (safetensors({"w": entry()}, 25), "bytes after its last tensor"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html><html></html>", "not a safetensors file"),
    "length overflows": (struct.pack("<Q", 2**64 - 4) + b"{}", "not a safetensors file"),
    "not JSON": (safetensors(b'{"w": '), "malformed header"),
    "not an object": (safetensors([]), "malformed header"),
    "name twice": (safetensors(b'{"w": 1, "w": 2}'), "duplicate"),
    "no fields": (safetensors({"w": 5}), "no valid dtype and shape"),
    "negative shape": (safetensors({"w": entry((-2, -3))}), "no valid dtype and shape"),
    "shape overflows": (safetensors({"w": entry((2**40, 2**40, 1))}), "no valid dtype and shape"),
    "size wraps to fit": (safetensors({"w": entry((2**62 + 2, 3))}), "does not fit"),
    "size differs": (safetensors({"w": entry(dtype="F16")}), "does not fit"),
    "offsets reversed": (safetensors({"w": entry(offsets=(24, 0))}), "data_offsets"),
    "offsets negative": (safetensors({"w": entry(offsets=(-24, 0))}), "data_offsets"),
    "offsets huge": (safetensors({"w": entry(offsets=(2**63 - 25, 2**63 - 1))}), "truncated"),
    "overlap": (safetensors({"w": entry(), "v": entry()}), "overlaps"),
    "no tensors": (safetensors({}, 0), "no tensor w"),
    "transposed": (safetensors({"w": entry((3, 2))}), "is 3 x 2, not 2 x 3"),
    "three dimensions": (safetensors({"w": entry((1, 2, 3))}), "more than two dimensions"),
    "quantized": (safetensors({"w": entry(offsets=(0, 6), dtype="F8_E5M2")}, 6), "F8_E5M2"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused(find_in, case):
    content, words = BAD_FILES[case]
    line = complaint(find_in(content))
    assert "model.safetensors" in line
    assert words in line


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [
        ({}, "no weight_map"),
        ({"w": "../a.safetensors"}, "own directory"),
        ({"w": "/a.safetensors"}, "own directory"),
        ({"w": "a.safetensors\0"}, "own directory"),
        ({"w": 1}, "own directory"),
        ({"w": "absent.safetensors"}, "absent.safetensors: No such file"),
        ({"w": "a.safetensors", "v": "b.safetensors"}, "in another shard too"),
        ({str(i): f"{i}.safetensors" for i in range(513)}, "more than 512 shards"),
    ],
)
def test_a_bad_index_is_refused(build_dir, tmp_path, weight_map, words):
    model = tmp_path / "model"
    model.mkdir()
    for path in (tmp_path / "a.safetensors", model / "a.safetensors", model / "b.safetensors"):
        path.write_bytes(safetensors({"w": entry()}))
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert words in complaint(probe(build_dir, "tensor", model, "w", 2, 3))


def test_a_model_without_safetensors_is_refused(build_dir, tiny_models, tmp_path):
    shutil.copy(tiny_models["qwen3"] / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    assert "use a release with safetensors" in complaint(probe(build_dir, "namespace", tmp_path))
