import pytest
from host_pools import RECIPE
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context


@pytest.fixture
def attach(tiny_models):
    """Does what SGLang's cache controller does at start-up."""
    backends = []

    def run(address, pool, launch=None, options=None, beside=None, **ranks):
        extra = RECIPE | {"helixkv": {"server": address, "timeout": 60, **(options or {})}}
        fields = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
        fields |= {"is_mla_model": isinstance(pool, MLATokenToKVPoolHost), "model_name": "served", **ranks}
        config = HiCacheStorageConfig(
            **fields, enable_storage_metrics=False, is_page_first_layout=pool.layout == "page_first", extra_config=extra
        )
        with get_context().override_server_args(**{"model_path": str(tiny_models["qwen3"]), **(launch or {})}):
            backends.append(backend := StorageBackendFactory.create_backend("dynamic", config, pool))
            backend.register_mem_pool_host(pool)
            backend.register_mem_host_pool_v2(pool, PoolName.KV)
            for name, other in (beside or {}).items():
                backend.register_mem_host_pool_v2(other, name)
            backend.on_host_pools_registered()
        return backend

    yield run
    for backend in backends:
        backend.close()
