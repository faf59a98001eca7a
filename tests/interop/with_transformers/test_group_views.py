"""A layout's views as torch tensors. This is the environment that has torch."""

import helixkv as hx
import torch


def test_views_are_tensors_of_the_true_dtype_in_the_same_memory():
    shape = {"layers": 2, "kv_heads": 1, "head_dim": 4}
    groups = [hx.Group("full", dtype="fp8", **shape), hx.Group("state", dtype="bf16", **shape)]
    layout = hx.Layout(hx.Spec(groups=groups, block_tokens=2), 2)
    memory = torch.zeros(layout.size_bytes, dtype=torch.uint8)
    full, state = (view.torch() for view in layout.views(memory).values())
    assert (full.keys.dtype, full.keys.shape, state.keys) == (torch.float8_e4m3fn, (1, 2, 1, 2, 4), None)
    full.values.copy_(torch.ones(full.values.shape))
    full.value_scales[:] = 2
    state.states[:] = -2
    head = bytes(8) + b"\x38" * 8 + bytes(8) + b"\0\0\0\x40" * 2
    assert bytes(memory.tolist()) == head * 2 + b"\0\xc0" * 8
