"""Structured output on emulated GPUs that share the vocabulary."""

from serving.test_structured_output import answer
from support.served import Served, write_random


def test_replies_keep_to_a_schema(helixkv, tiny_models, emulate):
    helixkv.env |= emulate()
    model = write_random(tiny_models["qwen3"], helixkv.directory / "model")
    served = Served(helixkv.serve(f"--model={model}", "--http=127.0.0.1:0", "--device=cuda", "--kvp=2"))
    short = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}, "required": ["a"], "maxProperties": 1}
    answer(served, 1, short)
