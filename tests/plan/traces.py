"""Traces for the tests: three public ones, where they are at hand, and some made-up loads."""

import itertools
import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path

from support.public_data import public_data

BLOCK_TOKENS = 512
# Input tokens, and the ids of their whole blocks.
Request = tuple[int, list[int]]


def read(path: Path) -> list[Request]:
    lines = map(json.loads, path.read_text().splitlines())
    return [(line["input_length"], line["hash_ids"][: line["input_length"] // BLOCK_TOKENS]) for line in lines]


def write(path: Path, requests: Iterable[Request], times_ms: Iterable[object] | None = None) -> Path:
    timed = zip(itertools.repeat(0) if times_ms is None else times_ms, requests, strict=False)
    lines = ({"timestamp": ms, "input_length": size, "output_length": 1, "hash_ids": ids} for ms, (size, ids) in timed)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def pack(requests: list[Request]) -> str:
    """A line for each request: its tokens, how many blocks it shares with an earlier one, and how far back that is."""
    last_user: dict[int, int] = {}
    lines = []
    for number, (tokens, ids) in enumerate(requests):
        shared = sum(1 for _ in itertools.takewhile(last_user.__contains__, ids))
        lines.append(f"{tokens} {shared} {number - last_user[ids[shared - 1]] if shared else 0}\n")
        last_user.update(dict.fromkeys(ids, number))
    return "".join(lines)


def real(name: str) -> list[Request]:
    return read(public_data(f"traces/{name}.jsonl"))


def conversations(count: int, most_blocks: int) -> list[Request]:
    """Each request opens a conversation under one of a few system prompts, or extends or forks a recent one."""
    chance, fresh = random.Random(2), itertools.count()
    systems = [list(itertools.islice(fresh, blocks)) for blocks in (0, 1, 3, 8)]
    requests: list[Request] = []
    for _ in range(count):
        rank = int(chance.expovariate(1 / 25))
        start = requests[-1 - rank][1] if rank < len(requests) and chance.random() < 0.7 else chance.choice(systems)
        start = start[: chance.randint(0, len(start))] if chance.random() < 0.1 else start
        ids = [*start, *itertools.islice(fresh, int(chance.expovariate(1 / 6)))][:most_blocks]
        requests.append((len(ids) * BLOCK_TOKENS + chance.randrange(1, BLOCK_TOKENS), ids))
    return requests


def of_contexts(contexts: Iterable[list[int]]) -> list[Request]:
    return [(len(ids) * BLOCK_TOKENS, ids) for ids in contexts]


def by_recency(count: int, draw_rank: Callable[[random.Random, int], int]) -> list[Request]:
    """A quarter of the requests are new. The others repeat the context of a drawn rank, where 0 is the latest."""
    chance, fresh = random.Random(1), itertools.count()
    stack: list[list[int]] = []
    contexts = []
    for number in range(count):
        rank = draw_rank(chance, number)
        repeats = chance.random() > 0.25 and rank < len(stack)
        stack.append(stack.pop(-1 - rank) if repeats else list(itertools.islice(fresh, chance.randint(2, 40))))
        contexts.append(stack[-1])
    return of_contexts(contexts)
