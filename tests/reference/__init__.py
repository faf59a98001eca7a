"""Test models, and what transformers computes from them. docs/reference/models.md says how to regenerate the data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_MODEL = "llama3"
LATENT_MODEL = "deepseek"


@dataclass(frozen=True)
class Continuation:
    """A greedy run in float32, with end-of-sequence tokens ignored."""

    prompt_ids: list[int]
    token_ids: list[int]
    columns: NDArray[np.int32]  # the vocabulary columns that were kept; all of them for a tiny model
    logits: NDArray[np.float32]  # [generated token][kept column]


def continuation(model: str, prompt: int | str) -> Continuation:
    """`model` is a tiny model's name, with a prompt length, or "smollm2", with "short" or "long"."""
    with np.load(DATA / f"{model}.npz") as arrays:
        return Continuation(
            prompt_ids=arrays[f"{prompt}.prompt_ids"].tolist(),
            token_ids=arrays[f"{prompt}.token_ids"].tolist(),
            columns=arrays[f"{prompt}.columns"],
            logits=arrays[f"{prompt}.logits"],
        )


def first_kv(model: str = KV_MODEL) -> tuple[list[int], NDArray[np.float32]]:
    """32 token ids, and KV_MODEL's or LATENT_MODEL's cache for them as [layer][kv head][plane][token][dim]."""
    with np.load(DATA / {KV_MODEL: "kv.npz", LATENT_MODEL: "latents.npz"}[model]) as arrays:
        return arrays["prompt_ids"].tolist(), arrays["kv"]


def rope_frequencies(name: str) -> NDArray[np.float32]:
    """For one of tiny_models.ROPE_CONFIGS."""
    with np.load(DATA / "rope.npz") as arrays:
        return np.asarray(arrays[name], np.float32)


def yarn(name: str) -> tuple[NDArray[np.float32], list[float]]:
    """For one of tiny_models.YARN_CONFIGS: the frequencies, and the scales of the rotation and of the scores."""
    with np.load(DATA / "yarn.npz") as arrays:
        return np.asarray(arrays[name], np.float32), arrays[f"{name}.scales"].tolist()
