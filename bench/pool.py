"""Measures a pool's gets and puts beside a lone server's, on this host's loopback: `./run bench --pool`.
With `--delay-ms` it measures them beside iperf3 instead, between network namespaces.

Run it with nothing else running. The lone server and the pool take turns, and each ratio is the median of the rounds'
ratios. docs/reference/performance.md gives the method.
"""

import argparse
import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import pool_network
from pool_network import warming_mib
from store import Row, ratio
from store_peers import MIB, output_of, running

OWNERS, REPLICAS = 3, 2
TARGET, CPU_TARGET = 0.8, 1.15
PATIENCE_S = 120


@dataclass(frozen=True)
class Server:
    address: str
    pid: int


@dataclass(frozen=True)
class Speed:
    gb_per_s: float
    cpu_s_per_gb: float  # of the client and all servers


def free_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


def wait_for(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.1)


def listens(url: str) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(url.rsplit(":", 1)[1])))


class Bench:
    """A lone server; and a pool of owners, with one more member that has no share and that the client connects to."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path, stack: ExitStack) -> None:
        self.build, self.scratch, self.stack = arguments.build_dir.resolve(), scratch, stack
        self.context_mib: int = arguments.context_mib
        self.contexts: int = arguments.total_mib // self.context_mib
        self.servers: list[Server] = []
        self.moved_mib = self.contexts * self.context_mib + warming_mib(self.context_mib)
        room = [f"--{tier}={self.moved_mib * 5 // 4 + 64}MiB" for tier in ("dram", "disk")]
        pool = [f"--etcd={self.start_etcd()}", f"--replicas={REPLICAS}"]
        self.lone = self.serve(*room)
        self.owners = [self.serve(*room, *pool) for _ in range(OWNERS)]
        self.entry = self.serve("--dram=16MiB", "--disk=0", *pool)  # too small for hot copies
        members = [*self.owners, self.entry]
        wait_for("the pool", lambda: all(self.stats(one)["pool_members"] == len(members) for one in members))

    def start_etcd(self) -> str:
        url, peer = free_url(), free_url()
        on_arm = ["ETCD_UNSUPPORTED_ARCH=arm64"] if os.uname().machine == "aarch64" else []  # or it refuses to run
        flags = [f"--data-dir={self.scratch / 'etcd'}", "--logger=zap", "--log-level=error"]
        flags += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}"]
        self.stack.enter_context(running("env", *on_arm, "etcd", *flags))
        wait_for("etcd", lambda: listens(url))
        return url

    def serve(self, *flags: str) -> Server:
        own = ["--listen=127.0.0.1:0", "--log-level=warning", f"--data-dir={self.scratch / str(len(self.servers))}"]
        process = self.stack.enter_context(running(self.build / "helixkv", "serve", "--json", *own, *flags))
        if not process.stdout or not (line := process.stdout.readline()):
            sys.exit("a server did not start")
        self.servers.append(Server(json.loads(line)["listen"], process.pid))
        return self.servers[-1]

    def stats(self, server: Server) -> dict[str, int]:
        return dict(json.loads(output_of(self.build / "helixkv", "stats", "--json", "--server", server.address)))

    def await_quiet(self) -> None:
        """Or writing the last puts to disk would slow what is timed next."""
        written = [-1]

        def quiet() -> bool:
            time.sleep(0.4)
            written.append(sum(self.stats(server)["disk_written_bytes"] for server in [self.lone, *self.owners]))
            return written[-1] == written[-2]

        wait_for("the disk", quiet)

    def time(self, server: Server, verb: str, path: str) -> Speed:
        probe = [self.build / "bench/pool_probe", server.address, verb, path, self.contexts, self.context_mib]
        serving = [self.lone] if server is self.lone else [*self.owners, self.entry]
        report = json.loads(output_of(*probe, "tokens", 0, *(one.pid for one in serving)))
        gb = self.contexts * self.context_mib * MIB / 1e9
        return Speed(gb / report["seconds"], report["cpu_seconds"] / gb)

    def put(self, server: Server, again: bool = True) -> Speed:
        if again:
            output_of(self.build / "helixkv", "namespace", "delete", "bench", "--server", server.address)
        speed = self.time(server, "put", "grpc")
        self.await_quiet()
        return speed

    def fetch(self, verb: str, path: str) -> Speed:
        """A get from the pool, every byte of which must have come from an owner's DRAM."""

        def counts() -> list[int]:
            owners = [self.stats(owner) for owner in self.owners]
            return [sum(owner[name] for owner in owners) for name in ("dram_hit_blocks", "disk_read_bytes")]

        before, speed, after = counts(), self.time(self.entry, verb, path), counts()
        if after[0] - before[0] < self.moved_mib or after[1] > before[1]:
            sys.exit(f"the {path} get was not served from the owners' DRAM alone")
        return speed


def compare(name: str, pairs: list[tuple[Speed, Speed]], **bound: float) -> Row:
    ours, theirs = (median(pair[side].cpu_s_per_gb for pair in pairs) for side in (0, 1))
    note = f"CPU {ours:.2f} against {theirs:.2f} s/GB"
    return ratio(name, [(pool.gb_per_s, lone.gb_per_s) for pool, lone in pairs], "GB/s", note, **bound)


def measure(bench: Bench, rounds: int) -> Iterator[Row]:
    for server in bench.lone, bench.entry:
        bench.put(server, again=False)
    for name, verb, path, bound in [
        ("client from the owners / lone gRPC get", "get", "direct", {"least": TARGET}),
        ("node for a same-host client / lone gRPC get", "get", "local", {"least": TARGET}),
        ("from the owners to a sink / lone, to a sink", "sink", "direct", {}),
        ("relayed gRPC get / lone gRPC get", "get", "relay", {}),
    ]:
        pairs = [(bench.fetch(verb, path), bench.time(bench.lone, verb, "grpc")) for _ in range(rounds)]
        yield compare(name, pairs, **bound)
        if bound:
            costs = [(pool.cpu_s_per_gb, lone.cpu_s_per_gb) for pool, lone in pairs]
            yield ratio("  its CPU time", costs, "s/GB", most=CPU_TARGET)
    pairs = [(bench.put(bench.entry), bench.put(bench.lone)) for _ in range(rounds)]
    yield compare(f"put to {REPLICAS} replicas / lone gRPC put", pairs)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench --pool", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--total-mib", type=int, default=1024, help="the working set (default: 1024)")
    parser.add_argument("--context-mib", type=int, default=64, help="of one request (default: 64)")
    parser.add_argument("--delay-ms", type=float, default=0, help="the round trip between hosts; needs root")
    parser.add_argument("--gbit", type=float, default=0, help="with --delay-ms, each link's speed (default: no limit)")
    parser.add_argument("--only", choices=["lone", "pool"], help="with --delay-ms, leave the other out")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 1 <= arguments.context_mib <= min(arguments.total_mib, 4096):
        parser.error("give at least 1 round, and a context of 1 to 4096 MiB that fits the working set")
    if not (0 <= arguments.delay_ms <= 500 and 0 <= arguments.gbit <= (1000 if arguments.delay_ms else 0)):
        parser.error("give a --delay-ms of up to 500, and only with that a --gbit of up to 1000")
    return arguments


def run(arguments: argparse.Namespace, scratch: Path, stack: ExitStack) -> Iterator[Row]:
    if not arguments.delay_ms:
        return measure(Bench(arguments, scratch, stack), arguments.rounds)
    build = arguments.build_dir.resolve()
    network = pool_network.Network(build, arguments.delay_ms, arguments.gbit, stack)
    return pool_network.measure(network, build, scratch, arguments.context_mib, arguments.rounds, arguments.only)


def main() -> None:
    arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith(("HELIXKV_", "ETCD_"))]:
        del os.environ[name]
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit("interrupted"))
    rows = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.build_dir) as scratch, ExitStack() as stack:
        for row in run(arguments, Path(scratch), stack):
            rows.append({**asdict(row), "met": row.met})
            print(row, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
