"""`--kv-dtype fp8` against a quantisation in NumPy, and the promises that it must keep like any other dtype."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
from reference import KV_MODEL, first_kv
from support.binary import Binary
from test_generate import DISK, generate

FP8 = "--kv-dtype=fp8"
CODES = np.arange(127)
MAGNITUDES = np.where(CODES < 8, CODES * 2.0**-9, (8 + CODES % 8) * 2.0 ** (CODES // 8 - 10))


def test_stored_bytes_are_transformers_kv_quantised(helixkv: Binary, tiny_models: dict[str, Path]) -> None:
    prompt_ids, expected = first_kv()
    generate(helixkv, tiny_models[KV_MODEL], prompt_ids, FP8, "--kvp=2", "--tpa=2", *DISK)
    helixkv.env["HELIXKV_SERVER"] = helixkv.serve(disk="16MiB").address
    helixkv.run("namespace", "create", "mine", f"--model={tiny_models[KV_MODEL]}", FP8)
    assert helixkv.json("get", "--namespace=mine", "--tokens=prompt.json", "--out=kv.bin")["matched_tokens"] == 32
    layers, heads, planes, _, dim = expected.shape
    head = np.dtype([("codes", "u1", (planes, 16, dim)), ("scales", "<f4", (planes, 16, 1))])
    blocks = np.fromfile(helixkv.directory / "kv.bin", head).reshape(2, layers, heads)
    # Only the first layer's K and V do not depend on how KV is kept.
    codes, scales = (np.concatenate(list(blocks[name][:, 0]), axis=2) for name in ("codes", "scales"))
    exact = expected[0].astype(np.float64)
    assert np.allclose(scales, np.abs(exact).max(axis=-1, keepdims=True) / 448, rtol=1e-3)
    nearest = np.abs(np.abs(exact / scales)[..., None] - MAGNITUDES).argmin(axis=-1) + 128 * (exact < 0)
    assert np.abs(codes - nearest).max() <= 1 and (codes == nearest).mean() > 0.99  # a near tie may go either way


@pytest.mark.parametrize(("name", "layout"), [("llama3", ["--kvp=3", "--tpa=2"]), ("deepseek", ["--kvp=2"])])
def test_no_tier_chunking_or_streaming_changes_a_logit(
    helixkv: Binary, tiny_models: dict[str, Path], name: str, layout: list[str]
) -> None:
    def run(*flags: str) -> Any:
        return generate(helixkv, tiny_models[name], [i * i % 199 for i in range(600)], FP8, *flags, tokens=3)

    cold, warm = run(*DISK), run(*DISK)
    assert (cold["cached_tokens"], warm["cached_by_tier"]["disk"]) == (0, 592)
    streamed = run(*DISK, "--device-mem=32KiB", "--prefill-chunk=16")
    for other in [warm, streamed, run("--prefill-chunk=7", "--threads=3"), run("--prefill-chunk=1", "--threads=1")]:
        assert other["logits"].tobytes() == cold["logits"].tobytes()
    resharded = run(*DISK, *layout)
    assert resharded["cached_tokens"] == 592
    assert np.abs(resharded["logits"][0] - cold["logits"][0]).max() <= 0.25  # one key may round the other way
