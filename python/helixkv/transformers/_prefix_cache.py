"""Moves a DynamicCache to and from the store, under the identity of the model as it is at that moment."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import DynamicCache

from .._client import Client
from .._connector import digest
from .._counters import Counters
from .._errors import InvalidError, NotFoundError
from .._failover import BestEffort, addresses
from .._layout import Fetched, Layout
from .._model import check_reusable
from .._types import Bytes, Chain, Dtype, GroupPart, Match, Part, Spec
from ._checkpoint import Checkpoint, find_checkpoint
from ._format import TORCH_DTYPES, dtype_name
from ._layers import Tensors, check_kinds, tensors_of
from ._resumable import ResumableCache
from ._state import State, decoder_of
from ._survey import Survey
from ._tracker import History, Tracker

_log = logging.getLogger("helixkv")
_ROUNDING = 0.05  # how far two computations of one token's KV may be apart, as a share of its norm
_MAX_STAGING_BYTES = 512 << 20  # it is kept between calls
_NOT_THEIR_KV = (
    "helixkv saves nothing from token %d on: there the cache comes from other ids, positions or weights, "
    "or from padding, embeddings or media"
)

Points = dict[int, Tensors]  # by position: all that it takes to resume there


def _shared_fingerprint(checkpoint: Checkpoint, computed: Any, stored: Dtype) -> bytes:
    """The files' own, unless KV is computed more coarsely than others who store it in that dtype expect."""
    if computed in (TORCH_DTYPES[stored], torch.float32) or (stored == "fp16" and not checkpoint.is_rounded):
        return checkpoint.fingerprint
    return digest("helixkv transformers", checkpoint.fingerprint, computed)


def _clients(servers: Client | str | Sequence[Client | str]) -> list[Client]:
    clients = []
    for each in [servers] if isinstance(servers, str) or not isinstance(servers, Sequence) else servers:
        clients += [Client(address) for address in addresses(each)] if isinstance(each, str) else [each]
    return clients


class PrefixCache:
    """One model's cache, in the first of its servers that works. If none does, that costs a warning and a recompute.

    The model is identified by its weights and settings in memory, whenever they change. If they are exactly what its
    files hold, and it has only full attention, the helixkv engine and the connectors share its blocks. 32 bytes given
    as `fingerprint` stand for the model as it is now. `dtype` is how keys and values are stored: by default as the
    model computes them, which is exact. Text only.
    """

    def __init__(
        self,
        client: Client | str | Sequence[Client | str],
        model: Any,
        *,
        dtype: Dtype | None = None,
        fingerprint: bytes | None = None,
    ) -> None:
        check_reusable(model.config.get_text_config(decoder=True).to_dict())
        dtype = dtype or dtype_name(model.dtype)
        if dtype is None or dtype not in TORCH_DTYPES:
            raise InvalidError(f"KV cannot be stored as {dtype or model.dtype}; give a dtype of fp16, bf16 or fp32")
        if fingerprint is not None and len(fingerprint) != 32:
            raise InvalidError(f"a fingerprint has 32 bytes, not {len(fingerprint)}; give a SHA-256 digest")
        self._counters, clients = Counters(), _clients(client)
        self._reads, self._writes = (
            BestEffort(clients, _log, purpose, self._counters, raises=(InvalidError,), always_tries=True)
            for purpose in ("restore a prefix", "save a prefix")
        )
        self._model, self._survey = model, Survey(model, dtype)
        self._format = self._survey.format

        self._tracker = Tracker(model)
        state, self._checkpoint = self._tracker.state(read_weights=False), None
        if fingerprint is None:
            if state.obstacle:
                raise InvalidError(f"helixkv cannot identify the model, as {state.obstacle}; give a fingerprint")
            self._checkpoint = find_checkpoint(model, state)
            fingerprint = (
                _shared_fingerprint(self._checkpoint, model.dtype, dtype) if self._checkpoint else state.digest
            )
        if self._format.spec.groups:  # the order of a state's values is this release's own
            facts = transformers.__version__, self._format.places, model.dtype
            fingerprint = digest("helixkv transformers groups", fingerprint, *facts)
        self._first_digest = state.digest
        self.spec = dataclasses.replace(self._format.spec, fingerprint=fingerprint)

    def take_counts(self) -> dict[str, list[float]]:
        """Since the last call: tokens asked and hit by tier, bytes, each transfer's seconds, and failures by cause."""
        return self._counters.take()

    def _is_own(self, spec: Spec) -> bool:
        return (spec.layer_groups, spec.fingerprint) == (self.spec.layer_groups, self.spec.fingerprint)

    def _is_identified(self, what: str, state: State) -> bool:
        if state.digest != self._first_digest and state.obstacle:
            _log.warning("helixkv could not %s: the model can no longer be identified, as %s", what, state.obstacle)
            return False
        return True

    def _namespace(self, store: BestEffort) -> str:
        name = store.namespace(self._model.name_or_path or "model", self.spec)
        if not self._is_own(store.client.get_namespace(name).spec):
            raise NotFoundError(f"the namespace {name} is now another model's")
        return name

    def _chain(self, namespace: str, tokens: list[int], salt: bytes | str, state: State) -> Chain:
        # In the keys, since a namespace for each step of training would soon be too many.
        has_changed = state.digest != self._first_digest and len(tokens) >= self.spec.step_tokens
        extras = {0: state.digest} if has_changed else {}
        return Chain(namespace, np.array(tokens, np.int64), salt=salt, extras=extras)

    def _staging(self, store: BestEffort, size: int) -> Bytes | None:
        """Memory that a server on this host copies straight into. It grows by doubling, as making it is slow."""
        return store.staging(1 << size.bit_length())[0, :size] if 0 < size < _MAX_STAGING_BYTES else None

    def _usable(self, tokens: list[int]) -> list[int]:
        """The last token must be computed, and only plain keys and values can be cut short after a get."""
        return tokens[:-1] if self.spec.groups else tokens

    def restore(self, input_ids: Any, *, salt: bytes | str = b"") -> DynamicCache:
        """For `generate(input_ids, cache=...)`. Empty on a miss; it never has the last token."""
        tokens, state, store = _one_sequence(input_ids), self._tracker.state(), self._reads
        usable = self._usable(tokens)

        def fetch() -> tuple[Match, Fetched]:
            chain = self._chain(self._namespace(store), usable, salt, state)
            match = store.client.lookup(chain, before_put=True)  # the get counts in the server's hit rate
            out = self._staging(store, Layout(self.spec, len(usable)).max_bytes) if match.tokens else None
            with self._counters.timing("load") as moved:
                found = store.client.get(chain, out)
                moved.bytes = found.data.size
            if not self._is_own(found.spec):
                raise NotFoundError(f"the namespace {chain.namespace} is now another model's")
            if found.tokens < match.tokens:
                self._counters.failed("lost")
            return match, found

        can_ask = self._is_identified("restore a prefix", state)
        match, found = (store.attempt(None, fetch, None) if can_ask else None) or (None, None)
        self._counters.looked_up(len(tokens), match)
        return self._restored(found, tokens, state, match.full_tokens if match else 0)

    def _restored(self, found: Fetched | None, tokens: list[int], state: State, parts_at: int = 0) -> DynamicCache:
        length = max(min(found.tokens, len(tokens) - 1), 0) if found else 0
        tensors = self._format.unpack(found.groups, self._survey.sample) if found and length else {}
        if found and length < found.tokens:
            tensors = {place: tuple(each[:, :, :length] for each in own) for place, own in tensors.items()}
        if getattr(decoder := decoder_of(self._model), "rope_deltas", None) is not None:
            decoder.rope_deltas = None  # an earlier prompt's images would shift the positions after any cache
        # Later prompts may part from this one where it parted from another, or repeat it with another reply.
        step = self.spec.step_tokens
        cache = self._survey.new_cache(tensors, length, [parts_at, (len(tokens) - 1) // step * step])
        if isinstance(cache, ResumableCache):
            cache.tracker = self._tracker
        if found and self._is_own(found.spec):  # KV that was rounded to another dtype is not stored as if it were exact
            self._tracker.record(cache, History(state.digest, tokens[:length]))
        return cache

    def save(self, input_ids: Any, cache: Any, *, salt: bytes | str = b"") -> int:
        """Stores what the server lacks, and gives the tokens that it now has.

        It stops where the cache is no longer the KV of these ids under the model as it is now.
        """
        check_kinds(cache)
        tensors, tokens, step = tensors_of(cache), _one_sequence(input_ids), self.spec.step_tokens
        self._format.check_shapes(tensors, self._survey.sample)
        lengths = [own[0].shape[2] for place, own in tensors.items() if place.name == "full"]
        tokens = tokens[: min(len(tokens), int(cache.get_seq_length()), *lengths) // step * step]
        state, history = self._tracker.state(), self._tracker.history(cache)
        if history:
            history.has_run = False
            seen = history.tokens if history.digest == state.digest else []
            same = next((i for i, token in enumerate(tokens) if i == len(seen) or token != seen[i]), len(tokens))
            if same < len(tokens):
                _log.warning(_NOT_THEIR_KV, same)
                tokens = tokens[: same // step * step]
        if not self._is_identified("save a prefix", state):
            return 0
        points = self._points(cache, len(tokens)) if history else {}
        recompute = functools.cache(lambda: self._recompute(tokens, {} if history else tensors))

        def store() -> int:
            namespace, stored = self._namespace(self._writes), 0
            for position in sorted({*points, len(tokens)}):
                chain = self._chain(namespace, tokens[:position], salt, state)
                stored = self._put(
                    chain, position, functools.partial(points.get, position) if position in points else recompute
                )
            return stored

        return self._writes.attempt(None, store, 0)

    def _points(self, cache: Any, end: int) -> Points:
        """Those that the cache has kept whole, up to `end`."""
        tensors = tensors_of(cache)
        if not self._format.needs_points:
            return {end: tensors}

        def is_whole(position: int, point: Tensors) -> bool:
            groups = zip(Layout(self.spec, position).groups.values(), self._format.places, strict=True)
            windows = [(point[at], own) for own, places in groups if own.group.kind == "window" for at in places]
            return all(held and held[0].shape[2] >= len(own.tokens) for held, own in windows)

        kept = cache.points if isinstance(cache, ResumableCache) else {}
        return {at: tensors | point for at, point in kept.items() if at <= end and is_whole(at, point)}

    def _recompute(self, tokens: list[int], given: Tensors) -> Tensors | None:
        """The resume point after the tokens, if the given full layers agree with it."""
        self._survey.feed(cache := self._survey.new_cache({}, 0, []), tokens)
        computed = self._points(cache, len(tokens))[len(tokens)]
        for place, own in given.items():
            for got, want in zip(own, computed[place], strict=True) if place.name == "full" else ():
                error = got[:, :, : len(tokens)].detach().to(want.device).float() - want.float()
                if not (error.norm(dim=(1, 3)) <= _ROUNDING * want.float().norm(dim=(1, 3))).all():
                    return None
        return computed

    def _put(self, chain: Chain, position: int, point: Callable[[], Tensors | None]) -> int:
        store = self._writes
        match = store.client.lookup(chain, before_put=True)
        if match.tokens == position:
            return position
        if not (tensors := point()):
            _log.warning(_NOT_THEIR_KV, match.tokens)
            return match.tokens
        starts = [match.full_tokens * (group.kind == "full") for group in self.spec.groups if self._format.needs_points]
        groups = [GroupPart(number, first_token=start) for number, start in enumerate(starts)]
        part = Part(first_block=match.tokens // self.spec.step_tokens, groups=groups)
        layout = Layout(self.spec, position, part)
        with self._counters.timing("save") as moved:
            if (data := self._staging(store, layout.size_bytes)) is None:
                data = np.empty(layout.size_bytes, np.uint8)
            self._format.pack(layout.views(data), tensors)
            stored = store.client.put(chain, data, part=part)
            moved.bytes = data.size
        return stored.tokens

    def restore_context(self, name: str) -> tuple[Any, DynamicCache]:
        """A named context's ids and cache, in whatever float type it was stored. Any failure raises."""
        client, state = self._reads.client, self._tracker.state()
        _, chain = client.get_context(name)
        tokens = np.asarray(chain.tokens).tolist()
        if self.spec.groups and len(tokens) % self.spec.step_tokens == 0:
            chain = dataclasses.replace(chain, tokens=self._usable(tokens), context="")
        found = client.get(chain)
        own = self._checkpoint.fingerprint if self._checkpoint else self.spec.fingerprint
        if not self._is_own(found.spec) and (
            dataclasses.replace(found.spec, dtype=self.spec.dtype, fingerprint=self.spec.fingerprint) != self.spec
            or found.spec.fingerprint not in (own, self.spec.fingerprint)
            or found.spec.dtype not in TORCH_DTYPES
        ):
            raise InvalidError(f"the context {name} is of another model, or in fp8")
        if state.digest != self._first_digest:
            raise InvalidError(f"the context {name} is of the model as it was before it changed; prefill it again")
        return torch.tensor([tokens], device=self._model.device), self._restored(found, tokens, state)


def _one_sequence(input_ids: Any) -> list[int]:
    ids = torch.as_tensor(input_ids)
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != 1):
        raise InvalidError(f"input_ids has the shape {list(ids.shape)}; give one sequence, with no padding")
    return list(ids.flatten().tolist())
