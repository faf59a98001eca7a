"""The back end under injected failures, and the proof that its tests can fail."""

import itertools
import re
import subprocess

import pytest
from support.binary import PATIENCE_S

INJECTED = "emulator: injected\n"
MACHINES = {"nccl": {"gpus": 4}, "shared": {"gpus": 2, "peer_access": 0}}


def run(*command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)


def workload(build_dir, env, length="short"):
    return run(build_dir / "tests/cuda/cuda_workload", length, env=env)


def sweep(build_dir, emulate, machine, injection, stride=1):
    """What the workload printed with the injection at every `stride`th place in turn."""
    for place in itertools.count(1, stride):
        result = workload(build_dir, emulate(**machine, **{injection: place}))
        if not result.stderr:
            assert result.stdout == "ok\n"
            return
        assert result.stderr == INJECTED and result.stdout.count("\n") == 1, (place, result)
        yield result.stdout


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.long_only)])
def test_any_call_may_fail(build_dir, emulate, machine, stride):
    outcomes = list(sweep(build_dir, emulate, MACHINES[machine], "fail_call", stride))
    errors = [each for each in outcomes if each != "ok\n"]
    assert len(errors) > 300 // stride
    assert [each for each in errors if not re.match("error: .*(emulated|CUBLAS_STATUS)", each)] == []
    assert any("NCCL" in each for each in errors) == (machine == "nccl")


@pytest.mark.parametrize("machine", MACHINES)
def test_any_kernel_or_copy_may_fault(build_dir, emulate, machine):
    outcomes = list(sweep(build_dir, emulate, MACHINES[machine], "fault_work"))
    assert len(outcomes) > 30
    assert [each for each in outcomes if not each.startswith("error: GPU ") or "emulated fault" not in each] == []


@pytest.mark.parametrize(
    ("injection", "words"), [("absent_rank", "another rank never arrived"), ("broken_link", "emulated broken link")]
)
def test_any_exchange_may_stop(build_dir, emulate, injection, words):
    outcomes = list(sweep(build_dir, emulate, MACHINES["nccl"], injection))
    assert len(outcomes) == 9
    assert [each for each in outcomes if words not in each] == []


@pytest.mark.parametrize("group", [1, pytest.param(3, marks=pytest.mark.long_only)])
def test_a_peer_that_never_connects_fails_the_call_at_its_deadline(build_dir, emulate, group):
    result = workload(build_dir, emulate(blocked_group=group))
    assert result.stderr == INJECTED and "another rank never arrived" in result.stdout


def test_the_environment_may_make_nccl_non_blocking(build_dir, emulate):
    assert workload(build_dir, emulate() | {"NCCL_COMM_BLOCKING": "0"}).stdout == "ok\n"


def test_only_several_gpus_need_nccl(build_dir, emulate, tmp_path):
    (tmp_path / "libnccl.so.2").touch()  # hides the host's own
    without = {"LD_LIBRARY_PATH": f"{tmp_path}:{emulate()['LD_LIBRARY_PATH']}"}
    assert workload(build_dir, emulate(gpus=1) | without).stdout == "ok\n"
    error = workload(build_dir, emulate() | without).stdout
    assert error.startswith("error: NCCL does not load (") and "LD_LIBRARY_PATH, or use one GPU" in error
    assert "NCCL is too old (it is version 21805, and" in workload(build_dir, emulate(nccl_version=21805)).stdout
    (tmp_path / "libnccl.so.2").unlink()
    (tmp_path / "libnccl.so.2").symlink_to(build_dir / "libhelixkv.so")
    assert "undefined symbol: nccl" in workload(build_dir, emulate() | without).stdout


def test_the_real_module_links_no_library_of_nvidias(build_dir, emulate):
    emulate()
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", build_dir / "libhelixkv_cuda.so", env=None).stdout)
    assert "libc.so.6" in needed
    assert [name for name in needed if name.startswith(("libnccl", "libcublas"))] == []


def test_a_hang_is_reported_before_a_launch_can_block(build_dir, emulate):
    result = workload(build_dir, emulate(gpus=1, hang_work=1), "long")
    assert result.stderr == INJECTED
    assert result.stdout.startswith("error: GPU 0 (rank 0) did not finish its work in 6")


@pytest.mark.parametrize(
    ("wait", "gpus"),
    [
        ("event", 4),
        ("lap", 4),
        ("callback", 4),
        ("before_exchange", 4),
        ("after_exchange", 4),
        ("overlap", 4),
        ("graph_join", 1),
    ],
)
def test_the_workload_needs_every_wait(build_dir, emulate, wait, gpus):
    env = emulate(gpus=gpus) | {"LD_LIBRARY_PATH": str(build_dir / "tests/cuda/without_wait" / wait)}
    result = workload(build_dir, env, "long")
    assert result.stdout.startswith("wrong: ") or "misuse" in result.stderr or "cudaStreamEndCapture" in result.stdout


def test_the_conformance_suite_needs_the_wait_for_an_event(build_dir, emulate):
    env = emulate() | {"LD_LIBRARY_PATH": str(build_dir / "tests/cuda/without_wait/event")}
    result = run(build_dir / "tests/gpu/conformance", "cuda", "1", env=env)
    assert result.returncode == 1
    assert "FAILED a stream waits for another's event" in result.stdout
