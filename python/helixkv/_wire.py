"""The schema's messages, and their translation to and from the package's types."""

import dataclasses
import functools
from importlib import resources
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from xxhash import xxh3_64_intdigest

from ._errors import DamagedError, InvalidError
from ._types import Bytes, Chain, Context, Dtype, Group, GroupDtype, GroupKind, Match, Namespace, Part, Spec, Tier

Message = Any
_DTYPES: tuple[Dtype | None, ...] = (None, *get_args(Dtype))
_GROUP_DTYPES: tuple[GroupDtype | None, ...] = (None, *get_args(GroupDtype))
_KINDS: tuple[GroupKind | None, ...] = (None, *get_args(GroupKind))
_TIERS: tuple[Tier | None, ...] = (None, *get_args(Tier))


def _load() -> SimpleNamespace:
    """Not generated code, which needs a protobuf as new as its generator, and clashes with a program's own stubs."""
    pool = descriptor_pool.DescriptorPool()
    compiled = (resources.files(__package__) / "_schema.binpb").read_bytes()
    schema = pool.AddSerializedFile(descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0].SerializeToString())
    return SimpleNamespace(**{n: message_factory.GetMessageClass(t) for n, t in schema.message_types_by_name.items()})


pb = _load()
_CHECKSUM_TAG = b"\xf9\x7f"  # of a fixed64 in field 2047, which at a message's start covers the rest of it
_DATA_CHECKSUM_TAG, _DATA_TAG, _TOKENS_TAG = b"\x71", b"\x7a", b"\x12"


def _field_head(tag: bytes, size: int) -> bytes:
    """What goes before a field of that many bytes."""
    while size > 127:
        tag += bytes([size & 127 | 128])
        size >>= 7
    return tag + bytes([size])


def data_message(data: Bytes) -> bytes:
    """An encoded PutRequest. protobuf would copy the bytes three times."""
    checksum = xxh3_64_intdigest(data.data).to_bytes(8, "little")
    return b"".join((_DATA_CHECKSUM_TAG, checksum, _field_head(_DATA_TAG, data.size), data.data))


def stripe_message(data: Bytes) -> bytes:
    return b"".join((_field_head(_DATA_TAG, data.size), data.data))


def encode(message: Message | bytes) -> bytes:
    """With a checksum of all of it, unless it is encoded already."""
    if isinstance(message, bytes):
        return message
    body: bytes = message.SerializeToString()
    return _CHECKSUM_TAG + xxh3_64_intdigest(body).to_bytes(8, "little") + body


def _data_at(received: bytes, start: int) -> Bytes | None:
    """With no copy, if the message is only `data` from there on."""
    for end in range(start + 2, min(start + 6, len(received))):
        if received[end - 1] < 128:
            is_data = received[start:end] == _field_head(_DATA_TAG, len(received) - end)
            return np.frombuffer(received, np.uint8, offset=end) if is_data else None
    return None


def verified(data: Bytes, checksum: int) -> Bytes:
    if xxh3_64_intdigest(data.data) != checksum:
        raise DamagedError("the network damaged the blocks: they do not match their checksum")
    return data


def decode(kind: Any, received: bytes) -> Message | Bytes:
    """A GetResponse with `data` has nothing else, and so gives just those bytes. A StripeMessage's are not verified."""
    if kind is pb.StripeMessage and (data := _data_at(received, 0)) is not None:
        return data
    if (
        received.startswith(_DATA_CHECKSUM_TAG)
        and kind is pb.GetResponse
        and (data := _data_at(received, 9)) is not None
    ):
        return verified(data, int.from_bytes(received[1:9], "little"))
    if received.startswith(_CHECKSUM_TAG):
        checksum, received = int.from_bytes(received[2:10], "little"), received[10:]
        if checksum != xxh3_64_intdigest(received):
            raise DamagedError(f"the network damaged a {kind.__name__}: it does not match its checksum")
    try:
        message = kind.FromString(received)
    except DecodeError:
        raise DamagedError(f"the network damaged a {kind.__name__}: it cannot be read") from None
    if kind is pb.StripeMessage:
        return np.frombuffer(message.data, np.uint8)
    if kind is pb.GetResponse and (message.data or (message.checksum and not message.stripe)):
        return verified(np.frombuffer(message.data, np.uint8), message.checksum)
    return message


def _number_of(what: str, value: str | None, choices: tuple[str | None, ...]) -> int:
    if value not in choices:
        raise InvalidError(f"{what} is {value!r}; give one of {', '.join(filter(None, choices))}")
    return choices.index(value)


def tier_message(tier: Tier | None) -> int:
    return _number_of("pin", tier, _TIERS)


def ttl_ms(ttl: float) -> int:
    if not 0 <= ttl < 1e12:
        raise InvalidError(f"ttl is {ttl}; give seconds, or 0 for ever")
    return int(-(-ttl * 1000 // 1))


def _group_message(group: Group) -> Message:
    return pb.Group(**vars(group) | {"kind": _KINDS.index(group.kind), "dtype": _GROUP_DTYPES.index(group.dtype)})


def _read_group(message: Message) -> Group:
    if not (0 < message.kind < len(_KINDS) and 0 < message.dtype < len(_GROUP_DTYPES)):
        raise InvalidError("a namespace has a kind of layer group that this release lacks; upgrade the helixkv package")
    fields = {field.name: getattr(message, field.name) for field in dataclasses.fields(Group)}
    return Group(**fields | {"kind": _KINDS[message.kind], "dtype": _GROUP_DTYPES[message.dtype]})


def spec_message(spec: Spec) -> Message:
    if spec.groups:
        return pb.NamespaceSpec(groups=map(_group_message, spec.layer_groups), fingerprint=spec.fingerprint)
    fields = dataclasses.asdict(spec) | {"dtype": _number_of("dtype", spec.dtype, _DTYPES)}
    if spec.opaque_block_bytes and (spec.layers, spec.kv_heads, spec.block_tokens) == (1, 1, 1):  # as it reads back
        fields |= {"layers": 0, "kv_heads": 0, "block_tokens": 0}
    return pb.NamespaceSpec(**fields)


def read_spec(message: Message) -> Spec:
    return _unpack_spec(message.SerializeToString())


@functools.lru_cache(64)
def _unpack_spec(packed: bytes) -> Spec:
    """Every get describes its namespace again."""
    message = pb.NamespaceSpec.FromString(packed)
    fields = {field.name: getattr(message, field.name) for field in dataclasses.fields(Spec)}
    fields["dtype"] = _DTYPES[message.dtype] if message.dtype < len(_DTYPES) else None
    fields["groups"] = map(_read_group, message.groups)
    return Spec(**fields)


def read_namespace(message: Message) -> Namespace:
    spec = read_spec(message.spec)
    return Namespace(name=message.name, spec=spec, block_bytes=message.block_bytes, blocks=message.blocks)


def _packed_tokens(tokens: Any) -> bytes:
    """Field 2 of a Chain, which is many times faster to parse than to fill one id at a time."""
    ids = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or int(np.bitwise_or.reduce(ids)) >> 32)):
        raise InvalidError("tokens must be one list of integers from 0 to 4,294,967,295")
    return _field_head(_TOKENS_TAG, 4 * ids.size) + ids.astype("<u4").tobytes()


def chain_message(chain: Chain) -> Message:
    message = pb.Chain(
        namespace=chain.namespace,
        salt=chain.salt.encode() if isinstance(chain.salt, str) else chain.salt,
        context=chain.context,
        extras=[pb.BlockExtra(block=block, value=value) for block, value in sorted(chain.extras.items())],
        keys=chain.keys,
        parent_key=chain.parent_key,
    )
    message.MergeFromString(_packed_tokens(chain.tokens))
    return message


def read_chain(message: Message) -> Chain:
    return Chain(message.namespace, np.array(message.token_ids, np.int64), salt=message.salt, context=message.context)


def part_message(part: Part | None) -> Message:
    return pb.Part(**vars(part) | {"groups": [vars(each) for each in part.group_parts]}) if part else pb.Part()


def read_match(message: Message) -> Match:
    names = ("device_tokens", "dram_tokens", "disk_tokens", "pool_tokens", "object_tokens")
    tiers = {name: getattr(message, name) for name in names}
    return Match(tokens=message.matched_tokens, full_tokens=message.full_tokens, **tiers)


def read_context(message: Message) -> Context:
    return Context(
        name=message.name,
        namespace=message.namespace,
        tokens=message.tokens,
        size_bytes=message.size_bytes,
        pin=_TIERS[message.pin] or "disk",
        created=message.created_unix_ms / 1000,
        expires=message.expires_unix_ms / 1000 or None,
    )
