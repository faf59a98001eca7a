"""What an engine does on the same-host path: `contained_engine.py ADDRESS USER [CUDA_EMULATOR]`. It prints its paths.

It becomes USER only after its imports, since that user may be unable to read this Python.
"""

import json
import os
import sys
from types import SimpleNamespace

import helixkv as hx
import numpy as np
import numpy.random
from support.paged_engine import PagedEngine

address, user, *emulator = sys.argv[1:]
if int(user) != os.geteuid():
    os.setgroups([])
    os.setgid(int(user))
    os.setuid(int(user))

client = hx.Client(address)
client.create_namespace("ns", hx.Spec(layers=2, kv_heads=2, head_dim=64, dtype="fp16"))
paths, size = {}, 3 * 16384
for number, (name, memory) in enumerate({"buffer": client.empty(size), "ring": np.empty(size, np.uint8)}.items()):
    chain = hx.Chain("ns", np.arange(48) + number)
    memory[:] = data = np.random.default_rng(number).integers(1, 256, size, np.uint8)
    stored = client.put(chain, memory)
    memory[:] = 0
    paths[name] = [stored.local, client.get(chain, memory).local]
    assert np.array_equal(memory, data)

for library in [None, *emulator] if paths["buffer"][0] else []:
    sizes = {"l": 2, "p": 5, "b": 1, "h": 2, "t": 16, "d": 64}
    engine = PagedEngine(SimpleNamespace(address=address), [("lpbthd", "<u2")] * 2, sizes, library)
    assert engine.buffer.get(chain, hx.Part(), [4, 0, 2]) == 48
    assert engine.rows([4, 0, 2]).tobytes() == data.tobytes()
    paths["gpu" if library else "tensors"] = [True, True]
print(json.dumps(paths))
