from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--build-dir", default=Path(__file__).parent.parent / "build", help="the build to test")


@pytest.fixture(scope="session")
def build_dir(request):
    return Path(request.config.getoption("--build-dir")).resolve()
