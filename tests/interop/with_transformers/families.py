"""Tiny random models, of the families whose caches are not full attention alone."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 200
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
COMMON |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
GQA = HEADS | {"head_dim": 8}
SLIDING = ["sliding_attention", "full_attention"]
LINEAR = ["linear_attention", "full_attention"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
MLA = HEADS | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}
MLA |= {"qk_nope_head_dim": 8, "v_head_dim": 8}
# With few heads, many of an indexer's scores are exactly 0, and which of those it picks depends on the pass's length.
INDEXER = {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 32}
SHARED = GQA | {"num_hidden_layers": 4, "layer_types": SLIDING * 2, "num_kv_shared_layers": 2, "sliding_window": 24}
SHARED |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}

FAMILIES = {
    "mistral": GQA | {"sliding_window": 8},
    "gemma3_text": GQA | {"layer_types": SLIDING, "sliding_window": 20},
    "gemma3n_text": SHARED | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED | {"global_head_dim": 16},
    "gpt_oss": GQA | {"layer_types": SLIDING, "sliding_window": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mimo_v2_flash": GQA | ROUTED | {"layer_types": SLIDING, "sliding_window": 17, "head_dim": 24, "v_head_dim": 8},
    "llama4_text": GQA
    | {"no_rope_layers": [1, 0], "attention_chunk_size": 24, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "qwen3_next": GQA | DELTA | EXPERTS | {"layer_types": LINEAR, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": GQA | DELTA | {"layer_types": LINEAR},
    "olmo_hybrid": HEADS | DELTA | {"layer_types": LINEAR},
    "kimi_linear": MLA
    | {"layer_types": LINEAR, "mlp_layer_types": ["dense"] * 2, "linear_head_dim": 8, "linear_num_heads": 2},
    "nemotron_h": GQA
    | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "mlp", "full_attention"], "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2},
    "mamba": {"state_size": 8},
    "falcon_mamba": {"state_size": 8},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "jamba": HEADS | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_dt_rank": 4},
    "bamba": HEADS | MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": GQA | MAMBA2 | {"mamba_d_ssm": 64},
    "granitemoehybrid": HEADS | MAMBA2 | {"layer_types": LINEAR, "shared_intermediate_size": 16},
    "zamba2": HEADS
    | {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 8, "chunk_size": 16, "adapter_rank": 4},
    "lfm2": HEADS | {"layer_types": ["conv", "full_attention"]},
    "zaya": GQA | EXPERTS | {"num_experts_per_tok": 1, "router_hidden_size": 8},
    "inkling_text": GQA
    | {"layer_types": ["hybrid_sliding", "hybrid"], "mlp_layer_types": ["dense"] * 2, "sliding_window_size": 20}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8},
    "deepseek_v32": MLA | ROUTED | INDEXER,
    "glm_moe_dsa": MLA | ROUTED | INDEXER,
    "minimax_m3_vl_text": GQA
    | {"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense"] * 2, "rotary_dim": 4}
    | {
        "dense_intermediate_size": 32,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_block_size": 8,
        "index_topk_blocks": 3,
    },
    "qwen4_text": GQA
    | DELTA
    | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
    | {"indexer_n_heads": 32, "indexer_head_dim": 8, "indexer_budget": 16},
    "deepseek_v4": INDEXER
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "sliding_window": 20}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}, "index_topk": 6}
    | {"num_attention_heads": 4, "head_dim": 16, "qk_rope_head_dim": 8, "q_lora_rank": 16, "o_groups": 2}
    | {"o_lora_rank": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"mlp_layer_types": ["moe"] * 2, "hc_sinkhorn_iters": 2},
}


def tiny(family, dtype="float32", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager").eval()


def with_vision(family):
    """The whole model that the hub has, with the family as its text part."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    text = COMMON | FAMILIES[f"{family}_text"]
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()
