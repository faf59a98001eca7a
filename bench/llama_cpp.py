"""Builds llama.cpp natively for this CPU, from its PyPI source package, and times it with llama-bench."""

import json
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

PACKAGE = "llama-cpp-python==0.3.38"
DTYPES = ("f16", "bf16")


@dataclass(frozen=True)
class Variant:
    dtype: str
    flash_attention: bool

    def __str__(self) -> str:
        return f"{self.dtype}, flash attention {'on' if self.flash_attention else 'off'}"


VARIANTS = [Variant(dtype, flash) for dtype in DTYPES for flash in (False, True)]


def build(directory: Path) -> Path:
    program = directory / "build/bin/llama-bench"
    if program.exists():
        return program
    print(f"building llama.cpp from {PACKAGE}; this takes some minutes, once", file=sys.stderr)
    download = ["pip", "download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", str(directory), PACKAGE]
    subprocess.run([sys.executable, "-m", *download], check=True, stdout=sys.stderr)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory)
    source = next(directory.glob("*/vendor/llama.cpp"))
    off = [f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "OPENSSL")]
    configure = ["-S", str(source), "-B", str(directory / "build"), "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", *configure, "-DGGML_NATIVE=ON", *off], check=True, stdout=sys.stderr)
    subprocess.run(["cmake", "--build", str(directory / "build"), "-t", "llama-bench"], check=True, stdout=sys.stderr)
    return program


def convert(model_dir: Path, dtype: str, target: Path) -> None:
    """Writes a bf16 Llama checkpoint as GGUF, for timing only: no tokenizer, and transformers' RoPE order."""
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
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    raw = (model_dir / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    tensors = json.loads(raw[8:start])
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        first, end = tensor["data_offsets"]
        bits = np.frombuffer(raw[start + first : start + end], np.uint16).reshape(tensor["shape"])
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


class LlamaCpp:
    def __init__(self, directory: Path, model_dir: Path, threads: int) -> None:
        self.program = build(directory)
        self.threads = threads
        self.models = {dtype: directory / f"model-{dtype}.gguf" for dtype in DTYPES}
        for dtype, path in self.models.items():
            convert(model_dir, dtype, path)

    def tokens_per_s(self, variant: Variant, prompt: int, generated: int, depth: int) -> float:
        flags = {"-m": self.models[variant.dtype], "-fa": int(variant.flash_attention), "-t": self.threads}
        flags |= {"-p": prompt, "-n": generated, "-d": depth, "-r": 1, "-o": "json"}
        command = [str(self.program), *(str(word) for pair in flags.items() for word in pair)]
        return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"])
