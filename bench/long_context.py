"""Decodes over a context that is far larger than device memory and DRAM: `./run bench --long-context`.

The model is small and random, and its KV is synthetic and stored by `helixkv put`. Each length is decoded in a new
process, streaming from disk, and the longest again with all of it in device memory, which must give the same logits.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

BUILD = Path(__file__).resolve().parent.parent / "build"
MIB = 1 << 20
LAYERS, HEADS, KV_HEADS, HEAD_DIM, FFN, VOCAB = 4, 4, 2, 64, 512, 1024
HIDDEN = HEADS * HEAD_DIM
TOKEN_BYTES = LAYERS * KV_HEADS * 2 * HEAD_DIM * 2
DECODED = 4


def write_model(directory: Path, positions: int, rng: np.random.Generator) -> None:
    matrices = {"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    matrices |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD_DIM, HIDDEN) for name in "kv"}
    matrices |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in matrices.items()}
    shapes |= {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN)}
    # Large enough that a few of a million tokens take most of the attention.
    tensors = {name: rng.normal(0, 4 / shape[1] ** 0.5, shape) for name, shape in shapes.items()}
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(LAYERS) for name in ("input", "post_attention")]
    tensors |= {name: np.ones(HIDDEN) for name in [*norms, "model.norm"]}
    directory.mkdir()
    save_file({f"{name}.weight": t.astype(np.float16) for name, t in tensors.items()}, directory / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": LAYERS}
    config |= {"hidden_size": HIDDEN, "intermediate_size": FFN, "vocab_size": VOCAB}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": positions}
    (directory / "config.json").write_text(json.dumps(config))


def write_kv(path: Path, tokens: int, rng: np.random.Generator) -> None:
    pool = rng.standard_normal(8 * MIB, np.float32).astype(np.float16)
    with path.open("wb") as file:
        for done in range(0, tokens * TOKEN_BYTES, MIB):
            first = int(rng.integers(len(pool) - MIB // 2))
            file.write(pool[first : first + min(MIB, tokens * TOKEN_BYTES - done) // 2].tobytes())
        os.fsync(file.fileno())


class Bench:
    def __init__(self, scratch: Path, ids: list[int], flags: list[str]) -> None:
        self.scratch = scratch
        self.ids = ids
        self.store = [f"--data-dir={scratch / 'data'}", f"--disk={len(ids) * TOKEN_BYTES * 5 // 4 // MIB + 64}MiB"]
        self.flags = flags

    def run(self, *arguments: str) -> tuple[dict[str, Any], float]:
        """A command's report, and the peak of its resident memory in MiB."""
        command = ["time", "-f%M", str(BUILD / "helixkv"), *arguments, "--json", "--log-level=warning"]
        result = subprocess.run(command, cwd=self.scratch, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        return json.loads(result.stdout), int(result.stderr.split()[-1]) / 1024

    def put(self) -> None:
        (self.scratch / "ids.json").write_text(json.dumps(self.ids[:-1]))
        command = [str(BUILD / "helixkv"), "serve", "--json", "--log-level=warning", "--listen=127.0.0.1:0"]
        with subprocess.Popen([*command, "--dram=256MiB", *self.store], stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                address = f"--server={json.loads(server.stdout.readline())['listen']}"
                self.run("namespace", "create", "model", "--model=./model", address)
                self.run("put", "--namespace=model", "--tokens=ids.json", "--data=kv.bin", "--durable", address)
            finally:
                server.terminate()

    def decode(self, tokens: int, device_mib: int, dram_mib: int) -> tuple[dict[str, Any], bytes]:
        (self.scratch / "ids.json").write_text(json.dumps(self.ids[: tokens + 1]))
        request = ["--prompt-ids=ids.json", f"--max-tokens={DECODED + 1}", "--ignore-eos", "--logits=logits.bin"]
        budgets = [f"--device-mem={device_mib}MiB", f"--dram={dram_mib}MiB", *self.store]
        report, peak_mib = self.run("generate", "--model=./model", *request, *budgets, *self.flags)
        if report["cached_tokens"] != tokens:
            sys.exit(f"only {report['cached_tokens']} of {tokens} tokens came from the cache")
        step_ms = 1000 / report["decode_tokens_per_s"]
        row: dict[str, float] = {"tokens": tokens, "kv_mib": tokens * TOKEN_BYTES // MIB}
        row |= {"device_mib": device_mib, "dram_mib": dram_mib}
        row |= {"step_ms": step_ms, "gb_per_s": tokens * TOKEN_BYTES / step_ms / 1e6, "peak_mib": peak_mib}
        return row, (self.scratch / "logits.bin").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to helixkv generate.")
    parser.add_argument("--tokens", type=int, default=1 << 20, help="the longest context, a multiple of 128")
    parser.add_argument("--device-mib", type=int, default=64)
    parser.add_argument("--dram-mib", type=int, default=64)
    parser.add_argument("--dir", type=Path, default=BUILD, help="on the drive to use")
    parser.add_argument("--json", action="store_true")
    options, flags = parser.parse_known_args()
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory(dir=options.dir) as name:
        scratch = Path(name).resolve()
        bench = Bench(scratch, rng.integers(VOCAB, size=options.tokens + 1).tolist(), flags)
        write_model(scratch / "model", options.tokens + 2 * DECODED, rng)
        write_kv(scratch / "kv.bin", options.tokens, rng)
        bench.put()
        runs = [bench.decode(options.tokens // 8 * n, options.device_mib, options.dram_mib) for n in (1, 2, 4, 6, 8)]
        runs.append(bench.decode(options.tokens, options.tokens * TOKEN_BYTES // MIB + 1, 0))
    rows, same = [row for row, _ in runs], runs[-1][1] == runs[-2][1]
    fit = np.corrcoef([row["tokens"] for row in rows[:-1]], [row["step_ms"] for row in rows[:-1]])[0, 1] ** 2
    if options.json:
        print(json.dumps({"runs": rows, "linear_r2": fit, "same_logits": same}))
    else:
        print("".join(f"{column:>12}" for column in rows[0]))
        for row in rows:
            print("".join(f"{value:12,.{2 if column == 'gb_per_s' else 0}f}" for column, value in row.items()))
        print(f"A line fits the streamed steps with R^2 = {fit:.3f}.")
        print(f"Streamed and resident logits are {'bit-identical' if same else 'DIFFERENT'}.")
    sys.exit(not same and "--device=cuda" not in flags)


if __name__ == "__main__":
    main()
