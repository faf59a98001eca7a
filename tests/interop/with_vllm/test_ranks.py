"""Workers of different parallel layouts and attention back ends, each in its own process, share blocks."""

import numpy as np
import pytest
from helixkv import Chain, Client, model_spec
from rank import Rank
from whole_engine import transfer_config

TOKENS = list(range(128))


def random_kv(model):
    spec = model_spec(model)
    return np.random.default_rng(0).random((spec.layers, spec.kv_heads, 2, len(TOKENS), spec.head_dim), np.float32)


def in_blocks(kv):
    """As docs/reference/formats.md orders them."""
    return np.stack(np.split(kv, len(TOKENS) // 16, axis=3)).tobytes()


@pytest.mark.parametrize("name", ["qwen2", "qwen3"], ids=["a head each", "replicated heads"])
def test_four_write_one_dies_and_two_read(helixkv, spawn, tiny_models, name):
    server, model = helixkv.serve(), tiny_models[name]
    kv, transfer = random_kv(model), transfer_config(server.address)
    writers = [spawn(Rank, model, transfer, rank, tp=4) for rank in range(4)]
    for writer in writers:
        writer.fill(kv, [7, 2, 9, 4])
        writer.save(TOKENS[:64], [7, 2], write_id=1)
    doomed = writers.pop(2)
    for writer in writers:
        writer.save(TOKENS, [9, 4], write_id=2)
    doomed.die_in_next_put()
    with pytest.raises(EOFError):
        doomed.save(TOKENS, [9, 4], write_id=2)

    readers = [spawn(Rank, model, transfer, rank, tp=2, layout="BLHNC") for rank in range(2)]
    for reader in readers:
        assert reader.load(TOKENS, [1, 5, 3, 8]) == {3, 8}
        np.testing.assert_array_equal(reader.contents([1, 5]), reader.share_of(kv[:, :, :, :64]))
        assert not reader.contents([3, 8]).any()
    for reader in readers:  # they compute the rest, and what the dead left behind is not in their way
        reader.fill(kv, [1, 5, 3, 8])
        reader.save(TOKENS, [3, 8], write_id=3)
    with Client(server.address) as client:
        space = client.create_namespace("plain", model_spec(model, "fp32"))
        assert client.get(Chain(space.name, TOKENS)).data.tobytes() == in_blocks(kv)


def test_pipeline_stages_back_ends_and_block_sizes_share(helixkv, spawn, tiny_models):
    server, model = helixkv.serve(), tiny_models["qwen3"]
    kv, transfer = random_kv(model), transfer_config(server.address)
    for rank in range(2):
        stage = spawn(Rank, model, transfer, rank, pp=2, backend="CPU_ATTN", layout="LBHNC")
        stage.stage_one_page_at_a_time()
        stage.fill(kv, [3, 1, 4, 2])
        stage.save(TOKENS, [3, 1, 4, 2], write_id=1)
    reader = spawn(Rank, model, transfer, page=64, piece=16)
    reader.stage_one_page_at_a_time()
    assert reader.load(TOKENS, [6, 2]) == set()
    np.testing.assert_array_equal(reader.contents([6, 2]), kv)


def test_an_unknown_back_end_shares_only_with_its_like(helixkv, spawn, tiny_models):
    server, model = helixkv.serve(), tiny_models["qwen3"]
    kv, transfer = random_kv(model), transfer_config(server.address)
    writer = spawn(Rank, model, transfer, backend="ROCM_ATTN")
    writer.fill(kv, [3, 1, 4, 2])
    writer.save(TOKENS, [3, 1, 4, 2], write_id=1)
    assert writer.load(TOKENS, [8, 7, 6, 5]) == set()
    np.testing.assert_array_equal(writer.contents([8, 7, 6, 5]), kv)
    for other in ({"backend": "FLASH_ATTN"}, {"backend": "ROCM_ATTN", "layout": "LBHNC"}):
        assert spawn(Rank, model, transfer, **other).load(TOKENS, [1, 2, 3, 4]) == {1, 2, 3, 4}
