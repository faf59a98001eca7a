from collections.abc import Iterator
from pathlib import Path

import pytest
from support.binary import Binary
from support.served import Served, serve_model, write_random, write_scripted


@pytest.fixture(scope="session")
def random_model(tiny_models: dict[str, Path], tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_random(tiny_models["qwen3"], tmp_path_factory.mktemp("served") / "random")


@pytest.fixture(scope="session")
def scripted_model(tiny_models: dict[str, Path], tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_scripted(tiny_models["qwen3"], tmp_path_factory.mktemp("served") / "scripted")


def shared_server(build_dir: Path, directory: Path, model: Path) -> Iterator[Served]:
    binary = Binary(build_dir / "helixkv", directory)
    yield serve_model(binary, model)
    binary.close()


@pytest.fixture(scope="session")
def random_server(build_dir: Path, tmp_path_factory: pytest.TempPathFactory, random_model: Path) -> Iterator[Served]:
    """Shared by every test, as the next is."""
    yield from shared_server(build_dir, tmp_path_factory.mktemp("server"), random_model)


@pytest.fixture(scope="session")
def scripted(build_dir: Path, tmp_path_factory: pytest.TempPathFactory, scripted_model: Path) -> Iterator[Served]:
    yield from shared_server(build_dir, tmp_path_factory.mktemp("server"), scripted_model)
