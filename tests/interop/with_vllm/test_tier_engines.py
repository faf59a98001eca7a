"""helixkv as a secondary tier of whole engines, each a process of its own."""

import random
import uuid
from pathlib import Path

import numpy as np
import pytest
from tiny_hybrids import Writer
from whole_engine import Engine


def tier_config(address):
    """The guide's, but for the class that copies in place of a GPU."""
    tier = {"type": "HelixKVTier", "module_path": "helixkv.vllm.tier", "server": address, "timeout": 60}
    spec = {"spec_name": "Tiering", "spec_module_path": "support.host_offload", "cpu_bytes_to_use": 64 << 20}
    extra = spec | {"secondary_tiers": [tier]}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


@pytest.mark.parametrize("kind", ["windows", "Mamba"])
def test_a_restart_resumes_from_the_tier_and_answers_the_same(helixkv, spawn, tmp_path, kind):
    server, arguments = helixkv.serve(), spawn(Writer).write(kind, tmp_path) | {"pages": 128}
    prompt, answers = random.Random(0).choices(range(3, 256), k=300), []
    for _ in range(2):
        name = uuid.uuid4().hex
        engine = spawn(Engine, transfer=tier_config(server.address) | {"engine_id": name}, **arguments)
        Path(f"/dev/shm/vllm_offload_{name}.mmap").unlink(missing_ok=True)  # which a killed engine would leave
        answers.append(engine.generate(prompt))
        page = engine.page_tokens()
        engine.kill()
    cold, warm = answers
    assert (cold.prompt_tokens_computed, warm.prompt_tokens_computed) == (300, 300 % page)
    assert warm.replies == cold.replies
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=0.1 if "dtype" in arguments else 1e-3)
