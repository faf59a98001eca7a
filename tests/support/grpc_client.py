"""A client that shares no code with helixkv: stock grpcio, with stubs that grpcio-tools generates from the schema."""

import functools
import random
import sys
from pathlib import Path

import grpc
from support.binary import PATIENCE_S

sys.path.append(str(Path(__file__).parents[2] / "proto"))
pb, services = grpc.protos_and_services("helixkv/v1/store.proto")

KIB, MIB = 1 << 10, 1 << 20
BLOCK_TOKENS = 16


def spec_of(block_bytes):
    """A geometry whose blocks have this size, a multiple of 4 KiB."""
    return pb.NamespaceSpec(layers=4, kv_heads=4, head_dim=block_bytes // 1024, dtype=pb.DTYPE_FP16)


def context(blocks, block_bytes, seed=0):
    """Tokens and bytes. Contexts with different seeds share nothing."""
    generator = random.Random(seed)
    data = b"".join(generator.randbytes(block_bytes) for _ in range(blocks))
    return [generator.getrandbits(32) for _ in range(blocks * BLOCK_TOKENS)], data


def part_of(data, blocks, layers, heads, shape, by_layer=False):
    """The bytes of some blocks, layers and heads, given as ranges. `shape` counts all three in `data`."""
    size = len(data) // (shape[0] * shape[1] * shape[2])
    rows = [(block, layer) for block in blocks for layer in layers]
    if by_layer:
        rows.sort(key=lambda row: row[1])
    cells = ((block * shape[1] + layer) * shape[2] + head for block, layer in rows for head in heads)
    return b"".join(data[cell * size : (cell + 1) * size] for cell in cells)


class Client:
    def __init__(self, address, options=(), token: str | None = None, tls: grpc.ChannelCredentials | None = None):
        options = [("grpc.enable_http_proxy", 0), *options]
        self.channel = grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)
        self.stub = services.StoreStub(self.channel)
        if token is not None:
            for name, method in list(vars(self.stub).items()):
                setattr(self.stub, name, functools.partial(method, metadata=[("authorization", f"Bearer {token}")]))

    def call(self, method, **fields):
        return getattr(self.stub, method)(getattr(pb, method + "Request")(**fields), timeout=PATIENCE_S)

    def create(self, block_bytes, name="ns"):
        space = self.call("CreateNamespace", name=name, spec=spec_of(block_bytes)).namespace
        assert space.block_bytes == block_bytes

    @staticmethod
    def chain(tokens, namespace="ns", salt=b""):
        return pb.Chain(namespace=namespace, token_ids=tokens, salt=salt)

    def put_requests(self, tokens, data, durable=False, chunk=MIB, **chain):
        yield pb.PutRequest(chain=self.chain(tokens, **chain), total_bytes=len(data), durable=durable)
        for offset in range(0, len(data), chunk):
            yield pb.PutRequest(data=data[offset : offset + chunk])

    def put(self, tokens, data, **options):
        return self.stub.Put(self.put_requests(tokens, data, **options), timeout=PATIENCE_S)

    def get(self, tokens, **chain):
        """The matched tokens' count, and their bytes."""
        responses = list(self.call("Get", chain=self.chain(tokens, **chain)))
        assert [response.HasField("end") for response in responses] == [False] * (len(responses) - 1) + [True]
        return responses[-1].end.matched_tokens, b"".join(response.data for response in responses)

    def exact_prefix(self, tokens, data, **chain):
        """How many of the context's blocks a Get returns, having checked every byte."""
        matched_tokens, got = self.get(tokens, **chain)
        assert matched_tokens % BLOCK_TOKENS == 0
        # Not in the assertion, where a failure would have pytest compare and print megabytes.
        exact = got == data[: len(data) * matched_tokens // len(tokens)]
        assert exact, f"wrong bytes for {matched_tokens} tokens"
        return matched_tokens // BLOCK_TOKENS

    def lookup(self, tokens, **chain):
        return self.call("Lookup", chain=self.chain(tokens, **chain))

    def stats(self):
        return dict(self.call("Stats").metrics)


def failure(call, *arguments, **options):
    """The status code and text that a call fails with."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("the call succeeded")
