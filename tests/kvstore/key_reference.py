"""Keys as docs/reference/formats.md specifies them, with hashlib alone."""

import struct
from hashlib import sha256

DTYPES = {"fp16": 1, "bf16": 2, "fp32": 3, "fp8": 4, "opaque": 255}


def name_fingerprint(name):
    return sha256(b"helixkv name\0" + name.encode()).digest()


def namespace_digest(fingerprint, layers, kv_heads, head_dim, block_tokens, dtype, latent_dim=0):
    numbers = struct.pack("<5I2H", 1, layers, kv_heads, head_dim, block_tokens, DTYPES[dtype], latent_dim)
    return sha256(b"helixkv namespace\0" + numbers + fingerprint + struct.pack("<I", 0)).digest()


def root(digest, salt=b""):
    return sha256(b"helixkv root\0" + digest + salt).digest()


def child(parent, tokens, extra=b""):
    return sha256(parent + struct.pack(f"<{len(tokens)}I", *tokens) + extra).digest()


def opaque_key(root_key: bytes, key: bytes) -> bytes:
    return sha256(b"helixkv opaque\0" + root_key + key).digest()
