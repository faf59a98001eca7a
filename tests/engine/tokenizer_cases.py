"""Texts that are hard to tokenize, and small tokenizers in the styles of the models that are supported."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

TEXTS = {
    "prose": "She'd said it wasn't the harbour's fault; THEY'RE sure I'LL pay $1,234,567.89 by 2031-04-05. 'Twas so.",
    "code": 'def f(x):\n\tif x >= 0x1F and y_2 != "a\\n":  # note\n        return {**k, 1: [2.5e-3]}\r\n}\n\n\n',
    "cjk": "缓存把上下文保存在磁盘上。キャッシュは速いです、ｶﾀｶﾅも。캐시는 빠릅니다 １２３ 𠮷",
    "scripts": "Привет, мир! Γειά σου. שָׁלוֹם مَرْحَبًا ١٢٣ नमस्ते ४२ สวัสดี ½ Ⅷ x² 'ſ İı ß",
    "emoji": "👩‍👩‍👧‍👦 👍🏽🇳🇴 ❤️ 1️⃣ ok🙂ok",
    "whitespace": " a  b   \t\tc \n \r\n\r d\x0b\x0c\x1c\x85e\xa0\xa0f\u1680\u180e\u2003\u200b\u2028\u2029\u3000g   ",
    "controls": "\ufeffa\0b\0\0\x04\x06\x13\x7f\xad\ufffd\uffff\ue000\U0010ffff\U00040000 z",
    "marks": "e\u0301 \xe9 \u212b a\u0323\u0307 a\u0307\u0323 \u1100\u1161\u11a8 \uac00\u11a7 \u0958\u0344\u0f73\uf900",
    "special": "<|im_start|>user\nHi<|im_end|>\n<|endoftext|><|endoftext|> <|im_ <|begin_of_text|> <|im_end|>\u0338",
    "marked": "▁a▁▁b ▁ <0x41> <s>▁ c",
    "added": "a \t<left> \u3000<right>\n\n b <both> <both> word sword word_ (word) word² caf\xe9! cafe\u0301! <a><a>b",
}
FRAGMENTS = [
    *"".join(TEXTS.values()),
    *" ".join(TEXTS.values()).split(" "),
    *["<left>", "<right>", "<both>", "word", " ", "  ", "\n", "\n\n", "'s", "'LL", "1234"] * 8,
]


def random_text(seed, fragments):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


def _split(digits, **options):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre.Split(Regex(pattern), **{"behavior": "isolated", **options})
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def _train(pre_tokenizer, normalizer=None, every_byte=True, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre.ByteLevel.alphabet() if every_byte else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator([random_text("training", 20000) if every_byte else TEXTS["prose"]], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|begin_of_text|>"])
    return tokenizer


def _template(tokenizer, single):
    names = ["<|begin_of_text|>", "<|endoftext|>"]
    return processors.TemplateProcessing(single, special_tokens=[(name, tokenizer.token_to_id(name)) for name in names])


def llama3():
    tokenizer = _train(_split(r"\p{N}{1,3}"), ignore_merges=True)
    begin = _template(tokenizer, "<|begin_of_text|> $A")
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), begin])
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][::5]  # some tokens can then be reached only as whole words
    return description


def qwen():
    tokenizer = _train(_split(r"\p{N}"), normalizers.NFC(), continuing_subword_prefix="", end_of_word_suffix="")
    tokenizer.post_processor = processors.ByteLevel()
    description = json.loads(tokenizer.to_str())
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    return description


def added_tokens():
    tokenizer = _train(pre.ByteLevel(add_prefix_space=True), normalizers.Sequence([normalizers.NFC()]))
    tokenizer.post_processor = _template(tokenizer, "<|begin_of_text|> $A <|endoftext|>")
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("word", single_word=True),
            AddedToken("cafe\u0301!", normalized=True),
            AddedToken("\n\n", normalized=False),
            *["<a>", "<a>b", "a><"],
        ]
    )
    return json.loads(tokenizer.to_str())


def shuffled_merges():
    """A merge may then outrank those that make its parts, and two merges may make one token."""
    description = json.loads(_train(_split(r"\p{N}+", behavior="removed", invert=True)).to_str())
    vocab = description["model"]["vocab"]
    pairs = [[token[:cut], token[cut:]] for token in vocab for cut in range(1, len(token))]
    description["model"]["merges"] = [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab]
    random.Random(1).shuffle(description["model"]["merges"])
    return description


def _few_bytes(**model_options):
    steps = [pre.Split(".", "removed"), pre.Digits(), pre.Split(Regex("s*"), "isolated"), pre.ByteLevel()]
    return json.loads(_train(pre.Sequence(steps), every_byte=False, **model_options).to_str())


def _words(pattern):
    steps = [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    return json.loads(_train(pre.Sequence(steps), ignore_merges=True).to_str())


def gpt_oss():
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{each}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for each in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    ]
    return _words("|".join([*words, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"]))


def _sentencepiece(pre_tokenizer=None, normalizer=None, strip=True, byte_count=256, decoder=None):
    """Some characters have no token, as NUL never does in SentencePiece, and a few tokens reach across a space."""
    tokenizer = Tokenizer(models.BPE(unk_token="<|endoftext|>", fuse_unk=True, byte_fallback=byte_count > 0))
    tokenizer.pre_tokenizer = pre.Sequence(
        [pre.Metaspace(split=False), pre.Split(Regex("(?<![▁>s])▁"), "merged_with_next")]
    )
    names = ["<|endoftext|>", "<|begin_of_text|>", *(f"<0x{byte:02X}>" for byte in range(byte_count))]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=names, limit_alphabet=120, show_progress=False)
    tokenizer.train_from_iterator([random_text("training", 10000).replace("\0", "")], trainer)
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][2:]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoder or decoders.Sequence(steps[: 3 + strip])
    tokenizer.post_processor = _template(tokenizer, "<|begin_of_text|> $A")
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True, normalized=False), AddedToken("▁▁", normalized=False)])
    return json.loads(tokenizer.to_str())


def llama2():
    description = _sentencepiece(normalizer=normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]))
    description["added_tokens"][-2]["normalized"] = True
    return description


MARK_SPACES = normalizers.Replace(" ", "▁")
STYLES = {
    "gpt-oss": gpt_oss,
    "mistral": lambda: _sentencepiece(pre.Metaspace(prepend_scheme="first", split=False)),
    "llama2": llama2,
    "gemma": lambda: _sentencepiece(pre.Split(" ", "merged_with_previous"), MARK_SPACES, strip=False),
    "split-metaspace": lambda: _sentencepiece(pre.Metaspace(), byte_count=0, decoder=decoders.Metaspace()),
    "some-bytes": lambda: _sentencepiece(
        pre.Sequence(
            [
                pre.Split("a", "removed"),
                pre.Split(Regex("[e\n]"), "merged_with_previous"),
                pre.Metaspace(prepend_scheme="first"),
            ]
        ),
        normalizers.NFC(),
        byte_count=0xE0,
    ),
    "llama3": llama3,
    "qwen": qwen,
    "added-tokens": added_tokens,
    "shuffled-merges": shuffled_merges,
    "dropped-bytes": _few_bytes,
    "unknown-bytes": lambda: _few_bytes(unk_token="<|endoftext|>"),
    "fused-bytes": lambda: _few_bytes(unk_token="<|endoftext|>", fuse_unk=True),
}
