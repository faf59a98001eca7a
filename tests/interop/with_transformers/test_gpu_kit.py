"""The GPU kit, rehearsed from its archive. It is here because it needs torch and transformers."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.binary import wait_until

ROOT = Path(__file__).parents[3]
PATIENCE_S = 1500


@pytest.fixture(scope="module")
def archive(emulate):
    return Path(subprocess.check_output([ROOT / "run", "gpu-kit"], text=True, timeout=PATIENCE_S).strip())


@pytest.fixture(scope="module")
def unpacked(archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-C", directory, "-xf", archive], check=True)
    yield directory / "gpu-kit"
    shutil.rmtree(directory)


class Kit:
    """A copy that a test may change."""

    def __init__(self, unpacked, directory):
        self.path, self.out, self.work = directory / "the kit", directory / "out", directory / "work"
        shutil.copytree(unpacked, self.path, copy_function=os.link)

    def start(self, *flags, python=(sys.executable,), **settings):
        command = [*python, self.path / "run", f"--out={self.out}", f"--work={self.work}", *flags]
        environment = {"PATH": os.defpath, **settings}
        return subprocess.Popen(command, cwd=self.out.parent, env=environment, stdout=subprocess.DEVNULL)

    def finish(self, process, status):
        assert process.wait(PATIENCE_S) == status, self.text
        assert not list(self.work.iterdir())
        report = json.loads((self.out / "report.json").read_text())
        assert report["passed"] == (status == 0)
        return report

    def rehearse(self, *flags, status=0, **options):
        return self.finish(self.start("--rehearse", *flags, **options), status)

    @property
    def text(self):
        return (self.out / "report.txt").read_text()

    def precede(self, program, script):
        """Runs shell commands before a program."""
        path = self.path / "bin" / program
        path.rename(f"{path}.real")
        path.write_text(f'#!/bin/sh\n{script}\nexec "$0.real" "$@"\n')
        path.chmod(0o755)


@pytest.fixture
def kit(unpacked, tmp_path):
    copy = Kit(unpacked, tmp_path)
    yield copy
    shutil.rmtree(copy.path)


def failures(report):
    checks = ((step["name"], check) for step in report["steps"] for check in step["checks"])
    return {f"{step}: {check['name']}": check["detail"] for step, check in checks if not check["passed"]}


def test_the_rehearsal_passes_and_measures_every_target(kit, archive):
    assert archive == ROOT / "build/gpu-kit.tar.gz" and archive.stat().st_size <= 48 << 20
    report = kit.rehearse()
    assert report["emulated"] and "Emulated GPU" in report["host"]["card"]
    assert kit.text.startswith("REHEARSAL") and not re.search(r"^ *(met|MISSED|measured) ", kit.text, re.M)
    assert all(step["checks"] or step["figures"] or step["tables"] for step in report["steps"])
    figures = [figure for step in report["steps"] for figure in step["figures"]]
    assert all(each["verdict"] == "emulated" and each["value"] > 0 < each["ceiling"]["value"] for each in figures)
    for name, ceiling, target in [
        ("decode attention", "an HBM copy", 0.9),
        ("prefill attention", "torch's best", 0.8),
        ("8b decode", "reading the weights", 0.8),
        ("8b prefill", "cuBLAS's", 0.5),
        ("save", "a pinned copy", 0.9),
        ("load from DRAM", "a pinned copy", 0.9),
        ("load from disk", "a pinned copy", 0.9),
    ]:
        found = (each for each in figures if each["name"].startswith(name) and ceiling in each["ceiling"]["name"])
        assert target in [each["target"] for each in found], name
    tables = next(step["tables"] for step in report["steps"] if step["name"] == "8b time by kernel")
    assert all(table["rows"]["attention"][0] == 2 for table in tables)  # once in each layer


def test_the_programs_need_only_the_c_and_cpp_run_times(unpacked):
    files = [*unpacked.glob("bin/*"), *unpacked.glob("emulator/*"), *unpacked.glob("python3*/**/*.so")]
    environment = {"LD_LIBRARY_PATH": f"{unpacked}/emulator:{unpacked}/lib"}
    listed = subprocess.check_output([shutil.which("ldd"), *files], env=environment, text=True)
    others = {name for name, path in re.findall(r"lib(\S+)\.so\S* => (.*)", listed) if str(unpacked) not in path}
    assert "rocksdb" in listed and others <= {"c", "m", "dl", "rt", "pthread", "resolv", "stdc++", "gcc_s"}


def test_a_wrong_result_fails_each_stage(kit):
    """Attention gets one block's keys wrong, the engine another RoPE and greedy draws, and a load swaps two pages."""
    kit.precede("gpu_probe", '[ "$1" = card ] || dd if=/dev/zero of=stored.bin bs=4096 count=1 conv=notrunc')
    kit.precede(
        "helixkv",
        """for each; do shift; case $each in --model=*)
            rm -rf wrong && cp -r "${each#*=}" wrong && each=--model=wrong
            sed -i 's/{/{"rope_theta": 5000, /' wrong/config.json
            echo '{"min_p": 1.0}' >wrong/generation_config.json
        esac; set -- "$@" "$each"; done""",
    )
    client = kit.path / "python/helixkv/_device.py"
    swap = "lambda self, chain, part, at, get=DeviceBuffer.get: get(self, chain, part, [at[1], at[0], *at[2:]])"
    source = f"{client.read_text()}\nDeviceBuffer.get = {swap}\n"
    client.unlink()
    client.write_text(source)
    failed = failures(kit.rehearse("--only=decode attention", "--only=8b logits", "--only=dram", status=1))
    for name in ["attention for", "logits after", "log-probabilities", "sampled tokens", "every value"]:
        assert any(name in each for each in failed), (name, failed)
    assert not any("the step" in each or "saved blocks" in each for each in failed), failed
    assert "FAILED on 1 x Emulated GPU" in kit.text


def has_ended(pid_file):
    state = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    return not state.exists() or ") Z " in state.read_text()


def test_it_goes_on_after_a_crash_and_a_hang(kit, tmp_path):
    kit.precede("conformance", '[ "$2" = 1 ] && kill -SEGV $$; kill -KILL $PPID; exit')
    kit.precede("cuda_accuracy", f"echo $$ >{tmp_path}/pid; exec sleep 1000")
    kit.precede("cuda_workload", "echo ok; exit")
    steps = ("--only=conformance", "--only=accuracy", "--only=workload")
    report = kit.rehearse("--stage=kernels", *steps, "--patience=0.15", status=1)
    causes = ["killed by signal 11", "ended after 9 s", "died with status -9"]
    assert all(cause in detail for cause, detail in zip(causes, failures(report).values(), strict=True))
    assert report["finished"] and report["steps"][-1]["checks"][0]["passed"]
    wait_until(lambda: has_ended(tmp_path / "pid"))


def test_a_run_that_is_stopped_leaves_its_report(kit, tmp_path):
    kit.precede("cuda_accuracy", f"echo $$ >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 1000")
    process = kit.start("--rehearse", "--only=accuracy")
    wait_until((tmp_path / "pid").exists)
    process.send_signal(signal.SIGTERM)
    assert not kit.finish(process, 1)["finished"] and "UNFINISHED" in kit.text
    wait_until(lambda: has_ended(tmp_path / "pid"))


def test_without_a_gpu_or_without_torch(kit):
    assert "sees no GPU" in failures(kit.rehearse(status=77, EMULATED_GPUS="0"))["card: finding a GPU"]
    report = kit.rehearse("--only=workload", "--only=dram", python=(sys.executable, "-S"), EMULATED_GPUS="4")
    assert [bool(step["skipped"]) for step in report["steps"]] == [False, True]
    assert "1 of 2 steps were skipped" in kit.text
