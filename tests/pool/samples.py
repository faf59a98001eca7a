"""Contexts of several shards, known by their seeds."""

import functools

import grpc
from support.grpc_client import KIB, Client, context
from support.pool import Node, Pool, get_context, put_context

BLOCK_BYTES, SHARD_BLOCKS = 4 * KIB, 64
BLOCKS = 3 * SHARD_BLOCKS + 8
SIZE = BLOCKS * BLOCK_BYTES
Code = grpc.StatusCode


@functools.lru_cache(64)
def sample(seed: int, blocks: int = BLOCKS) -> tuple[list[int], bytes]:
    return context(blocks, BLOCK_BYTES, seed)


def start(pool: Pool, count: int = 3, *flags: object, **budgets: str) -> list[Node]:
    """With the namespace ns."""
    nodes = pool.start(count, *flags, **budgets)
    nodes[0].client.create(BLOCK_BYTES)
    return nodes


def put_contexts(client: Client, seeds: range) -> None:
    for seed in seeds:
        put_context(client, f"c{seed}", *sample(seed))


def holds(client: Client, name: str, seed: int) -> bool:
    return get_context(client, name) == sample(seed)


def check_contexts(nodes: list[Node], seeds: range) -> None:
    for node in nodes:
        for seed in seeds:
            assert holds(node.client, f"c{seed}", seed), f"wrong bytes for c{seed} from {node.address}"


def names(client: Client) -> list[str]:
    return [each.name for each in client.call("ListContexts").contexts]


def is_on_disk(node: Node, stored: bytes) -> bool:
    """In any file of its data directory."""
    for path in node.binary.data_dir.rglob("*"):
        try:
            if path.is_file() and stored in path.read_bytes():
                return True
        except FileNotFoundError:
            continue
    return False
