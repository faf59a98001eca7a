"""A client for helixkv, which stores the KV cache of LLM prompts and gives back the exact bytes or a miss."""

import pkgutil

from ._async_client import AsyncClient
from ._client import Client
from ._errors import (
    BusyError,
    DeadlineError,
    DeniedError,
    Error,
    ExistsError,
    InvalidError,
    NoSpaceError,
    NotFoundError,
    UnavailableError,
)
from ._layout import Fetched, GroupLayout, GroupView, Layout
from ._model import model_spec
from ._types import Chain, Context, Group, GroupPart, Match, Namespace, Part, Spec, Stored, Tls

# Stubs that a program generates from the schema are `helixkv.v1`, and must still be found.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AsyncClient",
    "BusyError",
    "Chain",
    "Client",
    "Context",
    "DeadlineError",
    "DeniedError",
    "Error",
    "ExistsError",
    "Fetched",
    "Group",
    "GroupLayout",
    "GroupPart",
    "GroupView",
    "InvalidError",
    "Layout",
    "Match",
    "Namespace",
    "NoSpaceError",
    "NotFoundError",
    "Part",
    "Spec",
    "Stored",
    "Tls",
    "UnavailableError",
    "model_spec",
]
