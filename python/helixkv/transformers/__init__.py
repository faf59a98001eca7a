"""Saves a transformers model's KV cache in helixkv, and restores the longest cached prefix of a prompt."""

from ._prefix_cache import PrefixCache

__all__ = ["PrefixCache"]
