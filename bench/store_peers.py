"""The store's peers, fio and Redis, each given its best chance."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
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
REDIS_PIPELINES = (1, 4, 16)
REDIS_TIMED_S = 0.3
REDIS_STOCK_GETS = 384
REDIS_BUFFER_VALUES = 64  # as many as one of our requests brings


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


class Redis:
    """GETs of 1 MiB by one client: Redis's own, or a bare socket that parses nothing and so costs much less."""

    HEADER = b"$%d\r\n" % MIB
    REPLY_BYTES = len(HEADER) + MIB + 2

    def __init__(self, connections: dict[str, socket.socket], keys: int) -> None:
        self.connections = connections
        self.keys = keys
        self.next_key = 0
        self.value = os.urandom(MIB)
        self.buffer = memoryview(bytearray(b"\1") * (self.REPLY_BYTES * REDIS_BUFFER_VALUES))
        connection = connections["Unix socket"]
        for key in range(keys):
            connection.sendall(b"*3\r\n$3\r\nSET\r\n$12\r\n%012d\r\n%s%s\r\n" % (key, self.HEADER, self.value))
            if connection.recv(5, socket.MSG_WAITALL) != b"+OK\r\n":
                sys.exit("redis-server refused a value")

    def _ask(self, connection: socket.socket) -> None:
        connection.sendall(b"GET %012d\r\n" % self.next_key)
        self.next_key = (self.next_key + 1) % self.keys

    def _bare_gb_per_s(self, transport: str, pipeline: int) -> float:
        connection = self.connections[transport]
        start = time.perf_counter()
        asked = received = 0
        while True:
            while asked < received + pipeline and time.perf_counter() - start < REDIS_TIMED_S:
                self._ask(connection)
                asked += 1
            if received == asked:
                break
            reply = self.buffer[received % REDIS_BUFFER_VALUES * self.REPLY_BYTES :][: self.REPLY_BYTES]
            if connection.recv_into(reply, 0, socket.MSG_WAITALL) != self.REPLY_BYTES:
                sys.exit("redis-server closed the connection")
            received += 1
        elapsed = time.perf_counter() - start
        if bytes(reply) != self.HEADER + self.value + b"\r\n":
            sys.exit("redis-server returned another value")
        return received * MIB / elapsed / 1e9

    def _stock_gb_per_s(self, transport: str, pipeline: int) -> float:
        peer = self.connections[transport].getpeername()
        address = ["-h", peer[0], "-p", peer[1]] if transport == "TCP" else ["-s", peer]
        flags = ["--csv", "-c", 1, "-P", pipeline, "-n", REDIS_STOCK_GETS, "-r", self.keys, "GET", "__rand_int__"]
        row = output_of("redis-benchmark", *address, *flags).splitlines()[-1]
        return float(row.split(",")[1].strip('"')) * MIB / 1e9

    def get_speeds(self, *transports: str) -> dict[str, dict[str, float]]:
        """GB/s by client, and then by configuration."""
        return {
            client: {
                f"{transport}, {pipeline} in flight": measure(transport, pipeline)
                for transport in transports
                for pipeline in REDIS_PIPELINES
            }
            for client, measure in [("redis-benchmark", self._stock_gb_per_s), ("a bare socket", self._bare_gb_per_s)]
        }


@contextmanager
def redis(total_bytes: int) -> Iterator[Redis]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with TemporaryDirectory() as directory:
        path = Path(directory) / "redis.sock"
        flags = ["--bind", address[0], "--port", address[1], "--unixsocket", path, "--dir", directory, "--save", ""]
        # Debian's redis-server is only a link to this program, in a package that would also start it as a service.
        program = Path(directory) / "redis-server"
        program.symlink_to(shutil.which("redis-server") or "/usr/bin/redis-check-rdb")
        with running(program, *flags) as server:
            assert server.stdout
            if not any(b"ready to accept connections" in line.lower() for line in server.stdout):
                sys.exit("redis-server did not start")
            with socket.create_connection(address) as tcp, socket.socket(socket.AF_UNIX) as unix:
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unix.connect(str(path))
                yield Redis({"TCP": tcp, "Unix socket": unix}, total_bytes // MIB)
