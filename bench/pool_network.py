"""Measures a pool against iperf3 over links with a delay, for `./run bench --pool --delay-ms MS`. It needs root.

The client, a lone server and three members each get a network namespace, and bench/delay_switch.c joins those.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from store import Row, ratio
from store_peers import MIB, output_of, running

CLIENT, MEMBERS, LONE, REPLICAS = 1, (2, 3, 4), 5, 2
TARGET = 0.85
ROOT = Path(__file__).resolve().parent.parent
PATIENCE_S = 60


def warming_mib(context_mib: int) -> int:
    """What the probes move before they time anything."""
    return 2 * min(context_mib, 64)


def address_of(host: int) -> str:
    return f"10.74.70.{host}"


class Network:
    """Hosts that are all `delay_ms` of round trip apart, on links of `gbit` each way unless that is 0."""

    def __init__(self, build: Path, delay_ms: float, gbit: float, stack: ExitStack) -> None:
        self.stack, self.delay_ms = stack, delay_ms
        hosts = [CLIENT, *MEMBERS, LONE]
        for host in hosts:
            output_of("ip", "netns", "add", self.name(host))
            stack.callback(output_of, "ip", "netns", "delete", self.name(host))
        self.start(CLIENT, build / "bench/delay_switch", len(hosts), round(delay_ms * 500), round(gbit * 1e9 / 8))
        for host in hosts:
            port = f"port{host}"
            output_of(*self.on(CLIENT), "ip", "link", "set", port, "netns", self.name(host))
            for words in f"address add {address_of(host)}/24 dev {port}", f"link set {port} up", "link set lo up":
                output_of(*self.on(host), "ip", *words.split())
            if gbit:
                shape = f"tc qdisc add dev {port} root tbf rate {gbit}gbit burst 256kb latency 50ms"
                output_of(*self.on(host), *shape.split())

    @staticmethod
    def name(host: int) -> str:
        return f"helixkv-bench-{os.getpid()}-{host}"

    def on(self, host: int) -> list[str]:
        return ["ip", "netns", "exec", self.name(host)]

    def start(self, host: int, *command: object) -> None:
        """A program that prints a line once it is ready."""
        process = self.stack.enter_context(running(*self.on(host), *command))
        if not process.stdout or not process.stdout.readline():
            sys.exit(f"{command[0]} did not start")

    def await_success(self, *command: object) -> str:
        """Of a command on the client's host."""
        deadline, words = time.monotonic() + PATIENCE_S, [*self.on(CLIENT), *map(str, command)]
        while (result := subprocess.run(words, capture_output=True, text=True, check=False)).returncode:
            if time.monotonic() > deadline:
                sys.exit(f"{command[0]} failed: {result.stderr}")
            time.sleep(0.2)
        return result.stdout

    def iperf_mb_per_s(self) -> float:
        """Of one stream, after a second in which it gets up to speed."""
        with running(*self.on(MEMBERS[0]), "iperf3", "--server", "--one-off", "--logfile=/dev/null"):
            listening = f"{' '.join(self.on(MEMBERS[0]))} ss -Hltn sport = :5201 | grep -q ."
            self.await_success("sh", "-c", listening)
            command = ["iperf3", "--json", "--time=2", "--omit=1", f"--client={address_of(MEMBERS[0])}"]
            report = json.loads(output_of(*self.on(CLIENT), *command))
        return float(report["end"]["sum_received"]["bits_per_second"]) / 8e6


def serve(network: Network, build: Path, scratch: Path, host: int, context_mib: int, *flags: str) -> str:
    """Returns its address."""
    address, room_mib = f"{address_of(host)}:7470", (context_mib + warming_mib(context_mib)) * 5 // 4 + 64
    own = [f"--listen={address}", f"--data-dir={scratch / str(host)}", "--allow-unauthenticated", "--log-level=error"]
    own += [f"--{tier}={room_mib}MiB" for tier in ("dram", "disk")]
    network.start(host, build / "helixkv", "serve", "--json", *own, *flags)
    return address


def start_pool(network: Network, build: Path, scratch: Path, context_mib: int) -> str:
    """Returns the address of one member."""
    etcd = f"http://{address_of(CLIENT)}:2379"
    on_arm = ["ETCD_UNSUPPORTED_ARCH=arm64"] if os.uname().machine == "aarch64" else []
    flags = [f"--data-dir={scratch / 'etcd'}", "--logger=zap", "--log-level=error"]
    flags += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    network.stack.enter_context(running(*network.on(CLIENT), "env", *on_arm, "etcd", *flags))
    network.await_success("sh", "-c", "ss -Hltn sport = :2379 | grep -q .")
    secret = scratch / "secret"
    secret.touch(0o600)
    secret.write_text(secrets.token_hex())
    flags = [f"--etcd={etcd}", f"--replicas={REPLICAS}", f"--pool-secret-file={secret}"]
    entry, *_ = [serve(network, build, scratch, host, context_mib, *flags) for host in MEMBERS]
    stats = f"{build}/helixkv stats --server {entry}"
    network.await_success("sh", "-c", f"{stats} | grep -Eq 'pool_members +{len(MEMBERS)}'")
    return entry


def run_round(network: Network, build: Path, server: str, is_pool: bool, mib: int, seed: int) -> dict[str, float]:
    """The seconds of each measurement. Each round has its own seed, so that no block becomes hot."""
    seconds = {}
    python = ["env", f"PYTHONPATH={ROOT / 'python'}", build / "venv/bin/python", ROOT / "bench/pool_probe.py"]
    for kind in "tokens", "opaque":
        gets = {"get": "direct", "relayed get": "relay"} if is_pool and kind == "tokens" else {"get": "grpc"}
        for name, path in {"put": "grpc", **gets}.items():
            probe = [build / "bench/pool_probe", server, name.split()[-1], path, 1, mib, kind, seed]
            seconds[f"C, {kind}, {name}"] = json.loads(output_of(*network.on(CLIENT), *probe))["seconds"]
            time.sleep(0.3)  # for the writes to disk
        output_of(*network.on(CLIENT), build / "helixkv", "namespace", "delete", "bench", "--server", server)
        report = output_of(*network.on(CLIENT), *python, server, kind, mib, seed)
        seconds |= {f"Python, {kind}, {verb}": value for verb, value in json.loads(report).items()}
    return seconds


def measure(network: Network, build: Path, scratch: Path, mib: int, rounds: int, only: str | None) -> Iterator[Row]:
    for where in [only] if only else ["lone", "pool"]:
        is_pool = where == "pool"
        server = start_pool(network, build, scratch, mib) if is_pool else serve(network, build, scratch, LONE, mib)
        taken = [
            (run_round(network, build, server, is_pool, mib, 10 * nth), network.iperf_mb_per_s())
            for nth in range(rounds)
        ]
        for name in taken[0][0]:
            if name.endswith("lookup"):  # in a pool, one round trip to the member and one from there to the owners
                pairs = [(seconds[name] * 1000, network.delay_ms) for seconds, _ in taken]
                yield ratio(f"{where}, {name} / a round trip", pairs, "ms")
                continue
            pairs = [(mib * MIB / 1e6 / seconds[name], limit) for seconds, limit in taken]
            copies = REPLICAS if is_pool and name.endswith("put") else 1  # that the member's link may have to carry
            yield ratio(f"{where}, {name} / iperf3", pairs, "MB/s", least=TARGET / copies)
