"""The reply decoder: examples, and properties of random texts in random tokens."""

import json
import random
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import pytest
from engine.chat_tools import Json, chat_probe, write_byte_tokenizer

PLAIN, TAGGED, BARE = None, "hermes", "llama3"
NEVER, MAYBE, OPEN = range(3)
CONTENT, REASONING, CALL, WAS_REASONING = range(4)
MARKERS = ["<|python_tag|>", "<tool_call>", "</think>"]  # special here, and spelled out in bytes too
END = 256

Pieces = list[bytes | int]
Decode = Callable[[list[tuple[Pieces, Json]]], list[Json]]


@pytest.fixture
def decode(build_dir: Path, tmp_path: Path) -> Decode:
    """Makes a vocabulary that has every piece, and feeds the pieces as tokens. A number is a token's id."""
    stand_ins = iter(range(256, 512))
    letters = [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)]

    def run(cases: list[tuple[Pieces, Json]]) -> list[Json]:
        write_byte_tokenizer(tmp_path, ["<|end|>", *MARKERS])
        description = json.loads((tmp_path / "tokenizer.json").read_text())
        vocabulary = description["model"]["vocab"]
        vocabulary |= {token["content"]: token["id"] for token in description["added_tokens"]}

        def tokens_of(piece: bytes | int) -> list[int]:
            if isinstance(piece, int):
                return [piece]
            spelling = "".join(letters[byte] for byte in piece)
            if spelling in MARKERS:
                return [vocabulary[letter] for letter in spelling]
            return [vocabulary.setdefault(spelling, len(vocabulary))]

        inputs = [{"tokens": [t for piece in pieces for t in tokens_of(piece)], **options} for pieces, options in cases]
        (tmp_path / "tokenizer.json").write_text(json.dumps(description))
        results = chat_probe(build_dir, inputs, "reply", tmp_path)
        assert not [result for result in results if "error" in result]
        return results

    return run


def parts_of(result: Json) -> tuple[str, str, list[tuple[str, str]]]:
    events = result["events"]
    for place in [i for i, event in enumerate(events) if event[1] == WAS_REASONING]:
        earlier = [event if event[1] == CALL else [event[0], REASONING, *event[2:]] for event in events[:place]]
        events = earlier + events[place + 1 :]
    calls = [event for event in events if event[1] == CALL]
    assert all(event[2] for event in events) and [event[4] for event in calls] == list(range(len(calls)))
    reasoning, content = ("".join(event[2] for event in events if event[1] == kind) for kind in (REASONING, CONTENT))
    return reasoning, content, [(event[3], event[2]) for event in calls]


def bytewise(data: bytes) -> Pieces:
    return [bytes([byte]) for byte in data]


def cut(data: bytes, rng: random.Random) -> Pieces:
    places = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(len(data) // 3))})
    return [data[begin:end] for begin, end in pairwise(places)]


TRICKY = '{"a": "</tool_call> } \\" \\\\", "b":[1.50, 12345678901234567890123, {"é": null}]}'
F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "parameters": {}}'
F_CALL, G_CALL = ("f", '{"x": 1}'), ("g", "{}")


def tagged(text: str) -> str:
    return f"<tool_call>\n{text}\n</tool_call>"


EXAMPLES = [
    (PLAIN, NEVER, f"<think>a</think>{tagged(F)}", None),
    (PLAIN, MAYBE, "\n<think>\na\n\nb\n</think>\n\n c\n", ("a\n\nb", " c\n", [])),
    (PLAIN, MAYBE, "<think>\n\n</think>\n\nc", ("", "c", [])),
    (PLAIN, MAYBE, "<think>cut\n</thi", ("cut\n</thi", "", [])),
    (PLAIN, MAYBE, " a <think>b</think>", None),
    (PLAIN, MAYBE, " \n<thin", None),
    (TAGGED, OPEN, f"a {tagged(F)}</think>{tagged(F)}", (f"a {tagged(F)}", "", [F_CALL])),
    (PLAIN, OPEN, "<think>\na</think>\n</think>\n\nb</think>", ("a", "b</think>", [])),
    (PLAIN, MAYBE, "a</think>\n\nb", ("a", "b", [])),
    (TAGGED, MAYBE, f"a</think>{tagged(F)}", ("a", "", [F_CALL])),
    # Calls in the reasoning: meant if no answer follows it, and otherwise quoted.
    (TAGGED, MAYBE, f"<think>a\n{tagged(F)}\n{tagged(G)}\n", ("a", "", [F_CALL, G_CALL])),
    (TAGGED, OPEN, f"<tool_call>{F}", ("", "", [F_CALL])),
    (TAGGED, OPEN, f"a{tagged(F)}Done.", ("a", "Done.", [F_CALL])),
    (TAGGED, OPEN, f"a{tagged(F)}\n</think>\n\n", ("a", "", [F_CALL])),
    (TAGGED, OPEN, f"{tagged(G)} Then: {tagged(F)}</think>", (" Then: ", "", [G_CALL, F_CALL])),
    (TAGGED, OPEN, f"a {tagged(F)}</think>No need.", (f"a {tagged(F)}", "No need.", [])),
    (TAGGED, OPEN, f"a\n{tagged(F)}\nThat does it.\n</think>", ("a\nThat does it.", "", [F_CALL])),
    (BARE, OPEN, f"a\n<|python_tag|>{G}; {F}", ("a\n", "", [G_CALL, F_CALL])),
    (BARE, OPEN, f"a<|python_tag|>{G}; {F} b</think>", ("a b", "", [G_CALL, F_CALL])),
    (BARE, OPEN, f"a<|python_tag|>{G}</think>b", (f"a<|python_tag|>{G}", "b", [])),
    (TAGGED, MAYBE, f"a{tagged(F)} b</think>c", ("a b", "c", [F_CALL])),
    (TAGGED, OPEN, 'Use <tool_call>{"a</think>b', ('Use <tool_call>{"a', "b", [])),
    (TAGGED, OPEN, f"Use <tool_call>{F}</think>b", (f"Use <tool_call>{F}", "b", [])),
    (TAGGED, OPEN, tagged('{"name": "f", "arguments": {"x": "</think>"}}'), ("", "", [("f", '{"x": "</think>"}')])),
    (PLAIN, OPEN, f"a{tagged(F)}", (f"a{tagged(F)}", "", [])),
    (TAGGED, NEVER, f"<tool_call>{F}\n{tagged(G)}", ("", "", [F_CALL, G_CALL])),
    (TAGGED, MAYBE, f"Hi.\n\n{tagged(F)}\n{tagged(G)}\n", ("", "Hi.\n", [F_CALL, G_CALL])),
    (TAGGED, NEVER, f"<<tool_call>{F}</tool_call> Done", ("", "< Done", [F_CALL])),
    (TAGGED, NEVER, tagged(f'{{"n": 1,"arguments" :\n{TRICKY}, "name": "\\u00e9"}}'), ("", "", [("é", TRICKY)])),
    (TAGGED, NEVER, tagged('{"name": "g"}') + tagged('{"name": "g", "arguments": "{}"}'), ("", "", [G_CALL] * 2)),
    (TAGGED, NEVER, f"<tool_call>\n{F}\n", ("", "", [F_CALL])),
    (TAGGED, NEVER, tagged('{"name": "x", ') + "\n" + tagged(F), ("", tagged('{"name": "x", '), [F_CALL])),
    (TAGGED, NEVER, f"a\n<tool_call>\n{F[:-1]}", None),
    *[
        (TAGGED, NEVER, f"a\n{tagged(text)} b", None)
        for text in ["", "f()", "[]", "{]", '{"name": 1}', '{"name": "f", "arguments": [1]}', '{"name": "f",}', F + "x"]
    ],
    (BARE, NEVER, f" {G}", ("", "", [G_CALL])),
    (BARE, MAYBE, f"<|python_tag|>{G}; {F}\n", ("", "", [G_CALL, F_CALL])),
    (BARE, NEVER, f'So: <|python_tag|>{{"type": "function", {G[1:]}', ("", "So: ", [G_CALL])),
    (BARE, NEVER, "<|python_tag|>print(1)", ("", "print(1)", [])),
    *[(BARE, NEVER, text, None) for text in [f"See {G}", '{"name": "Bob"}', ' {"a": 1}', G[:-1], "{}", " \n", "{x"]],
]


def test_examples(decode: Decode) -> None:
    """None stands for a text that is all content."""
    rng = random.Random(1)
    cases, expected = [], []
    for calls, thinking, text, parts in EXAMPLES:
        for pieces in ([text.encode()], bytewise(text.encode()), cut(text.encode(), rng)):
            cases.append(([*pieces, END], {"calls": calls, "thinking": thinking}))
            expected.append(parts or ("", text, []))
    assert list(map(parts_of, decode(cases))) == expected


MENTIONS = [
    "Open it with <think>, and go on.",
    "Close it with </think> at the end.",
    "It goes between <think> and </think>.",
    "Write <think>this</think> first.",
    "Write `<think>a</think>` or `</think>`",
    "So:\n```\n<think>\na\n</think>\n```\nThat is all.",
]


@pytest.mark.parametrize("switch", [False, True])
def test_a_reply_that_does_not_open_with_its_reasoning(decode: Decode, switch: bool) -> None:
    examples = [
        ("Ok <think>secret</think>Four.", ("Ok secret", "Four.", [])),
        ("Ok <think>secret</think> Four.", ("Ok secret", " Four.", [])),
        ("Ok <think>a </think> or\n</think>\n\nfour", ("Ok a </think> or", "four", [])),
        (f"Ok <think>a{tagged(F)}</think>", ("Ok a", "", [F_CALL])),
        (f"Ok <think>a{tagged(F)}</think>b", (f"Ok a{tagged(F)}", "b", [])),
        (f"Sure.\n{tagged(F)}\n{tagged(G)}", ("", "Sure.", [F_CALL, G_CALL])),
        *[(text, ("", text, [])) for text in MENTIONS],
    ]
    if switch:
        examples.append((f"Maybe {tagged(F)} no.</think>Four.", (f"Maybe {tagged(F)} no.", "Four.", [])))
        examples.append((f"So {tagged(F)} it is.\n</think>", ("So  it is.", "", [F_CALL])))
    options = {"calls": TAGGED, "thinking": MAYBE, "switch": switch}
    for split in (lambda data: [data], bytewise):
        results = decode([(split(text.encode()), options) for text, _ in examples])
        assert list(map(parts_of, results)) == [parts for _, parts in examples]
        if switch:  # a stream could not take content back
            sent = ["".join(event[2] for event in result["events"] if event[1] == CONTENT) for result in results]
            assert sent == [parts[1] for _, parts in examples]


def test_a_stop_string_waits_a_bounded_time_for_the_end_of_reasoning(decode: Decode) -> None:
    options = {"calls": TAGGED, "thinking": MAYBE, "switch": True, "stops": ["Q:", "\n\n"]}
    texts = ["So, Q: 2.\n\nHm.\n</think>\n\nFour. Q: 3", f"Four. Q: {tagged(F)}", "Four. Q:" + "x" * 5000, "x" * 5000]
    results = decode([(bytewise(text.encode()), options) for text in texts])
    assert [(parts_of(result), result["stopped_at"], result["met_stop"]) for result in results] == [
        (("So, Q: 2.\n\nHm.", "Four. ", []), len(texts[0]) - 2, True),
        (("", "Four. ", []), None, True),
        (("", "Four. ", []), len("Four. Q:") + 4096, True),
        (("", texts[3], []), None, False),
    ]


def test_reasoning_that_is_cut_short_gives_only_the_calls_that_it_ends_with(decode: Decode) -> None:
    texts = [f"a{tagged(F)} or", f"a{tagged(F)}", f"a<tool_call>{F[:-1]}"]
    results = decode([([text.encode()], {"calls": TAGGED, "thinking": OPEN, "cut": True}) for text in texts])
    assert list(map(parts_of, results)) == [(texts[0], "", []), ("a", "", [F_CALL]), (texts[2], "", [])]


def test_stop_strings_match_in_the_answer_alone_unless_they_name_a_tag(decode: Decode) -> None:
    text = f"<think>\nx: a\n\nb\n</think>\n\nSo\n{tagged(F)}\n{tagged(G)} Then x: more"
    thought, calls = "x: a\n\nb", [F_CALL, G_CALL]
    examples = [
        (["\n", '"name"', "So Then"], (thought, "So Then x: more", calls)),
        (["x"], (thought, "So Then ", calls)),
        (["o"], (thought, "S", [])),
        (["</think>"], (thought + "\n", "", [])),
        (["</tool_call>"], (thought, "So", calls[:1])),
    ]
    for pieces in ([text.encode()], bytewise(text.encode())):
        results = decode([(pieces, {"calls": TAGGED, "thinking": MAYBE, "stops": stops}) for stops, _ in examples])
        assert list(map(parts_of, results)) == [parts for _, parts in examples]
        assert [bool(result["stopped_at"]) for result in results] == [False, True, True, True, True]
    (result,) = decode([([b"a", END, b"b"], {"stops": ["<|end|>"]})])
    assert (parts_of(result), result["stopped_at"]) == (("", "a", []), 2)


def test_a_special_token_counts_only_where_it_is_a_marker(decode: Decode) -> None:
    python_tag, tool_call, end_of_thought = range(END + 1, END + 4)
    pieces = [b"a", end_of_thought, b"b", END, 10**6, python_tag, tool_call, G.encode()]
    options = [{}, {"calls": TAGGED, "thinking": OPEN}, {"calls": BARE}]
    results = decode([(pieces, each) for each in options])
    assert list(map(parts_of, results)) == [("", f"ab{G}", []), ("a", "b", [G_CALL]), ("", "ab", [G_CALL])]


def test_text_is_held_only_while_it_is_in_doubt(decode: Decode) -> None:
    pieces = [b"a\xc3", b"\xa9 <t", b"x\n", b"ST", b"S", b"\xff", b"\xe2\x82"]
    json_answer = [b'{"ans', b'wer"', b": 1"]
    results = decode([(pieces, {"calls": TAGGED, "stops": ["STOP"]}), (json_answer, {"calls": BARE})])
    assert [[(event[0], event[2]) for event in result["events"]] for result in results] == [
        [(1, "a"), (2, "é "), (3, "<tx"), (4, "\n"), (5, "ST"), (6, "S\ufffd"), (8, "\ufffd")],
        [(2, '{"answer"'), (3, ": 1")],
    ]


def before_first_stop(text: str, stops: list[str]) -> tuple[str, bool]:
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    return (text[: min(ends)[1]], True) if ends else (text, False)


def test_plain_text_is_what_python_decodes_up_to_a_stop(decode: Decode, long: bool) -> None:
    rng = random.Random(2)
    fragments = [
        b"a",
        b"a",
        b"b",
        "é".encode(),
        "😀".encode(),
        *bytewise(b"\x00\x80\xa0\x90\xc0\xc3\xe0\xed\xf0\xf4\xff"),
    ]
    texts = [b"".join(rng.choices(fragments[: rng.choice([4, 16])], k=20)) for _ in range(20000 if long else 1000)]
    stops = [["".join(rng.choices("aabé", k=rng.randint(2, 7))) for _ in range(rng.randint(0, 4))] for _ in texts]
    cases = [(cut(text, rng), {"stops": each}) for text, each in zip(texts, stops, strict=True)]
    for text, each, (pieces, _), result in zip(texts, stops, cases, decode(cases), strict=True):
        assert (parts_of(result)[1], bool(result["stopped_at"])) == before_first_stop(
            text.decode(errors="replace"), each
        )
        if result["stopped_at"]:  # and not a token late
            earlier = b"".join(pieces[: result["stopped_at"] - 1])
            assert not before_first_stop(earlier.decode(errors="replace"), each)[1]


def test_tokens_make_no_difference_and_nothing_is_lost(decode: Decode, long: bool) -> None:
    rng = random.Random(3)
    fragments = [*MARKERS, "<think>", "</tool_call>", tagged(F), F, G, F[:9], "<", "<tool", *'{}"\\;é `\n\n\n']
    cases, texts = [], []
    for _ in range(10000 if long else 500):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 9)))
        options = {
            "calls": rng.choice([PLAIN, TAGGED, BARE]),
            "thinking": rng.randrange(3),
            "switch": rng.random() < 0.5,
            "stops": rng.choice([[], [], ["\n\n", "é<"]]),
        }
        texts.append((text, options))
        cases += [(pieces, options) for pieces in ([text.encode()], bytewise(text.encode()), cut(text.encode(), rng))]
    results = list(map(parts_of, decode(cases)))
    assert results[0::3] == results[1::3] == results[2::3]
    assert sum(bool(calls) for _, _, calls in results) > len(results) / 20
    for (text, options), (reasoning, content, calls) in zip(texts, results[0::3], strict=True):
        if options["stops"]:
            assert not before_first_stop(content, options["stops"])[1] or calls
            continue
        assert content.count('"name"') + reasoning.count('"name"') + len(calls) == text.count('"name"')
        if not calls and options["thinking"] == NEVER:
            assert content == (text.replace("<|python_tag|>", "") if options["calls"] == BARE else text)
