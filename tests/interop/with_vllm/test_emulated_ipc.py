"""The connector's CUDA IPC path. vLLM runs on the CPU, and the emulator passes its tensors off as a GPU's."""

import signal
import time

import numpy as np
import pytest
from helixkv import Chain, Client, model_spec
from rank import Rank
from reference import continuation
from support.binary import wait_until
from test_ranks import TOKENS, in_blocks, random_kv
from whole_engine import Engine, transfer_config


@pytest.fixture
def emulator(emulate):
    return emulate()["LD_PRELOAD"]


def buffers(server):
    """How many are on a GPU, and how many on the host, where a staged transfer would leave one."""
    with Client(server.address, local=False) as client:
        stats = client.stats()
    return stats["rpc_device_buffers"], stats["rpc_buffers"] - stats["rpc_device_buffers"]


def test_ranks_of_any_layout_share_without_staging(helixkv, spawn, tiny_models, emulate, emulator):
    server, model = helixkv.serve(env=emulate()), tiny_models["qwen2"]
    kv, transfer = random_kv(model), transfer_config(server.address)
    for rank in range(2):
        writer = spawn(Rank, model, transfer, rank, tp=2, layout="BLHNC", emulator=emulator)
        writer.stage_one_page_at_a_time()
        writer.fill(kv, [7, 15, 0, 4])
        writer.save(TOKENS[:96], [7, 15, 0], write_id=1)
    reader = spawn(Rank, model, transfer, page=64, piece=32, emulator=emulator)
    assert reader.load(TOKENS, [15, 2]) == {2}
    np.testing.assert_array_equal(reader.contents([15]), kv[:, :, :, :64])
    assert not reader.contents([0, 1, *range(3, 15)]).any()
    wait_until(lambda: buffers(server) == (3, 0))
    with Client(server.address, local=False) as client:
        space = client.create_namespace("plain", model_spec(model, "fp32"))
        assert client.get(Chain(space.name, TOKENS)).data.tobytes() == in_blocks(kv)[: kv.nbytes * 3 // 4]
    reader.kill()
    wait_until(lambda: buffers(server) == (2, 0))


def test_raw_pages_have_the_same_bytes_on_both_paths(helixkv, spawn, tiny_models, emulate, emulator):
    server, model = helixkv.serve(env=emulate()), tiny_models["qwen3"]
    kv, layout = random_kv(model), {"backend": "ROCM_ATTN", "piece": 16, "emulator": emulator}
    direct = spawn(Rank, model, transfer_config(server.address), **layout)
    direct.fill(kv, [3, 1, 4, 2])
    direct.save(TOKENS, [3, 1, 4, 2], write_id=1)
    staged = spawn(Rank, model, transfer_config(server.address, cuda_ipc=False), **layout)
    assert staged.load(TOKENS, [8, 7, 6, 5]) == set()
    np.testing.assert_array_equal(staged.contents([8, 7, 6, 5]), kv)
    wait_until(lambda: buffers(server) == (1, 1))


def test_a_server_without_the_gpu_is_reached_through_host_memory(helixkv, spawn, tiny_models, emulate, emulator):
    server, model = helixkv.serve(env=emulate(gpus=0)), tiny_models["qwen3"]
    kv, rank = random_kv(model), spawn(Rank, model, transfer_config(server.address), emulator=emulator)
    rank.fill(kv, [3, 1, 4, 2])
    rank.save(TOKENS, [3, 1, 4, 2], write_id=1)
    assert rank.load(TOKENS, [8, 7, 6, 5]) == set()
    np.testing.assert_array_equal(rank.contents([8, 7, 6, 5]), kv)
    wait_until(lambda: buffers(server) == (0, 2))


def test_pages_stay_out_of_use_while_a_frozen_server_has_them(helixkv, spawn, tiny_models, emulate, emulator):
    reference, address = continuation("qwen3", 100), f"unix:{helixkv.directory}/socket"
    server = helixkv.serve(listen=address, env=emulate())
    vllm = spawn(Engine, tiny_models["qwen3"], transfer_config(address, timeout=5), emulator=emulator)

    def computed(**options):
        answer = vllm.generate(reference.prompt_ids, tokens=len(reference.token_ids), **options)
        assert answer.replies == [reference.token_ids]
        return answer.prompt_tokens_computed

    def until_it_hits():
        wait_until(lambda: time.sleep(0.5) or computed() == 100 - 96)

    until_it_hits()
    wait_until(lambda: buffers(server) == (1, 0))
    vllm.signal_at_next("loads", server.process.pid, signal.SIGSTOP)
    assert computed(forget=False) == 4 + 100 and vllm.has_signalled()
    assert vllm.held_pages() == 3
    server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: computed(forget=False) and vllm.held_pages() == 0)
    until_it_hits()

    vllm.signal_at_next("loads", server.process.pid, signal.SIGKILL)
    assert computed() == 4 + 100 and vllm.has_signalled()
    server.kill()
    server = helixkv.serve(listen=address, env=emulate())
    until_it_hits()
    wait_until(lambda: buffers(server) == (1, 0))
