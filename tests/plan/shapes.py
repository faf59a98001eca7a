"""The shapes of some well-known models, as configs with only what the planner reads."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]
ARCHITECTURES = {"llama": "Llama", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "deepseek_v3": "DeepseekV3"}


def shape(kind: str, layers: int, hidden: int, ffn: int, heads: tuple[int, int], vocab: int, **more: Any) -> Config:
    return {
        "model_type": kind,
        "architectures": [f"{ARCHITECTURES[kind]}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocab,
        **more,
    }


LLAMA: Config = {"vocab": 128256, "max_position_embeddings": 131072}
QWEN: Config = {"vocab": 151936, "max_position_embeddings": 40960, "head_dim": 128}
QWEN_EXPERTS: Config = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
DEEPSEEK: Config = {"vocab": 129280, "max_position_embeddings": 163840, "quantization_config": {"quant_method": "fp8"}}
DEEPSEEK |= {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEEPSEEK |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
DEEPSEEK |= {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}

CONFIGS = {
    "DeepSeek-R1": shape("deepseek_v3", 61, 7168, 18432, (128, 128), **DEEPSEEK),
    "Meta-Llama-3.1-405B": shape("llama", 126, 16384, 53248, (128, 8), **LLAMA),
    "Meta-Llama-3.1-70B": shape("llama", 80, 8192, 28672, (64, 8), **LLAMA),
    "Meta-Llama-3.1-8B": shape("llama", 32, 4096, 14336, (32, 8), **LLAMA),
    "Qwen3-0.6B": shape("qwen3", 28, 1024, 3072, (16, 8), tie_word_embeddings=True, **QWEN),
    "Qwen3-235B-A22B": shape("qwen3_moe", 94, 4096, 12288, (64, 4), **QWEN, **QWEN_EXPERTS),
    "Qwen3-32B": shape("qwen3", 64, 5120, 25600, (64, 8), **QWEN),
}


def write(name: str, folder: Path) -> Path:
    path = folder / f"{name}.json"
    path.write_text(json.dumps(CONFIGS[name]))
    return path
