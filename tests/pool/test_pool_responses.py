"""A stored response belongs to the pool, not to the member that made it."""

from support.served import Served, model_flags, write_random


def test_a_conversation_goes_on_at_another_member(pool, tiny_models, tmp_path):
    model = write_random(tiny_models["qwen3"], tmp_path / "model")
    first, second = (Served(node.server) for node in pool.start(2, *model_flags(model)))
    earlier = first.respond("Hello " * 20, max_output_tokens=1, metadata={"pad": "a" * 9000})
    assert second.openai.responses.retrieve(earlier.id) == earlier
    later = second.respond("More", max_output_tokens=1, previous_response_id=earlier.id)
    assert later.usage.input_tokens_details.cached_tokens >= earlier.usage.input_tokens - 16 > 0
    assert [context["name"] for context in first.http("GET", "/v1/contexts")[1]["data"]] == [
        f"responses/{response.id}" for response in [earlier, later]
    ]
    second.openai.responses.delete(earlier.id)
    assert first.http("GET", f"/v1/responses/{earlier.id}")[0] == 404
