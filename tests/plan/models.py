"""Two tiny hybrid models, whose blocks of 256 tokens are whole pages. Their full groups take 16 bytes a token."""

import json

SHARED = {"model_type": "tiny", "num_hidden_layers": 2, "num_attention_heads": 1, "head_dim": 4, "hidden_size": 4}
CONFIGS = {
    "sliding": SHARED | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 256},
    "recurrent": SHARED
    | {
        "layer_types": ["full_attention", "linear_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 192,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 5,
    },
}
NAMES = list(CONFIGS)
POINT_BYTES = {"sliding": 256 * 16, "recurrent": 192 * 128 * 2 + (2 * 192 + 128) * 4 * 2}
EVERY_GROUP_BYTES = {"sliding": 2 * 512 * 16, "recurrent": 512 * 16 + POINT_BYTES["recurrent"]}


def write(directory, name):
    (directory / f"{name}.json").write_text(json.dumps(CONFIGS[name]))
    return directory / f"{name}.json"
