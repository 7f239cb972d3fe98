"""Adaptation of conversations to what a template can render, and assistant prefill."""

import itertools

import pytest
from support.model_files import CHATML
from support.template_harness import TemplateHarness

from syclone.chat.prefix_template import PrefixTemplate, RolePrefixes
from syclone.errors import InputError

CALL = {"id": "call_1", "function": {"name": "f", "arguments": {"a": 1}}}
ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "T": "tool"}
MESSAGE = "[{{ m.role }}:{{ 'CALL' if m.tool_calls else m.content }}]"
RENDERS_ALL = "{% for m in messages %}" + MESSAGE + "{% endfor %}"
OMITS_LATE_SYSTEM = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    + MESSAGE
    + "{% endif %}{% endfor %}"
)
REJECTS_LATE_SYSTEM = (
    "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('Too late') }}"
    "{% endif %}" + RENDERS_ALL
)
REQUIRES_ALTERNATION = (
    """
{%- for m in messages[1 if messages[0].role == 'system' else 0:]
        if m.role != 'tool' and not m.tool_calls %}
    {%- if m.role != loop.cycle('user', 'assistant') or not m.content %}
        {{- raise_exception('Roles must alternate') }}
    {%- endif %}
{%- endfor %}"""
    + RENDERS_ALL
)
REJECTS_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    + REQUIRES_ALTERNATION
)
OMITS_SYSTEM_UNLESS_USER_IS_LAST = (
    "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    + MESSAGE
    + "{% endfor %}"
)


def create_messages(initials):
    """Each content is the role's initial and the message's index. `C` has a tool call."""
    return [
        {"role": ROLES[initial], "content": f"{initial}{index}"}
        | ({"tool_calls": [CALL], "content": ""} if initial == "C" else {})
        for index, initial in enumerate(initials)
    ]


@pytest.mark.parametrize("template", [OMITS_LATE_SYSTEM, REJECTS_LATE_SYSTEM])
@pytest.mark.parametrize(
    "initials, expected",
    [
        ("SSU", "[system:S0\n\nS1][user:U2]"),
        ("SUASU", "[system:S0][user:U1][assistant:A2][user:S3][user:U4]"),
        ("UCST", "[user:U0][assistant:CALL][tool:T3][user:S2]"),
    ],
)
def test_every_system_message_is_rendered(tmp_path, template, initials, expected):
    assert TemplateHarness(tmp_path, template).render_text(create_messages(initials)) == expected


@pytest.mark.parametrize(
    "template, initials, expected",
    [
        (RENDERS_ALL, "SSUUS", "[system:S0][system:S1][user:U2][user:U3][system:S4]"),
        (REQUIRES_ALTERNATION, "SUU", "[system:S0][user:U1\n\nU2]"),
        (REQUIRES_ALTERNATION, "AU", "[user: ][assistant:A0][user:U1]"),
        (REQUIRES_ALTERNATION, "UCTU", "[user:U0][assistant:CALL][tool:T2][assistant: ][user:U3]"),
        (REJECTS_SYSTEM, "SU", "[user:S0\n\nU1]"),
        (OMITS_SYSTEM_UNLESS_USER_IS_LAST, "SU", "[system:S0][user:U1]"),
        (OMITS_SYSTEM_UNLESS_USER_IS_LAST, "SUCT", "[user:S0][user:U1][assistant:CALL][tool:T3]"),
    ],
)
def test_history_is_rewritten_only_as_required(tmp_path, template, initials, expected):
    assert TemplateHarness(tmp_path, template).render_text(create_messages(initials)) == expected


@pytest.mark.parametrize("template", [OMITS_LATE_SYSTEM, REQUIRES_ALTERNATION, REJECTS_SYSTEM])
def test_no_order_of_roles_loses_text(tmp_path, template):
    chat = TemplateHarness(tmp_path, template)
    short = map("".join, itertools.product(["S", "U", "A", "CT"], repeat=3))
    for initials in (*short, "UA" * 20 + "USA" + "UA" * 20, "U" + "CTA" * 9 + "CT"):
        messages = create_messages(initials)
        text = chat.render_text(messages)
        assert all(message["content"] in text for message in messages), initials


def test_text_beside_a_call_is_rendered(tmp_path):
    messages = create_messages("UCT")
    messages[1]["content"] = "Checking"
    text = TemplateHarness(tmp_path, RENDERS_ALL).render_text(messages)
    assert text == "[user:U0][assistant:Checking][assistant:CALL][tool:T2]"


def test_call_arguments_are_encoded_if_the_template_requires_a_string(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ ' ' + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    assert TemplateHarness(tmp_path, template).render_text(create_messages("UC")) == 'U0 {"a": 1}'


def test_message_that_cannot_be_rendered_is_rejected(tmp_path):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="would omit a message with the role 'tool'"):
        TemplateHarness(tmp_path, template).encode_ids(create_messages("UT"))


@pytest.mark.parametrize("prefill", ["Monday, Tuesday,", "Monday, ", "U0", "", "<|im_end|>"])
def test_final_assistant_message_is_continued(tmp_path, prefill):
    chat = TemplateHarness(
        tmp_path,
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content | trim }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}",
    )
    messages = [*create_messages("U"), {"role": "assistant", "content": prefill}]
    text = chat.render_text(messages, continue_final_message=True)
    assert text == f"<|im_start|>user:U0<|im_end|><|im_start|>assistant:{prefill}"
    assert chat.list_controls(messages, continue_final_message=True).count("<|im_end|>") == 1


def test_prefix_template_continues_the_final_message(tmp_path):
    tokenizer = TemplateHarness(tmp_path, CHATML).tokenizer
    template = PrefixTemplate(RolePrefixes("", "system:", "user:", " assistant:"), tokenizer)
    ids = template.encode_messages(create_messages("UA"), continue_final_message=True)
    assert tokenizer.decode(ids) == "user:U0 assistant:A1"


@pytest.mark.parametrize("initials", ["U", "UC"])
def test_only_assistant_text_can_be_continued(tmp_path, initials):
    chat = TemplateHarness(tmp_path, CHATML)
    with pytest.raises(InputError, match="requires a final assistant message"):
        chat.encode_ids(create_messages(initials), continue_final_message=True)
