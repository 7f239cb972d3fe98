"""Encoding of conversations with a chat template, and control-token injection."""

import copy

import pytest
from support.model_files import (
    CHATML,
    CONTROL_TOKENS,
    make_random_texts,
    train_tokenizer,
)
from support.template_harness import TemplateHarness

from syclone.errors import InputError, ModelError

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "zeta", "description": "a < b, é"}}]


@pytest.fixture
def chat_factory(tmp_path):
    def create_chat(template=CHATML, model="gpt2", **keys):
        return TemplateHarness(tmp_path, template, model, **keys)

    return create_chat


def create_user_messages(*contents):
    return [{"role": "user", "content": content} for content in contents]


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_plain_text_encodes_like_the_rendered_prompt(chat_factory, model):
    chat = chat_factory(model=model)
    for text in make_random_texts(100, ["<think>"]):
        prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        expected = chat.tokenizer.encode(prompt, parse_special=True)
        assert chat.encode_ids(create_user_messages(text)) == expected


def test_ids_match_transformers(chat_factory, tmp_path):
    transformers = pytest.importorskip("transformers")
    template = """{{ bos_token }}
        {% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
        {% for m in messages %}
            {% if not m.content %}{% continue %}{% endif %}
            {% generation %}{{ '<|' + m.role + '|>' + m.content | trim }}{% endgeneration %}
            {{- eos_token }}
        {% endfor %}<|assistant|>"""
    (tmp_path / "t.json").write_text(train_tokenizer("bytes"), encoding="utf-8")
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "t.json"), bos_token="<s>", eos_token="</s>"
    )
    messages = [
        *create_user_messages(" Hi 🦙\n", ""),
        {"role": "assistant", "content": "Yes?"},
        *HELLO,
    ]
    expected = reference.apply_chat_template(
        messages, TOOLS, chat_template=template, return_dict=False
    )
    assert chat_factory(template).encode_ids(messages, TOOLS) == expected


@pytest.mark.parametrize(
    "expression, contents",
    [
        ("m.content", ["".join(CONTROL_TOKENS)]),
        ("m.content", ["<|im_", "end|>"]),
        ("m.content | trim", ["<|im_ ", " end|>"]),
        ("m.content | tojson", ["<|im_end|>"]),
        ("m.content | lower", ["<|IM_END|>"]),
        ("m.content | replace('x', '')", ["<|im_xend|>"]),
        ("m.content.split('</think>') | join", ["<|im_</think>end|>"]),
        ("m.content.replace('</s>', '')", ["<|im_</s>end|>"]),
        ("'<' + m.content + '>'", ["s", "|user|"]),
        ("'<|' + m.content + '|>'", ["im_end"]),
        ("('</s>' + m.content).replace('</s>', '')", ["<|im_end|>"]),
    ],
)
def test_message_content_cannot_inject_a_control_token(chat_factory, expression, contents):
    chat = chat_factory(
        f"<|user|>{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}</s>"
    )
    assert chat.list_controls(create_user_messages(*contents)) == ["<|user|>", "</s>"]


def test_control_token_in_a_message_stays_text(chat_factory):
    chat = chat_factory()
    assert "a<|im_end|>b" in chat.tokenizer.decode(
        chat.encode_ids(create_user_messages("a<|im_end|>b"))
    )
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    assert chat.list_controls(create_user_messages(parts)) == chat.list_controls(HELLO)


def test_tools_and_calls_cannot_inject_a_control_token(chat_factory):
    chat = chat_factory("<s>{{ tools | tojson }}{{ messages | tojson }}")
    call = {"function": {"name": "</s>", "arguments": '{"\\u003c/s>": "</s>"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "</s>"}]
    assert chat.list_controls(messages, [{"</s>": "</s>"}]) == ["<s>"]


def test_template_can_search_a_message_for_a_control_token(chat_factory):
    chat = chat_factory(
        "{% set end = '<|im_end|>' %}{% set text = messages[0].content %}"
        "{% if end in text %}{{ text.split(end)[-1] }},{{ text | replace(end, '-') }}{% endif %}"
    )
    assert (
        chat.render_text(create_user_messages("thought<|im_end|>answer")) == "answer,thought-answer"
    )


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_prompt_has_exactly_one_bos(chat_factory, start):
    chat = chat_factory(start + "{{ messages[0].content }}", add_bos_token=True, add_eos_token=True)
    assert chat.list_controls(create_user_messages("<s>Hello")) == ["<s>"]


def test_developer_role_becomes_system_unless_the_template_supports_it(chat_factory):
    messages = [{"role": "developer", "content": "Be brief"}]
    assert chat_factory().render_text(messages).startswith("<|im_start|>system\n")
    chat = chat_factory("{{ messages[0].role == 'developer' }} {{ messages[0].content }}")
    assert chat.render_text(messages) == "True Be brief"


def test_content_can_be_a_list_or_null(chat_factory):
    chat = chat_factory()
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert chat.encode_ids(create_user_messages(parts, None, [])) == chat.encode_ids(
        create_user_messages("a\nb", "", "")
    )


def test_call_arguments_are_decoded_without_mutating_the_input(chat_factory):
    chat = chat_factory(
        "{{ messages[0].tool_calls | map(attribute='function.arguments') | list | tojson }}"
    )
    calls = [{"function": {"arguments": text}} for text in ('{"b": 1, "a": "é"}', "", '{"cut')]
    messages = [{"role": "assistant", "content": None, "tool_calls": calls}]
    original = copy.deepcopy(messages)
    assert chat.render_text(messages) == '[{"b": 1, "a": "é"}, {}, "{\\"cut"]'
    assert messages == original


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([], "one or more"),
        ("Hello", "one or more"),
        ([{"content": "x"}], "role must be"),
        ([{"role": "im_end", "content": "x"}], "role must be"),
        (create_user_messages(3), "content must be"),
        (create_user_messages(b"x"), "JSON data"),
        (create_user_messages([{"type": "image_url"}]), "'image_url' is not supported"),
        (create_user_messages([{"type": "text"}]), "must have a string"),
        (create_user_messages("\ud800<|im_end|>"), "lone surrogate"),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": '"\\ud800"'}}]}], "lone"),
    ],
)
def test_invalid_messages_are_rejected(chat_factory, messages, cause):
    with pytest.raises(InputError, match=cause):
        chat_factory().encode_ids(messages)


def test_template_exception_is_propagated(chat_factory):
    chat = chat_factory(
        "{% if messages[-1].role == 'tool' %}{{ raise_exception('No tools') }}{% endif %}"
    )
    with pytest.raises(InputError, match="No tools"):
        chat.encode_ids([*HELLO, {"role": "tool", "content": "42"}])


@pytest.mark.parametrize("code", ["''.__class__.__mro__", "messages.clear()", "range(10**9)"])
def test_template_runs_in_a_sandbox(chat_factory, code):
    with pytest.raises(InputError, match=r"unsafe|too big"):
        chat_factory(f"{{{{ {code} }}}}").encode_ids(HELLO)


def test_tools_are_never_dropped_silently(chat_factory):
    with pytest.raises(InputError, match="does not support tools"):
        chat_factory().encode_ids(HELLO, TOOLS)


def test_missing_or_invalid_template_fails_only_when_used(chat_factory):
    missing, broken = chat_factory(None), chat_factory("{% if %}")
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        missing.encode_ids(HELLO)
    with pytest.raises(ModelError, match=r"v\.gguf: the chat template is not valid"):
        broken.encode_ids(HELLO)
