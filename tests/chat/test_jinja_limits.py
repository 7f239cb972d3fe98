"""The limits on the steps of a template and on the size of its values."""

import pytest
from support.template_harness import TemplateHarness

from syclone.chat import jinja_limits
from syclone.errors import InputError

HELLO = [{"role": "user", "content": "Hello"}]


def repeat_assignment(initial, expression):
    return (
        f"{{% set ns = namespace(x={initial}) %}}{{% for _ in range(200) %}}"
        f"{{% set ns.x = {expression} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
        "{% set r = range(100000) %}{% for i in r %}{% for j in r if false %}{% endfor %}"
        "{% endfor %}",
        "{% for i in [0] recursive %}{{ loop(range(100000)) if loop.depth < 4 }}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) + f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
        "{% set s = 'x' * 10**6 %}{% for i in range(10000) %}{{ 'y' in s }}{% endfor %}",
        "{% set s = 'x' * 10**6 %}{% for i in range(10000) %}{% set t = s[1:] %}{% endfor %}",
        "{{ ('x' * 10**7) | list | length }}",
    ],
)
def test_step_limit(tmp_path, monkeypatch, template):
    monkeypatch.setattr(jinja_limits, "BASE_STEPS", 200_000)
    with pytest.raises(InputError, match="limit of 210,000 steps"):
        TemplateHarness(tmp_path, template).encode_ids(HELLO)


@pytest.mark.parametrize(
    "template",
    [
        repeat_assignment("'x'", "ns.x + ns.x"),
        repeat_assignment("'x'", "ns.x ~ ns.x"),
        repeat_assignment("'x'", "'%s%s' % (ns.x, ns.x)"),
        repeat_assignment("['x' * 1000]", "ns.x + ns.x"),
        repeat_assignment("'x'", "[ns.x, ns.x]"),
        repeat_assignment("'x'", "{'a': ns.x, 'b': ns.x}"),
        repeat_assignment("'x'", "dict(a=ns.x, b=ns.x)"),
        repeat_assignment("'\"'", "ns.x | tojson"),
        repeat_assignment("3", "ns.x * ns.x"),
        "{% set s = 'x' * 10**6 %}{% for i in range(1000) %}{{ s }}{% endfor %}",
        "{% set s %}{% for i in range(100000) %}" + "x" * 1000 + "{% endfor %}{% endset %}",
    ],
    ids=lambda template: template[:100],
)
def test_size_limit_stops_repeated_growth(tmp_path, template):
    with pytest.raises(InputError, match="size limit"):
        TemplateHarness(tmp_path, template).encode_ids(HELLO)


@pytest.mark.parametrize(
    "expression",
    [
        "'x' * 10**15",
        "10**15 * [0]",
        "9 ** (9 ** 12)",
        "1 | round(-10**15)",
        "text | join(text)",
        "text.join(text)",
        "text.join(range(1000) | map('string'))",
        "text | replace('x', text)",
        "text | replace(new=text, old='')",
        "text.replace('x', text)",
        "text.translate({120: text})",
        "'a\\nb' | indent(10**15)",
        "'x' | center(1000000000000000)",
        "['x'] | map('center', 10**15) | list",
        "'x'.ljust(10**15)",
        "'\\t'.expandtabs(10**9)",
        "'%1000000000000000d' % 1",
        "'%*d' | format(10**15, 1)",
        "'{:1000000000000000}'.format(1)",
        "'{:{}}'.format(1, 10**15)",
        "('{0}' * 10000).format(text)",
        "[[0]] | tojson(indent=10**15)",
        "[0] | batch(10**15, 0) | list",
    ],
)
def test_size_limit_is_checked_before_allocation(tmp_path, expression):
    template = f"{{% set text = 'x' * 10**6 %}}{{{{ {expression} }}}}"
    with pytest.raises(InputError, match="size limit"):
        TemplateHarness(tmp_path, template).encode_ids(HELLO)


def test_limited_operations_keep_their_results(tmp_path):
    template = (
        "{{ messages[0].content[1:] ~ 2 ** 3 ~ missing }} {{ '%03d' % 7 }} {{ '{:>3}'.format(1) }} "
        "{{ '-'.join([1, 2] | map('string')) }} {{ 'a' | center(3) }} {{ [(1, 2)] * 2 }} "
        "{% for a, b in {'k': 'v'} | items %}{{ a + b }}{{ loop.length }}{% endfor %} "
        "{{ messages[0].content }}"
    )
    text = TemplateHarness(tmp_path, template).render_text(HELLO)
    assert text == "ello8 007   1 1-2  a  [(1, 2), (1, 2)] kv1 Hello"


def test_long_conversation_is_within_the_limits(tmp_path):
    template = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% for earlier in messages[:loop.index0] %}{% endfor %}"
        "{% set ns.text = ns.text + m.content %}{% endfor %}{{ ns.text }}"
    )
    messages = [{"role": role, "content": "word " * 10} for role in ("user", "assistant") * 1500]
    assert TemplateHarness(tmp_path, template).render_text(messages) == "word " * 30_000
