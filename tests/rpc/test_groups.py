"""Layer groups over gRPC, against the plain model in support/groups.py."""

import random
from dataclasses import replace

import pytest
from grpc import StatusCode
from support.groups import MIXED, RECURRENT, SLIDING, STATE_ONLY, Group, GroupClient, Model
from support.grpc_client import failure, pb

SHAPES = {"sliding": SLIDING, "recurrent": RECURRENT, "mixed": MIXED, "state_only": STATE_ONLY}
each_shape = pytest.mark.parametrize("groups", SHAPES.values(), ids=SHAPES)
TOKENS = list(range(1000, 1480))


def serve(helixkv, model, dram="32MiB"):
    server = helixkv.serve(dram=dram, disk="64MiB")
    client = GroupClient(server.address)
    client.create_groups(model)
    return server, client


@each_shape
def test_random_conversations_match_the_model_across_restarts(helixkv, groups):
    model, generator, seen = Model(groups), random.Random(1), [[]]
    for _ in range(2):
        server, client = serve(helixkv, model)
        for _ in range(40):
            base = generator.choice(seen)
            base = base if generator.random() < 0.6 else base[: generator.randint(0, len(base))]
            tokens = base[:300] + [generator.getrandbits(20) for _ in range(generator.randint(1, 90))]
            found = client.lookup(tokens)
            full = [number for number, group in enumerate(groups) if group.kind == "full"]
            assert found.matched_tokens == model.match(tokens) == client.resume(model, tokens)
            assert found.dram_tokens + found.disk_tokens == found.matched_tokens
            assert found.full_tokens == model.match(tokens, full or None)
            if generator.random() < 0.15:
                first = generator.randint(0, len(tokens) // model.step)
                client.call("Delete", chain=client.chain(tokens), first_block=first)
                model.delete(tokens, first * model.step)
            else:
                assert client.save(model, tokens, found.matched_tokens).stored_tokens == model.match(tokens)
                seen.append(tokens)
        assert client.call("GetNamespace", name="ns").namespace.blocks == len(model.stored)
        server.stop()
        helixkv.run("check", "--data-dir", helixkv.data_dir)


def test_a_get_moves_the_window_and_not_the_context(helixkv):
    model = Model(SLIDING)
    _, client = serve(helixkv, model)
    client.save(model, TOKENS[:160])
    client.save(model, TOKENS, 160)
    start = next(client.call("Get", chain=client.chain(TOKENS))).start
    assert [(group.first_block, group.blocks) for group in start.groups] == [(0, 30), (27, 3)]
    assert [client.resume(model, TOKENS[:length]) for length in [480, 479, 160, 159]] == [480, 160, 160, 0]
    assert client.resume(model, TOKENS, first_token=448) == 480
    limited = list(client.call("Get", chain=client.chain(TOKENS), part=pb.Part(blocks=29)))
    assert limited[-1].end.matched_tokens == 160
    for part, tokens in [(pb.Part(first_block=2, blocks=27), 128), (pb.Part(blocks=29, groups=[pb.GroupPart()]), 464)]:
        assert client.call("Lookup", chain=client.chain(TOKENS), part=part).matched_tokens == tokens


def test_a_fork_sends_only_its_windows(helixkv):
    model = Model(SLIDING)
    _, client = serve(helixkv, model)
    client.save(model, TOKENS)
    fork = TOKENS[:200] + [7] * 100
    found = client.lookup(fork)
    assert (found.matched_tokens, found.full_tokens) == (0, 192)
    part = pb.Part(groups=[pb.GroupPart(group=0, first_token=192), pb.GroupPart(group=1)])
    assert client.put_data(model, fork[:192], model.data(fork, 192, numbers=[1]), part=part).stored_tokens == 192
    assert client.resume(model, fork) == 192


@pytest.mark.parametrize("groups", [RECURRENT, MIXED], ids=["recurrent", "mixed"])
def test_slices_join_and_are_read_in_another_layout(helixkv, groups):
    model = Model(groups)
    server, client = serve(helixkv, model)
    tokens = TOKENS[:120]
    position = 120 // model.step * model.step

    def rows(slices, by_layer=False):
        cells = [(n, block, layer) for n, block in model.blocks(position, numbers=slices) for layer in slices[n][0]]
        cells.sort(key=lambda cell: (cell[0], cell[2]) if by_layer else 0)
        return b"".join(model.row(tokens, *cell, heads=slices[cell[0]][1]) for cell in cells)

    def part(slices):
        return pb.Part(
            groups=[
                pb.GroupPart(
                    group=n, first_layer=layers.start, layers=len(layers), first_head=heads.start, heads=len(heads)
                )
                for n, (layers, heads) in slices.items()
            ]
        )

    for head in range(4):
        assert client.lookup(tokens).matched_tokens == 0 or head >= max(group.kv_heads for group in groups)
        slices = {n: (range(g.layers), range(head, head + 1)) for n, g in enumerate(groups) if head < g.kv_heads}
        if slices:
            client.put_data(model, tokens, rows(slices), part=part(slices), write_id=5)
    server.stop()
    _, client = serve(helixkv, model)
    slices = {
        n: (range(g.layers - 1, g.layers) if n else range(g.layers), range(g.kv_heads // 2, g.kv_heads))
        for n, g in enumerate(groups)
        if n != 2
    }
    for by_layer in [True, False]:
        responses = list(client.call("Get", chain=client.chain(TOKENS), part=part(slices), by_layer=by_layer))
        assert responses[-1].end.matched_tokens == position
        assert b"".join(response.data for response in responses) == rows(slices, by_layer)
        ends = [(r.layer_end.group, r.layer_end.layer) for r in responses if r.HasField("layer_end")]
        assert ends == [(n, layer) for n in slices for layer in slices[n][0]] * by_layer


def test_a_damaged_snapshot_falls_back_to_the_resume_point_before(helixkv):
    model = Model(RECURRENT)
    server, client = serve(helixkv, model)
    client.save(model, TOKENS[:64], durable=True)
    client.save(model, TOKENS, 64, durable=True)
    server.stop()
    helixkv.flip_bit(model.row(TOKENS, 1, 29, 2)[:32])
    _, client = serve(helixkv, model)
    end = list(client.call("Get", chain=client.chain(TOKENS)))[-1].end
    assert (end.lost, end.matched_tokens) == (True, 0)
    assert client.resume(model, TOKENS) == 64


@each_shape
def test_named_contexts_keep_every_group_and_share_it(helixkv, groups):
    model = Model(groups)
    server, client = serve(helixkv, model, dram="4MiB")
    short, long = 10 * model.step, 11 * model.step
    client.save(model, TOKENS[: short + 1], context=pb.ContextOptions(name="short"))
    client.save(model, TOKENS[:long], short)
    client.put_data(model, TOKENS[:long], b"", context=pb.ContextOptions(name="long", pin=pb.TIER_DRAM))
    code, _ = failure(client.put_data, model, TOKENS[: model.step], b"", context=pb.ContextOptions(name="none"))
    assert code == StatusCode.NOT_FOUND
    assert "named context" in failure(client.call, "Delete", chain=client.chain(TOKENS[:long]), first_block=10)[1]
    server.kill()

    _, client = serve(helixkv, model, dram="4MiB")
    client.create(1 << 20, "filler")
    for seed in range(10):
        client.put([seed] * 128, bytes(8 << 20), namespace="filler", durable=True)
    assert client.stats()["disk_evicted_blocks"]
    found = next(client.call("GetContext", name="long"))
    assert found.context.size_bytes == len(model.data(TOKENS[:long]))
    assert client.resume(model, TOKENS[:long], chain=found.chain) == long
    client.call("DeleteContext", name="long")
    assert client.resume(model, TOKENS) == short
    client.call("DeleteContext", name="short")
    assert client.call("GetNamespace", name="ns").namespace.blocks == 0


@pytest.mark.parametrize("named", [False, True])
def test_a_purge_erases_earlier_resume_points_too(helixkv, named):
    model = Model(RECURRENT)
    _, client = serve(helixkv, model)
    client.save(model, TOKENS[:64], durable=True)
    client.save(model, TOKENS[:128], 64, durable=True, context=pb.ContextOptions(name="c") if named else None)
    marks = [model.row(TOKENS, *cell, 0)[:32] for cell in [(0, 0), (1, 3), (2, 3), (1, 7), (2, 7)]]

    def on_disk():
        stored = (helixkv.data_dir / "blocks.dat").read_bytes()
        return [mark in stored for mark in marks]

    assert all(on_disk())
    if named:
        client.call("DeleteContext", name="c", purge=True)
    else:
        client.call("Delete", chain=client.chain(TOKENS[:128]), purge=True)
    assert not any(on_disk())


def test_a_deleted_namespace_takes_every_group_with_it(helixkv):
    model = Model(MIXED)
    server, client = serve(helixkv, model)
    client.save(model, TOKENS, durable=True)
    client.call("DeleteNamespace", name="ns")
    assert client.create_groups(model).blocks == 0
    server.kill()
    _, client = serve(helixkv, model)
    assert client.call("GetNamespace", name="ns").namespace.blocks == 0


def test_one_full_group_is_the_same_namespace_as_its_geometry(helixkv):
    model = Model([Group("full", 4, 4, 8)], "grouped")
    client = GroupClient(helixkv.serve(dram="32MiB", disk="64MiB").address)
    plain = pb.NamespaceSpec(
        layers=4, kv_heads=4, head_dim=8, dtype=pb.DTYPE_FP16, block_tokens=16, fingerprint=b"m" * 32
    )
    grouped = pb.NamespaceSpec(groups=model.spec().groups, fingerprint=b"m" * 32)
    client.call("CreateNamespace", name="ns", spec=plain)
    assert client.call("CreateNamespace", name="grouped", spec=grouped).namespace.spec == plain
    client.save(model, TOKENS)
    assert client.get(TOKENS) == (480, model.data(TOKENS))
    layer = client.call("Get", chain=client.chain(TOKENS[:16]), part=pb.Part(groups=[pb.GroupPart(first_layer=3)]))
    assert b"".join(response.data for response in layer) == model.row(TOKENS, 0, 0, 3)
    assert (helixkv.data_dir / "FORMAT").read_text() == "helixkv-data 1\n"

    described = client.create_groups(Model(MIXED, "mixed"))
    assert (helixkv.data_dir / "FORMAT").read_text() == "helixkv-data 2\n"
    assert described.spec.block_tokens == 24
    assert list(described.group_block_bytes) == [g.layers * g.kv_heads * g.head_bytes for g in MIXED]
    assert client.call("CreateNamespace", name="mixed", spec=described.spec).namespace == described
    other = Model([*MIXED[:4], replace(MIXED[4], head_dim=17)], "mixed")
    assert failure(client.create_groups, other)[0] == StatusCode.ALREADY_EXISTS


def test_hits_and_misses_count_tokens_once_for_all_groups(helixkv):
    model = Model(RECURRENT)
    _, client = serve(helixkv, model)
    client.save(model, TOKENS[:320])
    client.lookup(TOKENS)
    client.resume(model, TOKENS)
    stats = client.stats()
    assert (stats["dram_hit_blocks"], stats["missed_blocks"]) == (20, 10)


def test_bad_groups_and_parts_are_refused_by_field(helixkv):
    model = Model(SLIDING)
    _, client = serve(helixkv, model)
    full, window, state = SLIDING[0], SLIDING[1], STATE_ONLY[0]
    for group, field in [
        (replace(full, kind="unspecified"), "kind"),
        (replace(full, dtype="unspecified"), "dtype"),
        (replace(full, layers=0), "layers"),
        (replace(full, kv_heads=1025), "kv_heads"),
        (replace(full, head_dim=0), "head_dim"),
        (replace(full, block_tokens=2**32 - 1), "block_tokens"),
        (replace(full, block_tokens=16381), "block_tokens"),
        (replace(full, window_tokens=8), "window_tokens"),
        (replace(full, chunked=True), "chunked"),
        (replace(full, compress_ratio=3), "block_tokens"),
        (replace(full, latent_dim=8), "latent_dim"),
        (replace(full, keys_only=True, value_dim=8), "value_dim"),
        (replace(window, window_tokens=0), "window_tokens"),
        (replace(state, value_dim=4), "value_dim"),
        (replace(state, compress_ratio=2), "compress_ratio"),
    ]:
        code, text = failure(client.create_groups, Model([full, group], "bad"))
        assert code == StatusCode.INVALID_ARGUMENT and f"groups[1].{field}" in text, text
    assert "split its layers" in failure(client.create_groups, Model([replace(state, head_dim=1 << 24)], "bad"))[1]
    assert "1 to 32 groups" in failure(client.create_groups, Model([full] * 33, "bad"))[1]
    both = pb.NamespaceSpec(groups=[full.message()], layers=3)
    assert "in each group" in failure(client.call, "CreateNamespace", name="bad", spec=both)[1]

    for part, words in [
        (pb.Part(layers=1), "part's groups"),
        (pb.Part(groups=[pb.GroupPart(group=2)]), "group 2"),
        (pb.Part(groups=[pb.GroupPart(group=1), pb.GroupPart(group=1)]), "rising order"),
        (pb.Part(groups=[pb.GroupPart(group=1, first_head=2)]), "group 1: the part goes past"),
        (pb.Part(groups=[pb.GroupPart(first_token=5)]), "first_token"),
    ]:
        assert words in failure(client.put_data, model, TOKENS, b"", part=part)[1]
    assert "to resume after 480 tokens" in failure(client.put_data, model, TOKENS, b"x")[1]
    assert client.call("GetNamespace", name="ns").namespace.blocks == 0
