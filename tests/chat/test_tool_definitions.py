"""Adaptation of tool schemas to templates that translate them into their own notation."""

import json

import pytest
from support.template_harness import TemplateHarness

HELLO = [{"role": "user", "content": "Hello"}]
# Requires a string as the type, and renders only enums of strings.
TYPE_NOTATION = """
{%- macro render_properties(properties) %}
    {%- for name, schema in properties | items %}
        {{- name }}:{{ '' + schema.type | default('any') }}{{ '?' if schema.nullable }}
        {%- if schema.type == 'string' and schema.enum %}={{ schema.enum | join('|') }}{% endif %}
        {%- if schema.type == 'object' %}({{ render_properties(schema.properties) }}){% endif %}
        {{- schema.description }};
    {%- endfor %}
{%- endmacro %}
{{- messages[0].content }}
{%- for tool in tools %}
    {{- ' ' + tool.function.description + ' ' }}
    {{- render_properties(tool.function.parameters.properties) }}
{%- endfor %}"""
UNIT = {"type": "string", "enum": ["celsius", "kelvin"]}
POINT = {"type": "object", "properties": {"x": {"type": "number"}}}
TREE = {"type": "object", "properties": {"child": {"$ref": "#/$defs/Tree"}}}


def create_tools(parameter, **definitions):
    schema = {"type": "object", "properties": {"p": parameter}}
    if definitions:
        schema["$defs"] = definitions
    function = {"name": "f", "description": "Does f.", "parameters": schema}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    "tools, expected",
    [
        (create_tools(UNIT), "p:string=celsius|kelvin;"),
        (create_tools({"type": ["string", "null"], "enum": ["a", None]}), "p:string?=a;"),
        (create_tools({"anyOf": [UNIT, {"type": "null"}]}), "p:string?=celsius|kelvin;"),
        (create_tools({"anyOf": [{"type": "integer"}, {"type": "null"}]}), "p:integer?;"),
        (create_tools(POINT | {"type": ["object", "null"]}), "p:object?(x:number;);"),
        (create_tools({"const": "on"}), "p:string=on;"),
        (
            create_tools({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, Point=POINT),
            "p:object?(x:number;);",
        ),
    ],
)
def test_parameter_is_rendered_in_the_template_notation(tmp_path, tools, expected):
    text = TemplateHarness(tmp_path, TYPE_NOTATION).render_text(HELLO, tools)
    assert text == f"Hello Does f. {expected}"


@pytest.mark.parametrize(
    "tools, expected",
    [
        (create_tools({"type": "integer", "enum": [17, 19]}), '"enum": [17, 19]'),
        (create_tools({"type": ["integer", "string"]}), '["integer", "string"]'),
        (create_tools({"anyOf": [UNIT, POINT]}), json.dumps([UNIT, POINT])),
        (create_tools({"$ref": "#/$defs/Tree"}, Tree=TREE), json.dumps({"Tree": TREE})),
    ],
)
def test_schema_outside_the_notation_is_added_to_the_description(tmp_path, tools, expected):
    text = TemplateHarness(tmp_path, TYPE_NOTATION).render_text(HELLO, tools)
    assert text.startswith("Hello Does f. JSON schema")
    assert expected in text


def test_nullability_outside_the_notation_is_added_to_the_description(tmp_path):
    chat = TemplateHarness(tmp_path, TYPE_NOTATION.replace("{{ '?' if schema.nullable }}", ""))
    text = chat.render_text(HELLO, create_tools({"anyOf": [UNIT, {"type": "null"}]}))
    assert '"nullable": true' in text
    assert text.endswith("p:string=celsius|kelvin;")


def test_tools_rendered_as_json_are_unchanged(tmp_path):
    tools = create_tools({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, Unit=UNIT)
    chat = TemplateHarness(tmp_path, "{{ messages[0].content }}{{ tools | tojson }}")
    assert chat.render_text(HELLO, tools) == "Hello" + json.dumps(tools)
