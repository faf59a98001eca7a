"""Measures the object tier: how a trained model's KV compresses, and reads from MinIO beside parallel curl."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import helixkv
from support.binary import Binary
from support.s3 import BUCKET, KEY_ID, MINIO, SECRET, Minio, Prefix, isolated

ROOT = Path(__file__).parent.parent
VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1}
# Llama 3 8B's, so a block has 2 MiB.
SPEC = helixkv.Spec(layers=32, kv_heads=8, head_dim=128, dtype="bf16")
BLOCK_BYTES = 2 << 20


def compute_kv(binary: Binary, model: str, dtype: str) -> tuple[Path, int]:
    """A file with the KV of the start of the README, and the bytes of one layer of one block."""
    prompt, out = binary.directory / "prompt.txt", binary.directory / f"{dtype}.bin"
    prompt.write_text((ROOT / "README.md").read_text()[:4000])
    server = binary.serve("--model", model, "--kv-dtype", dtype, "--device=cpu", dram="256MiB", disk="512MiB")
    binary.run("context", "create", dtype, "--prompt-file", prompt, "--server", server.address)
    found = binary.json("get", "--name", dtype, "--out", out, "--server", server.address)
    server.stop()
    return out, out.stat().st_size * found["block_tokens"] // found["matched_tokens"] // found["layers"]


def measure_codec(binary: Binary, model: str) -> bytes:
    """Returns the KV in bf16."""
    print(f"{'KV':<6}{'ratio':>7}{'no planes':>11}{'encode':>8}{'decode':>8}   (GB/s of KV on one core)")
    for dtype, value_bytes in VALUE_BYTES.items():
        path, row_bytes = compute_kv(binary, model, dtype)
        probe = [str(ROOT / "build/bench/codec_probe"), str(path), str(row_bytes)]
        split, plain = (json.loads(subprocess.check_output([*probe, str(width)])) for width in (value_bytes, 1))
        print(f"{dtype:<6}{split['ratio']:>7.2f}{plain['ratio']:>11.2f}{split['encode']:>8.2f}{split['decode']:>8.2f}")
    return Path(binary.directory, "bf16.bin").read_bytes()


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_curl(prefix: Prefix, names: list[str], connections: int) -> float:
    command = ["curl", "-sSf", "--no-progress-meter", "--parallel", "--parallel-immediate"]
    command += ["--parallel-max", str(connections), "--aws-sigv4", "aws:amz:us-east-1:s3"]
    command += ["--user", f"{KEY_ID}:{SECRET}", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    for name in names:
        command += ["-o", os.devnull, f"{prefix.minio.url}/{BUCKET}/{prefix.name}/{name}"]
    return timed(lambda: subprocess.run(command, check=True, env=isolated(dict(os.environ))))


def measure_reads(binary: Binary, prefix: Prefix, compression: str, data: bytes, rounds: int) -> None:
    flags = [f"--object-url={prefix.url}", "--object-budget=64GiB", f"--object-compression={compression}"]
    server = binary.serve(*flags, dram="16MiB")  # too small to keep a copy
    chain = helixkv.Chain("bench", range(len(data) // BLOCK_BYTES * 16))
    with helixkv.Client(server.address, timeout=300) as client:
        client.create_namespace("bench", SPEC)
        put_s = timed(lambda: client.create_context("bench", chain, data, pin="object"))
        out, sizes = client.empty(len(data)), prefix.sizes("packs/")
        if client.get(chain, out).data.tobytes() != data:
            raise SystemExit("other bytes came back")
        ours, curls = [], []
        for _ in range(rounds):
            curls.append(min(time_curl(prefix, list(sizes), connections) for connections in (4, 16)))
            ours.append(timed(lambda: client.get(chain, out)))
        if client.stats()["object_hit_bytes"] != (rounds + 1) * len(data):
            raise SystemExit("some reads did not come from the bucket")
    server.stop()
    share = statistics.median(curl / own for curl, own in zip(curls, ours, strict=True))
    kv, stored = len(data) / 1e9, sum(sizes.values()) / 1e9
    get_s, curl_s = statistics.median(ours), statistics.median(curls)
    figures = [kv / put_s, kv / get_s, stored / get_s, stored / curl_s, share]
    print(f"{compression:<6}" + "".join(f"{figure:>8.2f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv", type=Path, help="a file of bf16 KV to read, in place of running the model")
    parser.add_argument("--mib", type=int, default=512, help="of the context that is read")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not MINIO:
        raise SystemExit("minio is missing")
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as directory:
        binary, minio = Binary(ROOT / "build/helixkv", Path(directory)), Minio(Path(directory))
        try:
            sample = options.kv.read_bytes() if options.kv else measure_codec(binary, options.model)
            size = (options.mib << 20) // BLOCK_BYTES * BLOCK_BYTES
            data = (sample * (size // len(sample) + 1))[:size]  # rows are compressed apart, so repeats gain nothing
            binary.env = isolated(binary.env) | minio.keys | {"AWS_ENDPOINT_URL": minio.url}
            print("        put KV  get KV  stored    curl   share   (GB/s; curl reads the same objects)")
            for compression in ["none", "zstd"]:
                measure_reads(binary, Prefix(minio, compression), compression, data, options.rounds)
        finally:
            binary.close()
            minio.close()


if __name__ == "__main__":
    main()
