"""The real binary on emulated GPUs, against itself on the CPU."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from engine.test_generate import DISK, generate
from engine.test_timeline import named, trace_a_hit_from_disk
from reference import continuation
from reference.tiny_models import MODELS
from support.binary import PATIENCE_S, Binary
from support.mpirun import errors_in, processes
from topology.machines import pcie_box

# The largest difference of any logit from the CPU's, as docs/reference/performance.md states it: with fp16 weights, as
# qwen2 has, and with any others, whose products round their inputs to bf16.
TOLERANCE, BF16_TOLERANCE = 0.03, 0.3
CPU, CUDA = "--device=cpu", "--device=cuda"
HELIX = ("--kvp=2", "--tpa=2")


def assert_close(report, on_cpu, tolerance=BF16_TOLERANCE):
    """Up to the first near tie that goes the other way. A wrong term that is too small for the tolerance still shows in
    the mean."""
    agreed = np.cumprod(np.equal(report["token_ids"], on_cpu["token_ids"])).sum()
    errors = np.abs(report["logits"] - on_cpu["logits"])[: agreed + 1]
    assert errors.max() <= tolerance and errors.mean() <= tolerance / 6
    assert report["token_ids"] == report["logits"].argmax(axis=1).tolist()


def short_request(model, *flags):
    prompt = "--prompt=The sum of the parts is not the whole"
    return ("generate", "--json", f"--model={model}", prompt, "--max-tokens=3", *flags)


@pytest.mark.parametrize("name", MODELS)
def test_four_gpus_match_the_cpu_cold_and_from_disk(helixkv, tiny_models, emulate, name):
    request = (helixkv, tiny_models[name], continuation(name, 100).prompt_ids)
    on_cpu = generate(*request)
    helixkv.env |= emulate()
    for reused in (0, 96):
        report = generate(*request, CUDA, *HELIX, *DISK)
        assert report["device"] == "cuda (4 x Emulated GPU)"
        assert report["cached_tokens"] == report["cached_by_tier"]["disk"] == reused
        assert_close(report, on_cpu, TOLERANCE if name == "qwen2" else BF16_TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-fp8"])
def test_experts_match_the_cpu(helixkv: Binary, tiny_models: dict[str, Path], emulate: Any, name: str) -> None:
    request = (helixkv, tiny_models[name], continuation(name, 17).prompt_ids)
    on_cpu = generate(*request, tokens=3)
    helixkv.env |= emulate()
    assert_close(generate(*request, CUDA, "--kvp=4", "--ep=2", tokens=3), on_cpu)


@pytest.mark.parametrize(
    ("machine", "layout"),
    [
        ({"gpus": 1}, ()),
        ({"gpus": 1}, HELIX),
        ({"gpus": 2, "peer_access": 0}, HELIX),
        ({"gpus": 3, "peer_access": 0}, ("--tpa=3",)),
        ({"gpus": 4}, ("--kvp=4",)),
    ],
)
def test_each_back_end_reads_what_the_other_wrote(helixkv, tiny_models, emulate, machine, layout):
    request = (helixkv, tiny_models["llama3"], continuation("llama3", 100).prompt_ids, *DISK)
    on_cpu = generate(*request, "--salt=cpu", "--kvp=3")
    helixkv.env |= emulate(**machine)
    for salt, flags, reused in (("cpu", (CUDA, *layout), 96), ("gpu", (CUDA, *layout), 0), ("gpu", (), 96)):
        report = generate(*request, f"--salt={salt}", *flags)
        assert report["cached_tokens"] == reused
        assert_close(report, on_cpu)


def test_processes_share_one_communicator(helixkv: Binary, tiny_models: dict[str, Path], emulate: Any) -> None:
    request = (helixkv, tiny_models["llama3"], continuation("llama3", 100).prompt_ids[:40])
    on_cpu = generate(*request, tokens=3)

    def on_gpus(**settings: int) -> Any:
        flags = [word for name, value in emulate(**settings).items() for word in ("-x", f"{name}={value}")]
        return processes(helixkv, 2, *flags)

    with on_gpus():
        assert_close(generate(*request, CUDA, *HELIX, tokens=3), on_cpu)
    command = short_request(tiny_models["llama3"], CUDA, *HELIX)
    for settings, words in [({"gpus": 3}, "a GPU of its own"), ({"broken_link": 5}, "emulated broken link")]:
        with on_gpus(**settings):
            assert words in errors_in(helixkv.run(*command, status=1).stderr)[0]


def test_a_context_larger_than_device_memory(helixkv, build_dir, tiny_models, emulate):
    command = [build_dir / "tests/engine_streaming", "cuda", tiny_models["qwen2"]]
    subprocess.run(command, cwd=helixkv.directory, env=emulate(), check=True, timeout=5 * PATIENCE_S)


def test_every_tier_in_one_process(helixkv, build_dir, tiny_models, emulate):
    command = [build_dir / "tests/engine_reuse", "cuda", tiny_models["qwen2"]]
    subprocess.run(command, cwd=helixkv.directory, env=emulate(coherent=1), check=True, timeout=5 * PATIENCE_S)


@pytest.mark.parametrize(("injection", "stride"), [("fail_call", 131), ("fault_work", 47)])
def test_a_failure_gives_one_error_or_the_right_answer(helixkv, tiny_models, emulate, injection, stride):
    """Every other run starts from a cached prefix. After each, the CPU checks whatever was left in the cache."""
    request = short_request(tiny_models["qwen2"], *HELIX, *DISK, "--logits=logits.bin")

    def logits():
        return np.fromfile(helixkv.directory / "logits.bin", "<f4")

    helixkv.run(*request, CPU)
    expected, errors = logits(), set()
    for run in itertools.count():
        salt = f"--salt={run // 2}"
        process = helixkv.start(*request, CUDA, salt, env=emulate(**{injection: 1 + run * stride}))
        lines = process.communicate(timeout=PATIENCE_S)[1].splitlines()
        failures = [line for line in lines if line.startswith("helixkv: error: ")]
        assert process.returncode == len(failures) <= 1, (run, lines)
        assert all("emulated" in line or "CUBLAS" in line for line in failures), (run, lines)
        assert failures or np.abs(logits() - expected).max() <= TOLERANCE
        errors.update(failures)
        helixkv.run(*request, CPU, salt)
        assert np.abs(logits() - expected).max() <= TOLERANCE
        if "emulator: injected" not in lines and run % 2 == 0:
            break
    assert len(errors) > 1


@pytest.mark.parametrize(
    ("injection", "words"),
    [
        ({"absent_rank": 18}, "or another rank never arrived"),
        ({"absent_rank": 34}, "or another rank never arrived"),  # in a replayed graph
        ({"hang_work": 300}, "did not finish its work in 6"),
    ],
)
def test_a_hang_ends_the_request_after_a_minute(helixkv, tiny_models, emulate, injection, words):
    result = helixkv.run(*short_request(tiny_models["qwen2"], CUDA, *HELIX), env=emulate(**injection), status=1)
    assert result.stderr.count("helixkv: error: ") == 1
    assert words in result.stderr


@pytest.mark.parametrize("gpus", [1, 4])
def test_hop_b_changes_only_timing(helixkv, build_dir, tiny_models, emulate, gpus):
    command = [build_dir / "tests/engine_hop_b", "cuda", tiny_models["qwen2"]]
    subprocess.run(command, cwd=helixkv.directory, env=emulate(gpus=gpus), check=True, timeout=5 * PATIENCE_S)


def test_the_timeline_has_the_gpus_own_times(helixkv, tiny_models, emulate):
    """Queueing a kernel takes about as long whatever it is. Emulated, running attention takes far longer."""
    helixkv.env |= emulate()
    spans = trace_a_hit_from_disk(helixkv, tiny_models, CUDA)["rank 0: compute"]
    attention, merge = (min(span.end - span.start for span in named(spans, name)) for name in ("attention", "merge"))
    assert attention > merge > 0


def test_auto_takes_gpus_if_there_are_any(helixkv, tiny_models, emulate):
    request = short_request(tiny_models["qwen2"])
    assert "cuda (1 x Emulated GPU)" in helixkv.run(*request, env=emulate()).stdout
    result = helixkv.run(*request, env=emulate(gpus=0) | {"LD_DEBUG": "files"})
    assert "cpu (" in result.stdout
    assert "helixkv: " not in result.stderr and "libhelixkv_cuda" not in result.stderr


def test_ranks_run_where_the_topology_puts_them(helixkv, build_dir, tiny_models, emulate):
    request = short_request(tiny_models["qwen2"], "--log-level=debug", "--dram=1MiB")
    env = emulate(gpus=8) | pcie_box().write(helixkv.directory)
    env["LD_LIBRARY_PATH"] += f":{build_dir}/tests/topology"

    def places(*layout):
        log = helixkv.run(*request, *layout, env=env).stderr
        return [tuple(map(int, found)) for found in re.findall(r"on GPU (\d) .* node (\d)", log)]

    (first, _), (second, _) = places("--kvp=2")
    assert first ^ second == 2  # an NVLink pair
    assert sorted(places("--kvp=8")) == [(gpu, gpu // 4) for gpu in range(8)]


def test_gpus_that_cannot_be_used_are_explained(helixkv, tiny_models, emulate):
    request = short_request(tiny_models["qwen2"])
    assert "sees no GPU" in helixkv.error(*request, CUDA, env=emulate(gpus=0))
    assert "compute capability 7.5" in helixkv.error(*request, CUDA, env=emulate(capability=75))
    assert "warning: using the CPU, since" in helixkv.run(*request, env=emulate(capability=75)).stderr


def test_the_module_is_found_beside_the_binary_or_in_lib(build_dir, tiny_models, emulate, tmp_path):
    for directory in ("bin", "lib"):
        (tmp_path / directory).mkdir()
    moved = Binary(shutil.copy(build_dir / "helixkv", tmp_path / "bin"), tmp_path)
    moved.env |= emulate() | {"LD_LIBRARY_PATH": ""}
    request = short_request(tiny_models["qwen2"])
    assert "the CUDA module does not load" in moved.error(*request, CUDA)
    assert "warning: using the CPU, since the CUDA module" in moved.run(*request).stderr
    for directory in ("bin", "lib"):
        module = tmp_path / directory / "libhelixkv_cuda.so"
        module.symlink_to(build_dir / "tests/cuda/emulated" / module.name)
        moved.run(*request, CUDA)
        module.unlink()


def test_the_real_module_loads_and_reports_an_old_driver(helixkv, tiny_models, emulate, tmp_path):
    """The real CUDA runtime finds next to nothing in the emulated driver."""
    (tmp_path / "libcuda.so.1").symlink_to(emulate()["LD_PRELOAD"])
    error = helixkv.error(*short_request(tiny_models["qwen2"], CUDA), env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert "the NVIDIA driver is too old" in error


def test_without_a_driver(helixkv, tiny_models):
    # In a new process, since another test may have loaded the emulator into this one.
    if not subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], check=False).returncode:
        pytest.skip("this host has an NVIDIA driver")
    request = short_request(tiny_models["qwen2"])
    assert "this host has no NVIDIA driver" in helixkv.error(*request, CUDA)
    assert not helixkv.run(*request).stderr
