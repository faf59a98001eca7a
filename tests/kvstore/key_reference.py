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


def group_bytes(kind, layers, kv_heads, head_dim, block_tokens, dtype, value_dim=0, window_tokens=0):
    kind = {"full": 1, "window": 2, "state": 3}[kind]
    return struct.pack(
        "<11I", kind, layers, kv_heads, head_dim, block_tokens, DTYPES[dtype], value_dim, 0, 1, window_tokens, 0
    )


def group_digest(fingerprint, groups, number):
    return sha256(
        b"helixkv groups\0" + struct.pack("<2I", number, len(groups)) + b"".join(groups) + fingerprint
    ).digest()


def group_key(step_key, number, later_blocks):
    value = number << 32 | later_blocks
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return struct.pack("<Q", struct.unpack_from("<Q", step_key)[0] ^ value ^ value >> 31) + step_key[8:]
