import os

import pytest
from processes import Remote

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # tensor parallelism would compile some functions even in eager mode
}


@pytest.fixture
def spawn():
    """Makes an object in a new process, which ends with the test at the latest."""
    remotes = []

    def start(kind, *arguments, **options):
        remotes.append(remote := Remote(kind))
        remote.call("__init__", *arguments, **options)
        return remote

    yield start
    for remote in remotes:
        remote.kill()
