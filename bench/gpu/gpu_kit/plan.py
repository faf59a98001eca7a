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


def _program(name: str, limit_s: float, command: str) -> Step:
    return Step(name, "suite.passes", limit_s, tuple(command.split()))


# What has a target comes early, in case a stage runs out of time.
STAGES = {
    "kernels": [
        _program("conformance", 60, "conformance cuda 1"),
        Step("decode attention", "kernels.decode_attention", 120),
        Step("prefill attention", "kernels.prefill_attention", 90),
        _program("accuracy", 60, "cuda_accuracy"),
        _program("conformance on 4 ranks", 90, "conformance cuda 4"),
        _program("mixed workload", 60, "cuda_workload long"),
        Step("products", "kernels.products", 120),
    ],
    "engine": [
        Step("1b logits", "engine.logits", 120, ("1b",)),
        Step("8b logits", "engine.logits", 180, ("8b",)),
        Step("8b speed", "engine.speed", 150, ("8b",)),
        Step("8b time by kernel", "engine.time_by_kernel", 90, ("8b",)),
        *(
            Step(f"{model} {function.replace('_', ' ')}", f"engine.{function}", 60, (model,))
            for model, function in [
                ("fp8", "logits"),
                ("experts", "logits"),
                ("latent", "logits"),
                ("1b", "on_four_ranks"),
                ("1b", "speed"),
                ("fp8", "speed"),
                ("experts", "speed"),
                ("fp8", "time_by_kernel"),
                ("experts", "time_by_kernel"),
            ]
        ),
    ],
    "store": [
        Step("dram", "store.dram", 180),
        Step("disk", "store.disk", 210),
        Step("layouts", "store.layouts", 120),
    ],
}
