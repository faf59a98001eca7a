"""The counters give the hits and misses that clients saw, however they call."""

import random

import pytest
from support.binary import PATIENCE_S
from support.grpc_client import BLOCK_TOKENS, KIB, Client, pb
from support.served import Served, model_flags

BLOCK_BYTES, HEADS = 4 * KIB, 4


class Caller:
    """A request is a list of numbers, each of which stands for a block."""

    def __init__(self, client, opaque=False):
        self.client, self.opaque = client, opaque
        self.write_id = 0
        spec = pb.NamespaceSpec(opaque_block_bytes=BLOCK_BYTES)
        client.call("CreateNamespace", name="ns", spec=spec) if opaque else client.create(BLOCK_BYTES)

    def chain(self, blocks):
        if self.opaque:
            return pb.Chain(namespace="ns", keys=[b"%d" % block for block in blocks])
        return self.client.chain([block for block in blocks for _ in range(BLOCK_TOKENS)])

    def _blocks(self, tokens):
        return tokens if self.opaque else tokens // BLOCK_TOKENS

    def lookup(self, blocks):
        return self._blocks(self.client.call("Lookup", chain=self.chain(blocks)).matched_tokens)

    def get(self, request, **part):
        *_, last = self.client.call("Get", chain=self.chain(request), part=pb.Part(**part))
        return self._blocks(last.end.matched_tokens)

    def put(self, blocks, first=0, head=None):
        size = (len(blocks) - first) * BLOCK_BYTES // (1 if head is None else HEADS)
        request = pb.PutRequest(chain=self.chain(blocks), total_bytes=size, data=bytes(size))
        request.part.first_block = first
        if head is not None:
            request.MergeFrom(pb.PutRequest(part=pb.Part(first_head=head, heads=1), write_id=self.write_id))
        if size:
            self.client.stub.Put(iter([request]), timeout=PATIENCE_S)


# Each is a generator, so that requests can take turns. It yields its hits last.


def looks_up_then_gets(caller, prompt, reply, lookups=1):
    for _ in range(lookups):
        found = caller.lookup(prompt)
    yield
    found = found and caller.get(prompt[:found])
    yield
    caller.put(prompt + reply)
    yield found


def repeats_its_lookup(caller, prompt, reply):
    return looks_up_then_gets(caller, prompt, reply, lookups=4)


def looks_up_then_gets_all(caller, prompt, reply):
    caller.lookup(prompt)
    yield
    found = caller.get(prompt)
    yield
    caller.put(prompt)
    yield found


def only_gets(caller, prompt, reply):
    """And looks up before its put, as transformers does."""
    found = caller.get(prompt)
    yield
    caller.put(prompt + reply, caller.lookup(prompt + reply))
    yield found


def gets_ranges(caller, prompt, reply):
    found = sum(caller.get(prompt, first_block=at, blocks=min(5, len(prompt) - at)) for at in range(0, len(prompt), 5))
    caller.put(prompt + reply)
    yield found


def has_ranks(caller, prompt, reply):
    """As vLLM with twice as many ranks as heads: each loads in pieces, and looks up before it saves each chunk."""
    found = caller.lookup(prompt)
    yield
    for first in range(0, found, 8):
        for rank in range(2 * HEADS):
            caller.get(prompt[: min(first + 8, found)], first_block=first, first_head=rank // 2, heads=1)
    yield
    for end in [*range(found + 8, len(prompt), 8), len(prompt), len(prompt + reply)]:
        caller.write_id += 1
        chunk = (prompt + reply)[:end]
        for head in range(HEADS):
            caller.put(chunk, caller.lookup(chunk), head)
    yield found


def clients_rate(caller, pattern, at_once):
    """Of conversations: some new, some with a shared start, and some that go on or are asked again."""
    dice = random.Random(1)

    def fresh(most):
        return [dice.getrandbits(31) for _ in range(dice.randint(1, most))]

    shared, earlier, hits, asked = fresh(1) + fresh(12), [], 0, 0
    for _ in range(48 // at_once):
        batch = []
        for _ in range(at_once):
            prompt, reply = earlier.pop(dice.randrange(len(earlier))) if earlier else ([], [])
            prompt = dice.choice([fresh(20), shared + fresh(20), prompt + reply + fresh(6), prompt or fresh(20)])
            batch.append((prompt, fresh(6)))
        *_, found = zip(*(pattern(caller, *request) for request in batch), strict=True)
        hits, asked = hits + sum(found), asked + sum(len(prompt) for prompt, _ in batch)
        earlier += batch
    assert 0.2 < hits / asked < 0.9
    return hits / asked


def counted_rate(*clients):
    """As the dashboard has it."""
    stats = [client.stats() for client in clients]
    hits = sum(each[f"{tier}_hit_blocks"] for each in stats for tier in ["device", "dram", "disk"])
    return hits / (hits + sum(each["missed_blocks"] for each in stats))


@pytest.mark.parametrize("at_once", [1, 6])
@pytest.mark.parametrize(
    "pattern", [looks_up_then_gets, repeats_its_lookup, looks_up_then_gets_all, only_gets, gets_ranges, has_ranks]
)
def test_each_way_of_calling(helixkv, pattern, at_once):
    client = Client(helixkv.serve().address)
    assert clients_rate(Caller(client), pattern, at_once) == pytest.approx(counted_rate(client), abs=0.02)


@pytest.mark.parametrize("opaque", [False, True])
def test_blocks_that_were_evicted_are_missed_again(helixkv, opaque):
    client = Client(helixkv.serve(dram="256KiB").address)
    assert clients_rate(Caller(client, opaque), repeats_its_lookup, 1) == pytest.approx(counted_rate(client), abs=0.02)
    assert client.stats()["dram_evicted_blocks"] > 100


def test_a_pool_counts_each_block_once(pool):
    clients = [node.client for node in pool.start(3)]
    assert clients_rate(Caller(clients[0]), repeats_its_lookup, 1) == pytest.approx(counted_rate(*clients), abs=0.02)


def test_engines_count_a_prompt_once_wherever_its_blocks_were(pool, tiny_models):
    nodes = [pool.prepare(*model_flags(tiny_models["qwen2"])).start() for _ in range(2)]
    pool.await_members()
    cached = asked = 0
    for turn in range(1, 5):
        prompt = {"token_ids": [7] * (4 * turn * BLOCK_TOKENS + 1)}
        *_, last = Served(nodes[turn % 2].server).generate(prompt=prompt, max_tokens=1)
        cached, asked = cached + last.end.cached_tokens, asked + 4 * turn * BLOCK_TOKENS
    assert cached and cached / asked == pytest.approx(counted_rate(*(node.client for node in nodes)), abs=0.02)
