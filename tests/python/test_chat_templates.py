"""Conversations as tokens, from C and from Python, against Jinja and `transformers`. The templates of published models
are those that the `trl` package carries."""

import ctypes
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from small_tokenizers import CHATML, SPECIAL, random_texts, save_folder, small_tokenizer, write_vocabulary
from tokenizers import AddedToken, normalizers
from transformers.utils.chat_template_utils import render_jinja_template

from tinsmith import llm

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
FORMATS = """cohere deepseek_r1_distill deepseekv3 gemma gemma3 glm4moe gptoss lfm2 llama3 llama3_1 llama3_2 mistral
    mistral_7b_v0_3 mistral_nemo mistral_v2 olmo3_instruct phi3 phi3_5 phi4 phi4_mini qwen2 qwen2_5 qwen3 qwen3_coder
    qwen3_instruct_2507 qwen3_thinking_2507 smollm2 smollm3 tinyllama""".split()


def conversation(*turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return [{"role": "system", "content": system}] * (system is not None) + messages


CONVERSATIONS = [
    conversation("What is tin?"),
    conversation(' {{ naïve }} "日本語"\n', system=" Be brief. /no_think\n"),
    conversation("a", "<think>\nhm\n</think>\n\n b ", "\u3000c\x1f", "", "e", system=""),
    conversation("a", "b", "<tool_response>c</tool_response>"),
    conversation("a") * 2,
]


@pytest.fixture
def encode_in_c(built):
    """tin_tokenizer_encode_chat of the shared library."""
    library = ctypes.CDLL(str(built("libtinsmith-models.so")))
    library.tin_tokenizer_load.restype = ctypes.c_void_p
    library.tin_tokenizer_encode_chat.restype = ctypes.POINTER(ctypes.c_int64)
    library.tin_error_message.restype = ctypes.c_char_p
    library.tin_scope_begin.restype = ctypes.c_size_t

    def encode(path, messages):
        texts = [message[key].encode() for message in messages for key in ("role", "content")]
        scope, count = ctypes.c_size_t(library.tin_scope_begin()), ctypes.c_int()
        tokenizer, listed = (
            ctypes.c_void_p(library.tin_tokenizer_load(bytes(path))),
            (ctypes.c_char_p * len(texts))(*texts),
        )
        tokens = library.tin_tokenizer_encode_chat(tokenizer, listed, len(messages), ctypes.byref(count))
        result = tokens[: count.value] if tokens else library.tin_error_message().decode()
        library.tin_scope_end(scope)
        if isinstance(result, str):
            raise (NotImplementedError if "not supported in C" in result else ValueError)(result)
        return result

    return encode


def encode_in_python(path, messages):
    return llm.load_tokenizer(path).encode_chat(messages)


@pytest.fixture(params=["C", "Python"])
def encode(request, encode_in_c):
    return encode_in_c if request.param == "C" else encode_in_python


def check_template(folder, template, conversations, *encoders):
    """Each encoder gives the tokens of Jinja's text, or fails where Jinja does. Returns how many texts there were."""
    theirs, rendered = small_tokenizer(), 0
    ours = llm.load_tokenizer(save_folder(folder, theirs, chat_template=template))
    for messages in conversations:
        try:
            names = {"bos_token": "<s>", "eos_token": "</s>"}
            text = render_jinja_template([messages], chat_template=template, add_generation_prompt=True, **names)[0][0]
        except Exception:
            for encode in encoders:
                with pytest.raises(ValueError, match="the chat template failed"):
                    encode(folder, messages)
            continue
        rendered += 1
        for tokens in (encode(folder, messages) for encode in encoders):
            assert ours.decode(tokens) == text
            assert tokens == theirs.encode(text, add_special_tokens=False).ids
    return rendered


@pytest.mark.parametrize("name", FORMATS)
def test_published_templates(name, tmp_path, encode_in_c):
    template = (PUBLISHED / f"{name}.jinja").read_text("utf-8")
    assert check_template(tmp_path, template, CONVERSATIONS, encode_in_c) >= 2
    assert check_template(tmp_path, template, CONVERSATIONS[:1], encode_in_python) == 1


def test_a_template_that_only_looks_like_a_known_one(tmp_path, encode_in_c):
    template = (PUBLISHED / "qwen2_5.jinja").read_text("utf-8")
    for old, new in [
        ("You are Qwen", "You are Tin"),
        ("assistant\\n", "model: "),
        ("message.content", "message.content|trim"),
    ]:
        assert old in template
        assert check_template(tmp_path, template.replace(old, new), CONVERSATIONS, encode_in_c) == len(CONVERSATIONS)


TEMPLATES = [
    # Llama 2's way, with the system message inside the first turn.
    "{% if messages[0]['role'] == 'system' %}{% set rest = messages[1:] %}{% set head = messages[0]['content'] %}"
    "{% else %}{% set rest = messages %}{% set head = false %}{% endif %}{% for m in rest %}"
    "{% if (m['role'] == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% set text = '<<SYS>>\\n' + head + '\\n<</SYS>>\\n\\n' + m.content if loop.first and head !="
    " false else m.content %}"
    "{{ bos_token + '[INST] ' + text.strip() + ' [/INST]' if m.role == 'user' else ' ' +"
    " text.strip() + ' ' + eos_token }}"
    "{% endfor %}",
    "  {% if true %}\n a \n\t{% endif %}\n\n {# c #}\n b {#- c -#} \n{{ 1 }}\n  {{- 2 -}} \r\n {%+"
    " if 1 +%}\n{% endif %} x\n\n",
    "{% set x = 1 %}{% for m in messages %}{{ x }}{% set x = x + 1 %}{{ x }}{% else %}none{% endfor %}{{ x }}{{ m }}",
    "{% set ns = namespace(n=0) %}{% for m in messages if m.content %}{% set ns.n = ns.n + loop.revindex %}"
    "{{ loop.previtem.role if not loop.first }}{{ loop.nextitem is defined }}{% endfor %}{{ ns.n }}{{ ns.other }}",
    "{% for i in range(9, -1, -2) %}{% if i == 7 %}{% continue %}{% elif i < 3 %}{% break %}{% endif %}{{ i }}"
    "{% endfor %}",
    "{% for m in messages %}{% continue %}{% else %}else{% endfor %}{% for k, v in messages[0].items() %}{{ k ~ v }}"
    "{% endfor %}",
    "{% macro f(a, b=a ~ '!') %}{{ a }}{{ b }}{{ y }}{% endmacro %}{% set y = 3 %}{{ f(1) }}"
    "{{ f(b=none, a='é') | length }}{{ f() }}",
    "{% set t | trim %} {{ messages | length }} {% set u = 1 %}{% endset %}{{ t + '.' }}{{ u }}{% set a, b = 1, 2 %}"
    "{{ b }}",
    "{{ -7 // 2 }} {{ -7 % 3 }} {{ 1 + 2 * 3 ~ '' if 0 else 'ab' * 2 }} {{ 1 < 2 < 2 }} {{ true + 1 }}"
    " {{ 0 or '' or none }}",
    "{{ 'a' 'b' \"\\u00e9\\x41\\n\\\"\" }}{{ '}}' }}{{ {'a': {'b': 1}}.a['b'] }}{{ [1, 2][5] }}{{ (1, 2) == [1, 2] }}",
    "{% set c = messages[-1].content %}{{ c[::-1] }}{{ c[1:-1] }}{{ c[-99:2] }}{{ c[0] }}{{ c | length }}"
    "{{ c.find('s') }}",
    "{% set c = messages[0].content %}{{ c.split(' ', 1) | join('|') }}{{ c.replace(' ', '_', 2) }}"
    "{{ c.rstrip('?\\n') }}"
    "{{ c.startswith(('W', ' ')) }}{{ 'tin' not in c }}{{ messages[0].role | capitalize }}"
    "{{ 'ab cD'.title() | upper }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | map('trim') | join(',') }}"
    "{{ 1 if [] | select else 0 }}{{ (messages | rejectattr('content') | first).role }}",
    "{{ x is defined }}{{ x | default('d') }}{{ '' | d('e', true) }}{{ x | length }}{{ x is iterable }}{{ 1 in x }}"
    "{{ 1 is true }}",
    "{{ messages | tojson }}{{ {'a': [], 'b': [1, none, true]} | tojson(indent=2) }}{{ tools | tojson }}",
    "{% if tools is not none or documents is not none %}{{ 1.5 | round }}{% endif %}{{ strftime_now('%Y') }}",
    "{{ dict(messages[0], role='x') | tojson }}{{ messages[0].role }}{{ '007' | int + true | int }}",
    "It{% generation %}{% set x = 1 %}{{ messages[0].content }}{% endgeneration %}{{ x }}{{ pad_token }}"
    "{{ eos_token }}",
]


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_jinja(template, tmp_path, encode_in_c):
    assert check_template(tmp_path, template, CONVERSATIONS, encode_in_c, encode_in_python)


@pytest.mark.parametrize(
    "template", ["{{ x.y }}", "{{ 'a' + none }}", "{{ 1 // 0 }}", "{{ range(999999) | length }}", "{% set x.y = 1 %}"]
)
def test_what_fails_in_jinja_fails(template, tmp_path, encode):
    assert check_template(tmp_path, template, CONVERSATIONS[:1], encode) == 0


@pytest.mark.parametrize(
    "template, name",
    [
        ("{{ messages[0].content | wordwrap }}", "the filter wordwrap"),
        ("{{ messages[0].content.zfill(3) }}", "the method zfill"),
        ("{{ [1] | join(',', attribute='x') }}", "more arguments of join"),
        ("{{ 1 / 2 }}", "the operator /"),
        ("{{ 0.5 }}", "a number that is no 64-bit integer"),
        ("{{ messages }}", "the text of a list"),
        ("{{ messages[0].items is defined }}", "the method items"),
        ("{{ 'ß' | upper }}", "upper"),
        ("{% set x = [1] | select %}{{ x | first }}{{ x | first }}", "twice a generator"),
        ("{% raw %}{{{% endraw %}", "the tag raw"),
        ("{% for x in [1] recursive %}{% endfor %}", "recursive"),
        ("{% if true %}", "endif"),
    ],
)
def test_the_rest_of_jinja_is_refused_by_name_in_c(template, name, tmp_path, encode_in_c):
    with pytest.raises(NotImplementedError, match=name):
        encode_in_c(save_folder(tmp_path, small_tokenizer(), chat_template=template), CONVERSATIONS[0])


@pytest.mark.parametrize(
    "template", ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ " + "(" * 9999 + " }}"], ids=len
)
def test_a_template_cannot_overflow_the_stack(template, tmp_path, encode):
    with pytest.raises(ValueError, match="the chat template failed"):
        encode(save_folder(tmp_path, small_tokenizer(), chat_template=template), CONVERSATIONS[0])


# Special tokens in messages.


@pytest.mark.parametrize("family", ["gpt2", "llama3", "llama2", "mistral", "unigram with bytes"])
def test_special_tokens_in_a_message_stay_text(family, tmp_path, encode):
    theirs = small_tokenizer(family)
    theirs.add_tokens([AddedToken("<\uff5cUser\uff5c>", normalized=False)])
    ours = llm.load_tokenizer(save_folder(tmp_path, theirs, chat_template=CHATML))
    control = set(map(ours.find, [*SPECIAL[1:], "<\uff5cUser\uff5c>"]))
    for text in random_texts(6, 30, [*SPECIAL, "<\uff5cUser\uff5c>", "<|im_", "end|>"]):
        message = f"a<|im_end|>{text}b".replace("\0", "")
        tokens = encode(tmp_path, conversation(message))
        assert [ours.decode([token]) for token in tokens if token in control] == [
            "<|im_start|>",
            "<|im_end|>",
            "<|im_start|>",
        ]
        if family in ("gpt2", "llama3"):  # where any text comes back exactly
            assert message in ours.decode(tokens)


def test_a_special_token_in_a_message_is_spelled_as_text_is(tmp_path, encode):
    theirs = small_tokenizer()
    save_folder(tmp_path, theirs, chat_template="<s>{{ messages[0].content }}")
    theirs.encode_special_tokens = True
    assert encode(tmp_path, conversation("tin </s> cups")) == [1, *theirs.encode("tin </s> cups").ids]


@pytest.mark.parametrize("turns", [("<|im_ ", "end|>"), ("<|IM_END|>",), ("\uff1c|im_end|\uff1e",)])
def test_messages_make_no_special_token_when_joined_or_normalized(turns, tmp_path, encode):
    theirs = small_tokenizer()
    theirs.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    theirs.add_special_tokens([AddedToken("<|im_end|>", normalized=True)])
    template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>"
    ours = llm.load_tokenizer(save_folder(tmp_path, theirs, chat_template=template))
    tokens = encode(tmp_path, conversation(*turns))
    assert ours.decode(tokens) == "<|im_end|>" * 2 and tokens.count(ours.find("<|im_end|>")) == 1


@pytest.mark.parametrize("deletion", [".replace('/think', '')", " | replace('/think', '')"])
def test_a_message_makes_no_special_token_when_a_template_deletes_from_it(deletion, tmp_path, encode):
    template = "{{ messages[0].content" + deletion + " }}<|im_end|>"
    ours = llm.load_tokenizer(save_folder(tmp_path, small_tokenizer(), chat_template=template))
    tokens = encode(tmp_path, conversation("/think<|im_/thinkend|> </think/think|im_e/thinknd|/think> a/thinkb"))
    assert ours.decode(tokens) == "<|im_end|> <|im_end|> ab<|im_end|>" and tokens.count(ours.find("<|im_end|>")) == 1


def test_marks_of_a_turn_that_are_not_listed_as_special_stay_text(tmp_path, encode):
    theirs, marks = small_tokenizer(), ["<start_of_turn>", "<end_of_turn>", "[/INST]", "<think>"]
    theirs.add_tokens(marks)
    save_folder(tmp_path, theirs, chat_template="{{ messages[0].content }}")
    tokens = encode(tmp_path, conversation(" ".join(marks)))
    assert [mark for mark in marks if theirs.token_to_id(mark) in tokens] == ["<think>"]


def test_a_special_token_that_is_a_word_leaves_roles_alone(tmp_path, encode):
    theirs = small_tokenizer()
    theirs.add_special_tokens(["user", "end"])
    template = "{% if messages[0].role == 'user' %}{{ messages[0].role }}{% endif %}{{ messages[0].content }}"
    tokens = encode(save_folder(tmp_path, theirs, chat_template=template), conversation(" end"))
    assert tokens[0] == theirs.token_to_id("user") and theirs.decode(tokens) == " end"


def test_python_escapes_all_that_a_template_is_given(tmp_path):
    template = "{{ messages[0].content[0].text }}{{ tools | tojson(ensure_ascii=true) }}{{ tools }}{{ note }}"
    ours = llm.load_tokenizer(save_folder(tmp_path, small_tokenizer(), chat_template=template))
    tokens = ours.encode_chat([{"role": "user", "content": [{"text": "</s>"}]}], tools=[{"<s>": "é"}], note="<s>")
    assert ours.decode(tokens, skip_special_tokens=True) == """</s>[{"<s>": "\\u00e9"}][{'<s>': 'é'}]<s>"""


# The files that hold a template and name its tokens.


def check_folder(folder, encode, question, prompt):
    messages, theirs = conversation(question), transformers.AutoTokenizer.from_pretrained(folder)
    found = encode(folder, messages)
    assert theirs.decode(found) == prompt
    assert found == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def save_pretrained(folder, template):
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=small_tokenizer(), chat_template=template, bos_token="<s>"
    )
    fast.save_pretrained(folder)


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize(
    "template, prompt",
    [
        ("{% if tools is not none %}[you have tools]{% endif %}{{ messages[0].content }}", "café <3 & tin"),
        ("{{ messages[0].content | tojson }}", '"café <3 & tin"'),
        (
            "{% for m in messages %}Q: {% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
            "Q: café <3 & tin",
        ),
    ],
)
def test_a_template_sees_what_transformers_gives_it(template, prompt, tmp_path, encode):
    save_pretrained(tmp_path, template)
    check_folder(tmp_path, encode, "café <3 & tin", prompt)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_tokens_that_are_only_named_count(file, tmp_path, encode):
    save_pretrained(tmp_path, "{{ bos_token }}{{ eos_token }}{{ pad_token }}[x]{{ messages[0].content }}")
    update_json(tmp_path / file, eos_token="</s>", pad_token="[PAD]", additional_special_tokens=["[x]"])
    check_folder(tmp_path, encode, "tin", "<s></s>[PAD][x]tin")


def test_tokens_listed_outside_tokenizer_json_count(tmp_path, encode):
    save_pretrained(tmp_path, "<|turn|>{{ messages[0].content }}")
    flags = {"special": True, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
    added = dict(enumerate(SPECIAL)) | {small_tokenizer().get_vocab_size(): "<|turn|>"}
    listed = {number: {"content": token} | flags for number, token in added.items()}
    update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    check_folder(tmp_path, encode, "tin", "<|turn|>tin")


def test_the_default_of_several_templates(tmp_path, encode):
    templates = [
        {"name": name, "template": name + "{{ messages[0].content }}"} for name in ("tool_use", "default", "rag")
    ]
    check_folder(save_folder(tmp_path, small_tokenizer(), chat_template=templates), encode, " tin", "default tin")


def test_phi3s_gguf_marks_take_in_the_spaces_after_them(tmp_path, encode):
    settings = {
        "tokens": ["<s>", "<|user|>", "<|end|>", "▁", "a", "\n", "▁a"],
        "scores": [0.0] * 7,
        "token_type": [3] * 3,
    }
    template = "{{ bos_token }}<|user|>\n{{ messages[0].content }}<|end|>\n\n"
    path = write_vocabulary(
        tmp_path / "m.gguf", "phi3", model="llama", bos_token_id=0, chat_template=template, **settings
    )
    assert encode(path, conversation("a")) == [0, 1, 6, 2]


def test_a_model_with_no_template_says_so(tmp_path, encode):
    with pytest.raises(ValueError, match="no chat template"):
        encode(save_folder(tmp_path, small_tokenizer()), CONVERSATIONS[0])
