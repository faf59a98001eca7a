"""What transformers computes from a checkpoint, and how fast."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .ceilings import device_of, release_memory, seconds_of
from .models import FP8_BLOCK, Model
from .worker import Session

_FP8_MAX = 448


class _Fp8Inputs(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds the inputs of the projections to FP8, with a scale for each block, as FP8 checkpoints are meant to run."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._unrounded = (model.config["vocab_size"], model.experts)  # the outputs of the head and of a router

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.nn.functional.linear and len(arguments[1]) not in self._unrounded:
            rows = arguments[0]
            blocks = rows.float().unflatten(-1, (-1, min(FP8_BLOCK, rows.shape[-1])))
            scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / _FP8_MAX
            rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
            arguments = (rounded.flatten(-2).to(rows.dtype), *arguments[1:])
        return function(*arguments, **(options or {}))


@contextlib.contextmanager
def _loaded(session: Session, model: Model, **options: str) -> Iterator[Any]:
    transformers.logging.disable_progress_bar()
    network, found = transformers.AutoModelForCausalLM.from_pretrained(
        model.for_transformers, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    if found["missing_keys"] or found["unexpected_keys"]:
        raise ValueError(f"transformers does not read the checkpoint as it was meant: {found}")
    with torch.no_grad():
        yield network.to(device_of(session))
    network.to("meta")
    gc.collect()
    release_memory()


def logits_of(session: Session, model: Model, replies: list[tuple[list[int], list[int]]]) -> list[list[Any]]:
    """For each prompt and reply, the logits before each of the reply's tokens.

    The first list is in float32. The second is in bf16, as the model would be served, and with FP8 inputs for FP8
    weights; its distance from the first is what rounding alone does to this model.
    """

    def run(network: Any, dtype: Any) -> list[Any]:
        for parameter in network.parameters():  # and not the buffers, where RoPE's frequencies are
            parameter.data = parameter.data.to(dtype)
        ids = (torch.tensor([prompt + reply[:-1]], device=network.device) for prompt, reply in replies)
        outputs = (
            network(each, use_cache=False, logits_to_keep=len(reply))
            for each, (_, reply) in zip(ids, replies, strict=True)
        )
        return [output.logits[0].float() for output in outputs]

    with _loaded(session, model, attn_implementation="eager", experts_implementation="eager") as network:
        exact = run(network, torch.float32)
        with _Fp8Inputs(model) if model.is_fp8 else contextlib.nullcontext():
            return [exact, run(network, torch.bfloat16)]


def rates_of(session: Session, model: Model, prompt: list[int], short_prompt: list[int]) -> tuple[float, float]:
    """Tokens a second in bf16: of prefill, and of decode for one sequence."""
    steps = session.size(8, 1)
    with _loaded(session, model) as network:
        long, short = (torch.tensor([ids], device=network.device) for ids in (prompt, short_prompt))
        cache = network(short, use_cache=True).past_key_values

        def decode() -> None:
            token = short[:, -1:]
            for _ in range(steps):
                token = network(token, past_key_values=cache, use_cache=True).logits.argmax(-1)
            cache.crop(-steps)  # cuDNN would make a plan for each new length

        prefill_s = seconds_of(network.device, functools.partial(network, long, logits_to_keep=1))
        return len(prompt) / prefill_s, steps / seconds_of(network.device, decode)
