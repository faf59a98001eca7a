"""Answers vLLM's questions about one request's chunks, a round of lookups at a time."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from ._chunks import Chunks

_KEYS_BACKWARDS, _CALLS_BACKWARDS = 256, 64


def by_group(keys: Sequence[bytes]) -> dict[int, list[bytes]]:
    """vLLM's key ends in the number of its group of layers."""
    groups: dict[int, list[bytes]] = {}
    for key in keys:
        groups.setdefault(int.from_bytes(key[-4:], "big"), []).append(key)
    return groups


class Search:
    """vLLM asks for every chunk that it might need, in each step, until it has the answers that it does need.

    It goes forwards through a group of full attention, up to the first miss, and backwards through a group of windows
    or states, up to the last whole one. A lookup gives the leading hits and so one miss. A round therefore answers
    little more than vLLM will use, and leaves the rest to be asked again. On the scheduler's thread, but for `_run`.
    """

    def __init__(self, chunks: Chunks, chunk_tokens: Mapping[int, int], salt: bytes, timeout: float) -> None:
        self._chunks, self._chunk_tokens, self._salt = chunks, chunk_tokens, salt
        self._seconds_left = timeout
        self._known: dict[bytes, bool] = {}
        self._asked: dict[bytes, int] = {}  # with the position of each one's end
        self._round: Future[tuple[dict[bytes, bool] | None, float]] | None = None
        self._started, self._is_counted = 0.0, False
        self.last_keys: dict[int, bytes] = {}  # by group, for the parent of the next chunk that is saved

    def has(self, key: bytes, context: Any) -> bool | None:
        """None until it is known. Once the request has waited for its timeout, the unknown is a miss."""
        if self._round:
            self._end_round(self._round)
        known = self._known.get(key)
        if known is None and self._seconds_left <= 0:
            return False
        if known is None and not self._round:
            self._asked[key] = context.get_offload_key_position(key) or 0
        return known

    def _end_round(self, running: "Future[tuple[dict[bytes, bool] | None, float]]") -> None:
        if running.done():
            found, ended = running.result()
            self._known |= found or {}
            self._seconds_left -= self._seconds_left if found is None else ended - self._started
            self._round = None
        elif time.monotonic() - self._started > self._seconds_left:
            self.give_up()

    def start_round(self, threads: Executor) -> None:
        if self._asked:
            asked, self._asked, self._started = self._asked, {}, time.monotonic()
            self._round = threads.submit(lambda: (self._run(asked), time.monotonic()))

    def give_up(self) -> None:
        if self._round:
            self._round.cancel()
        self._round, self._seconds_left, self._known, self._asked = None, 0, {}, {}

    def lose(self, missing: bytes, others: Sequence[bytes]) -> None:
        """After a load that came short, or vLLM would try it again for ever."""
        self._known[missing] = False
        for key in others:
            self._known.pop(key, None)

    def _run(self, asked: dict[bytes, int]) -> dict[bytes, bool] | None:
        """None if the store failed."""
        found: dict[bytes, bool] = {}
        groups, end = by_group(list(asked)), max(asked.values()) + 1
        forwards = [group for group, keys in groups.items() if asked[keys[0]] < asked[keys[-1]]]
        for group in sorted(groups, key=lambda group: group not in forwards):
            keys = [key for key in groups[group] if asked[key] < end]
            calls, most = (1, self._chunks.max_lookup) if group in forwards else (_CALLS_BACKWARDS, _KEYS_BACKWARDS)
            for first in range(min(calls, len(keys))):
                some = keys[first : first + min(most, self._chunks.max_lookup)]
                if (hits := self._look_up(group, some)) is None:
                    return None
                found |= dict.fromkeys(some[:hits], True) | dict.fromkeys(some[hits : hits + 1], False)
                if group in forwards and hits:
                    self.last_keys[group] = some[hits - 1]
                if group in forwards and hits < len(some):
                    end = asked[some[hits]]
                if hits:
                    break
        return found

    def _look_up(self, group: int, keys: Sequence[bytes]) -> int | None:
        chunks = self._chunks
        match = chunks.look_up(self._salt, keys)
        if not self._is_counted:  # the other groups and rounds are about the same tokens
            self._is_counted = True
            chunks.counters.looked_up(len(keys) * chunks.parts, match, self._chunk_tokens[group] / chunks.parts)
        return match.tokens // chunks.parts if match else None
