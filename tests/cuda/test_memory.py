"""GPUs that are short of memory."""

import subprocess

import pytest
from support.binary import PATIENCE_S
from support.served import Served

MIB = 1 << 20


def test_a_lack_of_memory_fails_at_most_one_request(helixkv, build_dir, tiny_models, emulate, long):
    command = [build_dir / "tests/cuda/engine_no_memory", "cuda", tiny_models["qwen2"], *["all"] * long]
    subprocess.run(command, cwd=helixkv.directory, env=emulate(), check=True, timeout=10 * PATIENCE_S)


@pytest.mark.parametrize(("gpus", "ranks", "free_mib"), [(1, 1, 200), (2, 2, 200), (1, 2, 100)])
def test_the_default_budget_is_half_of_what_is_free(helixkv, tiny_models, emulate, gpus, ranks, free_mib):
    """Another process leaves 200 MiB of the last GPU. A full batch could use more than a whole one."""
    helixkv.env |= emulate(gpus=gpus, taken_mib=824)
    flags = (f"--model={tiny_models['llama3']}", "--http=127.0.0.1:0", "--device=cuda")
    served = Served(helixkv.serve(*flags, f"--kvp={ranks}", "--max-batch=1024"))
    assert free_mib / 2 - 3 <= served.server.ready["device_bytes"] / MIB <= free_mib / 2
    assert served.complete([1, 2, 3], max_tokens=1).usage.completion_tokens == 1
