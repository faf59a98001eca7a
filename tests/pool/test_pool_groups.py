"""Layer groups in a pool, against the plain model in support/groups.py."""

import functools
import json
import random
from dataclasses import replace

import helixkv as hx
import pytest
from pool.load import patiently
from pool.samples import Code, is_on_disk, names
from support.binary import PATIENCE_S, Binary, wait_until
from support.groups import Group, GroupClient, Model
from support.grpc_client import MIB, failure, pb
from support.pool import REDIAL, Pool
from support.tenants import tenant, token_of, write_tenants

# Their steps are short, so a few hundred tokens are several shards. The long windows reach into earlier ones.
FULL, STATE = Group("full", 2, 2, 16, block_tokens=2), Group("state", 2, 2, 64, "fp32", block_tokens=2)
SLIDING = [FULL, Group("window", 2, 2, 16, block_tokens=2, window_tokens=151)]
RECURRENT = [FULL, STATE]
MIXED = [
    Group("window", 2, 2, 24, "fp8", block_tokens=1, value_dim=8, window_tokens=21),
    replace(STATE, block_tokens=4),
    Group("window", 1, 2, 8, block_tokens=2, window_tokens=300, chunked=True),
    Group("full", 2, 1, 72, block_tokens=4, latent_dim=64, compress_ratio=4),
    Group("full", 1, 1, 16, "fp8", block_tokens=2, keys_only=True),
]
SHAPES = {"sliding": SLIDING, "recurrent": RECURRENT, "mixed": MIXED, "state_only": [STATE]}
each_shape = pytest.mark.parametrize("groups", SHAPES.values(), ids=SHAPES)
TOKENS = list(range(1000, 1560))


def client_of(node, **access):
    return GroupClient(node.address, REDIAL, **access)


def named(name, **options):
    return {"context": pb.ContextOptions(name=name, **options)}


def read_context(client, model, name):
    """Its length, having checked every byte."""
    found = next(client.call("GetContext", name=name))
    assert found.match.matched_tokens == found.context.tokens // model.step * model.step
    return client.resume(model, list(found.chain.token_ids), chain=found.chain)


def blocks_in(clients, model):
    return sum(client.call("GetNamespace", name=model.name).namespace.blocks for client in clients)


def named_bytes(node):
    return sum(member.named_bytes for member in node.status().members)


def await_contact(pool):
    """Until no member passes over another that runs."""
    addresses = {node.address for node in pool.running}
    for node in pool.running:
        wait_until(lambda node=node: {each.address for each in node.status().members if each.reachable} == addresses)


@pytest.fixture(scope="module")
def nodes(build_dir, tmp_path_factory):
    """Three with a share and one without, for the tests in which none fails."""
    pool = Pool(build_dir / "helixkv", tmp_path_factory.mktemp("pool"))
    try:
        yield pool.start(3, dram="192MiB", disk="512MiB") + pool.start(1, disk="0")
    finally:
        pool.close()


@pytest.fixture
def clients(nodes):
    """Each test has the namespace ns to itself."""
    clients = [client_of(node) for node in nodes]
    yield clients
    for name in names(clients[0]):
        clients[0].call("DeleteContext", name=name)
    clients[0].call("DeleteNamespace", name="ns")


def create(client, groups):
    model = Model(groups)
    client.create_groups(model)
    return model


def converse(generator, model, clients, seen, **put):
    """One request of a random conversation, with each call through another member."""
    base = generator.choice(seen)
    base = base if generator.random() < 0.6 else base[: generator.randint(0, len(base))]
    tokens = base[: 110 * model.step] + [
        generator.getrandbits(20) for _ in range(generator.randint(1, 60 * model.step))
    ]
    asker, reader, writer = (generator.choice(clients) for _ in range(3))
    found = asker.lookup(tokens, namespace=model.name)
    assert found.matched_tokens == found.pool_tokens == model.match(tokens) == reader.resume(model, tokens)
    full = [number for number, group in enumerate(model.groups) if group.kind == "full"]
    assert found.full_tokens == model.match(tokens, full or None)
    if generator.random() < 0.2:
        first, before = generator.randint(0, len(tokens) // model.step), len(model.stored)
        deleted = writer.call("Delete", chain=writer.chain(tokens, model.name), first_block=first).deleted_blocks
        model.delete(tokens, first * model.step)
        return deleted, before - len(model.stored)
    assert writer.save(model, tokens, found.matched_tokens, **put).stored_tokens == model.match(tokens)
    seen.append(tokens)
    return 0, 0


@each_shape
def test_random_conversations_match_the_model(clients, groups, long):
    model, generator, seen = create(clients[0], groups), random.Random(1), [[]]
    for _ in range(100 if long else 10):
        deleted, expected = converse(generator, model, clients, seen, durable=generator.random() < 0.3)
        assert deleted == expected
    assert blocks_in(clients, model) == 2 * len(model.stored)


def test_random_conversations_match_the_model_while_members_are_killed(pool, long):
    nodes, generator = pool.start(3, disk="64MiB"), random.Random(2)
    models = [Model(groups, name) for name, groups in SHAPES.items()]
    seen = {model.name: [[]] for model in models}
    for model in models:
        client_of(nodes[0]).create_groups(model)

    def run(count):
        await_contact(pool)
        for model in generator.sample(models, count):
            clients = [client_of(node) for node in pool.running]
            converse(generator, model, clients, seen[model.name], durable=True)

    for lap in range(40 if long else 3):
        run(3)
        nodes[lap % 3].kill()
        run(4)
        nodes[lap % 3].start()
    await_contact(pool)
    for model in models:
        for tokens in seen[model.name][-5:]:
            assert client_of(generator.choice(nodes)).resume(model, tokens) == model.match(tokens)
    for node in nodes:
        node.stop()
        node.binary.run("check", "--data-dir", node.binary.data_dir)


def test_a_shard_has_every_group_on_its_two_owners(nodes, clients):
    model, tokens = create(clients[0], SLIDING), TOKENS[:400]
    clients[3].save(model, tokens)
    located = nodes[0].call("Locate", chain=clients[0].chain(tokens))
    assert located.run_blocks == 64 and len(located.runs) == 4
    for number, run in enumerate(located.runs):
        chain = clients[0].chain(tokens[128 * number :][:128])
        chain.run.parent = run.parent
        assert "must name one" in failure(clients[0].call, "Lookup", chain=chain)[1]
        for group in range(2):
            blocks = [block for _, block in model.blocks(400, numbers=[group]) if block // 64 == number]
            data = b"".join(model.row(tokens, group, block, layer) for block in blocks for layer in range(2))
            chain.run.group.group = group
            part = pb.Part(first_block=blocks[0] % 64 if blocks else 0)
            got = [b"".join(each.data for each in client.call("Get", chain=chain, part=part)) for client in clients]
            owners = [located.addresses[owner] for owner in run.owners]
            assert got == [data * (node.address in owners) for node in nodes]
    part = pb.Part(groups=[pb.GroupPart(group=1)])
    assert "names group 1" in failure(list, clients[0].call("Get", chain=chain, part=part))[1]
    chain.run.group.group = 2
    assert failure(clients[0].call, "Lookup", chain=chain)[0] == Code.INVALID_ARGUMENT


def test_a_lookup_asks_each_member_once(pool):
    nodes = pool.start(3, "--http=127.0.0.1:0")
    client = client_of(nodes[0])
    model, tokens = create(client, RECURRENT), list(range(1500))
    client.save(model, tokens[:700])
    client.save(model, tokens, 700)
    before = [node.calls() for node in nodes[1:]]
    assert client.lookup(tokens[:-2]).matched_tokens == 700
    wait_until(lambda: [node.calls() for node in nodes[1:]] == [count + 1 for count in before])


def test_a_fork_sends_only_its_windows_and_extras_set_steps_apart(clients):
    model = create(clients[0], SLIDING)
    clients[0].save(model, TOKENS)
    fork = TOKENS[:301] + [7] * 100
    found = clients[1].lookup(fork)
    assert (found.matched_tokens, found.full_tokens) == (0, 300)
    part = pb.Part(groups=[pb.GroupPart(group=1)])
    stored = clients[2].put_data(model, fork[:300], model.data(fork, 300, numbers=[1]), part=part, durable=True)
    assert stored.stored_tokens == clients[3].resume(model, fork) == clients[0].resume(model, fork, 280) == 300

    def chain(value):
        return pb.Chain(namespace="ns", token_ids=TOKENS, extras=[pb.BlockExtra(block=160, value=value)])

    data = model.data(TOKENS)
    request = pb.PutRequest(chain=chain(b"cat"), total_bytes=len(data), data=data)
    clients[0].stub.Put(iter([request]), timeout=PATIENCE_S)
    assert [clients[1].resume(model, TOKENS, chain=chain(value)) for value in [b"cat", b"dog"]] == [560, 300]


def test_slices_through_different_members_join_and_are_read_by_layer(clients):
    model = create(clients[0], MIXED)

    def rows(heads, by_layer=False):
        cells = [(n, block, layer) for n, block in model.blocks(560, numbers=heads) for layer in range(MIXED[n].layers)]
        cells.sort(key=lambda cell: (cell[0], cell[2]) if by_layer else 0)
        return b"".join(model.row(TOKENS, *cell, heads=[heads[cell[0]]]) for cell in cells)

    def part(heads):
        return pb.Part(groups=[pb.GroupPart(group=n, first_head=head, heads=1) for n, head in heads.items()])

    for head in range(2):
        assert clients[2].lookup(TOKENS).matched_tokens == 0
        heads = {n: head for n, group in enumerate(MIXED) if head < group.kv_heads}
        clients[head].put_data(model, TOKENS, rows(heads), part=part(heads), write_id=5)
    assert clients[3].resume(model, TOKENS) == 560
    heads = {0: 1, 1: 0, 2: 1, 4: 0}
    for client, by_layer in zip(clients, [True, False, False, True], strict=True):
        responses = client.call("Get", chain=client.chain([*TOKENS, *range(99)]), part=part(heads), by_layer=by_layer)
        assert b"".join(response.data for response in responses) == rows(heads, by_layer)


@pytest.mark.parametrize("path", ["direct", "ring", "grpc"])
def test_the_package_takes_every_path_through_a_member(nodes, clients, path):
    model = create(clients[0], MIXED)
    clients[0].save(model, TOKENS[:300])
    with hx.Client(nodes[2].address, timeout=PATIENCE_S, local=path != "grpc") as client:
        assert client.put(hx.Chain("ns", TOKENS), model.data(TOKENS)).tokens == 560
        size = hx.Layout(client.get_namespace("ns").spec, 560).max_bytes
        memory = client.empty(size) if path == "direct" else bytearray(size)
        for length, first, position in [(560, 0, 560), (559, 0, 300), (560, 400, 560)]:
            found = client.get(hx.Chain("ns", TOKENS[:length]), memory, part=hx.Part(first_block=first // model.step))
            assert first + found.tokens == position and bytes(found.data) == model.data(TOKENS, position, first)


@pytest.mark.plain_only
def test_a_snapshot_of_60_mib_after_steps_of_more_than_a_shards_bytes(clients):
    groups = [Group("full", 8, 5, 64), Group("state", 30, 2, MIB // 4, "fp32", block_tokens=2048)]
    model, generator = create(clients[0], groups), random.Random(3)
    tokens, data = list(range(4096)), generator.randbytes(MIB + 1) * 99
    data += bytes(100 * MIB - len(data))
    assert clients[3].put_data(model, tokens, data, **named("large")).stored_tokens == 4096
    for client in clients[2:]:
        exact = client.get([*tokens, *range(3000)]) == (4096, data)
        assert exact
    found = clients[0].lookup(tokens[:-1])
    assert (found.matched_tokens, found.full_tokens) == (0, 2048)
    assert clients[1].call("DeleteContext", name="large").deleted_blocks == 257


def test_hits_and_misses_count_tokens_once_for_all_groups_and_members(clients):
    def counts():
        stats = [client.stats() for client in clients]
        return [sum(each[name] for each in stats) for name in ["dram_hit_blocks", "missed_blocks"]]

    model, tokens = create(clients[0], RECURRENT), TOKENS[::-1]
    clients[0].save(model, tokens[:320])
    before = counts()
    clients[1].lookup(tokens)
    clients[1].resume(model, tokens)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [160, 120]


@each_shape
def test_named_contexts_share_blocks_and_take_their_own_resume_points_with_them(nodes, clients, groups):
    a, b, c, d = clients
    model, has_full = create(a, groups), any(group.kind == "full" for group in groups)
    other = TOKENS[:200] + TOKENS[:199:-1]
    for end in [100, 280]:
        a.save(model, TOKENS[:end])
    b.save(model, [*TOKENS, 1], 280, **named("one"))
    c.save(model, other)
    d.put_data(model, other, b"", **named("other", pin=pb.TIER_DRAM))
    assert failure(a.put_data, model, TOKENS[:400], b"", **named("none"))[0] == Code.NOT_FOUND
    assert [read_context(client, model, name) for client, name in [(d, "one"), (a, "other")]] == [560, 560]
    assert [each.size_bytes for each in c.call("ListContexts").contexts] == [len(model.data(TOKENS))] * 2
    pinned = {model.identity(tokens, *block) for tokens in [TOKENS, other] for block in model.blocks(560)}
    sizes = [group.layers * group.kv_heads * group.head_bytes for group in groups]
    wait_until(lambda: named_bytes(nodes[0]) == 2 * sum(sizes[number] for number, _, _ in pinned))
    assert "named context" in failure(d.call, "Delete", chain=d.chain(TOKENS), first_block=10)[1]

    a.call("DeleteContext", name="one")
    assert b.resume(model, TOKENS) == (100 if has_full else 0)
    b.call("UpdateContext", name="other", pin=pb.TIER_DISK)
    assert read_context(c, model, "other") == 560
    c.save(model, other[:400], **named("other"))
    assert read_context(d, model, "other") == 400
    d.call("UpdateContext", name="other", ttl_ms=1)
    wait_until(lambda: not named_bytes(nodes[0]) and not a.lookup(other[:400]).matched_tokens)


def test_a_prefetch_loads_what_a_get_would_send_and_damage_is_read_around(pool):
    nodes = pool.start(2)
    client = client_of(nodes[0])
    model = create(client, SLIDING)
    client.save(model, TOKENS[:100], durable=True)
    client.save(model, TOKENS[:400], 100, durable=True)

    def restart(*damage):
        for node in nodes:
            node.stop()
        for node, blocks in zip(nodes, damage, strict=False):
            for block in blocks:
                node.binary.flip_bit(model.row(TOKENS, 1, block, 1)[:32])
        for node in nodes:
            node.start()
        await_contact(pool)
        return client_of(nodes[0])

    client = restart()
    match = client.call("Prefetch", chain=client.chain(TOKENS)).match
    assert match.matched_tokens == match.pool_tokens == 400
    wait_until(lambda: pool.total("dram_blocks") == len(model.blocks(400)))
    assert restart([130, 150], [140, 160]).resume(model, TOKENS) == 400
    assert restart([170], [170]).resume(model, TOKENS) == 100


@pytest.mark.parametrize("is_named", [False, True])
def test_a_purge_takes_earlier_resume_points_from_a_member_that_was_away(pool, is_named):
    away, other = nodes = pool.start(2, disk="64MiB")
    client = client_of(other)
    model, kept = create(client, RECURRENT), TOKENS[:99:-1]
    client.save(model, kept, durable=True)
    client.save(model, TOKENS[:64], durable=True)
    client.save(model, TOKENS[:300], 64, **named("c") if is_named else {"durable": True})
    marks = [model.row(TOKENS, *cell, 0)[:32] for cell in [(0, 0), (0, 149), (1, 31), (1, 149)]]
    assert all(is_on_disk(away, mark) for mark in marks)
    away.kill()
    if is_named:
        client.call("DeleteContext", name="c", purge=True)
    else:
        client.call("Delete", chain=client.chain(TOKENS), purge=True)
    away.start()
    other.stop()
    assert not any(is_on_disk(node, mark) for node in nodes for mark in marks)
    assert client_of(away).resume(model, kept) == len(kept) and blocks_in([away.client], model) == 231


@pytest.mark.plain_only
def test_named_contexts_outlast_a_death_a_drain_and_the_loss_of_etcd(pool):
    pool.peer_timeout_s = 1
    dead, drained, last = pool.start(3)
    models = [Model(groups, name) for name, groups in SHAPES.items()]
    for model in models:
        patiently(client_of(dead).create_groups, model)
        for end, options in [(100, {}), (300, {}), (560, named(model.name))]:
            patiently(functools.partial(client_of(dead).save, model, TOKENS[:end], durable=True, **options))
    size = sum(len(model.data(TOKENS)) for model in models)

    def check(node):
        assert [patiently(read_context, client_of(node), model, model.name) for model in models] == [560] * 4

    dead.kill()
    check(last)
    new = pool.start(1)[0]
    pool.await_replicated()
    wait_until(lambda: named_bytes(new) == 2 * size)
    drained.call("Drain")
    wait_until(lambda: drained.member().draining and not drained.member().contexts)
    # Earlier resume points have not moved, though the full groups' blocks beside them have.
    client = client_of(new)
    wait_until(lambda: all(client.resume(model, TOKENS[:end]) == end for model in models for end in [100, 300]))
    for node in pool.running:
        node.kill()
    pool.etcd.restore(None)
    check(new.start())
    assert named_bytes(new) == size


def test_a_member_that_dies_during_a_put_or_a_get_costs_nothing(pool):
    nodes = pool.start(3, dram="64MiB")
    client = client_of(nodes[0])
    model = create(client, [replace(FULL, head_dim=2048), replace(SLIDING[1], head_dim=2048)])
    data = random.Random(4).randbytes(len(model.blocks(560)) * 64 * 1024)

    def requests():
        yield pb.PutRequest(chain=client.chain(TOKENS), total_bytes=len(data), durable=True)
        for offset in range(0, len(data), MIB):
            if offset == 19 * MIB:  # among the window's blocks
                wait_until(lambda: nodes[0].stat("pool_sent_bytes") >= 36 * MIB)
                nodes[1].kill()
            yield pb.PutRequest(data=data[offset : offset + MIB])

    assert client.stub.Put(requests(), timeout=PATIENCE_S).stored_tokens == 560
    nodes[1].start()
    await_contact(pool)
    responses = client_of(nodes[1]).call("Get", chain=client.chain(TOKENS))
    assert next(responses).start.matched_tokens == 560
    nodes[2].kill()
    exact = b"".join(response.data for response in responses) == data
    assert exact


def test_eviction_takes_cache_and_leaves_every_group_of_a_named_context(pool):
    nodes = pool.start(2, dram="4MiB", disk="32MiB")
    client = client_of(nodes[0])
    model = create(client, MIXED)
    client.save(model, TOKENS, **named("kept"))
    client.save(model, TOKENS[::-1], durable=True)
    client.create(MIB, "filler")
    for seed in range(6):
        client.put([seed] * 128, bytes(8 * MIB), namespace="filler", durable=True)
    assert all(node.stat("disk_evicted_blocks") for node in nodes)
    assert client.resume(model, TOKENS[::-1]) in (0, 560)
    nodes[0].kill()
    assert read_context(client_of(nodes[1]), model, "kept") == 560


def test_tenants_stay_apart(pool):
    path = write_tenants(Binary(pool.program, pool.directory), json.dumps({"tenants": [tenant("ann"), tenant("bob")]}))
    pool.flags, pool.access = [f"--tenants={path}", pool.secret_flag()], {"token": token_of("ann", "operator")}
    nodes = pool.start(2)
    anns, bobs = ([client_of(node, token=token_of(name)) for node in nodes] for name in ["ann", "bob"])
    model = create(anns[0], RECURRENT)
    create(bobs[0], RECURRENT)
    anns[0].save(model, TOKENS, **named("c"))
    assert bobs[1].lookup(TOKENS).full_tokens == 0
    bobs[1].save(model, TOKENS[:300], **named("c"))
    assert bobs[0].resume(model, TOKENS) == 300
    bobs[0].call("DeleteContext", name="c", purge=True)
    assert (bobs[1].resume(model, TOKENS), read_context(anns[1], model, "c")) == (0, 560)
