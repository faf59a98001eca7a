"""A model without kernels, over caches that vLLM lays out. Every value that it stores is a function of the weights, of
all the tokens before it and of its own place in the whole model, and it checks all that it would attend to."""

import zlib
from dataclasses import dataclass, replace

import torch
from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers

PAGE = 32
_STATE_HEADS, _CONV_PARTS = 4, {"Q": 8, "K": 8, "V": 16}


@dataclass(frozen=True)
class Attention:
    heads: int = 4  # of the whole model; 0 is a latent, which every rank has
    head_size: int = 8
    window: int = 0
    chunk: int = 0
    page: int = PAGE
    tokens_per_state: int = 1
    dtype: torch.dtype = torch.float32
    lookahead: int = 0  # a draft's KV depends on later tokens
    backend: str = "FLASH_ATTN"
    spec_class: type | None = None
    manager: type | None = None

    def config(self, ranks, drafts):
        shape = {"block_size": self.page, "head_size": self.head_size, "dtype": self.dtype}
        shape["tokens_per_state"] = self.tokens_per_state
        if self.heads:
            spec = (self.spec_class or kv.AttentionSpec)(num_kv_heads=max(self.heads // ranks, 1), **shape)
        else:
            spec = kv.MLAAttentionSpec(num_kv_heads=1, max_tp_shards=1, **shape)
        if self.window:
            return (self.manager or managers.SlidingWindowManager).layer_config(spec, sliding_window=self.window)
        if self.chunk:
            return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=self.chunk)
        return (self.manager or managers.FullAttentionManager).layer_config(spec)

    def run(self, cache, spec, table, rank, values, start, end, settled):
        """Whether what it attends to is right. Tokens from `settled` on are drafts that will be rejected."""
        first = max(start - self.window + 1, 0) if self.window else start - start % self.chunk if self.chunk else 0
        entries = torch.arange(first // self.tokens_per_state, end // self.tokens_per_state)
        entries = entries[entries % rank.split == rank.split_number]
        last_tokens, own = (entries + 1) * self.tokens_per_state - 1, entries // rank.split
        _, heads, slots, width = cache.shape
        places = torch.arange(heads * width).view(heads, width) + rank.number * self.heads // rank.count * width
        true = ((values[last_tokens + self.lookahead].view(-1, 1, 1) + places) % 251).to(cache.dtype)
        pages, is_new = torch.tensor(table)[own // slots], last_tokens >= start
        cache[pages[is_new], :, own[is_new] % slots] = (true + (last_tokens >= settled).view(-1, 1, 1))[is_new]
        return torch.equal(cache[pages[~is_new], :, own[~is_new] % slots], true[~is_new])


@dataclass(frozen=True)
class State:
    """A convolution's and a recurrent state, updated in place as vLLM's kernels do."""

    is_described: bool = True  # vLLM knows how the ranks share it
    page: int = PAGE
    backend = "GDN_ATTN"
    heads = 0

    def config(self, ranks, drafts, **params):
        shapes = (3, sum(_CONV_PARTS.values()) // ranks), (_STATE_HEADS // ranks, 4, 4)
        spec = kv.MambaSpec(self.page, shapes, (torch.float32, torch.float32))
        if self.is_described:
            parts = {name: size // ranks for name, size in _CONV_PARTS.items()}
            spec = create_conv_temporal_state_spec(spec, parts, dim_first=False)
        params = {"enable_prefix_caching": True, "num_speculative_blocks": drafts} | params
        return managers.MambaManager.layer_config(spec, **params)

    def run(self, cache, spec, table, rank, values, start, end, settled):
        channels = torch.arange(sum(_CONV_PARTS.values())).split(list(_CONV_PARTS.values()))
        channels = torch.cat([part.chunk(rank.count)[rank.number] for part in channels])
        places = channels * 3 + torch.arange(3).view(3, 1), torch.arange(_STATE_HEADS * 16).view(-1, 4, 4)
        places = places[0], places[1].chunk(rank.count)[rank.number]
        states, page = list(zip(spec.split_states(cache.view(torch.uint8)), places, strict=True)), spec.block_size

        def true(position, place):
            return (values[position - 1] + place).float()

        is_right = not start or all(torch.equal(s[table[(start - 1) // page]], true(start, at)) for s, at in states)
        boundary = settled - settled % page
        for position in (boundary, settled) if rank.is_decoding and boundary > start else (settled,):
            for state, place in states:
                state[table[(position - 1) // page]] = true(position, place)
        return is_right


class StateInPlace(State):
    def config(self, ranks, drafts):
        return super().config(ranks, drafts, enable_prefix_caching=False)


@dataclass(frozen=True)
class Ring:
    """Scratch that a request keeps for itself, and that a hit does not need."""

    backend = "RING"
    heads = 0

    def config(self, ranks, drafts):
        spec = kv.MLAAttentionSpec(4, num_kv_heads=1, head_size=8, dtype=torch.float32, dcp_sharded=False)
        return managers.CircularBufferManager.layer_config(spec)

    def run(self, *_):
        return True


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    split: int  # the ranks of decode context parallelism,
    split_number: int  # and this one's place among them
    is_decoding: bool = False


def prefix_values(identity, tokens):
    """For each token, a number that depends on it and on all before it."""
    state, values = zlib.crc32(repr(identity).encode()), []
    for token in tokens:
        values.append((state := zlib.crc32(b"%d" % token, state)) % 2**20)
    return torch.tensor(values)


def run_layers(layers, caches, groups, tables, rank, values, start, end, settled, is_decoding, before):
    """The names of those that attended to something that is not their own. It calls `before` with each name."""
    rank, numbers = replace(rank, is_decoding=is_decoding), {name: number for number, name in enumerate(layers)}
    caches_of = {
        name: (spec, table)
        for group, table in zip(groups, tables, strict=True)
        for name, spec in group.kv_cache_specs.items()
    }
    wrong = []
    for name in sorted(caches_of, key=numbers.get):
        before(name)
        if not layers[name].run(caches[name], *caches_of[name], rank, values + 7 * numbers[name], start, end, settled):
            wrong.append(name)
    return wrong
