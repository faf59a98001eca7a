"""Our clients, with their default settings, behind a relay that flips bits."""

import json
import math
import struct

import helixkv as hx
import pytest
from support.grpc_client import BLOCK_TOKENS, KIB, Client, context
from support.relay import Relay

BLOCK_BYTES, BLOCKS = 360 * KIB, 8
TOKENS, DATA = context(BLOCKS, BLOCK_BYTES)
IN_DATA = DATA[2_000_000:2_000_008]
IN_TOKENS = struct.pack("<2I", *TOKENS[20:22])
# What the relay makes of them.
OTHER_TOKENS = [*TOKENS[:20], TOKENS[20] ^ 1, *TOKENS[21:]]


class Python:
    error = hx.Error

    def __init__(self, helixkv, address):
        self.client = hx.Client(address, local=False)

    def put(self):
        self.client.put(hx.Chain("ns", TOKENS), DATA)

    def get(self):
        return self.client.get(hx.Chain("ns", TOKENS)).data.tobytes()


class Command:
    error = AssertionError

    def __init__(self, helixkv, address):
        self.helixkv = helixkv
        self.flags = ["--server", address, "--namespace=ns", "--tokens=tokens", "--grpc-only"]
        (helixkv.directory / "tokens").write_text(json.dumps(TOKENS))
        (helixkv.directory / "in").write_bytes(DATA)

    def put(self):
        self.helixkv.run("put", *self.flags, "--data=in")

    def get(self):
        self.helixkv.run("get", *self.flags, "--out=out")
        return (self.helixkv.directory / "out").read_bytes()


@pytest.fixture(params=[Python, Command])
def parties(request, helixkv):
    """A client with a sound link, the relay, and the client under test."""
    server = helixkv.serve()
    direct = Client(server.address)
    direct.create(BLOCK_BYTES)
    relay = Relay(int(server.address.rpartition(":")[2]))
    yield direct, relay, request.param(helixkv, relay.address)
    relay.close()


def test_one_flip_in_the_blocks_costs_only_a_second_try(parties):
    direct, relay, client = parties
    relay.marker, relay.max_flips = IN_DATA, 1
    client.put()
    assert relay.flips == 1 and direct.exact_prefix(TOKENS, DATA) == BLOCKS
    relay.max_flips = 2
    assert (client.get() == DATA, relay.flips) == (True, 2)


def test_a_link_that_keeps_flipping_bits_is_an_error(parties):
    direct, relay, client = parties
    relay.marker = IN_DATA
    with pytest.raises(client.error, match="the network damaged"):
        client.put()
    assert direct.exact_prefix(TOKENS, DATA) < BLOCKS
    direct.put(TOKENS, DATA)
    with pytest.raises(client.error, match="the network damaged"):
        client.get()


def test_a_flip_in_the_tokens_neither_stores_nor_fetches_another_prompts_blocks(parties):
    direct, relay, client = parties
    relay.marker = IN_TOKENS
    with pytest.raises(client.error, match="the network damaged"):
        client.put()
    assert direct.lookup(OTHER_TOKENS).matched_tokens == 0
    direct.put(OTHER_TOKENS, bytes(len(DATA)))
    with pytest.raises(client.error, match="the network damaged"):
        client.get()


def test_a_flip_in_a_response_is_noticed(helixkv):
    server = helixkv.serve(disk="16MiB")
    direct = Client(server.address)
    direct.create(BLOCK_BYTES)
    relay = Relay(int(server.address.rpartition(":")[2]))
    with hx.Client(relay.address, local=False) as client:
        client.create_context("doc", hx.Chain("ns", TOKENS), DATA)
        relay.marker, relay.max_flips = IN_TOKENS, 1
        assert (client.get_context("doc")[1].tokens.tolist(), relay.flips) == (TOKENS, 1)
    relay.max_flips = math.inf
    assert "the network damaged" in helixkv.error("context", "export", "doc", "--out=doc", "--server", relay.address)
    assert direct.lookup(TOKENS).matched_tokens == BLOCKS * BLOCK_TOKENS
    relay.close()
