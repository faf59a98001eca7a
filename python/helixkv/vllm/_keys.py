"""Turns a request into a chain whose keys hold all that its KV depends on: tokens, salt, adapter and media."""

import hashlib
import os
from array import array
from typing import Any

import numpy as np

from .._connector import Space, adapter_digest, adapter_files, digest
from .._errors import InvalidError
from .._types import Chain
from ._compat import lookahead_tokens

_MAX_SALT_BYTES = 1024


class Adapters:
    """Digests of LoRA adapters' files. One thread at a time."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}
        self._replaced: set[int] = set()

    def digest(self, lora: Any) -> bytes:
        number, path = lora.lora_int_id, os.path.expanduser(lora.lora_path)
        known = self._known.get(number)
        files = adapter_files(path)
        version = [(file, (info := file.stat()).st_ino, info.st_size, info.st_ctime_ns) for file in files]
        if known and known[0] == version and number not in self._replaced:
            return known[1]
        if known:  # vLLM keeps what it loaded under that number, and may or may not read the files again
            self._replaced.add(number)
            raise InvalidError(f"{path} changed after vLLM loaded it; load it under a new name")
        value = adapter_digest(path)
        self._known[number] = version, value
        return value


def _salt(text: str | None) -> bytes:
    salt = (text or "").encode(errors="surrogatepass")
    # No text starts with that byte, so no other salt can pass for the digest.
    return salt if len(salt) <= _MAX_SALT_BYTES else b"\xff" + hashlib.sha256(salt).digest()


def has_keys(request: Any, config: Any) -> bool:
    """Whether what its KV depends on can be named."""
    # A streamed input takes back its last token, on which a draft's KV depends.
    if request.prompt_embeds is not None or (request.resumable and lookahead_tokens(config)):
        return False
    media = config.model_config.multimodal_config
    # With both of its own caches off, vLLM numbers media and does not hash them, and every process has those numbers.
    is_hashed = not media or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    return bool(is_hashed or not request.mm_features)


class Keys:
    """Made on a lookup's thread, since a long prompt takes a while to pack, and then read by any."""

    def __init__(self, request: Any, space: Space, weights: bytes, lookahead: int) -> None:
        """`weights` says how those in use differ from the model's, if they do."""
        self._request, self._space, self._weights, self._lookahead = request, space, weights, lookahead
        self._prompt = np.frombuffer(array("i", request.prompt_token_ids), np.uint32)
        self._salt = _salt(request.cache_salt)

    def _extras(self, tokens: int) -> dict[int, bytes]:
        facts: dict[int, list[object]] = {0: [self._weights]} if self._weights and tokens else {}
        for media in self._request.mm_features or ():
            place = media.mm_position
            if (first := max(place.offset - self._lookahead, 0)) < tokens:  # later blocks follow through their parents
                fact = (media.modality, media.identifier, place.offset, place.length)
                mask = () if place.is_embed is None else (hashlib.sha256(place.is_embed.numpy().tobytes()).digest(),)
                facts.setdefault(first // self._space.spec.step_tokens, []).append(fact + mask)
        return {block: digest(*each) for block, each in facts.items()}

    def chain(self, tokens: int, left_out: int = 0) -> Chain:
        """Of the KV of the request's first tokens. The caller must put back the first `left_out` of its list.

        A draft's KV also depends on the tokens after it. The chain then starts that much later, so that each key covers
        them, and the tokens that it leaves out go into the salt.
        """
        end, salt = tokens + self._lookahead, self._salt
        if self._lookahead:
            salt = hashlib.sha256(self._ids(0, self._lookahead).tobytes() + salt).digest()
        ids = self._ids(left_out + self._lookahead, end)
        return Chain(self._space.name, ids, salt=salt, extras=self._extras(tokens))

    def _ids(self, start: int, end: int) -> Any:
        if end <= len(self._prompt):
            return self._prompt[start:end]
        reply = self._request.all_token_ids[max(start, len(self._prompt)) : end]
        return np.concatenate([self._prompt[start:], np.array(reply, np.uint32)])
