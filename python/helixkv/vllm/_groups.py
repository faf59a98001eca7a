"""Fits the workers' layers into the groups of a namespace, within the limits of docs/reference/groups.md."""

import dataclasses
import math

from .._errors import InvalidError
from .._layout import Layout
from .._types import Group, Spec
from ._messages import Format

_MAX_GROUPS, _MAX_LAYERS, _MAX_BLOCK_BYTES = 32, 1024, 64 << 20
_MAX_HEADS, _MAX_DIM, _MAX_BLOCK_TOKENS, _MAX_STEP_TOKENS = 1024, 65536, 16384, 65536


def _check(what: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidError(
            f"this model's cache has {count:,} {what}, and helixkv stores at most {most:,}; "
            "try another --block-size or fewer ranks, or run without the connector"
        )


def most_layers(group: Group) -> int:
    """How many such layers one group of a namespace can have."""
    _check("KV heads in a layer", group.kv_heads, _MAX_HEADS)
    _check("tokens in a block", group.block_tokens, _MAX_BLOCK_TOKENS)
    _check("values in a key", group.head_dim * (group.kind != "state"), _MAX_DIM)
    layer_bytes = Layout(Spec(groups=[dataclasses.replace(group, layers=1)]), 0).groups[0].block_bytes
    _check("bytes in one layer of a block", layer_bytes, _MAX_BLOCK_BYTES)
    return min(_MAX_BLOCK_BYTES // layer_bytes, _MAX_LAYERS)


def _join(formats: list[Format], by_cache_group: bool) -> list[list[Format]]:
    def kind(form: Format) -> tuple[int, str, str]:
        return form.cache_group * by_cache_group, repr(dataclasses.replace(form.group, layers=0)), form.layout

    groups: list[list[Format]] = []
    for form in sorted(formats, key=lambda form: (kind(form), form.cache_group)):
        last = groups[-1] if groups and kind(groups[-1][0]) == kind(form) else []
        if last and sum(each.group.layers for each in [*last, form]) <= most_layers(form.group):
            last.append(form)
        else:
            groups.append([form])
    return groups


def join_formats(formats: list[Format]) -> list[list[Format]]:
    """For each group of the namespace, the formats whose layers it has in turn.

    Pipeline stages join, so that their number does not matter. vLLM's groups join only if there are too many, since
    the server then has to hold each block until its last layers come.
    """
    groups = _join(formats, by_cache_group=True)
    if len(groups) > _MAX_GROUPS:
        groups = _join(formats, by_cache_group=False)
    _check("groups of layers", len(groups), _MAX_GROUPS)
    _check("tokens between resume points", math.lcm(*(form.group.block_tokens for form in formats)), _MAX_STEP_TOKENS)
    return groups
