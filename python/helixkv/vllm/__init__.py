"""An out-of-tree KV connector for vLLM; docs/guides/vllm.md has the recipe."""

from ._connector import HelixKVConnector

__all__ = ["HelixKVConnector"]
