"""The stages and their steps. Each stage measures its own ceilings, and needs nothing from another."""

from dataclasses import dataclass

# With the time to end a step and remove its files, that is under 8 minutes.
STAGE_LIMIT_S = 450


@dataclass(frozen=True)
class Step:
    name: str
    function: str  # in the stage's module, which only a worker imports
    limit_s: float  # several times what it should take
    arguments: tuple[str, ...] = ()


def _program(name: str, limit_s: float, command: str, emulated: str = "") -> Step:
    """`emulated` is a shorter command for a rehearsal."""
    return Step(name, "suite.passes", limit_s, (command, emulated or command))


def _model(name: str, **limits_s: float) -> list[Step]:
    """They follow one another, since only one model is kept at a time."""
    return [Step(f"{name} {step.replace('_', ' ')}", f"engine.{step}", s, (name,)) for step, s in limits_s.items()]


# What has a target comes early, in case a stage runs out of time.
STAGES = {
    "kernels": [
        _program("conformance", 60, "conformance cuda 1"),
        Step("decode attention", "kernels.decode_attention", 120),
        Step("prefill attention", "kernels.prefill_attention", 90),
        Step("prefill without wgmma", "kernels.prefill_without_wgmma", 30),
        _program("long attention", 180, "attention_check cuda --long", "attention_check cuda mixed"),
        _program("accuracy", 60, "cuda_accuracy"),
        _program("conformance on 4 ranks", 90, "conformance cuda 4"),
        _program("mixed workload", 60, "cuda_workload long", "cuda_workload"),
        Step("products", "kernels.products", 120),
    ],
    "engine": [
        *_model("8b", logits=240, speed=150, time_by_kernel=90),
        *_model("1b", logits=60, speed=60, on_four_ranks=60),
        *_model("fp8", logits=90, speed=60, time_by_kernel=30),
        *_model("experts", logits=90, speed=60, time_by_kernel=30),
        *_model("latent", logits=90, speed=60, time_by_kernel=30),
        Step("odd shapes", "suite.odd_shapes", 120),
    ],
    "store": [
        Step("dram", "store.dram", 150),
        Step("layouts", "store.layouts", 90),
        Step("ranks", "store.ranks", 60),
        Step("in service", "store.in_service", 60),
        Step("disk", "store.disk", 240),
        Step("device tier", "suite.device_tier", 60),
    ],
}
