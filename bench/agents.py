"""Workloads over /v1/completions, the same for any server that has it."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

PATIENCE_S = 900
STREAMS, STREAM_DEPTH, STREAM_TOKENS = 8, 128, 64


@dataclass(frozen=True)
class Server:
    address: str
    model: str
    has_slots: bool = False  # each client is then sent to a slot of its own, where its context is

    def complete(self, client: int, prompt: str, tokens: int) -> Any:
        request = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = json.dumps(request | ({"id_slot": client} if self.has_slots else {}))
        connection = HTTPConnection(self.address, timeout=PATIENCE_S)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        connection.close()
        if "error" in reply or reply["usage"]["completion_tokens"] != tokens:
            raise SystemExit(f"asked {self.address} for {tokens} tokens, and got {reply}")
        return reply


class Words:
    """Text of one token a word."""

    def __init__(self, model_dir: Path) -> None:
        vocabulary = json.loads((model_dir / "tokenizer.json").read_text())["model"]["vocab"]
        self.words = [" " + token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{4,}", token)][:4000]

    def text(self, tokens: int, seed: str) -> str:
        return "".join(random.Random(seed).choices(self.words, k=tokens))


@dataclass(frozen=True)
class Agents:
    """They start together on a server that has seen nothing. Each turn sends all before it, the replies included."""

    agents: int = 8
    turns: int = 5
    shared: int = 2000
    new: int = 200
    generated: int = 64

    def run(self, server: Server, words: Words) -> dict[str, float]:
        def converse(agent: int) -> tuple[int, float]:
            text, computed, ends = words.text(self.shared, "shared"), 0, []
            for turn in range(self.turns):
                text += words.text(self.new, f"agent {agent}, turn {turn}")
                reply = server.complete(agent, text, self.generated)
                text += reply["choices"][0]["text"]
                computed += reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                ends.append(time.perf_counter())
            return computed, ends[0]

        start = time.perf_counter()
        with ThreadPoolExecutor(self.agents) as pool:
            results = list(pool.map(converse, range(self.agents)))
        return {
            "seconds": time.perf_counter() - start,
            "first_turn_seconds": max(end for _, end in results) - start,
            "prefilled_tokens": sum(computed for computed, _ in results),
        }


def streams_tokens_per_s(server: Server, words: Words, streams: int, seed: int) -> float:
    """Each stream has a prompt of its own, which is cached before the clock starts."""
    prompts = [words.text(STREAM_DEPTH, f"stream {stream} of {streams}, {seed}") for stream in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(server.complete, range(streams), prompts, [1] * streams))
        start = time.perf_counter()
        list(pool.map(server.complete, range(streams), prompts, [STREAM_TOKENS] * streams))
        return streams * STREAM_TOKENS / (time.perf_counter() - start)
