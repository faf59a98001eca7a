"""The kinds of cache layer that transformers has: which tensors each keeps, and how they are put back."""

from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, cache_utils

from .._errors import InvalidError

# Exactly these: a subclass may keep more, or keep it in another way.
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    "DummyLayer",
}
STATES = ("conv_states", "recurrent_states", "compression_tails")


class Place(NamedTuple):
    """Where a cache keeps something."""

    layer: int
    name: str  # "full" or "window" for keys and values, or else the layer's attribute
    key: int | str = ""  # in that attribute


# Keys and values, or compressed keys alone, as [batch, head, entry, dim]; or one state, in its own shape.
Tensors = dict[Place, tuple[Any, ...]]


def check_kinds(cache: Any) -> None:
    if not isinstance(cache, DynamicCache):
        raise InvalidError(f"helixkv stores only a DynamicCache, and this is a {type(cache).__name__}")
    for number, layer in enumerate(cache.layers):
        kind = type(layer)
        if kind.__module__ != cache_utils.__name__ or kind.__name__ not in _KNOWN_LAYERS:
            raise InvalidError(f"helixkv cannot store a {kind.__name__}, which is layer {number} of the cache")


def is_plain(cache: Any) -> bool:
    """Whether all of its layers are full attention."""
    return all(type(layer) is cache_utils.DynamicLayer for layer in cache.layers)


def tensors_of(cache: Any) -> Tensors:
    """A layer that shares another's KV has none."""
    found: Tensors = {}
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            found[Place(number, "window" if layer.is_sliding else "full")] = layer.keys, layer.values
        for key, tensor in getattr(layer, "compressed_states", {}).items():
            found[Place(number, "compressed_states", key)] = (tensor[:, None],)
        for name in STATES:
            for key, tensor in getattr(layer, name, {}).items():
                if tensor is not None:
                    found[Place(number, name, key)] = (tensor,)
    return found


def copy_states(cache: Any) -> Tensors:
    """They are overwritten by the next pass."""
    copies: Tensors = {}
    for place, (tensor, *_) in tensors_of(cache).items():
        if place.name == "conv_states":  # it is longer while the layer records its past
            tensor = tensor[..., -cache.layers[place.layer].conv_kernel_size[place.key] :]
        if place.name in STATES:
            copies[place] = (tensor.detach().clone(),)
    return copies


def _last(tensor: Any, count: int) -> Any:
    """What a chunked layer lacks is before its chunk, where the mask hides it."""
    missing = count - tensor.shape[2]
    return torch.nn.functional.pad(tensor, (0, 0, missing, 0)) if missing > 0 else tensor[:, :, -missing:]


def fill(cache: Any, tensors: Tensors, tokens: int) -> None:
    """Makes an empty cache the one after that many tokens. It takes the tensors over."""
    for place, own in tensors.items():
        layer = cache.layers[place.layer]
        if place.name == "window":
            own = tuple(_last(tensor, min(tokens, layer.sliding_window - 1)) for tensor in own)
            layer.cumulative_length = tokens
        if place.name in ("full", "window"):
            layer.lazy_initialization(*own)
            layer.keys, layer.values = own
        elif place.name == "compressed_states":
            layer.compressed_states[place.key] = own[0][:, 0]
        elif place.name == "compression_tails":
            layer.compression_tails[place.key] = own[0]
        else:
            update = layer.update_conv_state if place.name == "conv_states" else layer.update_recurrent_state
            update(own[0], place.key)
            layer.has_previous_state[place.key] = True
            layer.cumulative_length_linear.fill_(tokens)
