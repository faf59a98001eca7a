"""Writes data/ with torch and transformers, in float32: `cd tests && python -m reference.make_references`."""

import copy
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from reference import DATA, KV_MODEL, LATENT_MODEL, SMOLLM2, tiny_models
from reference.prompts import SMOLLM2_PROMPTS

GENERATED_TOKENS = 8
KV_TOKENS = 32
# The least gap between the two best logits. Rounding KV to 16 bits must not change which token is greedy.
MARGIN = 0.1
# Nor which experts are chosen: they must stay the same with this much noise, each time, on what the router reads.
ROUTER_NOISE, ROUTER_TRIALS = 0.002, 8
MAX_ATTEMPTS = 2000
COLUMN_STRIDE = 47
TOP_COLUMNS = 32

Arrays = dict[str, Any]


def load(model: Path | str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def dequantized(directory: Path) -> Path:
    """transformers cannot widen fused experts or short last blocks, so this does, as DeepSeek's own code does."""
    config = json.loads((directory / "config.json").read_text())
    rows, columns = config.pop("quantization_config")["weight_block_size"]
    tensors = {name: value for file in directory.glob("*.safetensors") for name, value in load_file(file).items()}
    for name in [name for name, value in tensors.items() if value.dtype == torch.float8_e4m3fn]:
        scales = tensors.pop(f"{name}_scale_inv").repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        tensors[name] = tensors[name].float() * scales[..., : tensors[name].shape[-2], : tensors[name].shape[-1]]
    wide = directory.with_name(f"{directory.name}-wide")
    wide.mkdir()
    (wide / "config.json").write_text(json.dumps(config))
    save_file(tensors, wide / "model.safetensors")
    return wide


def routes_firmly(model: Any, token_ids: list[int]) -> bool:
    firm = []

    def shake(router: Any, inputs: tuple[Any], outputs: tuple[Any, Any, Any]) -> None:
        for _ in range(ROUTER_TRIALS):
            shaken = router.forward(inputs[0] + ROUTER_NOISE * torch.randn_like(inputs[0]))
            firm.append(torch.equal(shaken[2].sort().values, outputs[2].sort().values))

    torch.manual_seed(0)
    hooks = [module.register_forward_hook(shake) for name, module in model.named_modules() if name.endswith(".gate")]
    model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return all(firm)


def margin(rows: NDArray[np.float32]) -> float:
    ordered = np.sort(rows, axis=-1)
    return float((ordered[..., -1] - ordered[..., -2]).min())


def greedy_logits(model: Any, prompt_ids: list[int]) -> NDArray[np.float32]:
    rows, cache, step_ids = [], None, prompt_ids
    for _ in range(GENERATED_TOKENS):
        output = model(torch.tensor([step_ids]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        rows.append(output.logits[0, -1].numpy())
        cache, step_ids = output.past_key_values, [int(rows[-1].argmax())]
    return np.stack(rows)


def record(label: int | str, prompt_ids: list[int], logits: NDArray[np.float32], columns: NDArray[Any]) -> Arrays:
    token_ids = logits.argmax(axis=1)
    print(f"  {label}: {len(prompt_ids)} tokens, then {token_ids.tolist()}, margin {margin(logits):.3f}")
    return {
        f"{label}.prompt_ids": np.array(prompt_ids, np.int32),
        f"{label}.token_ids": token_ids.astype(np.int32),
        f"{label}.columns": columns.astype(np.int32),
        f"{label}.logits": logits[:, columns],
    }


def random_prompt(seed: str, length: int) -> list[int]:
    return [int(word) % tiny_models.VOCAB for word in tiny_models.random_words(seed, length)]


def tiny_continuation(model: Any, length: int) -> Arrays:
    for attempt in range(MAX_ATTEMPTS):
        prompt_ids = random_prompt(f"prompt {length} {attempt}", length)
        logits = greedy_logits(model, prompt_ids)
        if margin(logits) >= MARGIN and routes_firmly(model, prompt_ids + logits.argmax(axis=1).tolist()):
            return record(length, prompt_ids, logits, np.arange(tiny_models.VOCAB))
    raise RuntimeError(f"no prompt of {length} tokens has a margin of {MARGIN}")


def write_kv(model: Any) -> None:
    prompt_ids = random_prompt("kv", KV_TOKENS)
    cache = model(torch.tensor([prompt_ids]), use_cache=True).past_key_values
    kv = np.stack([np.stack([layer.keys[0], layer.values[0]], axis=1) for layer in cache.layers])
    np.savez_compressed(DATA / "kv.npz", prompt_ids=np.array(prompt_ids, np.int32), kv=kv)


def write_latents(model: Any) -> None:
    prompt_ids = next(
        ids for n in range(MAX_ATTEMPTS) if routes_firmly(model, ids := random_prompt(f"kv {n}", KV_TOKENS))
    )
    cache = model(torch.tensor([prompt_ids]), use_cache=True).past_key_values
    latents = np.stack([np.concatenate([layer.keys[0], layer.values[0]], axis=-1) for layer in cache.layers])
    np.savez_compressed(DATA / "latents.npz", prompt_ids=np.array(prompt_ids, np.int32), kv=latents[:, :, None])


def write_tiny(name: str, directory: Path) -> None:
    print(name)
    model = load(dequantized(directory) if name == "deepseek-fp8" else directory)
    arrays: Arrays = {}
    for length in tiny_models.PROMPT_LENGTHS if name in tiny_models.MODELS else tiny_models.MIXTURE_PROMPT_LENGTHS:
        arrays |= tiny_continuation(model, length)
    np.savez_compressed(DATA / f"{name}.npz", **arrays)
    if name == KV_MODEL:
        write_kv(model)
    if name == LATENT_MODEL:
        write_latents(model)


def write_rope() -> None:
    arrays: Arrays = {}
    for name, config in copy.deepcopy(tiny_models.ROPE_CONFIGS).items():  # transformers edits what it is given
        rotation: Any = LlamaRotaryEmbedding(transformers.LlamaConfig(**config))
        arrays[name] = rotation.inv_freq.numpy()
    np.savez_compressed(DATA / "rope.npz", **arrays)


def write_yarn() -> None:
    arrays: Arrays = {}
    for name, config in tiny_models.YARN_CONFIGS.items():
        settings = transformers.AutoConfig.for_model(**copy.deepcopy(config), num_hidden_layers=1)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(settings)
        rotation = type(model.rotary_emb)(settings)
        arrays[name] = rotation.inv_freq.numpy()
        arrays[f"{name}.scales"] = np.array([rotation.attention_scaling, model.layers[0].self_attn.scaling], np.float32)
    np.savez_compressed(DATA / "yarn.npz", **arrays)


def write_smollm2() -> str:
    """Returns the revision that was used."""
    print(SMOLLM2)
    model = load(SMOLLM2)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    arrays: Arrays = {}
    for label, text in SMOLLM2_PROMPTS.items():
        prompt_ids = tokenizer.encode(text)
        logits = greedy_logits(model, prompt_ids)
        columns = np.union1d(np.arange(0, logits.shape[1], COLUMN_STRIDE), np.argsort(logits)[:, -TOP_COLUMNS:])
        arrays |= record(label, prompt_ids, logits, columns)
    np.savez_compressed(DATA / "smollm2.npz", **arrays)
    return Path(hf_hub_download(SMOLLM2, "config.json")).parent.name


def main() -> None:
    write_rope()
    write_yarn()
    with torch.no_grad(), tempfile.TemporaryDirectory() as root:
        directories = tiny_models.write_all(Path(root))
        for name, directory in directories.items():
            write_tiny(name, directory)
        sources = {
            "versions": {name: version(name) for name in ("numpy", "tokenizers", "torch", "transformers")},
            "fingerprints": {name: tiny_models.fingerprint(directory) for name, directory in directories.items()},
            "smollm2_revision": write_smollm2(),
        }
    (DATA / "sources.json").write_text(json.dumps(sources, indent=2) + "\n")


if __name__ == "__main__":
    main()
