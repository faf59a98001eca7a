"""Learns by running a model what its cache holds, and whether it really goes on from a copy of that."""

import dataclasses
import inspect
from typing import Any, get_args

import numpy as np
import torch
from transformers import Cache, DynamicCache

from .._errors import InvalidError
from .._layout import Layout
from .._model import geometry
from .._types import Dtype, Spec
from ._format import BLOCK_TOKENS, Format
from ._layers import Place, Tensors, check_kinds, fill, is_plain, tensors_of
from ._resumable import Feeding, ResumableCache, Rules
from ._state import autocast_dtype, core_of, decoder_of

_TRIAL_TOKENS = 3  # so few that each still depends on a short convolution's state


class _SampleCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.ratios: dict[Place, int] = {}

    def update_compressed_states(self, *arguments: Any, **options: Any) -> Any:
        """A layer is told how many tokens share an entry, and does not keep that."""
        update = super().update_compressed_states
        call = inspect.signature(update).bind(*arguments, **options)
        call.apply_defaults()
        given = call.arguments
        self.ratios[Place(given["layer_idx"], "compressed_states", given["name"])] = given["group_size"]
        return update(*arguments, **options)


def _distance(got: Any, want: Any) -> float:
    """The middle token's, as a share of its norm. Rounding may send one token to other experts."""
    got, want = (each[0].float().flatten(1) for each in (got, want))
    return float(((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)).median())


class Survey:
    """Refuses a model whose cache cannot be stored."""

    def __init__(self, model: Any, dtype: Dtype) -> None:
        self._model, self._decoder, self._config = model, decoder_of(model), core_of(model).config
        names = inspect.signature(self._decoder.forward).parameters
        self._argument = next((name for name in ("past_key_values", "cache_params") if name in names), "cache")
        self._samples: dict[object, Any] = {}
        self._is_plain = self._check_own_cache()
        self.format = self._plain_format(dtype) or self._grouped_format(dtype)

        step, windows = self.format.spec.step_tokens, self.format.groups_of("window")
        reach = {place.layer: -(-group.window_tokens // step) * step for place, group in windows.items()}
        self._rules = Rules(step, reach, has_states=bool(self.format.groups_of("state")))
        if self.format.spec.groups:
            self._try_resuming(Format.of_groups(self.sample, self._details(), {}))

    def _own_cache(self, **inputs: Any) -> Any:
        ids = torch.zeros((1, 1), dtype=torch.long, device=self._model.device)
        with torch.no_grad():
            outputs = self._model(input_ids=ids, use_cache=True, return_dict=True, **inputs).values()
        return next((each for each in outputs if isinstance(each, Cache)), None)

    def _check_own_cache(self) -> bool:
        """Returns whether it is full attention alone."""
        try:
            empty = DynamicCache(config=self._config)
        except KeyError as error:
            raise InvalidError(f"helixkv cannot store the cache of this model's {error} layers") from None
        check_kinds(empty)
        if type(own := self._own_cache()) is not DynamicCache:
            kept = "no Cache of transformers" if own is None else f"a {type(own).__name__}"
            raise InvalidError(f"helixkv stores only a DynamicCache, and this model keeps {kept}")
        check_kinds(own)
        if own.get_seq_length() > 1:
            raise InvalidError("helixkv cannot store the cache of a model that adds tokens, as prompt tuning does")
        if plain := is_plain(own) and is_plain(empty):
            self._samples[self._setting()] = own
        return plain

    def _setting(self) -> object:
        return self._model.dtype, self._model.device, autocast_dtype(self._model)

    def _sample_cache(self) -> Any:
        if (setting := self._setting()) not in self._samples:
            inputs = {} if self._is_plain else {self._argument: _SampleCache(self._config)}
            self._samples[setting] = self._own_cache(**inputs)
        return self._samples[setting]

    @property
    def sample(self) -> Tensors:
        """Only a real cache shows what this model keeps, in which dtype and on which devices."""
        return tensors_of(self._sample_cache())

    def _plain_format(self, dtype: Dtype) -> Format | None:
        """That which the engine and the other connectors derive from the config, if the cache agrees with it."""
        try:
            spec = Spec(**geometry(self._config.get_text_config(decoder=True).to_dict()), dtype=dtype)
        except InvalidError:
            return None
        widths = (spec.latent_dim, spec.head_dim - spec.latent_dim) if spec.latent_dim else (spec.head_dim,) * 2
        expected = {Place(n, "full"): [(1, spec.kv_heads, 1, width) for width in widths] for n in range(spec.layers)}
        if not self._is_plain or expected != {at: [each.shape for each in own] for at, own in self.sample.items()}:
            return None
        return Format(dataclasses.replace(spec, block_tokens=BLOCK_TOKENS), [list(expected)])

    def _details(self) -> dict[Place, dict[str, Any]]:
        cache = self._sample_cache()
        kinds = getattr(self._config.get_text_config(decoder=True), "layer_types", None) or ()
        details = {place: {"compress_ratio": ratio} for place, ratio in getattr(cache, "ratios", {}).items()}
        for place in self.sample:
            if place.name == "window":
                size = cache.layers[place.layer].sliding_window  # which counts the new token
                is_chunked = bool(kinds) and kinds[place.layer] == "chunked_attention"
                details[place] = {"window_tokens": size if is_chunked else size - 1, "chunked": is_chunked}
        return details

    def _grouped_format(self, dtype: Dtype) -> Format:
        return Format.of_groups(self.sample, self._details(), {self._model.dtype: dtype})

    def new_cache(self, tensors: Tensors, tokens: int, planned: list[int]) -> Any:
        """The cache after that many tokens, which takes the tensors over."""
        needs_points = self.format.needs_points
        cache = (
            ResumableCache(self._config, self._rules, planned) if needs_points else DynamicCache(config=self._config)
        )
        if tokens:
            fill(cache, tensors, tokens)
            if needs_points:
                cache.resume(tensors, tokens)
        return cache

    def feed(self, cache: Any, tokens: list[int]) -> Any:
        """The tokens' last hidden states. No hook on the decoder sees the pass."""
        ids = torch.tensor([tokens], device=self._model.device)
        inputs = {"input_ids": ids, "use_cache": True, "return_dict": True, self._argument: cache}
        forward = self._decoder.forward
        with torch.no_grad():
            return (cache.run(forward, inputs) if isinstance(cache, ResumableCache) else forward(**inputs))[0]

    def _try_resuming(self, exact: Format) -> None:
        """Through the stored bytes, beside the cache that they came from."""
        step, vocabulary = self._rules.step, self._config.get_text_config(decoder=True).vocab_size
        tokens = np.random.default_rng(0).integers(vocabulary, size=step + _TRIAL_TOKENS).tolist()
        head, tail, layout = tokens[:step], tokens[step:], Layout(exact.spec, step)
        views = layout.views(np.empty(layout.size_bytes, np.uint8))
        self.feed(original := self.new_cache({}, 0, []), head)
        if original.get_seq_length() != step:
            raise InvalidError("helixkv cannot store the cache of this model, as its first layer counts no tokens")
        exact.check_shapes(tensors_of(original), self.sample)
        exact.pack(views, tensors_of(original) | getattr(original, "points", {}).get(step, {}))

        def resumed(feeding: Feeding, pieces: list[list[int]], spoiled: Place | None = None) -> Any:
            self._rules = dataclasses.replace(self._rules, feeding=feeding)
            tensors = exact.unpack(views, self.sample)
            if spoiled:
                tensors[spoiled][0].fill_(torch.nan)
            cache = self.new_cache(tensors, step, [])
            return torch.cat([self.feed(cache, piece) for piece in pieces], 1)

        singles = [[token] for token in tail]
        want = torch.cat([self.feed(original, piece) for piece in singles], 1)
        is_fp32 = self._model.dtype == torch.float32 and autocast_dtype(self._model) is None
        tolerance = 1e-3 if is_fp32 else 0.1
        self.feed(self.new_cache({}, 0, []), tail)  # which overwrites whatever the model keeps outside its cache
        if not _distance(resumed("together", singles), want) <= tolerance:
            raise InvalidError("helixkv cannot store this model, as it depends on more than its cache holds")
        if not self._rules.has_states:
            return
        # A state may matter too little to show beside rounding, but NaN in it shows wherever it is read.
        firsts = [places[0] for places in exact.places if places[0].name in ("conv_states", "recurrent_states")]
        floats = [place for place in firsts if self.sample[place][0].is_floating_point()]
        read = [place for place in floats if resumed("together", singles[:1], place).isnan().any()]
        for feeding in get_args(Feeding):
            if _distance(resumed(feeding, [tail]), want) <= tolerance and all(
                resumed(feeding, [tail], place).isnan().any() for place in read
            ):
                return
        raise InvalidError("helixkv cannot store this model, as it does not go on from the states in its cache")
