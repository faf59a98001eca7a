import json
import os
import shutil

import pytest

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def server(helixkv):
    return helixkv.serve()


@pytest.fixture
def tiny(tiny_models):
    return tiny_models["qwen3"]


@pytest.fixture
def eagle(tiny_models, tmp_path):
    draft = shutil.copytree(tiny_models["llama3"], tmp_path / "draft")
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return {"method": "eagle", "model": str(draft), "num_speculative_tokens": 3}


@pytest.fixture
def start(server, tiny):
    """`edit` changes the config in ways that a tiny text model would not let the arguments do."""
    from scheduled_engine import Engine, make_config

    engines = []

    def run(model=tiny, address=None, edit=None, **arguments):
        shape = {
            name: arguments.pop(name)
            for name in arguments.keys() & {"pages", "layers", "tp", "pp", "dcp", "pcp", "layout", "allocate"}
        }
        config = make_config(model, address or server.address, **arguments)
        if edit:
            edit(config)
        engines.append(Engine(config, **shape))
        return engines[-1]

    yield run
    for engine in engines:
        engine.close()
