"""SGLang's own host pools, over device buffers on the CPU."""

import torch
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    KVBufferLayout,
    KVBuffers,
    MambaStateBufferInfo,
    MHABufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

PAGE, LAYERS, TOKENS = 16, 3, 128
KEYS = [f"{number:064x}" for number in range(4)]
RECIPE = {"backend_name": "helixkv", "module_path": "helixkv.sglang", "class_name": "HelixKVStorage", "interface_v1": 1}
CPU = torch.device("cpu")
SIZES = {"host_to_device_ratio": 2, "host_size": 0, "page_size": PAGE, "pin_memory": False}
SIZES |= {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}


def device_buffers(*shape, dtype):
    buffers = tuple(torch.zeros(TOKENS, *shape, dtype=dtype) for _ in range(LAYERS))
    return buffers, torch.tensor([buffer.data_ptr() for buffer in buffers], dtype=torch.uint64)


def mha_pool(layout="page_first", dtype=torch.bfloat16, kind=MHATokenToKVPoolHost, v_dim=32):
    (k, k_places), (v, v_places) = (device_buffers(2, dim, dtype=dtype) for dim in (32, v_dim))
    buffers = KVBuffers(k=k, v=v, k_data_ptrs=k_places, v_data_ptrs=v_places, layout=KVBufferLayout.NHD)
    shape = {"page_size": PAGE, "head_num": 2, "head_dim": 32, "v_head_dim": v_dim}
    return kind(MHABufferInfo(buffers=buffers, dtype=dtype, device=CPU, **shape), layout=layout, **SIZES)


def mla_pool(layout="page_first", dtype=torch.bfloat16):
    buffers, places = device_buffers(1, 80, dtype=dtype)
    shape = {"page_size": PAGE, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "kv_cache_dim": 80}
    layers = {"layer_indices": tuple(range(LAYERS)), "device_layer_num": LAYERS}
    info = MLABufferInfo(buffers=buffers, data_ptrs=places, dtype=dtype, device=CPU, **shape, **layers)
    return MLATokenToKVPoolHost(info, layout=layout, target_layer_num=LAYERS, **SIZES)


def mamba_pool(layout="page_first", dtype=torch.float32):
    info = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 8, 8, dtype=dtype),
        conv=(torch.zeros(LAYERS, 8, 24, 3, dtype=torch.bfloat16),),
    )
    return MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout=layout)


def indexer_pool(layout="page_first"):
    keys = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = tuple(torch.zeros(8, keys.page_bytes(PAGE), dtype=torch.uint8) for _ in range(LAYERS))
    info = IndexKeyBufferInfo(page_size=PAGE, buffers=buffers, compress_ratio=1, key_layout=keys)
    layers = {"layer_mapping": {layer: layer for layer in range(LAYERS)}, "target_device_layer_num": LAYERS}
    sizes = {"num_host_pages": 17, "transfer_page_size": PAGE, "pin_memory": False}
    return DSAIndexerPoolHost(info, layout=layout, buffer_device="cpu", dtype=torch.bfloat16, **layers, **sizes)


def compressed_pool(layout="page_first"):
    buffers = [torch.zeros(8, 96, dtype=torch.uint8) for _ in range(LAYERS)]
    return DeepSeekV4PagedHostPool("c4", buffers, 96, 17, PAGE, layout=layout, pin_memory=False)


def buffers_of(pool):
    names = ("index_k_with_scale_buffer", "kv_buffer")
    held = next(each for name in names if (each := getattr(pool, name, None)) is not None)
    return list(held) if isinstance(held, list | tuple) else [held]


def randomised(pool):
    for buffer in buffers_of(pool):
        buffer.view(torch.uint8).random_(0, 256)
    return pool


def slots(*pages, size=PAGE):
    return torch.cat([torch.arange(size) + page * size for page in pages])


def bytes_at(pool, *pages):
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).tolist() for page in pages]
