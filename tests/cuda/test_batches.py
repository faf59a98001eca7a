"""What a batch costs on emulated GPUs, and the overrides that checks of a real card use."""

import subprocess

import pytest
from support.binary import PATIENCE_S


def test_launches_and_recordings_do_not_grow_with_the_batch(helixkv, build_dir, tiny_models, emulate):
    command = [build_dir / "tests/engine_batches", "cuda", tiny_models["qwen2"]]
    subprocess.run(command, cwd=helixkv.directory, env=emulate(), check=True, timeout=5 * PATIENCE_S)


@pytest.mark.parametrize(
    ("name", "value"), [("HX_CUDA_WGMMA", "off"), ("HX_CUDA_MULTIPROCESSORS", "0"), ("HX_CUDA_MULTIPROCESSORS", "4x")]
)
def test_a_bad_override_is_refused(helixkv, tiny_models, emulate, name, value):
    request = ("generate", f"--model={tiny_models['qwen2']}", "--prompt=Once", "--device=cuda")
    assert f"{name} must be" in helixkv.error(*request, env=emulate() | {name: value})
