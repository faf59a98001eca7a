"""Every parser on seeded mutations of good input, and with --long under libFuzzer."""

import json
import math
import os
import struct
import subprocess
from pathlib import Path

import grpc
import pytest
from engine.chat_tools import QUESTION, call, say
from engine.test_reply import EXAMPLES
from google.protobuf import message_factory
from reference.tiny_models import MIXTURES, MODELS
from support.binary import PATIENCE_S
from support.grpc_client import pb

from engine import jinja_cases

FUZZ_SECONDS = int(os.environ.get("FUZZ_SECONDS", "60"))
# The disk targets make their own samples, and start a store for each input.
DISK_RUNS = {"catalog": 30, "run_header": 40, "context_file": 15, "small_files": 3}


def encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def safetensors(metadata: dict[str, str], tensors: dict[str, tuple[str, list[int]]]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    size = 0
    for name, (dtype, shape) in tensors.items():
        start, size = size, size + int(dtype[1:]) // 8 * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    return struct.pack("<Q", len(encoded(header))) + encoded(header) + bytes(size)


def context_files() -> list[bytes]:
    planes = {f"layers.{layer}.{plane}": ("F16", [2, 17, 2]) for layer in range(2) for plane in ("keys", "values")}
    metadata = {"name": "a", "namespace": "b", "layers": "2", "kv_heads": "2", "head_dim": "2", "dtype": "fp16"}
    metadata |= {"block_tokens": "4", "fingerprint": "ab" * 32, "salt_hex": "00ff"}
    return [safetensors(about, {"token_ids": (ids, [17]), **planes}) for about, ids in [({}, "I32"), (metadata, "I64")]]


GROUPS = [
    {"kind": "full", "layers": 1, "kv_heads": 1, "head_dim": 3, "dtype": "fp16", "latent_dim": 2, "compress_ratio": 4},
    {"kind": "window", "layers": 1, "kv_heads": 2, "head_dim": 2, "dtype": "fp32", "value_dim": 1, "window_tokens": 5},
    {"kind": "state", "layers": 2, "kv_heads": 1, "head_dim": 7, "dtype": "bytes", "block_tokens": 8},
]


def context_file_with_groups() -> bytes:
    tensors = {"token_ids": ("I32", [17]), "groups.0.layers.0.latents": ("F16", [1, 4, 3])}
    tensors |= {"groups.1.layers.0.keys": ("F32", [2, 16, 2]), "groups.1.layers.0.values": ("F32", [2, 16, 1])}
    tensors |= {f"groups.2.layers.{layer}.states": ("U8", [1, 1, 7]) for layer in range(2)}
    return safetensors({"helixkv_context": "2", "groups": json.dumps(GROUPS), "block_tokens": "16"}, tensors)


def group_files() -> list[bytes]:
    plain = {"name": "b", "layers": 2, "kv_heads": 2, "head_dim": 2, "dtype": "fp16", "block_bytes": 512}
    shown = {"name": "a", "dtype": "groups", "groups": GROUPS, "block_tokens": 16, "fingerprint": "ab" * 32}
    typed = b"groups:\n- kind: window\n  layers: 2\n  kv_heads: 1\n  head_dim: 8\n  dtype: fp8\n  keys_only: yes\n"
    return [encoded(shown), encoded({"namespaces": [plain, shown]}), typed + b"  window_tokens: 64\n  chunked: true\n"]


def tokenizers() -> list[bytes]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\d{1,3}|\s+"}, "behavior": "Isolated", "invert": False}
    words = ["a", "b", "c", "1", "Ġ", "Ã", "©", "ab", "abc", "Ġa", "Ã©"]
    model = {"type": "BPE", "vocab": {word: i for i, word in enumerate(words)}}
    plain = {
        "model": model | {"merges": ["a b", "ab c", "Ġ a", "Ã ©"]},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [11]}},
    }
    steps = [{"type": "Digits", "individual_digits": True}, split, byte_level | {"use_regex": False}]
    rich = plain | {
        "model": model | {"merges": [["a", "b"], ["ab", "c"]], "ignore_merges": True},
        "added_tokens": [{"id": 11, "content": "<s>", "special": True, "lstrip": True, "normalized": False}],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": template,
    }
    return [encoded(each) + "\0abc ab <s>1111 e\u0301é  cab".encode() for each in (plain, rich)]


def chat_templates() -> list[bytes]:
    messages = [QUESTION, say("assistant", [{"type": "text", "text": "a"}], tool_calls=[call("f", '{"a": 1.5}')])]
    request = encoded({"messages": messages, "tools": [{"function": {"name": "f"}}], "kwargs": jinja_cases.VARIABLES})
    sources = ["".join(jinja_cases.GOOD[start : start + 8]) for start in range(0, len(jinja_cases.GOOD), 8)]
    return [source.encode() + b"\0" + request for source in sources]


def fill(message):
    """Gives every field a value, so that new ones are fuzzed too."""
    for field in message.DESCRIPTOR.fields:
        place = getattr(message, field.name)
        value = {field.TYPE_STRING: "name", field.TYPE_BYTES: b"bytes", field.TYPE_BOOL: True}.get(field.type, 1)
        if field.message_type and field.message_type.GetOptions().map_entry:
            place["name"]
        elif field.message_type:
            fill(place.add() if field.is_repeated else place)
        elif field.is_repeated:
            place.extend([value] * 3)
        else:
            setattr(message, field.name, value)
    return message


def messages() -> list[bytes]:
    methods = pb.DESCRIPTOR.services_by_name["Store"].methods
    kinds = [kind for method in methods for kind in (method.input_type, method.output_type)]
    filled = [fill(message_factory.GetMessageClass(kind)()).SerializeToString() for kind in kinds]
    return [bytes([number, 5]) + message for number, message in enumerate(filled)]


def device_buffers() -> list[bytes]:
    axes = [{"count": count, "stride_bytes": stride} for count, stride in [(2, 64), (2, 32), (16, 128)]]
    fields = {"pci_bus_id": "0000:3b:00.0", "tensors": [{"ipc_handle": bytes(64), "offset": 512}], "run_bytes": 32}
    return [pb.DeviceBuffer(axes=axes, tensor_bytes=size, **fields).SerializeToString() for size in (2048, 2**64 - 1)]


def etcd_events() -> list[bytes]:
    etcd = grpc.protos("etcd/etcd.proto")
    keys = [b"/b", b"/a", b"/ab", b"/b", b"x", b"/", b"/a", b"/c"]
    events = [{"is_removal": i % 4 == 3, "pair": {"key": key, "value": key * i}} for i, key in enumerate(keys)]
    return [etcd.WatchReply(header={"revision": 9}, events=events).SerializeToString()]


SAMPLES = {
    "safetensors": lambda: [safetensors({"format": "pt"}, {"weight": ("F16", [2, 3]), "bias": ("F32", [2])})],
    "import": lambda: [*context_files(), context_file_with_groups()],
    "group_file": group_files,
    "shard_index": lambda: [encoded({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})],
    "model_config": lambda: [encoded(model.config) for model in (MODELS | MIXTURES).values()],
    "tokenizer": tokenizers,
    "chat_template": chat_templates,
    "reply": lambda: [example[2].encode() for example in EXAMPLES],
    "schema": lambda: [
        b'{"properties":{"a":{"pattern":"^(?!b)[^c-e\\\\d]{2,3}(x|y+)$","maxLength":4},"b":{"$ref":"#"}},"required":["a"]}',
        b'{"prefixItems":[{"minimum":-1.5,"maximum":20,"multipleOf":3}],"items":{"enum":[1,"a",[{"b":null}]]},"maxItems":3}',
        b'{"oneOf":[{"type":"null"},{"type":"object","patternProperties":{"^a":{"const":1}},"maxProperties":2}]}',
    ],
    "config": lambda: [
        b"\xef\xbb\xbfdram: 10 GB\r\ndisk: '1.5TiB' # c\r\ndata-dir: [/a, b]\r\nkvp: 2\r\njson: true\r\n"
    ],
    "tenants": lambda: [
        b"tenants:\n- name: a\n  dram: 1GB\n  running-calls: 2\n  tokens:\n  - token: s3crets3crets3cret\n"
        b"    rights: read\n    namespaces: [x, y]\n- {name: b, tokens: [{rights: write, sha256: %b}]}\n" % (b"ab" * 32)
    ],
    "hardware": lambda: [
        b'preset: h100\nname: Ours\nnetwork: FullFlat\nhbm: [94 GB, "a, b"]\nscale-up-latency: 2us\n',
        b"hbm: 1GiB\nhbm-bandwidth: 1TB/s\nbf16: 9TFLOPS\ngpus-per-node: 1\ndomain: 1\nscale-out: 400Gb/s\n",
    ],
    "timings": lambda: [
        b"0gpu,dtype,batch,context,heads,kv_heads,head_dim,ms\nh100,bf16,1,1024,8,2,128,0.01\n",
        b"1\xef\xbb\xbfTitle\r\ngpu;dtype;batch;context;heads;ms\r\nb200;fp8;2;1.024;16;0,01\r\n",
        b'2gpu,dtype,m,n,k,ms\n"h200",fp4,1,"4,096",512,1e-2\n',
        b"3gpu\tdtype\tcollective\tranks\telements\tms\ngb200\tfp16\talltoall\t4\t256\t.5\n",
    ],
    "trace": lambda: [
        b'{"timestamp": NaN, "input_length": 1030, "hash_ids": [1, 18446744073709551615, 3]}\n\n'
        b'{"input_length": 2048, "hash_ids": [1, 2, 4, 5]}\r\n',
        b"".join(b'{"timestamp": %d, "input_length": 512, "hash_ids": [1]}\n' % ms for ms in (10, 90, 80, 0, 5)),
    ],
    "prices": lambda: [b"years: 5\nkwh: 0.12\ndrive: 1200\ndrive-watts: 20\ngpu: 3e4\n"],
    "drive_speeds": lambda: [
        encoded({"disk": {"drives": 2, "read_gb_per_s": 6.5, "write_gb_per_s": 3, "write_amplification": 1.01}})
    ],
    "token_file": lambda: [b"[1, 2.0, 4294967295]", b'\xef\xbb\xbf{"token_ids": [7, 8]}'],
    "message": messages,
    "etcd_events": etcd_events,
    "etcd_endpoints": lambda: [b"127.0.0.1:2379, https://etcd-1.local:2379/,http://[::1]:1"],
    "device_buffer": device_buffers,
}
TARGETS = [*DISK_RUNS, *SAMPLES]


def fuzz(program: Path, target: str, corpus: Path, *flags: str) -> str:
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(SAMPLES.get(target, list)()):
        (corpus / f"sample-{number}").write_bytes(sample)
    command = [program, f"--target={target}", *flags, corpus]
    result = subprocess.run(command, capture_output=True, cwd=corpus.parent, timeout=FUZZ_SECONDS + PATIENCE_S)
    output = (result.stdout + result.stderr).decode(errors="replace")
    assert result.returncode == 0, output[-6000:]
    return output


@pytest.mark.parametrize("target", TARGETS)
def test_seeded_mutations(build_dir: Path, tmp_path: Path, target: str) -> None:
    fuzz(build_dir / "tests/fuzz/fuzz", target, tmp_path / "corpus", f"-runs={DISK_RUNS.get(target, 1500)}")


@pytest.mark.long_only
@pytest.mark.parametrize("target", TARGETS)
def test_under_libfuzzer(build_dir: Path, target: str) -> None:
    """The corpus grows from run to run, and an input that fails is left beside it."""
    flags = [f"-max_total_time={FUZZ_SECONDS}", "-timeout=30", "-max_len=8192", f"-artifact_prefix={target}-"]
    output = fuzz(build_dir / "fuzz/tests/fuzz/fuzz", target, build_dir / "fuzz/corpus" / target, *flags)
    print(target, output.splitlines()[-2])
