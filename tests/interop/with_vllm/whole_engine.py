"""A whole vLLM engine on the CPU back end, watched at its scheduler."""

import os
import time
from dataclasses import dataclass

from emulated_gpu import pretend_gpu
from support.binary import has_halted, wait_until

PAGE = 32


def transfer_config(address, policy="recompute", **options):
    return {
        "kv_connector": "HelixKVConnector",
        "kv_connector_module_path": "helixkv.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"server": address, "timeout": 60, **options},
    }


@dataclass
class Answer:
    replies: list[list[int]]
    prompt_tokens_computed: int  # also those that ran again after a preemption
    preemptions: int
    logprobs: list[list[float]]  # of the replies' tokens


class Engine:
    def __init__(self, model, transfer, pages=64, emulator=None, **arguments):
        from vllm import LLM
        from vllm.config import KVTransferConfig

        if emulator:
            pretend_gpu(emulator)
        arguments = {"dtype": "float32", "block_size": PAGE, "max_model_len": 512, **arguments}
        arguments = {"max_num_batched_tokens": 128, **arguments}
        self._llm = LLM(
            str(model),
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
            enforce_eager=True,
            skip_tokenizer_init=True,
            kv_cache_memory_bytes=128 << 20,
            gpu_memory_utilization=0.05,
            num_gpu_blocks_override=pages,
            max_num_seqs=4,
            **arguments,
        )
        self._core = self._llm.llm_engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        self._schedule, self._scheduler.schedule = self._scheduler.schedule, self._watch_step
        self._signal = None

    def _watch_step(self, *arguments):
        output = self._schedule(*arguments)
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self._scheduler.requests[request_id]
            self._computed += max(tokens - max(request.num_computed_tokens - request.num_prompt_tokens, 0), 0)
        self._preemptions += len(output.preempted_req_ids or ())
        if self._signal and getattr(output.kv_connector_metadata, self._signal[0]):
            os.kill(*self._signal[1:])
            wait_until(lambda: has_halted(self._signal[1]))
            self._signal = None
        return output

    def signal_at_next(self, kind, pid, number):
        """Once "loads" or "saves" are planned, and before a worker starts them."""
        self._signal = kind, pid, number

    def has_signalled(self):
        return self._signal is None

    def delay_reads(self, seconds):
        """So that other requests want a page before its save has read it."""
        from helixkv.vllm._transport import Transport

        save = Transport.save
        Transport.save = lambda *arguments: (time.sleep(seconds), save(*arguments))

    def generate(self, *prompts, tokens=8, salt=None, adapter=None, forget=True):
        """With `forget`, vLLM's own prefix cache is emptied afterwards, so that the next hit can only be helixkv's."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        self._computed = self._preemptions = 0
        outputs = self._llm.generate(
            [{"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {}) for prompt in prompts],
            SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0),
            lora_request=adapter and LoRARequest(*adapter),
            use_tqdm=False,
        )
        while self._scheduler.has_requests():  # as vLLM's own loop does when it has a process to itself
            self._core.step_fn()
            time.sleep(0.001)
        assert not forget or self._llm.reset_prefix_cache(), "some page is still held"
        replies = [list(output.outputs[0].token_ids) for output in outputs]
        logprobs = [[next(iter(each.values())).logprob for each in output.outputs[0].logprobs] for output in outputs]
        return Answer(replies, self._computed, self._preemptions, logprobs)

    def page_tokens(self):
        return self._scheduler.block_size

    def held_pages(self):
        pool = self._scheduler.kv_cache_manager.block_pool
        return sum(block.ref_cnt > 0 and not block.is_null for block in pool.blocks)

    def reset_connector(self):
        assert self._llm.reset_prefix_cache(reset_connector=True)

    def change_weights(self, way, directory):
        """To those in the directory, which differ in their embeddings. vLLM's own prefix cache is then emptied."""
        from safetensors.torch import load_file

        name = "model.embed_tokens.weight"
        table = load_file(directory / "model.safetensors")[name]
        if way == "reload_weights":
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(directory)})
        elif way == "load_weights":
            self._llm.apply_model(lambda model: model.load_weights([(name, table)]))
        else:
            self._llm.apply_model(lambda model: model.get_parameter(name).data[: len(table)].copy_(table))
        assert self._llm.reset_prefix_cache()

    def load_adapter(self, *adapter):
        from vllm.lora.request import LoRARequest

        self._llm.llm_engine.add_lora(LoRARequest(*adapter))
