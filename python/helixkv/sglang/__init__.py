"""A HiCache storage back end for SGLang; docs/guides/sglang.md has the recipe."""

from ._storage import HelixKVStorage

__all__ = ["HelixKVStorage"]
