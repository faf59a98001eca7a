"""A cache that keeps resume points: copies of its windows and states, which later tokens overwrite.

A window is cut from the keys and values as they come. A state exists only between passes, so a pass that crosses a
resume point is run in pieces.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import DynamicCache

from .._errors import InvalidError
from ._layers import Place, Tensors, copy_states

# How several tokens go on from a recurrent state. Some layers' scan starts from zero whatever the cache holds: they are
# told to step through the tokens, as they do for a draft. Any other model that fails is given one token at a time.
Feeding = Literal["together", "stepping", "singly"]

HARMLESS_INPUTS = {
    *("input_ids", "use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("logits_to_keep", "labels", "num_items_in_batch"),
}
_EVERY_TOKEN = 1 << 40
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": -1}
_TOKEN_AXES |= {"token_type_ids": -1, "mm_token_type_ids": -1}


@dataclass(frozen=True)
class Rules:
    step: int  # tokens between the positions at which it may resume
    reach: dict[int, int]  # by layer: the tokens in the whole blocks that cover its window
    has_states: bool
    feeding: Feeding = "together"


def is_absent(value: Any) -> bool:
    """`generate` gives a model that takes media an empty dict of them."""
    return value is None or (isinstance(value, dict) and not value)


def _token_count(inputs: dict[str, Any]) -> int:
    given = inputs.get("input_ids")
    given = inputs.get("inputs_embeds") if given is None else given
    return 0 if given is None else int(given.shape[1])


def _can_split(inputs: dict[str, Any], first: int, count: int) -> bool:
    def is_divisible(name: str, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return is_absent(value) or isinstance(value, bool | DynamicCache) or name in HARMLESS_INPUTS
        if name == "attention_mask":
            return bool(value.shape[1:] == (first + count,))
        return name in _TOKEN_AXES and value.shape[_TOKEN_AXES[name]] == count

    return not inputs.get("output_attentions") and all(is_divisible(*each) for each in inputs.items())


def _piece(inputs: dict[str, Any], first: int, start: int, end: int) -> dict[str, Any]:
    """The inputs for the positions from `start` to `end`, out of those for a pass that starts at `first`."""
    piece = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            is_mask = name == "attention_mask"
            piece[name] = value[:, :end] if is_mask else value.narrow(_TOKEN_AXES[name], start - first, end - start)
    return piece


def _joined(outputs: list[Any]) -> Any:
    """Hidden states run [batch, token, ...], and routers' logits [token, expert]."""
    last = outputs[-1]
    if isinstance(last, torch.Tensor) and last.ndim >= 2:
        return torch.cat(outputs, 0 if last.ndim == 2 else 1)
    if isinstance(last, tuple | list):
        return type(last)(_joined(list(each)) for each in zip(*outputs, strict=True))
    if isinstance(last, dict):
        for name in list(last):
            last[name] = _joined([each[name] for each in outputs])
    return last


class ResumableCache(DynamicCache):  # type: ignore[misc]
    """Keeps the points that were planned, and the latest. It does so only in passes that `begin` and `end` enclose."""

    is_compileable = False  # a compiled pass is not enclosed

    def __init__(self, config: Any, rules: Rules, planned: Iterable[int] = ()) -> None:
        super().__init__(config=config)
        self.rules, self._planned = rules, set(planned)
        self.points: dict[int, Tensors] = {}
        self.tracker: Any = None  # whose hooks enclose its passes; holding it keeps them in place
        # By layer: pieces of keys and values, which run from a window before the latest point to the last token.
        self._recent: dict[int, list[tuple[Any, ...]]] = {layer: [] for layer in rules.reach}
        self._first: int | None = None  # of the piece that is running
        self._outputs: list[Any] = []  # of the pieces before it
        self._seen = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tracker": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ResumableCache":
        twin: ResumableCache = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo), tracker=self.tracker)
        return twin

    def resume(self, tensors: Tensors, tokens: int) -> None:
        """After it has been filled from these."""
        self._recent = {layer: [tensors[Place(layer, "window")]] for layer in self._recent}
        self._seen = tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(super().get_seq_length(layer_idx))  # a recurrent layer gives a tensor, which it goes on changing

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *arguments: Any, **options: Any) -> Any:
        visible = super().update(key_states, value_states, layer_idx, *arguments, **options)
        if self._first is not None and layer_idx in self._recent:
            count = key_states.shape[2]
            # After a prefill the layer itself holds on to `visible`, so views of that cost no memory.
            new = (key_states, value_states) if count <= self.rules.step else (each[:, :, -count:] for each in visible)
            self._recent[layer_idx].append(tuple(each.detach() for each in new))
        return visible

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        is_stepping = self.rules.feeding == "stepping" and layer_idx is not None
        if is_stepping and any(self.layers[layer_idx].is_recurrent_states_initialized.values()):
            return _EVERY_TOKEN
        return int(super().get_recurrent_states_to_keep(layer_idx))

    def update_conv_state(self, conv_states: Any, layer_idx: int, state_idx: int = 0, **options: Any) -> Any:
        is_unsafe = self.rules.feeding == "singly" and self._first is None and conv_states.shape[-1] > 1
        if is_unsafe and self.has_previous_state(layer_idx, state_idx):
            raise InvalidError(
                "this model goes on from a state only one token at a time, and helixkv cannot divide this pass; "
                "give the uncompiled model plain ids, or give it no restored cache"
            )
        return super().update_conv_state(conv_states, layer_idx, state_idx, **options)

    def crop(self, tokens_to_remove: int) -> None:
        history, before = self.tracker and self.tracker.history(self), self.get_seq_length()
        super().crop(tokens_to_remove)
        length = self.get_seq_length()
        self.points = {position: point for position, point in self.points.items() if position <= length}
        if length < before:
            self._seen -= before - length
            for pieces in self._recent.values():
                pieces[:] = [tuple(torch.cat(each, 2)[:, :, : length - before] for each in zip(*pieces, strict=True))]
        if history:
            del history.tokens[length:]
            self.tracker.record(self, history)

    def _wanted(self, first: int, end: int) -> list[int]:
        latest = end // self.rules.step * self.rules.step
        return sorted(position for position in self._planned | {latest} if first < position <= end)

    @property
    def _records_past(self) -> bool:
        return any(getattr(layer, "record_past", False) for layer in self.layers)

    def _cuts(self, first: int, end: int) -> list[int]:
        # A draft is about to be cropped, and its layers count on one pass.
        cuts = self._wanted(first, end) if self.rules.has_states and not self._records_past else []
        if self.rules.feeding == "singly":
            cuts = list(range(first + 1 if first else min(cuts, default=end), end))
        return [position for position in cuts if position < end]

    def begin(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
        """Runs all but the last piece of a pass, and gives the inputs that are left."""
        first, count = self.get_seq_length(), _token_count(inputs)
        self._first, self._outputs = None, []
        if first != self._seen:  # it was fed or reset out of sight
            self.points, self._recent = {}, {layer: [] for layer in self._recent}
        cuts = self._cuts(first, first + count)
        if cuts and not _can_split(inputs, first, count):
            if self.rules.feeding == "singly":
                return inputs  # not enclosed, so refused if it meets a state
            cuts = []
        self._first = first
        for cut in cuts:
            self._outputs.append(forward(**_piece(inputs, first, self._first, cut)))
            self._keep_points(self._first, cut)
            self._first = cut
        return _piece(inputs, first, self._first, first + count) if cuts else inputs

    def end(self, output: Any) -> Any:
        """The whole pass's output, from that of its last piece."""
        if self._first is not None:
            self._keep_points(self._first, self.get_seq_length())
        outputs, self._outputs, self._first = self._outputs, [], None
        return _joined([*outputs, output]) if outputs else output

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        return self.end(forward(**self.begin(forward, inputs)))

    def _keep_points(self, first: int, end: int) -> None:
        self._seen = end
        if not (wanted := self._wanted(first, end)):
            return
        latest = wanted[-1]
        if self.rules.has_states:
            points = {end: copy_states(self)} if latest == end else {}
        else:
            points = {position: {} for position in wanted}
        for layer, pieces in self._recent.items():
            recent, reach = [torch.cat(each, 2) for each in zip(*pieces, strict=True)], self.rules.reach[layer]
            start = end - recent[0].shape[2] if recent else end
            pieces[:] = [kept := tuple(each[:, :, max(latest - reach - start, 0) :].clone() for each in recent)]
            for position, point in points.items():
                if position == latest:
                    window = tuple(each[:, :, : each.shape[2] - (end - latest)] for each in kept)
                else:
                    stretch = slice(max(position - reach - start, 0), position - start)
                    window = tuple(each[:, :, stretch].clone() for each in recent)
                point[Place(layer, "window")] = window
        if points:
            oldest = latest - self.rules.step * self._records_past  # a crop may undo the latest
            self.points = {
                at: point for at, point in self.points.items() if at in self._planned or at >= oldest
            } | points
