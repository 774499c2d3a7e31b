"""The tokenizer against the `tokenizers` and `sentencepiece` packages, on seeded random Unicode."""

import base64
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from small_tokenizers import (
    BYTES,
    FAMILIES,
    SPECIAL,
    differences,
    random_texts,
    save_folder,
    small_tokenizer,
    write_vocabulary,
)
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from tinsmith import llm


def load(folder, theirs, **changes):
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(theirs.to_str()) | changes))
    return llm.load_tokenizer(folder)


def first_difference(ours, theirs, count=300):
    return next(differences(ours, theirs, count), None)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path):
    theirs = small_tokenizer(family)
    assert first_difference(load(tmp_path, theirs), theirs) is None


def spelling_tokenizer(normalizer=None, pre_tokenizer=None):
    """Its tokens show each byte that the parts give it, and where each word ends."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = alphabet + [f"{byte}</w>" for byte in alphabet]
    theirs = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], end_of_word_suffix="</w>"))
    spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.normalizer = normalizer
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, spelled] if pre_tokenizer else [spelled])
    theirs.add_special_tokens(["<s>"])
    return theirs


def train_sentencepiece(**options):
    model, texts = io.BytesIO(), (text for text in random_texts(7, 400) if "\0" not in text)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts,
        model_writer=model,
        vocab_size=2400,
        character_coverage=0.98,
        minloglevel=2,
        num_threads=1,
        hard_vocab_limit=False,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def character_map(processor):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(processor.serialized_model_proto()).normalizer_spec.precompiled_charsmap


NORMALIZERS = [
    *(getattr(normalizers, name)() for name in "NFC NFD NFKC NFKD Lowercase StripAccents Nmt Strip ByteLevel".split()),
    normalizers.Strip(left=False),
    normalizers.BertNormalizer(),
    normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False),
    normalizers.Replace(Regex(" {2,}"), "$0\\1"),
    normalizers.Replace(Regex(r"^\s+|\w$"), "_"),
    normalizers.Sequence([normalizers.Replace("'", ""), normalizers.Prepend("▁")]),
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PATTERNS = [
    r" ?[^(\s|[.,!?…。\uff0c、।\u06d4،])]+",
    r"\p{Han}+|\p{Hangul}|[\u3040-\u30ff]+",
    r"\d{,2}",
    r"\b",
    r"\W\S|\h+",
    r"(?=t)",
]
PRE_TOKENIZERS = [
    *(pre_tokenizers.Split(Regex(r"\s|\p{N}"), how, invert) for how in BEHAVIORS for invert in (False, True)),
    *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS),
    *(pre_tokenizers.Metaspace(prepend_scheme=scheme) for scheme in ("always", "first", "never")),
    *(
        getattr(pre_tokenizers, name)()
        for name in "Whitespace WhitespaceSplit BertPreTokenizer Digits ByteLevel".split()
    ),
    pre_tokenizers.Split(".", "merged_with_previous"),
    pre_tokenizers.Punctuation("contiguous"),
    pre_tokenizers.Digits(individual_digits=True),
    pre_tokenizers.CharDelimiterSplit("t"),
    pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]),
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=str)
def test_each_normalizer(normalizer, tmp_path):
    theirs = spelling_tokenizer(normalizer)
    assert first_difference(load(tmp_path, theirs), theirs, 150) is None


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=str)
def test_each_pre_tokenizer(pre_tokenizer, tmp_path):
    theirs = spelling_tokenizer(None, pre_tokenizer)
    assert first_difference(load(tmp_path, theirs), theirs, 150) is None


RARE = [*range(0x80, 0x3400), *range(0xA000, 0xAC00), *range(0xFB00, 0x12600), *range(0x16100, 0x16200)]
RARE += [*range(0x16A00, 0x17000), *range(0x1CC00, 0x1FC00), *range(0x2EBE0, 0x2EC00), *range(0x31340, 0x31360)]


@pytest.mark.parametrize(
    "normalizer, pre_tokenizer",
    [
        (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
        (normalizers.NFKC(), pre_tokenizers.ByteLevel()),
        (normalizers.StripAccents(), pre_tokenizers.Digits()),
        (None, pre_tokenizers.Whitespace()),
        (None, pre_tokenizers.Split(Regex(r"\p{Lu}|\p{Han}+|\d+|[\p{S}\p{M}]+|\P{L}"), "isolated")),
    ],
    ids=str,
)
def test_characters_of_every_version_of_unicode(normalizer, pre_tokenizer, tmp_path):
    theirs = spelling_tokenizer(normalizer, pre_tokenizer)
    ours = load(tmp_path, theirs)
    for start in range(0, len(RARE), 64):
        text = "\U00011935\U00011930" + "".join(f"a{chr(code)}\u0334" for code in RARE[start : start + 64])
        assert ours.encode(text) == theirs.encode(text).ids, f"from U+{RARE[start]:X}"


def test_the_character_map_of_sentencepiece(tmp_path):
    theirs = spelling_tokenizer(normalizers.Precompiled(character_map(train_sentencepiece())))
    ours, marked = load(tmp_path, theirs), "".join(f" \xaa{chr(code)}" for code in (0x897, *range(0x1AB0, 0x1B00)))
    assert first_difference(ours, theirs) is None and ours.encode(marked) == theirs.encode(marked).ids


@pytest.mark.parametrize(
    "part, settings, name",
    [
        ("normalizer", {"type": "Rot13"}, "Rot13"),
        (
            "normalizer",
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(b"\xff" * 9).decode()},
            "damaged",
        ),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [{"type": "UnicodeScripts"}]}, "UnicodeScripts"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[a-z&&[^b]]"}}, "&&"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}+"}}, r"at \}\+"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "(a"}}, "parenthesis"),
        ("post_processor", {"type": "Reverse"}, "Reverse"),
        ("decoder", {"type": "CTC"}, "CTC"),
        ("decoder", {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "WordPiece"}]}, "WordPiece"),
        ("model", {"type": "BPE", "dropout": 0.1}, "dropout"),
        ("model", {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}, "merge of a and a"),
        ("model", {"type": "BPE", "vocab": {"a": 1e12}, "merges": []}, "no number"),
    ],
)
def test_what_is_not_implemented_or_is_damaged_is_refused_by_name(part, settings, name, tmp_path):
    with pytest.raises((NotImplementedError, ValueError), match=name):
        load(tmp_path, small_tokenizer(), **{part: settings})


def test_files_as_people_save_them(tmp_path):
    theirs, text = small_tokenizer("llama2"), "tin \0 cups of Cornwall"
    wanted = theirs.encode(text).ids
    assert any("\0" in theirs.id_to_token(token) for token in wanted)
    theirs.enable_truncation(3)
    theirs.enable_padding(length=99)
    save_folder(tmp_path, theirs, model_max_length=10**30, limit=float("inf"))
    (tmp_path / "tokenizer.json").write_text(theirs.to_str(), "utf-8-sig")
    assert (
        llm.load_tokenizer(tmp_path).encode(text)
        == llm.load_tokenizer(tmp_path / "tokenizer.json").encode(text)
        == wanted
    )

    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="tokenizer.json, line 1"):
        llm.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(OSError, match="no tokenizer.json"):
        llm.load_tokenizer(tmp_path)


def test_a_folder_names_every_token_that_ends_a_turn(tmp_path):
    save_folder(tmp_path, small_tokenizer())
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    ours = llm.load_tokenizer(tmp_path)
    assert list(filter(ours.ends_turn, range(-1, 999))) == [ours.find("</s>"), ours.find("<|im_end|>"), 7, 9]


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_text_gives_no_special_token(family, tmp_path):
    ours = load(tmp_path, small_tokenizer(family))
    for text in random_texts(3, 100, [*SPECIAL, "</S>"]):
        assert not {1, 2, 3, 4} & {*ours.encode(text, add_special_tokens=False, split_special_tokens=True)}


@pytest.mark.parametrize("family", ["gpt2", "llama3", "llama2", "unigram", "bert", "added tokens"])
def test_long_runs_take_no_quadratic_time(family, tmp_path):
    """Each would take hours if they did."""
    theirs = small_tokenizer(family)
    theirs.normalizer = normalizers.Sequence(
        [normalizers.Strip(), normalizers.NFC(), theirs.normalizer or normalizers.Nmt()]
    )
    ours = load(tmp_path, theirs)
    for run in ("the", " ", "\u0307\u0323", "<s>", "<"):
        text = f"a{run * 100_000}b"
        assert ours.encode(text[:3000]) == theirs.encode(text[:3000]).ids
        assert ours.decode(ours.encode(text))


def test_threads_share_a_tokenizer(tmp_path):
    ours, texts = load(tmp_path, small_tokenizer("llama3")), [text * 20 for text in random_texts(4, 200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours.encode, texts)) == list(map(ours.encode, texts))


# Streams.


def streamed(ours, tokens, prompt=(), stop=()):
    stream = ours.stream(prompt, stop)
    return [*map(stream.add, tokens), stream.flush()]


@pytest.mark.parametrize("family", ["gpt2", "llama2", "mistral", "unigram", "bert"])
def test_a_stream_adds_up_to_the_text(family, tmp_path):
    ours = load(tmp_path, small_tokenizer(family))
    prompt = ours.encode("tin", add_special_tokens=False)
    for text in random_texts(5, 200):
        tokens = ours.encode(text, add_special_tokens=False)
        assert "".join(streamed(ours, tokens)) == ours.decode(tokens, True)
        assert "tin" + "".join(streamed(ours, tokens, prompt)) == ours.decode(prompt + tokens, True)


def test_a_stream_of_any_bytes_is_repaired_as_the_whole_is(tmp_path):
    theirs, draw = small_tokenizer(), random.Random(0)
    ours = load(tmp_path, theirs)
    for tokens in (draw.choices(range(5, 300), k=12) for _ in range(500)):
        assert "".join(streamed(ours, tokens)) == theirs.decode(tokens)


def test_a_stream_ends_before_a_stop_string_or_the_end_of_the_turn(tmp_path):
    ours = load(tmp_path, small_tokenizer())
    letters = [ours.find(letter) for letter in "abacabd"]
    assert streamed(ours, letters, stop=["abd", "x"]) == ["", "", "ab", "ac", "", "", "", ""]
    assert streamed(ours, letters[:2], stop="abd") == ["", "", "ab"]
    assert streamed(ours, [letters[0], ours.find("<|im_end|>"), letters[1]], stop="ab") == ["", "a", "", ""]
    with pytest.raises(ValueError, match="empty"):
        ours.stream(stop="")


# GGUF.


def gguf_tokenizer(folder, **settings):
    return llm.load_tokenizer(write_vocabulary(folder / "vocabulary.gguf", **settings))


def listed(theirs):
    model = json.loads(theirs.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if token in SPECIAL else 1 for token in tokens]
    return {"tokens": tokens, "token_type": types, "merges": [" ".join(pair) for pair in model.get("merges", [])]}


@pytest.mark.parametrize("family, pre", [("gpt2", "gpt-2"), ("llama3", "llama-bpe"), ("qwen2", "qwen2")])
def test_byte_level_gguf(family, pre, tmp_path):
    theirs = small_tokenizer(family)
    assert (
        first_difference(gguf_tokenizer(tmp_path, model="gpt2", pre=pre, bos_token_id=1, **listed(theirs)), theirs)
        is None
    )


@pytest.mark.parametrize("family", ["bert", "cased bert"])
def test_wordpiece_gguf(family, tmp_path):
    theirs = small_tokenizer(family)
    settings = listed(theirs) | {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    settings["tokens"] = [t if t in SPECIAL else t[2:] if t.startswith("##") else "▁" + t for t in settings["tokens"]]
    ours = gguf_tokenizer(tmp_path, model="bert", **settings)
    for text in random_texts(0, 300):
        assert ours.encode(text.replace("▁", "")) == theirs.encode(text.replace("▁", "")).ids


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_sentencepiece_gguf(model, tmp_path):
    as_is = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    theirs = (
        train_sentencepiece(model_type="bpe", byte_fallback=True, **as_is)
        if model == "llama"
        else train_sentencepiece()
    )
    numbers = range(len(theirs))
    settings = {"tokens": list(map(theirs.id_to_piece, numbers)), "scores": list(map(theirs.get_score, numbers))}
    settings["token_type"] = [
        2 if theirs.is_unknown(i) else 3 if theirs.is_control(i) else 6 if theirs.is_byte(i) else 1 for i in numbers
    ]
    settings |= {"precompiled_charsmap": character_map(theirs), "remove_extra_whitespaces": model == "t5"}
    ours = gguf_tokenizer(tmp_path, model=model, bos_token_id=1, eos_token_id=2, **settings)
    for text in random_texts(0, 300):
        if model == "t5":  # the two packages map a letter and its marks differently
            text = "".join(c for c in text if c < "\u0300" or c in "日本語ﬁ\uff21😀")
        assert ours.encode(text) == theirs.encode(text, add_bos=model == "llama", add_eos=model == "t5")
        assert ours.decode(theirs.encode(text), True) == theirs.decode(theirs.encode(text)) or model == "t5"


def test_sentencepiece_streams_whole_characters(tmp_path):
    tokens = ["<s>", "▁", "a", "b", "▁a", *BYTES]
    ours = gguf_tokenizer(tmp_path, model="llama", tokens=tokens, scores=[0.0] * 261, token_type=[3], bos_token_id=0)
    assert streamed(ours, ours.encode("aééb"), prompt=[0, 2]) == ["", " a", "", "é", "", "é", "b", ""]


def words_tokenizer(folder, pre, words):
    """Its merges make any of `words`, and also join them to one another, so only the pre-tokenizer parts them."""
    text = "".join(words)
    parts = sorted(
        {text[i:j] for i in range(len(text)) for j in range(i + 1, len(text) + 1)}, key=lambda x: (len(x), x)
    )
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    return gguf_tokenizer(folder, model="gpt2", pre=pre, tokens=parts, merges=merges)


@pytest.mark.parametrize(
    "pre, words",
    [
        ("gpt-2", "ItWas 's Ġ12345 Ġ(+ x )"),
        ("default", "ItWas ' s Ġ 123 45 Ġ (+ x )"),
        ("smollm", "ItWas 's Ġ 1 2 3 4 5 Ġ(+ x )"),
        ("deepseek-r1-qwen", "ItWas 's Ġ 1 2 3 4 5 Ġ(+ x )"),
        ("dbrx", "ItWas 's Ġ 123 45 Ġ(+ x )"),
        ("gpt-4o", "It Was's Ġ 123 45 Ġ(+ x )"),
    ],
)
def test_each_kind_of_gguf_tokenizer_cuts_its_own_words(pre, words, tmp_path):
    ours = words_tokenizer(tmp_path, pre, words.split())
    assert ours.encode("ItWas's 12345 (+x)") == list(map(ours.find, words.split()))


def test_qwens_gguf_tokenizer_composes_accents(tmp_path):
    settings = listed(small_tokenizer("qwen2"))
    del settings["token_type"]
    ours = gguf_tokenizer(tmp_path, model="gpt2", pre="qwen2", **settings)
    assert (
        ours.encode("a cafe\u0301") == ours.encode("a caf\u00e9") == small_tokenizer("qwen2").encode("a caf\u00e9").ids
    )


def test_a_gguf_model_stops_at_every_token_that_ends_a_turn(tmp_path):
    tokens = ["</s>", "<|im_start|>", "<|im_end|>", "<|done|>", "<|eot_id|>", "a"]
    ours = gguf_tokenizer(tmp_path, model="gpt2", tokens=tokens, eos_token_id=0, eom_token_id=3)
    assert list(filter(ours.ends_turn, range(6))) == [0, 2, 3, 4]


@pytest.mark.parametrize("settings", [{"model": "rwkv"}, {"model": "gpt2", "pre": "qwen"}])
def test_other_kinds_of_gguf_tokenizer_are_refused_by_name(settings, tmp_path):
    with pytest.raises(NotImplementedError, match=f'"{list(settings.values())[-1]}"'):
        gguf_tokenizer(tmp_path, tokens=["a"], **settings)


BERT_NAMES = {"unk_token": "<unk>", "cls_token": "<s>", "sep_token": "</s>"}


@pytest.mark.parametrize(
    ("family", "name", "settings", "model_type"),
    [
        ("llama2", "Llama", {}, None),
        ("llama2", "Llama", {"legacy": True}, "llama"),
        ("llama2", "Llama", {"legacy": False}, "llama"),
        ("llama2", "Llama", {"legacy": False}, "phi3"),
        ("llama2", "Llama", {"legacy": False}, "mistral"),
        ("llama2", "PreTrained", {"legacy": False}, None),
        ("mistral", "Llama", {"add_prefix_space": False}, None),
        ("llama3", "Llama", {"legacy": True}, "llama"),
        ("gpt2", "GPT2", {"add_prefix_space": True}, None),
        ("gpt2", "GPTNeoX", {"add_prefix_space": True}, None),
        ("qwen2", "Qwen2", {"add_prefix_space": True}, "qwen2"),
        ("gpt2", "PreTrained", {"add_prefix_space": True}, None),
        ("gpt2", "PreTrained", {"split_special_tokens": True}, None),
        ("cased bert", "Bert", BERT_NAMES, None),
        ("cased bert", "Bert", BERT_NAMES | {"do_lower_case": True, "strip_accents": False}, None),
        ("bert", "DistilBert", BERT_NAMES | {"do_lower_case": False, "tokenize_chinese_chars": False}, None),
    ],
)
def test_settings_that_disagree_with_the_steps_count_as_in_transformers(tmp_path, family, name, settings, model_type):
    transformers = pytest.importorskip("transformers")
    save_folder(tmp_path, small_tokenizer(family), tokenizer_class=f"{name}TokenizerFast", **settings)
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = llm.load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ["Tin cup", " Café 锡a", "a</s>b c", "<s> a </s> b"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.encode(text, split_special_tokens=False) == theirs.encode(text, split_special_tokens=False)
        if "bert" not in family:
            assert ours.decode(ours.encode(text, False)) == theirs.decode(ours.encode(text, False))


def test_an_unknown_class_whose_files_disagree_is_refused(tmp_path):
    save_folder(tmp_path, small_tokenizer(), tokenizer_class="OtherTokenizer", add_prefix_space=True)
    with pytest.raises(Exception, match="disagree on add_prefix_space"):
        llm.load_tokenizer(tmp_path)
