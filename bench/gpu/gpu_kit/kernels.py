"""Attention and products at the sizes of real models: timed by `gpu_probe`, and checked against torch in float32."""

import functools
import itertools
import math
import warnings
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .ceilings import cublas_peak, device_of, hbm_copy, release_memory, seconds_of
from .report import Ceiling, Figure
from .worker import Session

DECODE_TARGET, PREFILL_TARGET = 0.9, 0.8
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BLOCK_TOKENS, _PARTIAL_EXTRA = 16, 2
_BOUND = 0.01  # of any row's relative error; rounding to bf16 gives a fifth of that
_FEW_ROWS = 32
_BEYOND_L2_BYTES, _MOST_COPIES = 1 << 30, 64


@dataclass(frozen=True)
class Attention:
    """The sizes are in the order of `gpu_probe`'s arguments."""

    dtype: str
    sequences: int
    rows: int
    tokens: int
    kv_heads: int = 8
    group: int = 4
    head_dim: int = 128

    def __str__(self) -> str:
        rows = f"{self.rows} rows of " if self.rows > 1 else ""
        heads = f"{self.kv_heads * self.group}/{self.kv_heads} heads of {self.head_dim}"
        return f"{rows}{self.sequences} x {self.tokens} tokens, {heads}, {self.dtype}"

    def draw(self, device: Any) -> tuple[Any, Any]:
        """Queries as [sequence][KV head][group][row][dim], and KV as [sequence][KV head][K, V][token][dim]."""
        like = {"device": device, "dtype": _DTYPES[self.dtype]}
        queries = 2 * torch.randn(self.sequences, self.kv_heads, self.group, self.rows, self.head_dim, **like)
        return queries, torch.randn(self.sequences, self.kv_heads, 2, self.tokens, self.head_dim, **like)

    def flops(self, causal: bool) -> float:
        seen = self.tokens - (self.rows - 1) / 2 if causal else self.tokens
        return 4 * self.sequences * self.kv_heads * self.group * self.rows * seen * self.head_dim


def _probe(
    session: Session, kernel: str, dtype: str, sizes: Any, stored: Any, rows: Any, **settings: str
) -> tuple[float, Any]:
    """The seconds of a launch, and its results."""
    for name, tensor in {"stored": stored, "rows": rows.float()}.items():
        tensor.contiguous().view(torch.uint8).cpu().numpy().tofile(session.host.in_memory / f"{name}.bin")
    release_memory()
    is_read_bound = len(rows) <= _FEW_ROWS and not session.host.emulated
    copies = min(math.ceil(_BEYOND_L2_BYTES / stored.nbytes), _MOST_COPIES) if is_read_bound else 1
    seconds = session.json("gpu_probe", kernel, dtype, copies, *sizes, **settings)["seconds"]
    results = bytearray((session.host.in_memory / "out.bin").read_bytes())
    return seconds, torch.frombuffer(results, dtype=torch.float32).to(rows.device)


def _check(session: Session, name: str, results: Any, wanted: Any) -> None:
    session.within(name, float(((results - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()), _BOUND)


def _reference(case: Attention, queries: Any, kv: Any) -> Any:
    hidden = torch.ones(case.rows, case.tokens, dtype=torch.bool, device=kv.device).triu(case.tokens - case.rows + 1)
    wanted = torch.empty(queries.shape, device=kv.device)
    for at in itertools.product(range(case.sequences), range(case.kv_heads)):
        keys, values = kv[at].float()
        scores = queries[at].float() @ keys.T / math.sqrt(case.head_dim)
        wanted[at] = scores.masked_fill_(hidden, -math.inf).softmax(-1) @ values
    return wanted


def _attend(session: Session, case: Attention, queries: Any, kv: Any, **settings: str) -> float:
    """Checks the results, and gives the seconds."""
    blocks = kv.unflatten(3, (-1, _BLOCK_TOKENS)).permute(0, 3, 1, 2, 4, 5)
    rows = queries.permute(0, 3, 1, 2, 4).reshape(case.sequences * case.rows, -1)
    rows = torch.nn.functional.pad(rows, (0, 2 * case.kv_heads * case.head_dim))  # where the new K and V would be
    seconds, results = _probe(session, "attention", case.dtype, astuple(case)[1:], blocks, rows, **settings)
    results = results.view(case.kv_heads, case.group, case.sequences, case.rows, -1)[..., :-_PARTIAL_EXTRA]
    _check(session, f"attention for {case}", results.permute(2, 0, 1, 3, 4), _reference(case, queries, kv))
    return seconds


def decode_attention(session: Session) -> None:
    """The last two are one rank's share under TPA, and a small model's heads."""
    on_card = [
        Attention("fp16", 1, 1, 131072),
        Attention("bf16", 1, 1, 131072, group=8),
        Attention("fp16", 32, 1, 4096),
        Attention("fp16", 8, 1, 131072, kv_heads=1, group=8),
        Attention("fp16", 2, 1, 131072, head_dim=64),
    ]
    for case in session.size(on_card, [Attention("fp16", 3, 1, 80, 2), Attention("bf16", 1, 1, 272, 1, 8, 64)]):
        queries, kv = case.draw(device_of(session))
        rate = kv.nbytes / _attend(session, case, queries, kv) / 1e9
        session.add(Figure(f"decode attention, {case}", rate, "GB/s", hbm_copy(session), DECODE_TARGET))


def _torchs_best(case: Attention, queries: Any, kv: Any) -> Ceiling:
    """Not every back end can mask the end of a longer context, so that is timed, and counted, with no mask."""
    causal, queries, rates = case.rows == case.tokens, queries.flatten(1, 2), {}
    backends = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
    for backend, repeats in itertools.product(backends, (1, case.group)):
        keys, values = (plane.repeat_interleave(repeats, 1) for plane in kv.unbind(2))
        attend = functools.partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=repeats < case.group)
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                seconds = seconds_of(kv.device, functools.partial(attend, queries, keys, values))
        except RuntimeError as error:
            print(f"torch's {backend.name} does not run: {error}")
            continue
        rates[case.flops(causal) / seconds / 1e12] = backend.name.split("_")[0].lower()
    return Ceiling(f"torch's best, {rates[max(rates)]}", max(rates))


def _prefill(session: Session, name: str, case: Attention, target: float | None, **settings: str) -> None:
    queries, kv = case.draw(device_of(session))
    rate = case.flops(causal=True) / _attend(session, case, queries, kv, **settings) / 1e12
    session.add(Figure(f"{name}, {case}", rate, "TFLOP/s", _torchs_best(case, queries, kv), target))


def prefill_attention(session: Session) -> None:
    """Whole prompts, and the engine's chunks of a longer one."""
    on_card = [
        Attention("fp16", 1, 8192, 8192),
        Attention("bf16", 1, 8192, 8192),
        Attention("fp16", 1, 2048, 32768),
        Attention("fp16", 1, 2048, 2048),
        Attention("fp16", 1, 256, 8192),
        Attention("fp16", 1, 8192, 8192, head_dim=64),
    ]
    for case in session.size(on_card, [Attention("fp16", 1, 48, 48, 1), Attention("bf16", 1, 20, 80, 2, 2, 64)]):
        _prefill(session, "prefill attention", case, PREFILL_TARGET)


def prefill_without_wgmma(session: Session) -> None:
    """The kernel that every GPU but Hopper uses."""
    tokens = session.size(8192, 48)
    _prefill(session, "prefill without wgmma", Attention("fp16", 1, tokens, tokens), None, HX_CUDA_WGMMA="0")


def products(session: Session) -> None:
    """A layer of the 8B model. With few rows a product can go no faster than its weights are read."""
    on_card = {"qkv": (6144, 4096), "output": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
    like = {"device": device_of(session), "dtype": torch.bfloat16}
    for name, shape in session.size(on_card, {"qkv": (96, 64)}).items():
        weights = torch.randn(shape, **like)
        for count in session.size((1, 32, 256, 2048), (1, 130)):
            rows, what = torch.randn(count, shape[1], **like), f"{name} product, {count} x {shape[0]} x {shape[1]}"
            seconds, results = _probe(session, "matmul", "bf16", (count, *shape), weights, rows)
            _check(session, what, results.view(count, -1), rows.float() @ weights.float().T)
            if count <= _FEW_ROWS:
                session.add(Figure(what, weights.nbytes / seconds / 1e9, "GB/s", hbm_copy(session)))
            else:
                session.add(Figure(what, 2 * count * weights.numel() / seconds / 1e12, "TFLOP/s", cublas_peak(session)))
