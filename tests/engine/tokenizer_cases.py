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


STYLES = {
    "llama3": llama3,
    "qwen": qwen,
    "added-tokens": added_tokens,
    "shuffled-merges": shuffled_merges,
    "dropped-bytes": _few_bytes,
    "unknown-bytes": lambda: _few_bytes(unk_token="<|endoftext|>"),
    "fused-bytes": lambda: _few_bytes(unk_token="<|endoftext|>", fuse_unk=True),
}
