"""The connector and the store accept the cache that vLLM plans for each published model."""

import pytest
from helixkv import Client, Layout
from helixkv._connector import Options
from helixkv.vllm._model import namespace
from published_models import describe, without_kernels
from support.public_data import FOLDER, public_data

# vLLM 0.36 does not know these architectures, or needs code from their repositories.
UNKNOWN = {"Llama-3_3-Nemotron-Super-49B-v1", "MiniMax-M3", "Step-3.7-Flash"}
MODELS = sorted({path.name for path in FOLDER.glob("published-models/*/")} - UNKNOWN)


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_stored_whole(server, tmp_path, name):
    with without_kernels(tmp_path):
        config, cache_config, worker = describe(public_data("published-models") / name, server.address)
    formats = worker.connector.get_handshake_metadata().items
    worker.connector.shutdown()
    space = namespace(config, Options(model_id=name), formats).space
    with Client(server.address) as client:
        spec = client.create_namespace(space.name, space.spec).spec

    stored = sum(each.block_bytes / each.group.block_tokens for each in Layout(spec, 0).groups.values())
    specs = [each for group in cache_config.prefix_cacheable_groups for each in group.kv_cache_specs.values()]
    assert stored == pytest.approx(sum(each.unpadded_page_size_bytes / each.block_size for each in specs), rel=1e-9)
