"""The store's peers, fio, Mooncake Store and LMCache, each given its best chance."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MIB = 1 << 20
FIO_DEPTH = 32
FioSetting = tuple[str, str, int]
FIO_READ_SETTINGS = [
    (f"--bs={size}", f"--iodepth={depth}", jobs)
    for size in ("256k", "1M", "4M", "16M")
    for depth in (2, 8, 32)
    for jobs in (1, 2, 4)
    if (size, depth) != ("16M", 32)
]
FIO_FINALISTS = 3
MOONCAKE_SLICES, MOONCAKE_LANES = (64 << 10, MIB, 16 * MIB), (1, 4)
LMCACHE_ADAPTERS: dict[str, dict[str, object]] = {
    "fs_native": {"type": "fs_native"},
    "fs_native, 16 threads": {"type": "fs_native", "num_workers": 16, "num_read_workers": 16},
    "fs": {"type": "fs"},
}
VERBS = "get", "put"
Speeds = dict[str, dict[str, float]]  # GB/s by verb, and then by setting


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed: {result.stderr or result.stdout}")
    return result.stdout


@contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


class Fio:
    """Requests with O_DIRECT, on a file that has been written once, as a full tier's has."""

    def __init__(self, directory: Path, size_bytes: int) -> None:
        self.flags = [f"--directory={directory}", "--filename=fio.dat", f"--size={size_bytes}", "--bs=1M", "--direct=1"]
        self.size_mib = size_bytes // MIB
        self.write_gb_per_s()

    def _jobs(self, *flags: str) -> Any:
        # Buffers in huge pages, as the store has. With small ones, a drive may take a request only in pieces.
        fio = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "fio"]
        text = output_of(*fio, "--output-format=json", "--ioengine=libaio", *self.flags, *flags)
        return json.loads(text[text.index("{") :])["jobs"]

    def write_gb_per_s(self) -> float:
        job = self._jobs("--name=peer", "--rw=write", f"--iodepth={FIO_DEPTH}", "--end_fsync=1")[0]
        return float(job["write"]["bw_bytes"]) / 1e9

    def read_speeds(self, settings: list[FioSetting]) -> dict[str, float]:
        """GB/s for one pass over the file, of which each job reads its own part."""
        return {
            f"fio {size} {depth} --numjobs={jobs}": self._read((size, depth, jobs)) for size, depth, jobs in settings
        }

    def best_read_settings(self) -> list[FioSetting]:
        """The few that are fastest in one pass each, as one pass is too noisy to choose among them."""
        return sorted(FIO_READ_SETTINGS, key=self._read, reverse=True)[:FIO_FINALISTS]

    def _read(self, setting: FioSetting) -> float:
        size, depth, jobs = setting
        part_mib = max(self.size_mib // jobs, 16)
        parts = [
            f"--numjobs={min(jobs, self.size_mib // part_mib)}",
            f"--size={part_mib}M",
            f"--offset_increment={part_mib}M",
        ]
        job = self._jobs("--group_reporting", "--name=peer", "--rw=read", size, depth, *parts)[0]
        return float(job["read"]["bw_bytes"]) / 1e9

    def read_p99_ms(self, loaded: bool) -> float:
        """Of one read at a time, a millisecond apart, alone or beside a writer."""
        reader = ["--time_based", "--runtime=2", "--name=reader", "--rw=randread", "--thinktime=1ms"]
        writer = ["--name=writer", "--rw=write", f"--iodepth={FIO_DEPTH}"] if loaded else []
        return float(self._jobs(*reader, *writer)[0]["read"]["clat_ns"]["percentile"]["99.000000"]) / 1e6


def in_own_network(build: Path, settings: dict[str, object], *command: object) -> str:
    """A peer's output. It reaches no network, and all that it starts ends with it."""
    settings = settings | {"PYTHONPATH": build / "peers", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return output_of(*namespaces, "env", *(f"{name}={value}" for name, value in settings.items()), *command)


class Mooncake:
    """Its Python client's batches of 64 MiB over TCP, from and into a registered buffer. It takes no checksums."""

    def __init__(self, build: Path, block_bytes: int, total_bytes: int) -> None:
        self.build, self.block_bytes, self.total_bytes = build, block_bytes, total_bytes
        # A slice larger than a block changes nothing.
        settings = {(min(size, block_bytes), lanes) for size in MOONCAKE_SLICES for lanes in MOONCAKE_LANES}
        tried = {setting: self._run(setting, min(total_bytes, 256 * MIB)) for setting in sorted(settings)}
        self.best = {max(tried, key=lambda setting: tried[setting][verb]) for verb in VERBS}

    def _run(self, setting: tuple[int, int], total_bytes: int) -> Any:
        names = {
            "MC_TCP_ENABLE_CONNECTION_POOL": 1,
            "MC_TCP_SLICE_SIZE": setting[0],
            "MC_TCP_LANES_PER_PEER": setting[1],
        }
        probe = sys.executable, Path(__file__).with_name("mooncake_probe.py"), self.block_bytes, total_bytes
        return json.loads(in_own_network(self.build, {**names, "GLOG_minloglevel": 2}, *probe).splitlines()[-1])

    def speeds(self) -> Speeds:
        runs = {
            f"slices of {size >> 10} KiB, {lanes} lanes": self._run((size, lanes), self.total_bytes)
            for size, lanes in self.best
        }
        return {verb: {name: run[verb] for name, run in runs.items()} for verb in VERBS}


def lmcache_speeds(build: Path, directory: Path, total_bytes: int) -> Speeds:
    """Its own benchmark of its disk tier, with O_DIRECT, in batches of 64 blocks of 1 MiB. It takes no checksums."""
    speeds: Speeds = {verb: {} for verb in VERBS}
    program = build / "interop/vllm/bin/python", "-c", "from lmcache.cli.main import main; main()"
    sizes = "--num-keys=64", "--data-size-kb=1024", "--l1-align-bytes=4096", f"--rounds={max(total_bytes >> 26, 1)}"
    for name, adapter in LMCACHE_ADAPTERS.items():
        with TemporaryDirectory(dir=directory) as files:
            report = Path(files) / "report.json"
            flags = "--l2-adapter", json.dumps({**adapter, "base_path": f"{files}/blocks", "use_odirect": True})
            # Its buffers in huge pages, as fio's are.
            settings: dict[str, object] = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "LMCACHE_TRACK_USAGE": "false"}
            in_own_network(
                build,
                settings,
                *program,
                "bench",
                "l2",
                *flags,
                *sizes,
                "--no-skip-verify",
                "--format=json",
                f"--output={report}",
            )
            operations = {each.get("operation"): each for each in json.loads(report.read_text())["metrics"].values()}
        for verb, result in ("put", operations["Store"]), ("get", operations["Load"]):
            if result["total_success"] != result["total_keys"]:
                sys.exit(f"some of LMCache's {verb}s failed with {name}")
            speeds[verb][name] = 64 * MIB / result["duration_avg_ms"] / 1e6
    return speeds
