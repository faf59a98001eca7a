"""A plain model of layer groups, from docs/reference/groups.md alone, and a stock client's calls for them."""

import hashlib
import math
import struct
from dataclasses import asdict, dataclass

from support.binary import PATIENCE_S
from support.grpc_client import MIB, Client, pb

VALUE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "fp8": 1, "bytes": 1}


@dataclass(frozen=True)
class Group:
    kind: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str = "fp16"
    block_tokens: int = 16
    value_dim: int = 0
    latent_dim: int = 0
    keys_only: bool = False
    compress_ratio: int = 1
    window_tokens: int = 0
    chunked: bool = False

    def message(self):
        return pb.Group(
            **asdict(self) | {"kind": f"GROUP_KIND_{self.kind.upper()}", "dtype": f"DTYPE_{self.dtype.upper()}"}
        )

    @property
    def head_bytes(self):
        one_plane = self.kind == "state" or self.keys_only or self.latent_dim
        planes = [self.head_dim] if one_plane else [self.head_dim, self.value_dim or self.head_dim]
        entries = 1 if self.kind == "state" else self.block_tokens // self.compress_ratio
        return entries * sum(dim * VALUE_BYTES[self.dtype] + 4 * (self.dtype == "fp8") for dim in planes)

    def needs(self, position):
        """The blocks that hold any token which the next one attends to."""
        start = {"full": 0, "state": position - 1, "window": position - self.window_tokens}[self.kind]
        if self.chunked:
            start = position // self.window_tokens * self.window_tokens
        return sorted({token // self.block_tokens for token in range(max(start, 0), position)})


# Like gpt-oss, like Qwen3.5, and every feature at once with the full groups last.
SLIDING = [Group("full", 3, 2, 64), Group("window", 3, 2, 64, window_tokens=40)]
RECURRENT = [Group("full", 2, 2, 64, "bf16"), Group("state", 3, 4, 1024, "fp32"), Group("state", 3, 1, 75, "bf16")]
MIXED = [
    Group("window", 2, 2, 24, "fp8", block_tokens=4, value_dim=8, window_tokens=21),
    Group("state", 2, 3, 33, "bytes", block_tokens=8),
    Group("window", 1, 2, 8, block_tokens=8, window_tokens=96, chunked=True),
    Group("full", 2, 1, 72, block_tokens=24, latent_dim=64, compress_ratio=4),
    Group("full", 3, 1, 16, "fp8", block_tokens=6, keys_only=True),
]
STATE_ONLY = [Group("state", 2, 2, 512, "fp32")]


class Model:
    """What a store that never evicts would hold. Each block's bytes follow from all the tokens up to its end."""

    def __init__(self, groups, name="ns"):
        self.groups, self.name = groups, name
        self.step = math.lcm(*(group.block_tokens for group in groups))
        self.stored = set()

    def spec(self):
        return pb.NamespaceSpec(groups=[group.message() for group in self.groups])

    def identity(self, tokens, number, block):
        step_end = -(-(block + 1) * self.groups[number].block_tokens // self.step) * self.step
        return number, block, tuple(tokens[:step_end])

    def blocks(self, position, first_token=0, numbers=None):
        """(group, block) for all that it takes to resume there, in the order of the bytes."""
        return [
            (number, block)
            for number, group in enumerate(self.groups)
            for block in group.needs(position)
            if block * group.block_tokens >= first_token and (numbers is None or number in numbers)
        ]

    def row(self, tokens, number, block, layer, heads=None):
        group = self.groups[number]
        seed = struct.pack(
            f"<3I{(block + 1) * group.block_tokens}I", number, block, layer, *tokens[: (block + 1) * group.block_tokens]
        )
        heads = range(group.kv_heads) if heads is None else heads
        return b"".join(hashlib.shake_128(seed + bytes([head])).digest(group.head_bytes) for head in heads)

    def data(self, tokens, position=None, first_token=0, numbers=None):
        position = len(tokens) // self.step * self.step if position is None else position
        return b"".join(
            self.row(tokens, number, block, layer)
            for number, block in self.blocks(position, first_token, numbers)
            for layer in range(self.groups[number].layers)
        )

    def add(self, tokens, first_token=0):
        for number, block in self.blocks(len(tokens) // self.step * self.step, first_token):
            if (
                self.groups[number].kind != "full"
                or not block
                or self.identity(tokens, number, block - 1) in self.stored
            ):
                self.stored.add(self.identity(tokens, number, block))

    def delete(self, tokens, first_token):
        for number, group in enumerate(self.groups):
            for block in range(
                first_token // group.block_tokens, len(tokens) // self.step * self.step // group.block_tokens
            ):
                self.stored.discard(self.identity(tokens, number, block))

    def match(self, tokens, numbers=None):
        return max(
            position
            for position in range(0, len(tokens) + 1, self.step)
            if all(self.identity(tokens, *block) in self.stored for block in self.blocks(position, 0, numbers))
        )


class GroupClient(Client):
    def create_groups(self, model):
        return self.call("CreateNamespace", name=model.name, spec=model.spec()).namespace

    def put_data(self, model, tokens, data, **fields):
        head = pb.PutRequest(chain=self.chain(tokens, model.name), total_bytes=len(data), **fields)
        rest = [pb.PutRequest(data=data[offset : offset + MIB]) for offset in range(0, len(data), MIB)]
        return self.stub.Put(iter([head, *rest]), timeout=PATIENCE_S)

    def save(self, model, tokens, first_token=0, **fields):
        """Stores the resume point at the tokens' end, here and in the model."""
        part = pb.Part(first_block=first_token // model.step)
        result = self.put_data(model, tokens, model.data(tokens, first_token=first_token), part=part, **fields)
        model.add(tokens, first_token)
        return result

    def resume(self, model, tokens, first_token=0, chain=None):
        """The position that a Get reaches, having checked every byte."""
        for _ in range(len(tokens) + 1):
            part = pb.Part(first_block=first_token // model.step)
            responses = list(self.call("Get", chain=chain or self.chain(tokens, model.name), part=part))
            if not responses[-1].end.lost:
                break
        position = first_token + responses[-1].end.matched_tokens
        exact = b"".join(response.data for response in responses) == model.data(tokens, position, first_token)
        assert exact, f"wrong bytes at position {position}"
        return position
