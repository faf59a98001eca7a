"""The engine on random models, through `helixkv generate` and the OpenAI API, against transformers."""

import contextlib
import http.client
import json
import math
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .ceilings import cublas_peak, hbm_copy, release_memory
from .models import Model, model_of
from .references import logits_of, rates_of
from .report import Ceiling, Check, Figure
from .suite import generate
from .timeline import tables_of
from .worker import Session

DECODE_TARGET, PREFILL_TARGET = 0.8, 0.5
BATCH = 32
_TEMPERATURE, _TOP_K, _TOP_P = 0.8, 20, 0.95
_NUCLEUS = {"temperature": _TEMPERATURE, "top_p": _TOP_P}
_SAMPLED = _NUCLEUS | {"top_k": _TOP_K}
# The engine may be this many times as far from float32 as transformers is in bf16.
_TYPICAL_FACTOR, _WORST_FACTOR = 2, 3
# Unrelated logits are 1.4 apart. Rounding that changes a token's experts moves its logits by less than this.
_LARGEST_BOUND = 0.7
_DEVIATIONS = 5


class Api:
    def __init__(self, address: str) -> None:
        self._address = address

    def complete(self, prompt: list[int], tokens: int, **fields: object) -> dict[str, Any]:
        """The choice, with `ids` for its text."""
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, **fields}
        with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        choice: dict[str, Any] = reply["choices"][0]
        choice["ids"] = _ids(choice["text"])
        if len(choice["ids"]) != tokens:
            raise RuntimeError(f"a reply has {len(choice['ids'])} tokens, and not {tokens}")
        return choice

    def together(self, prompts: list[list[int]], tokens: int, fields: Callable[[int], Any]) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = [pool.submit(self.complete, each, tokens, seed=n, **fields(n)) for n, each in enumerate(prompts)]
            return [reply.result() for reply in replies]


def _ids(text: str) -> list[int]:
    return [int(piece) for piece in text.split(",")[:-1]]


def _prompt(model: Model, tokens: int, seed: int = 0) -> list[int]:
    return random.Random(f"{tokens} {seed}").choices(range(model.config["vocab_size"]), k=tokens)


@contextlib.contextmanager
def _served(session: Session, model: Model, *flags: str) -> Iterator[Api]:
    release_memory()
    budgets = ("--dram=0", "--disk=0", f"--device-mem={session.size('4GiB', '32MiB')}")
    with session.server(f"--model={model.directory}", "--device=cuda", "--http=127.0.0.1:0", *budgets, *flags) as ready:
        yield Api(ready["http"])


def _generate(session: Session, model: Model, prompt: list[int], *flags: str) -> tuple[Any, Any]:
    """The report, and the logits."""
    release_memory()
    report, rows = generate(session, model.directory, prompt, session.size(32, 5), "--device=cuda", *flags)
    return report, torch.stack([torch.frombuffer(row, dtype=torch.float32) for row in rows])


def _compare(session: Session, model: Model, name: str, ours: Any, rounded: Any) -> None:
    """Each has an error for each row, as a share of the logits' deviation: the engine's, and transformers' in bf16."""
    worst = _LARGEST_BOUND if model.experts else _WORST_FACTOR * float(rounded.max())
    for row, error, bound in [
        ("median", ours.median(), _TYPICAL_FACTOR * float(rounded.median())),
        ("worst", ours.max(), worst),
    ]:
        session.within(f"{name}, {row} row", float(error), min(bound, _LARGEST_BOUND))


def _compare_logits(session: Session, model: Model, name: str, ours: Any, exact: Any, rounded: Any) -> None:
    errors = ((each.to(exact.device) - exact).norm(dim=-1) / exact.norm(dim=-1) for each in (ours, rounded))
    _compare(session, model, f"{name} against transformers", *errors)


def _compare_logprobs(session: Session, model: Model, choices: list[Any], exact: Any, rounded: Any) -> None:
    tops = [top for choice in choices for top in choice["logprobs"]["top_logprobs"]]
    ids = torch.tensor([_ids("".join(top)) for top in tops], device=exact.device)
    ours = torch.tensor([list(top.values()) for top in tops], device=exact.device)
    wanted, theirs = (each.log_softmax(-1).gather(1, ids) for each in (exact, rounded))
    errors = ((each - wanted).square().mean(-1).sqrt() / exact.std(-1) for each in (ours, theirs))
    _compare(session, model, f"log-probabilities at batch {BATCH} against transformers", *errors)


def _check_draws(session: Session, drawn: list[int], exact: Any, rounded: Any) -> None:
    """The drawn tokens' mean logit must be that of the distribution that was asked for."""
    best, ids = exact.topk(_TOP_K)
    chances = (best / _TEMPERATURE).softmax(-1)
    chances *= chances.cumsum(-1) - chances < _TOP_P
    chances /= chances.sum(-1, keepdim=True)
    means = (chances * best).sum(-1, keepdim=True)
    deviation = math.sqrt((chances * (best - means).square()).sum()) / len(drawn)
    error = (exact.gather(1, torch.tensor(drawn, device=exact.device)[:, None]) - means).mean().abs()
    rounding = (rounded.gather(1, ids) - best).abs().mean()
    session.within(f"{len(drawn)} sampled tokens' mean logit", float(error), _DEVIATIONS * deviation + float(rounding))


def logits(session: Session, name: str) -> None:
    """One greedy request in several chunks, and a sampled batch of which every other request asks for logprobs."""
    model = model_of(session, name)
    prompt = _prompt(model, session.size(2500, 40))
    report, ours = _generate(session, model, prompt)
    session.add(Check("greedy tokens have the best logits", report["token_ids"] == ours.argmax(-1).tolist()))
    prompts = [_prompt(model, 1 + number * session.size(13, 0) + number % 3, number) for number in range(BATCH)]
    with _served(session, model) as api:
        choices = api.together(
            prompts, session.size(32, 3), lambda n: _SAMPLED | {"logprobs": None if n % 2 else _TOP_K}
        )
    replies = [(prompt, report["token_ids"]), *zip(prompts, (choice["ids"] for choice in choices), strict=True)]
    exact, rounded = logits_of(session, model, replies)
    _compare_logits(session, model, f"logits after {len(prompt)} tokens", ours, exact[0], rounded[0])
    _compare_logprobs(session, model, choices[::2], torch.cat(exact[1::2]), torch.cat(rounded[1::2]))
    _check_draws(
        session, [token for each in choices for token in each["ids"]], torch.cat(exact[1:]), torch.cat(rounded[1:])
    )


def on_four_ranks(session: Session, name: str) -> None:
    """They share GPUs where there are fewer. One rank then reads from disk what they have cached."""
    model = model_of(session, name)
    prompt = _prompt(model, session.size(2500, 40))
    disk = (f"--data-dir={session.host.on_disk / 'kv'}", f"--disk={session.size('1GiB', '64MiB')}", "--kv-dtype=bf16")
    runs = {"--kvp 2 --tpa 2": _generate(session, model, prompt, *disk, "--kvp=2", "--tpa=2")}
    runs["a hit on disk"] = hit = _generate(session, model, prompt, *disk)
    cached = hit[0]["cached_by_tier"]["disk"]
    session.add(Check("the prompt comes from disk", cached == (len(prompt) - 1) // 16 * 16, f"{cached} tokens"))
    wanted = logits_of(session, model, [(prompt, report["token_ids"]) for report, _ in runs.values()])
    for (how, (_, ours)), exact, rounded in zip(runs.items(), *wanted, strict=True):
        _compare_logits(session, model, f"logits with {how}", ours, exact, rounded)


def _seconds(session: Session, work: Callable[[int], object]) -> float:
    """The median, after a round that warms up."""
    times = []
    for number in range(session.size(4, 2)):
        start = time.perf_counter()
        work(number)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _decode_rate(session: Session, api: Api, prompts: list[list[int]], fields: Any) -> float:
    tokens = session.size(256, 2)
    return len(prompts) * tokens / _seconds(session, lambda _: api.together(prompts, tokens, lambda _: fields))


def speed(session: Session, name: str) -> None:
    """Whole requests, by the client's clock. A decode's prompt is 17 tokens, of which 16 are cached."""
    model, has_targets = model_of(session, name), name == "8b"
    length = session.size(4096, 24)
    prompts = [_prompt(model, 17, number) for number in range(session.size(BATCH, 2))]
    rates = {}
    with _served(session, model) as api:
        seconds = _seconds(session, lambda number: api.complete(_prompt(model, length, number), 1))
        rates["prefill"], flops = length / seconds, model.prefill_flops(length) / seconds / 1e12
        what, target = f"{name} prefill of {length} tokens", PREFILL_TARGET if has_targets else None
        session.add(Figure(what, flops, "TFLOP/s", cublas_peak(session), target))
        for what, some, fields in [("alone", prompts[:1], {}), ("greedy", prompts, {}), ("sampled", prompts, _NUCLEUS)]:
            rates[what] = _decode_rate(session, api, some, fields)
            allowed = Ceiling(
                "reading the weights", len(some) * 1e9 * hbm_copy(session).value / model.step_bytes(len(some))
            )
            target = DECODE_TARGET if has_targets else None
            session.add(
                Figure(
                    f"{name} decode, batch {len(some)}, {'sampled' if fields else 'greedy'}",
                    rates[what],
                    "tokens/s",
                    allowed,
                    target,
                )
            )
    theirs = rates_of(session, model, _prompt(model, length), prompts[0])
    for what, ours, rate in zip(("prefill", "decode"), (rates["prefill"], rates["alone"]), theirs, strict=True):
        session.add(Figure(f"{name} {what}", ours, "tokens/s", Ceiling("transformers in bf16", rate)))


def time_by_kernel(session: Session, name: str) -> None:
    model, trace = model_of(session, name), session.host.in_memory / "timeline.json"
    with _served(session, model, f"--trace={trace}") as api:
        for number in range(2):
            api.complete(_prompt(model, session.size(4096, 24), number), 1)
        tokens = session.size(24, 3)
        api.complete(_prompt(model, 1), tokens)
        api.together(
            [_prompt(model, 1, number) for number in range(session.size(BATCH, 2))], tokens, lambda _: _NUCLEUS
        )
    for table in tables_of(trace):
        session.add(table)
    shutil.copy(trace, session.host.out / f"timeline-{name}.json")
