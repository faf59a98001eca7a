"""The scheduler's half: follows each request, and plans its loads and saves."""

import logging
import math
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._connector import Options
from .._counters import Counters
from .._errors import InvalidError
from ._compat import ENDED_WELL, CacheGroup, allow_another_load, lookahead_tokens, skips_external_kv, writes_pages_first
from ._hints import NO_HINTS, Hints, is_remote_prefill, read_hints
from ._holds import Holds, PagesByPlace, Run
from ._keys import has_keys
from ._lookups import Lookup, Lookups
from ._messages import Plan, Report, Save, Target, Transfer
from ._overlap import Overlap
from ._pins import Pins
from ._transport import CALL_SHARE

log = logging.getLogger("vllm.helixkv")

_LOAD_TRIES = 3
# An idle engine waits for a lookup that is likely to be quick, since vLLM would sleep before it asks again.
_IDLE_WAIT_S, _QUICK_LOOKUP_TOKENS = 0.005, 16384


@dataclass(slots=True)
class _Tracked:
    """A request, from when it arrived or was last preempted. Positions count its tokens."""

    request: Any
    hints: Hints
    lookup: Lookup
    last_point: int  # the last position from which the same prompt could resume
    is_handed_off: bool
    preemptions: int
    may_load: bool = True
    overlaps: bool = False  # as vLLM was last told
    loads: int = 0
    local_tokens: int = 0  # in vLLM's own cache, when it last asked
    loading_to: int = 0
    junction: int = 0  # where vLLM itself wants a state kept
    points: list[int] = field(default_factory=list)  # resume points in the prompt that are still to come, in order
    stored_point: int = 0  # the last that the store has, or will have
    saved_tokens: int | None = None  # of the full groups; None until it first runs
    last_save: tuple[int, int] = (0, 0)  # its write id, and its end
    next_look: float = 0  # nothing is to be done before a step reaches this


class Scheduler:
    def __init__(
        self, config: Any, options: Options, target: Target, groups: list[CacheGroup], manager: Any, owner: Any
    ) -> None:
        """`owner` is vLLM's scheduler, if the connector can use it."""
        self._config, self._target, self._groups, self._manager = config, target, groups, manager
        self._role, self._pool = config.kv_transfer_config, manager.block_pool
        self._step_tokens = math.lcm(*(group.page_tokens for group in groups))
        self._sparse = [group for group in groups if group.kind != "full"]
        self._has_state = any(group.kind == "state" for group in groups)
        self._lookahead = lookahead_tokens(config)
        # These are always computed: the last token for its logits, and more where a prefill cannot end with fewer.
        self._last_tokens = max(config.num_prefill_lookahead_tokens, *(group.last_chunk_tokens for group in groups))
        self.counters = Counters()
        self._lookups = Lookups(config, options, target.space, self.counters)
        self._pins = Pins(options, target.space, self.counters)
        parallel = config.parallel_config
        self.holds = Holds(manager, parallel.world_size)
        # vLLM copies a state before the step's loads start. Data-parallel engines step together, so none is ever idle.
        can_overlap = not self._has_state and parallel.data_parallel_size == parallel.pipeline_parallel_size == 1
        self._overlap = Overlap(owner if can_overlap else None, parallel.world_size, self._overlap_ended)
        # A stalled server keeps all pages of a load that overlaps, and the longest request must still fit.
        pages = self._pool.num_gpu_blocks - 1
        self._spare_pages = max(pages - self._most_pages(config.model_config.max_model_len), CALL_SHARE * pages)
        self._epoch, self._epoch_key = 0, b""
        self._step = 0  # of the next plan that computes or loads
        self._reset_at = self._changed_at = -1  # the first steps after the last reset, and with the last new weights
        self._tracked: dict[str, _Tracked] = {}
        self._plan = Plan()
        self._reset_pool, self._pool.reset_prefix_cache = self._pool.reset_prefix_cache, self._reset
        log.info("helixkv: the namespace is %s", target.space.name)

    def _floor(self, tokens: int) -> int:
        return max(tokens - tokens % self._step_tokens, 0)

    def track(self, request: Any, is_retry: bool = False) -> None:
        if not has_keys(request, self._config):
            return
        try:
            hints = read_hints(request)
        except InvalidError as error:
            log.warning("helixkv: ignoring what request %s asks: %s", request.request_id, error)
            self.counters.failed(error)
            hints = NO_HINTS
        last_point = self._floor(request.num_tokens - self._last_tokens)
        awaited = min(self._floor(hints.await_tokens), last_point) if not request.num_preemptions else 0
        lookup = self._lookups.start(request, last_point, self._epoch_key, awaited, is_retry)
        is_handed_off = is_remote_prefill(request) or (not self._role.is_kv_consumer and request.max_tokens == 1)
        tracked = _Tracked(request, hints, lookup, last_point, is_handed_off, request.num_preemptions)
        self._tracked[request.request_id] = tracked

    # Loads.

    def _hit(self, tracked: _Tracked) -> int:
        can_load = tracked.may_load and self._role.is_kv_consumer and not skips_external_kv(tracked.request)
        return self._floor(tracked.lookup.match.tokens) if can_load else 0

    def loadable_tokens(self, request: Any, local_tokens: int) -> tuple[int | None, bool]:
        """None while it must wait; and whether it waits for the load too. To ask again does no harm."""
        if self._overlap.is_unconfirmed:
            return None, False
        if not (tracked := self._tracked.get(request.request_id)):
            return 0, False
        is_alone = self._overlap.is_possible(request)
        waits = is_alone and tracked.last_point <= _QUICK_LOOKUP_TOKENS
        if tracked.lookup.is_running(_IDLE_WAIT_S * waits):
            return None, False
        start = max(self._hit(tracked), local_tokens)
        tracked.overlaps = is_alone and self._most_pages(start - local_tokens) <= self._spare_pages
        tracked.local_tokens, tracked.junction = local_tokens, request.shared_prefix_boundary
        partings = (tracked.lookup.match.full_tokens, tracked.junction) if self._sparse else ()
        points = {min(self._floor(point), tracked.last_point) for point in (*partings, self._pin_point(tracked))}
        tracked.points = sorted((points | {tracked.last_point}) - {0}) if self._role.is_kv_producer else []
        self._stop_at_next_point(tracked, start)
        return start - local_tokens, start > local_tokens and not tracked.overlaps

    def allocated(self, request: Any, load_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if not tracked or not load_tokens:
            return
        end = tracked.loading_to = tracked.local_tokens + load_tokens
        tracked.may_load, tracked.loads = False, tracked.loads + 1
        tables, page_ids = self._manager.get_blocks(request.request_id).blocks, {}
        for group in self._groups:
            first = max(group.first_needed(end), tracked.local_tokens // group.page_tokens)
            page_ids[group.number] = [page.block_id for page in tables[group.number][first : self._pages(group, end)]]
        lookup = tracked.lookup
        assert lookup.keys
        transfer = Transfer(self._target, lookup.keys.chain(end), page_ids, self._epoch, lookup.adapter)
        self._plan.loads[request.request_id] = transfer
        # vLLM may have cut the hit short, or left out a page. Then the load must fail.
        transfer.is_possible = end % self._step_tokens == 0 and not any(
            self._pool.null_block.block_id in page_ids[group.number] for group in self._sparse
        )
        if tracked.overlaps:
            transfer.overlaps = True
            self._overlap.start(request, tracked.local_tokens)

    def _overlap_ended(self, request: Any, saves: dict[int, Save], is_whole: bool) -> None:
        if is_whole:
            self._plan.saves = saves | self._plan.saves
            return
        self._drop_saves(saves)
        if self._tracked.pop(request.request_id, None):
            self.track(request, is_retry=True)

    def _drop_saves(self, saves: dict[int, Save]) -> None:
        for write_id, save in saves.items():
            self.holds.end_save(write_id)
            if tracked := self._tracked.get(save.request_id):
                tracked.last_save = (0, 0)

    @staticmethod
    def _pages(group: CacheGroup, tokens: int) -> int:
        return -(-tokens // group.page_tokens)

    def _most_pages(self, tokens: int) -> int:
        return sum(self._pages(group, tokens) for group in self._groups)

    def tiers(self, request: Any, tokens: int) -> dict[str, int]:
        """Of the last tokens of its hit, since vLLM has the first ones itself."""
        match, tiers = self._tracked[request.request_id].lookup.match, {}
        stored = match.disk_tokens + match.object_tokens
        for tier, held in (("pool", match.pool_tokens), ("disk", stored), ("dram", tokens)):
            if taken := min(held, tokens):
                tiers[tier], tokens = taken, tokens - taken
        return tiers

    def load_failed(self, request_id: str) -> None:
        """vLLM has dropped all of it, and will ask again. An earlier resume point may still be whole."""
        tracked = self._tracked.get(request_id)
        if tracked and 0 < tracked.loads < _LOAD_TRIES:
            limit = self._floor(tracked.loading_to - 1)
            tracked.lookup = self._lookups.start(tracked.request, limit, self._epoch_key, is_retry=True)
            tracked.may_load = True
            allow_another_load(tracked.request)

    # Saves.

    def _stop_at_next_point(self, tracked: _Tracked, start: int) -> None:
        """A state exists only where a step ends, and vLLM ends one at this boundary."""
        if self._has_state:
            later = (point for point in tracked.points if point > start)
            tracked.request.shared_prefix_boundary = next(later, tracked.junction)

    def take_plan(self, output: Any) -> Plan:
        """Prompts are saved as they are computed, and replies when they are complete."""
        for request_id in output.preempted_req_ids or ():
            if (tracked := self._tracked.get(request_id)) and tracked.preemptions != tracked.request.num_preemptions:
                self.track(tracked.request)
        for request_id, new_tokens in output.num_scheduled_tokens.items():
            tracked = self._tracked.get(request_id)
            if tracked and (end := tracked.request.num_computed_tokens + new_tokens) >= tracked.next_look:
                self._follow(tracked, end - new_tokens, end)
        plan, self._plan = self._plan, Plan()
        if self._overlap.is_unconfirmed:
            self._overlap.follow(output, plan.saves)
            plan.loads_early = not writes_pages_first(output)
        plan.has_work = bool(output.num_scheduled_tokens or plan.loads)
        plan.step, plan.epoch, plan.follows_reset = self._step, self._epoch, self._reset_at == self._step
        self._step += plan.has_work
        return plan

    def _follow(self, tracked: _Tracked, start: int, end: int) -> None:
        """The step computes the tokens between those positions."""
        request = tracked.request
        if tracked.saved_tokens is None:  # after a load that failed, fewer are computed than the lookup promised
            tracked.saved_tokens = self._floor(min(tracked.lookup.match.full_tokens, start))
        if not self._role.is_kv_producer:
            tracked.next_look = math.inf
            return
        while tracked.points and tracked.points[0] <= end:
            self._reach_point(tracked, tracked.points.pop(0), start, end)
        self._stop_at_next_point(tracked, end)
        if end < request.num_prompt_tokens or tracked.points:
            # Each save sends the store all the tokens before it, so there are few. The last is small, so that few pages
            # are unread when a short reply ends.
            if tracked.points and (tracked.is_handed_off or end >= self._next_save(tracked)):
                self._save(tracked, self._floor(end))
            if tracked.points and not tracked.is_handed_off:
                tracked.next_look = min(self._next_save(tracked), tracked.points[0])
            return
        if tracked.is_handed_off and not is_remote_prefill(request):  # so no decode instance knows to wait
            self._plan.awaits_saves = True
        tracked.next_look = self._keep_for_the_end(tracked, start, end) if self._sparse else math.inf

    @staticmethod
    def _next_save(tracked: _Tracked) -> int:
        """Once seven eighths of what is unsaved have been computed."""
        return tracked.last_point - (tracked.last_point - (tracked.saved_tokens or 0)) // 8

    def _reach_point(self, tracked: _Tracked, point: int, start: int, end: int) -> None:
        is_stored = point == self._floor(tracked.lookup.match.tokens) and point <= start
        if is_stored or ((not self._has_state or point in (start, end)) and self._save(tracked, point, {})):
            tracked.stored_point = point
        if point == self._pin_point(tracked) and tracked.lookup.keys:
            pin = partial(self._pins.add, tracked.lookup.keys.chain(point), tracked.hints)
            self.holds.after_saves(tracked.request.request_id, pin)

    def _pin_point(self, tracked: _Tracked) -> int:
        hints = tracked.hints
        if not hints.keeps_prefix:
            return 0
        prompt = tracked.request.num_prompt_tokens - self._last_tokens
        return self._floor(min(hints.tokens - self._lookahead, prompt) if hints.tokens else prompt)

    def _settled_tokens(self, request: Any) -> int:
        """Those whose KV is final. The last token has none yet, and a step that is still running may be undone."""
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        return int(computed - self._lookahead)

    def _keep_for_the_end(self, tracked: _Tracked, start: int, end: int) -> int:
        """Keeps what vLLM would free of the last resume point that a reply has passed. Says when to look again."""
        request, point = tracked.request, self._floor(end)
        # A step that decodes leaves a state at each boundary that it passes. A prefill leaves only its last.
        is_decoding = start >= max(request.num_prompt_tokens, request.num_tokens - 1)
        has_state = is_decoding or point == end <= request.num_tokens
        if point > max(start, tracked.last_point) and (has_state or not self._has_state):
            tables, pages = self._manager.get_blocks(request.request_id).blocks, {}
            for group in self._sparse:
                first, table = group.first_needed(point), tables[group.number]
                last = min(first + 2 * self._step_tokens // group.page_tokens, point // group.page_tokens)
                pages[group.number] = {place: table[place] for place in range(first, last) if not table[place].is_null}
            self.holds.keep(request.request_id, point, pages)
        is_one_too_many = len(self.holds.kept(request.request_id, self._settled_tokens(request))) > 1
        return 0 if is_one_too_many else point + self._step_tokens

    def finished(self, request: Any) -> dict[str, Any] | None:
        """Gives what a decode instance needs to know."""
        tracked = self._tracked.pop(request.request_id, None)
        if not tracked or tracked.saved_tokens is None or request.status not in ENDED_WELL:
            return None
        settled = self._floor(self._settled_tokens(request))
        if not self._sparse:
            self._save(tracked, settled)
        elif (kept := self.holds.kept(request.request_id, settled)) and min(kept) <= settled:
            self._save(tracked, min(kept), kept[min(kept)])
        return {"helixkv": {"await_tokens": tracked.stored_point}} if is_remote_prefill(request) else None

    def _save(self, tracked: _Tracked, end: int, kept: PagesByPlace | None = None) -> bool:
        """The full groups up to `end`. With `kept`, which adds to vLLM's tables, all that it takes to resume there."""
        request_id, saved = tracked.request.request_id, tracked.saved_tokens
        if saved is None or not tracked.lookup.keys or not self._role.is_kv_producer:
            return False
        if not (self.holds.has_room(request_id) or tracked.is_handed_off or tracked.hints.keeps_prefix):
            return False  # a later step may catch up
        tables = self._manager.get_blocks(request_id).blocks
        full_pages: list[Run] = []
        other_pages: list[Any] = []
        page_ids: dict[int, list[int]] = {}
        for group in self._groups:
            table, last = tables[group.number], end // group.page_tokens
            if group.kind == "full":
                if pages := table[(places := slice(saved // group.page_tokens, last))]:
                    full_pages.append((table, places))
            elif kept is not None:
                own = kept.get(group.number, {})
                other_pages += (pages := [own.get(at) or table[at] for at in range(group.first_needed(end), last)])
            else:
                continue
            page_ids[group.number] = [page.block_id for page in pages]
        if any(page.is_null for page in other_pages):
            return False
        if full_pages or other_pages:
            write_id = self.holds.start_save(request_id, full_pages, other_pages)
            follows, sent = tracked.last_save[0], min(tracked.last_save[1], end)
            common = self._target, tracked.lookup.keys.chain(end, sent), page_ids, self._epoch, tracked.lookup.adapter
            self._plan.saves[write_id] = Save(*common, request_id=request_id, follows=follows, sent_tokens=sent)
            tracked.saved_tokens, tracked.last_save = max(saved, end), (write_id, end)
        return True

    # Changes of the weights.

    def hear_workers(self, report: Report) -> None:
        self.holds.hear_workers(report)
        if report.changed_at is not None:
            log.warning("helixkv: the weights have changed, so this process shares no more blocks with others")
            self._changed_at = report.changed_at
            self.start_epoch()

    def _reset(self, *arguments: Any, **options: Any) -> Any:
        """In place of the pool's reset_prefix_cache, of which vLLM tells no connector."""
        # vLLM may go to sleep with no further step, and these would then read pages that it has discarded.
        self._drop_saves(self._plan.saves | self._overlap.take_saves())
        self._plan.saves.clear()
        result = self._reset_pool(*arguments, **options)
        if not self._pool.get_usage():  # or else vLLM refused
            self._note_reset()
        return result

    def _note_reset(self) -> None:
        # Until now vLLM's own cache may have lent the old weights' KV to requests, which were then saved.
        if self._reset_at < self._changed_at:
            self.start_epoch()
        self._reset_at = self._step

    def start_epoch(self) -> None:
        """The weights may have changed, so from now on this process shares blocks with no other."""
        self._epoch, self._epoch_key = self._epoch + 1, os.urandom(16)
        for tracked in list(self._tracked.values()):
            if tracked.saved_tokens is None and not tracked.loads:
                self.track(tracked.request)
            else:  # some of its KV is from before
                del self._tracked[tracked.request.request_id]

    def close(self) -> None:
        self._lookups.close()
        self._pins.close()
