"""Measures how fast a pool on this host restores named contexts, and moves its cache: `./run bench --repair`.

Run it with nothing else running. docs/reference/performance.md gives the method.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import helixkv
from pool import free_url, listens, wait_for
from store import Row
from store_peers import MIB, output_of, running

TARGET_CONTEXTS, TARGET_S = 10_000, 10
PEER_TIMEOUT_S = 5
SMALL = helixkv.Spec(layers=1, kv_heads=1, head_dim=64, dtype="fp16")
SMALL_BLOCKS, SMALL_BLOCK_BYTES = 4, 4096
LARGE = helixkv.Spec(layers=32, kv_heads=4, head_dim=128, dtype="fp16")  # 1 MiB a block
LARGE_BLOCKS = 64
MANIFEST_DISK_BYTES = 64 * 4096  # manifests may take 1/64 of --disk, and a sector each


class Member:
    def __init__(self, program: Path, flags: list[str], stack: ExitStack) -> None:
        self.program = program
        self.process = stack.enter_context(running(program, "serve", "--json", *flags))
        if not self.process.stdout or not (line := self.process.stdout.readline()):
            sys.exit("a server did not start")
        self.address: str = json.loads(line)["listen"]
        self.client = stack.enter_context(helixkv.Client(self.address, timeout=120))

    def cluster(self, command: str) -> Any:
        return json.loads(output_of(self.program, "cluster", command, "--json", "--server", self.address))

    def cpu_s(self) -> float:
        return time.clock_gettime(~self.process.pid << 3 | 2)  # what clock_getcpuclockid gives


def start_pool(arguments: argparse.Namespace, disk_mib: int, stack: ExitStack) -> list[Member]:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.build_dir)))
    url = free_url()
    on_arm = ["ETCD_UNSUPPORTED_ARCH=arm64"] if os.uname().machine == "aarch64" else []  # or it refuses to run
    flags = [f"--data-dir={scratch / 'etcd'}", "--logger=zap", "--log-level=error"]
    flags += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={free_url()}"]
    stack.enter_context(running("env", *on_arm, "etcd", *flags))
    wait_for("etcd", lambda: listens(url))
    flags = [f"--etcd={url}", "--replicas=2", f"--peer-timeout={PEER_TIMEOUT_S}", "--listen=127.0.0.1:0"]
    flags += ["--dram=128MiB", f"--disk={disk_mib}MiB", "--log-level=error"]
    flags += [f"--repair-bandwidth={arguments.bandwidth_mib}MiB"]
    program = arguments.build_dir.resolve() / "helixkv"
    members = [Member(program, [*flags, f"--data-dir={scratch / str(number)}"], stack) for number in range(3)]
    wait_for("the pool", lambda: all(total([one], "pool_members") == len(members) for one in members))
    return members


def total(members: list[Member], name: str) -> int:
    return sum(member.client.stats()[name] for member in members)


def chain_of(number: int, blocks: int) -> helixkv.Chain:
    return helixkv.Chain("bench", [number] * 16 * blocks)


def small_bytes(number: int) -> bytes:
    return random.Random(number).randbytes(SMALL_BLOCKS * SMALL_BLOCK_BYTES)


def measure_repair(arguments: argparse.Namespace, stack: ExitStack) -> Row:
    """From the end of the wait for the member's return, until both of the others have every context."""
    count: int = arguments.contexts
    *staying, lost = start_pool(arguments, count * MANIFEST_DISK_BYTES // MIB + 128, stack)
    client = staying[0].client
    client.create_namespace("bench", SMALL)
    with ThreadPoolExecutor(32) as threads:
        list(
            threads.map(
                lambda n: client.create_context(f"c{n}", chain_of(n, SMALL_BLOCKS), small_bytes(n)), range(count)
            )
        )
    lost.process.terminate()
    wait_for("the member to leave", lambda: total(staying, "pool_members") == 2 * len(staying))
    began, cpu_s = time.monotonic() + PEER_TIMEOUT_S, sum(one.cpu_s() for one in staying)
    wait_for("the repair to start", lambda: total(staying, "pool_restored_bytes") > 0)
    wait_for("the repair", lambda: not total(staying, "pool_unsettled_contexts"))
    seconds, cpu_s = time.monotonic() - began, sum(one.cpu_s() for one in staying) - cpu_s
    restored_mib = total(staying, "pool_restored_bytes") / MIB
    if not staying[0].cluster("status")["replicated"]:
        sys.exit("the pool is not replicated")
    staying[1].process.kill()
    for number in random.sample(range(count), min(count, 200)):
        if bytes(client.get(client.get_context(f"c{number}")[1]).data) != small_bytes(number):
            sys.exit("a context has wrong bytes")
    detail = f"{restored_mib:.0f} MiB restored; CPU {cpu_s:.1f} s"
    return Row(f"repair of {count} contexts", seconds, "s", detail, most=TARGET_S if count == TARGET_CONTEXTS else None)


def measure_drain(arguments: argparse.Namespace, stack: ExitStack) -> Row:
    contexts = arguments.cache_mib // LARGE_BLOCKS
    members = leaving, *staying = start_pool(arguments, arguments.cache_mib * 5 // 4 + 128, stack)
    client, data = staying[0].client, os.urandom(LARGE_BLOCKS * MIB)
    client.create_namespace("bench", LARGE)
    for number in range(contexts):
        client.put(chain_of(number, LARGE_BLOCKS), data, durable=True)
    began, cpu_s = time.monotonic(), sum(one.cpu_s() for one in members)
    leaving.cluster("drain")
    seconds, cpu_s = time.monotonic() - began, sum(one.cpu_s() for one in members) - cpu_s
    moved_gb = total(staying, "pool_adopted_bytes") / 1e9
    for member in leaving, staying[1]:
        member.process.kill()
    if any(bytes(client.get(chain_of(number, LARGE_BLOCKS)).data) != data for number in range(contexts)):
        sys.exit("some of the cache is missing or wrong")
    detail = f"{moved_gb:.2f} GB in {seconds:.1f} s; CPU {cpu_s:.1f} s"
    return Row("drain of unnamed cache", moved_gb / seconds, "GB/s", detail)


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    for size, job in (arguments.contexts, measure_repair), (arguments.cache_mib, measure_drain):
        with ExitStack() as stack:
            if size:
                yield job(arguments, stack)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench --repair", description=__doc__)
    parser.add_argument(
        "--contexts", type=int, default=TARGET_CONTEXTS, help="to repair; 0 skips that (default: 10000)"
    )
    parser.add_argument("--cache-mib", type=int, default=1024, help="to drain; 0 skips that (default: 1024)")
    parser.add_argument("--bandwidth-mib", type=int, default=1024, help="each --repair-bandwidth (default: 1024)")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.contexts and not 16 <= arguments.contexts <= 65536:
        parser.error("give 16 to 65536 contexts, or 0")
    if arguments.cache_mib < 0 or arguments.cache_mib % LARGE_BLOCKS or arguments.bandwidth_mib < 0:
        parser.error(f"give a cache that is a multiple of {LARGE_BLOCKS} MiB, and a bandwidth of 0 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith(("HELIXKV_", "ETCD_"))]:
        del os.environ[name]
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit("interrupted"))
    rows = []
    for row in measure(arguments):
        rows.append({**asdict(row), "met": row.met})
        print(row, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
