import os
import shutil
import uuid

import pytest
from object_site import Site
from support.s3 import MINIO, Minio, Prefix


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not MINIO:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("minio is missing; ./run test installs it")
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.close()


@pytest.fixture
def site(minio, build_dir, tmp_path):
    """An empty prefix, and the servers that a test starts on it. Those that it leaves running must stop cleanly."""
    made = Site(build_dir / "helixkv", tmp_path, Prefix(minio, f"tests/{uuid.uuid4().hex}"))
    yield made
    made.close()
    shutil.rmtree(minio.directory / "objects/kv-cache" / made.prefix.name, ignore_errors=True)
