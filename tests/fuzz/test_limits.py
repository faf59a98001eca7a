"""Input past a limit of size or nesting is refused with one line, however much more of it there is."""

import shutil
from pathlib import Path

import pytest
from support.binary import Binary

# The file, and a command that reads it.
READERS = {
    "config.yaml": ["serve", "--config", "config.yaml"],
    "trace.jsonl": ["replay", "trace.jsonl", "--capacity-blocks", "1"],
    "model/tokenizer.json": ["tokenize", "--model", "./model", "--prompt", "a"],
    "model/config.json": ["generate", "--model", "./model", "--prompt", "a", "--disk", "0"],
}


@pytest.fixture(params=READERS)
def name(request: pytest.FixtureRequest, tiny_models: dict[str, Path], tmp_path: Path) -> str:
    shutil.copytree(tiny_models["llama3"], tmp_path / "model")
    (tmp_path / request.param).unlink(missing_ok=True)
    return str(request.param)


def test_an_endless_file(helixkv: Binary, tmp_path: Path, name: str) -> None:
    (tmp_path / name).symlink_to("/dev/zero")
    assert " MiB" in helixkv.error(*READERS[name], status=2 if name == "config.yaml" else 1)


def test_deep_nesting(helixkv: Binary, tmp_path: Path, name: str) -> None:
    (tmp_path / name).write_text('{"dram": ' + "[" * 500_000)
    assert Path(name).name in helixkv.error(*READERS[name], status=2 if name == "config.yaml" else 1)
