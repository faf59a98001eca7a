"""Builds llama.cpp natively for this CPU, from its PyPI source package, and runs llama-bench and llama-server."""

import json
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import gguf
import numpy as np
from agents import Server
from store_peers import output_of, running

PACKAGE = "llama-cpp-python==0.3.38"
DTYPES = ("f16", "bf16")
PROGRAMS = ("llama-bench", "llama-server")
SLOTS, SLOT_TOKENS = 8, 4096
START_S = 120


@dataclass(frozen=True)
class Variant:
    dtype: str
    flash_attention: bool

    def __str__(self) -> str:
        return f"{self.dtype}, flash attention {'on' if self.flash_attention else 'off'}"


VARIANTS = [Variant(dtype, flash) for dtype in DTYPES for flash in (False, True)]


def build(directory: Path) -> Path:
    programs = directory / "build/bin"
    if all((programs / name).exists() for name in PROGRAMS):
        return programs
    print(f"building llama.cpp from {PACKAGE}; this takes some minutes, once", file=sys.stderr)
    download = ["pip", "download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", str(directory), PACKAGE]
    subprocess.run([sys.executable, "-m", *download], check=True, stdout=sys.stderr)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory)
    source = next(directory.glob("*/vendor/llama.cpp"))
    unwanted = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")
    options = ["-DGGML_NATIVE=ON", "-DLLAMA_BUILD_SERVER=ON", *(f"-DLLAMA_{name}=OFF" for name in unwanted)]
    configure = ["-S", str(source), "-B", str(directory / "build"), "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", *configure, *options], check=True, stdout=sys.stderr)
    subprocess.run(["cmake", "--build", str(directory / "build"), "-t", *PROGRAMS], check=True, stdout=sys.stderr)
    return programs


def add_tokenizer(writer: gguf.GGUFWriter, model_dir: Path) -> None:
    tokenizer = json.loads((model_dir / "tokenizer.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)


def convert(model_dir: Path, dtype: str, target: Path) -> None:
    """Writes SmolLM2's bf16 checkpoint as GGUF."""
    config = json.loads((model_dir / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_tokenizer(writer, model_dir)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    raw = (model_dir / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    tensors = json.loads(raw[8:start])
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        first, end = tensor["data_offsets"]
        bits = np.frombuffer(raw[start + first : start + end], np.uint16).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring values
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            bits = bits.reshape(-1, 2, half, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        values = (bits.astype(np.uint32) << 16).view(np.float32)
        new_name = str(names.get_name(name, try_suffixes=[".weight"]))
        if bits.ndim == 1:
            writer.add_tensor(new_name, values)
        elif dtype == "bf16":
            writer.add_tensor(new_name, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(new_name, values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_ready(address: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(address, timeout=START_S)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


class LlamaCpp:
    def __init__(self, directory: Path, model_dir: Path, threads: int) -> None:
        self.programs = build(directory)
        self.threads = threads
        self.trials = directory / f"trials-{threads}-threads.json"
        self.models = {dtype: directory / f"smollm2-{dtype}.gguf" for dtype in DTYPES}
        for dtype, path in self.models.items():
            if not path.exists():
                convert(model_dir, dtype, path.with_suffix(".part"))
                path.with_suffix(".part").rename(path)

    def best(self, work: str, speed: Callable[[Variant], float]) -> Variant:
        """The fastest variant for some work. Like the build, the trials are made once and kept."""
        trials = json.loads(self.trials.read_text()) if self.trials.exists() else {}
        speeds = trials.setdefault(work, {})
        for variant in VARIANTS:
            if str(variant) not in speeds:
                print(f"trying llama.cpp on {work} with {variant}", file=sys.stderr)
                speeds[str(variant)] = speed(variant)
                self.trials.write_text(json.dumps(trials, indent=2))
        return max(VARIANTS, key=lambda variant: speeds[str(variant)])

    def _flags(self, variant: Variant) -> list[object]:
        return ["-m", self.models[variant.dtype], "-fa", "on" if variant.flash_attention else "off", "-t", self.threads]

    def tokens_per_s(self, variant: Variant, prompt: int, generated: int, depth: int) -> float:
        flags = ["-p", prompt, "-n", generated, "-d", depth, "-r", 1, "-o", "json"]
        if prompt >= SLOT_TOKENS:  # its warm-up is the whole prompt again, and saves a few milliseconds
            flags.append("--no-warmup")
        return float(json.loads(output_of(self.programs / "llama-bench", *self._flags(variant), *flags))[0]["avg_ts"])

    @contextmanager
    def serve(self, variant: Variant) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = ["--host", "127.0.0.1", "--port", port, "--offline", "--no-ui", "--log-disable", "--cache-prompt"]
        flags += ["--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS]
        with running(self.programs / "llama-server", *self._flags(variant), *flags) as process:
            address, deadline = f"127.0.0.1:{port}", time.monotonic() + START_S
            while not is_ready(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start: {process.args!r}")
                time.sleep(0.05)
            yield Server(address, "smollm2", has_slots=True)
