import os
import shutil
import time

import pytest
from engine.model_tools import answer, complaint, probe
from reference.tiny_models import fingerprint, write_model

SETTLED_SECONDS = 3.1


@pytest.fixture
def fingerprint_of(build_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda model: answer(probe(build_dir, "namespace", model))["fingerprint"]


@pytest.fixture
def large_model(tmp_path):
    """Its weights are large enough for their digest to be remembered."""
    model = write_model("qwen3", tmp_path / "model")
    size = 3_000_001
    header = b'{"w": {"dtype": "U8", "shape": [%d], "data_offsets": [0, %d]}}' % (size, size)
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    return model


def records(tmp_path):
    return list(tmp_path.glob("cache/helixkv/digests/*"))


def change_last_byte_keeping_mtime(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_namespace_has_the_geometry_and_the_documented_digest(build_dir, tiny_models):
    for name, geometry in {"llama3": [3, 3, 16], "qwen3": [2, 2, 32]}.items():
        expected = {"fingerprint": fingerprint(tiny_models[name]), "geometry": [*geometry, 16, "bf16"]}
        assert answer(probe(build_dir, "namespace", tiny_models[name])) == expected


def test_it_follows_config_and_weights_but_not_location_or_tokenizer(fingerprint_of, tiny_models, tmp_path):
    copy = shutil.copytree(tiny_models["llama3"], tmp_path / "copy")
    (copy / "tokenizer.json").unlink()
    seen = {fingerprint_of(copy), fingerprint_of(tiny_models["llama3"])}
    assert len(seen) == 1
    for shard in copy.glob("*.safetensors"):
        change_last_byte_keeping_mtime(shard)
        seen.add(fingerprint_of(copy))
    config = copy / "config.json"
    config.write_text(config.read_text().replace('"factor": 8.0', '"factor": 4.0'))
    assert len(seen | {fingerprint_of(copy)}) == 5


def test_a_digest_is_remembered_only_while_it_is_safe(fingerprint_of, large_model, tmp_path):
    weights, right = large_model / "model.safetensors", fingerprint(large_model)
    assert fingerprint_of(large_model) == right
    assert not records(tmp_path) or time.time() - weights.stat().st_ctime > 2, "a fresh file was remembered"

    time.sleep(SETTLED_SECONDS)
    assert fingerprint_of(large_model) == right
    [record] = records(tmp_path)
    sound = record.read_text()
    record.write_text(sound[:-64] + "0" * 64)
    assert fingerprint_of(large_model) != right, "the record was not used"
    record.write_text(sound[:-9])
    assert fingerprint_of(large_model) == right
    assert record.read_text() == sound

    change_last_byte_keeping_mtime(weights)
    assert fingerprint_of(large_model) == fingerprint(large_model) != right


def test_an_unwritable_cache_is_no_error(fingerprint_of, large_model, tmp_path):
    (tmp_path / "cache").write_text("a file, so that root cannot write there either")
    time.sleep(SETTLED_SECONDS)
    assert fingerprint_of(large_model) == fingerprint(large_model)


def test_half_copied_weights_get_no_namespace(build_dir, large_model):
    os.truncate(large_model / "model.safetensors", 1000)
    assert "truncated" in complaint(probe(build_dir, "namespace", large_model))
