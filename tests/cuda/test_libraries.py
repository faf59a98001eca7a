"""A store with no model on a host that has only the driver."""

import random

from helixkv import Chain, Client, Spec


def test_a_device_tier_on_several_gpus_needs_no_library(helixkv, build_dir, emulate, tmp_path):
    for library in (build_dir / "tests/cuda/emulated").glob("lib*.so.*"):
        if library.name != "libcuda.so.1":
            (tmp_path / library.name).touch()  # hides the host's own
    env = emulate()
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"
    server = helixkv.serve("--device=cuda", "--device-mem=4MiB", "--kvp=2", "--tpa=2", dram="0", env=env)
    chain, data = Chain("ns", range(5 * 16)), random.randbytes(5 * 3 * 4 * 2 * 16 * 8 * 2)
    with Client(server.address) as client:
        client.create_namespace("ns", Spec(layers=3, kv_heads=4, head_dim=8, dtype="fp16"))
        client.put(chain, data)
        assert bytes(client.get(chain).data) == data
        assert client.stats()["device_used_bytes"] >= len(data)
