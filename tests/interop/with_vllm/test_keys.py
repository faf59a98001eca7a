"""What vLLM's own request objects become in the store."""

from helixkv import Client, Spec
from helixkv._connector import Space

SPACE = Space("media", Spec(layers=1, kv_heads=1, head_dim=1, dtype="fp16", block_tokens=16))


class Chains:
    def of(self, images, salt=None):
        """Of 64 equal tokens. `images` maps an offset to a hash."""
        from helixkv.vllm._keys import Keys
        from vllm import SamplingParams
        from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
        from vllm.v1.request import Request

        media = [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(at, 10)) for at, name in images.items()]
        request = Request("id", [7] * 64, SamplingParams(max_tokens=1), None, mm_features=media, cache_salt=salt)
        return Keys(request, SPACE, b"", 0).chain(64)


def test_a_prefix_ends_where_the_media_or_the_salt_differ(helixkv, spawn):
    chains = spawn(Chains)
    with Client(helixkv.serve().address) as client:
        space = client.create_namespace(SPACE.name, SPACE.spec)
        client.put(chains.of({20: "cat", 50: "dog"}, "s" * 2000), bytes(4 * space.block_bytes))

        def matched(images, salt="s" * 2000):
            return client.lookup(chains.of(images, salt)).tokens

        assert matched({20: "cat", 50: "dog"}) == 64
        assert matched({20: "cat", 50: "fox"}) == matched({20: "cat"}) == 48
        assert matched({20: "fox", 50: "dog"}) == matched({21: "cat", 50: "dog"}) == matched({}) == 16
        assert matched({20: "cat", 50: "dog"}, "s" * 2001) == 0
