"""A secondary tier for vLLM's own offloading; docs/guides/vllm.md has the recipe."""

from ._manager import HelixKVTier

__all__ = ["HelixKVTier"]
