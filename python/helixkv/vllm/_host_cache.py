"""Has vLLM's CPU back end allocate its KV cache in memory that a server on this host can map."""

import logging
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._errors import Error
from .._shared import Buffer

log = logging.getLogger("vllm.helixkv")


class HostCache(TorchFunctionMode):
    """Around the allocation, which is one of plain bytes. A cache that is made in any other way is staged."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Buffer] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        is_cache = function is torch.zeros and [*map(type, arguments)] == [int] and options.get("dtype") == torch.int8
        if is_cache and arguments[0] and str(options.get("device")) == "cpu":
            try:
                self.buffers.append(buffer := Buffer(arguments[0]))
                return torch.frombuffer(buffer, dtype=torch.int8)
            except (OSError, Error) as error:
                log.info("helixkv: the KV cache cannot be shared: %s", error)
        return function(*arguments, **options)
