"""Measures the CPU time that the connector takes on the scheduler's thread, over the life of one 128K-token request
that has no hit. It needs a server:

    PYTHONPATH=python:tests build/interop/transformers/bin/python tests/interop/with_vllm_wheel/scheduler_time.py
"""

import os
import pickle
import random
import statistics
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}

from reference.tiny_models import write_all
from scheduled_engine import Engine, make_config
from stand_in import Attention, State

TOKENS, CHUNK, RUNS = 128 << 10, 8192, 7
CALLS = ["on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc", "build_connector_meta"]
CALLS += ["update_connector_output", "request_finished_all_groups", "get_kv_connector_stats", "has_pending_push_work"]
FULL = Attention(heads=1, head_size=1, page=16)
MODELS = {
    "full attention, blocks of 16": [FULL],
    "a window of 128, blocks of 16": [FULL, Attention(heads=1, head_size=1, page=16, window=128)],
    "states, blocks of 512": [*[State(page=512)] * 3, Attention(heads=1, head_size=1, page=512)],
}


class Timed(Engine):
    """It computes nothing, and lets the store finish between steps, as a model's own work would."""

    def time_calls(self):
        connector, self.spent_ns, self.pickling_ns = self.scheduler.get_kv_connector(), 0, 0
        for owner, name in [*((connector, name) for name in CALLS), (connector._scheduler.holds, "_hold_pages_of")]:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method):
        def timed(*arguments):
            start = time.thread_time_ns()
            result = method(*arguments)
            self.spent_ns += time.thread_time_ns() - start
            if method.__name__ == "build_connector_meta":
                pickle.dumps(
                    arguments[0].scheduled_cached_reqs, protocol=5
                )  # vLLM's own part of the step's message comes first
                start = time.thread_time_ns()
                pickle.dumps(result, protocol=5)
                self.pickling_ns += time.thread_time_ns() - start
            return result

        return timed

    def _compute(self, request_id, tokens, drafts):
        request = self.scheduler.requests[request_id]
        return [1] if request.num_computed_tokens >= request.num_tokens else []

    def _spoil_free_pages(self):
        wait(filter(None, self.worker.connector._worker._saves.values()))
        wait(each.lookup.task for each in self.scheduler.get_kv_connector()._scheduler._tracked.values())


with tempfile.TemporaryDirectory() as directory:
    model = write_all(Path(directory))["qwen3"]
    for name, layers in MODELS.items():
        sizes = {"block_size": layers[0].page, "max_model_len": TOKENS + 64, "max_num_batched_tokens": CHUNK}
        config = make_config(
            model, os.environ.get("HELIXKV_SERVER", "127.0.0.1:7470"), enable_prefix_caching=True, **sizes
        )
        engine = Timed(config, 3 * TOKENS // layers[0].page, layers, layout="BLHNC")
        engine.time_calls()
        spent, pickling = [], []
        for _ in range(RUNS):
            engine.spent_ns = engine.pickling_ns = 0
            engine.computed(random.choices(range(256), k=TOKENS), tokens=4)
            spent.append(engine.spent_ns / 1e6)
            pickling.append(engine.pickling_ns / 1e6)
        engine.close()
        total = statistics.median(map(sum, zip(spent, pickling, strict=True)))
        print(f"{name}: {total:.2f} ms, of which {statistics.median(pickling):.2f} ms to pickle the plans")
