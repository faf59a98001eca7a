"""A tiny random model of each kind that vLLM runs on the CPU, as transformers writes it."""

import json

_SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1024}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 4}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 128, "head_dim": 256}
_LINEAR |= {"linear_value_head_dim": 128, "layer_types": ["linear_attention", "full_attention"] * 2}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 32}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": 32}
_LATENT |= {"first_k_dense_replace": 4, "num_key_value_heads": 4, "head_dim": 64}
_SHARING = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
_CHUNKS = {"attention_chunk_size": 64, "no_rope_layers": [1, 0] * 2, "moe_layers": [], "intermediate_size_mlp": 64}
_CHUNKS |= {"interleave_moe_layer_step": 8, "num_local_experts": 2}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
_ONE_PAGE_A_STEP = {"max_num_batched_tokens": 32}  # vLLM's CPU kernel for Mamba fails on more

# By kind: transformers' name for the family, its settings, and vLLM's.
MODELS = {
    "windows": ("gpt_oss", _WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 1}, {"dtype": "bfloat16"}),
    "shared KV": ("gemma4_text", _WINDOWS | _SHARING | {"global_head_dim": 64}, {}),
    "chunks": ("llama4_text", _CHUNKS, {}),
    "gated delta rule": ("qwen3_5_text", _LINEAR, {"dtype": "bfloat16"}),
    "Mamba": ("nemotron_h", _MAMBA | {"hybrid_override_pattern": "M*M-"}, _ONE_PAGE_A_STEP),
    "convolution": (
        "lfm2",
        {
            "conv_dim": 64,
            "block_dim": 64,
            "head_dim": 32,
            "num_attention_heads": 2,
            "layer_types": ["conv", "full_attention"] * 2,
        },
        {},
    ),
    "MLA": ("deepseek_v3", _LATENT, {"block_size": 16, "max_num_batched_tokens": 512}),
    "EAGLE": ("llama", {}, {}),
    "MTP": ("glm4_moe", _EXPERTS, {"dtype": "bfloat16"}),
}


class Writer:
    def _write(self, directory, family, settings):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **_SIZES | {"initializer_range": 0.15} | settings)
        model = AutoModelForCausalLM.from_config(config)
        model.save_pretrained(directory)
        return model

    def _write_draft(self, directory):
        import torch
        from safetensors.torch import save_file

        model = self._write(directory, "llama", {"num_hidden_layers": 1})
        weights = {name.removeprefix("model."): value for name, value in model.state_dict().items()}
        weights = {name: value for name, value in weights.items() if "layers" in name and "input_layer" not in name}
        save_file(weights | {"fc.weight": torch.randn(64, 128) / 10}, directory / "model.safetensors")
        return {"method": "eagle", "model": str(directory), "num_speculative_tokens": 2}

    def _make_last_layer_mtp(self, directory):
        import torch
        from safetensors.torch import load_file, save_file

        config, weights = (
            json.loads((directory / "config.json").read_text()),
            load_file(directory / "model.safetensors"),
        )
        last = config["num_hidden_layers"] - 1
        (directory / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": last, "num_nextn_predict_layers": 1})
        )
        own = {name: torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= {name: torch.randn(256, 64) / 10 for name in ("embed_tokens", "shared_head.head")}
        own["eh_proj"] = torch.randn(64, 128) / 10
        weights |= {f"model.layers.{last}.{name}.weight": value for name, value in own.items()}
        save_file(weights, directory / "model.safetensors")
        return {"method": "mtp", "num_speculative_tokens": 2}

    def write(self, kind, directory):
        """Gives vLLM's arguments."""
        family, settings, arguments = MODELS[kind]
        self._write(directory / "model", family, settings)
        draft = {"speculative_config": self._write_draft(directory / "draft")} if kind == "EAGLE" else {}
        if kind == "MTP":
            draft = {"speculative_config": self._make_last_layer_mtp(directory / "model")}
        return {"model": directory / "model", **arguments, **draft}
