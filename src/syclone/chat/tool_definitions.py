"""Adapts tool definitions to a chat template, so that every parameter is rendered completely.

Some templates translate schemas into their own notation, and omit or reject what it lacks. This
only affects the prompt: calls are constrained by the original schemas.
"""

import json
from collections.abc import Callable
from typing import Any

from syclone.chat.history import create_marker

type Tool = dict[str, Any]
type ToolRenderer = Callable[[list[Tool]], str | None]
"""Returns the prompt's text, or `None` if the template rejects the tools."""

_DEFINITION_KEYWORDS = ("$defs", "definitions")
_UNION_KEYWORDS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", *_UNION_KEYWORDS)
_MAX_INLINED_REFERENCES = 64
"""For each parameter. Nested references can expand exponentially."""


def create_probe_tool(parameters: dict[str, Any] | None = None) -> Tool:
    """Return a tool with the schema `parameters`, or without parameters."""
    schema = {"type": "object", "properties": {}} | (parameters or {})
    function = {"name": "probe", "description": "A probe.", "parameters": schema}
    return {"type": "function", "function": function}


def adapt_tools(tools: list[Tool], render: ToolRenderer) -> list[Tool]:
    """Return `tools`, with only those parameters rewritten that `render` omits or rejects."""
    if render([create_probe_tool()]) is None:
        return tools
    return [_adapt_tool(tool, render) for tool in tools]


def _adapt_tool(tool: Tool, render: ToolRenderer) -> Tool:
    function: Any = tool.get("function")
    schema = function.get("parameters") if isinstance(function, dict) else None
    if not isinstance(schema, dict) or _renders_schema(schema, render):
        return tool
    definitions = {key: schema[key] for key in _DEFINITION_KEYWORDS if key in schema}
    root = _simplify_schema({k: v for k, v in schema.items() if k not in definitions}, schema)
    original = schema.get("properties", root.get("properties"))
    properties, omitted = {}, {}
    for name, parameter in original.items() if isinstance(original, dict) else ():
        simplified = _simplify_schema(parameter, schema)
        properties[name], is_complete = _adapt_parameter(name, parameter, simplified, render)
        if not is_complete:
            omitted[name] = simplified
    remainder = {key: root[key] for key in _UNION_KEYWORDS if key in root}
    if omitted:
        remainder["properties"] = omitted
    if _has_reference(remainder):
        remainder |= definitions
    function = function | {"parameters": root | {"properties": properties}}
    if remainder:
        note = f"JSON schema of the parameters: {json.dumps(remainder, ensure_ascii=False)}"
        function["description"] = f"{function.get('description') or ''} {note}".lstrip()
    return tool | {"function": function}


def _adapt_parameter(
    name: str, original: Any, simplified: Any, render: ToolRenderer
) -> tuple[Any, bool]:
    """Return the schema to pass to the template, and whether the prompt has all of it."""

    def render_parameter(schema: Any) -> str | None:
        return render([create_probe_tool({"properties": {name: schema}})])

    def renders_parameter(schema: Any) -> bool:
        return not _has_reference(schema) and _renders_schema(
            {"properties": {name: schema}}, render
        )

    if renders_parameter(original):
        return original, True
    if (text := render_parameter(simplified)) is None:
        return _reduce_schema(simplified), False
    is_nullable = isinstance(simplified, dict) and simplified.get("nullable")
    if is_nullable and text == render_parameter(simplified | {"nullable": False}):
        return simplified, False
    return simplified, renders_parameter(simplified)


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _renders_schema(schema: dict[str, Any], render: ToolRenderer) -> bool:
    """Whether the prompt has each property, description, union branch and enum value."""
    expected: list[str] = []

    def add_marker() -> str:
        expected.append(create_marker(len(expected)))
        return expected[-1]

    def mark_schema(node: Any, depth: int, add_description: bool = False) -> Any:
        if isinstance(node, list):
            return [mark_schema(item, depth, add_description) for item in node]
        if not isinstance(node, dict):
            return node
        marked = dict(node)
        if add_description or (depth and node.get("description")):
            marked["description"] = add_marker()
        if "const" in node:
            marked["const"] = add_marker()
        if isinstance(node.get("enum"), list) and node["enum"]:
            marked["enum"] = [*node["enum"], add_marker()]
        for key in node.keys() & _SUBSCHEMA_KEYWORDS:
            marked[key] = mark_schema(node[key], depth + 1, key in _UNION_KEYWORDS)
        for key in ("properties", *_DEFINITION_KEYWORDS):
            if isinstance(children := node.get(key), dict):
                expected.extend(name for name in children if name.isascii() and name.isalnum())
                marked[key] = {
                    name: mark_schema(child, depth + 1, not depth)
                    for name, child in children.items()
                }
        return marked

    text = render([create_probe_tool(mark_schema(schema, 0))])
    if text is None or not all(item in text for item in expected):
        return False
    return render([create_probe_tool(schema)]) is not None


def _simplify_schema(schema: Any, root: dict[str, Any]) -> Any:
    """Inline the references into `root`, and express optional values with `nullable`."""
    inlined_count = 0

    def simplify_node(node: Any, ancestors: tuple[str, ...]) -> Any:
        nonlocal inlined_count
        if isinstance(node, list):
            return [simplify_node(item, ancestors) for item in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        can_inline = reference not in ancestors and inlined_count < _MAX_INLINED_REFERENCES
        if can_inline and (target := _find_definition(reference, root)) is not None:
            inlined_count += 1
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            return simplify_node(target | siblings, (*ancestors, str(reference)))
        node = node | {
            key: simplify_node(node[key], ancestors) for key in _SUBSCHEMA_KEYWORDS if key in node
        }
        if isinstance(properties := node.get("properties"), dict):
            node["properties"] = {k: simplify_node(v, ancestors) for k, v in properties.items()}
        return _unwrap_nullable(node)

    return simplify_node(schema, ())


def _find_definition(reference: object, root: dict[str, Any]) -> dict[str, Any] | None:
    match str(reference).split("/"):
        case ["#", keyword, name] if isinstance(root.get(keyword), dict):
            target = root[keyword].get(name)
            return target if isinstance(target, dict) else None
    return None


def _unwrap_nullable(node: dict[str, Any]) -> dict[str, Any]:
    for key in _UNION_KEYWORDS:
        branches = node.get(key)
        if isinstance(branches, list) and all(isinstance(branch, dict) for branch in branches):
            non_null = [branch for branch in branches if branch.get("type") != "null"]
            if len(non_null) < len(branches):
                node |= {key: non_null, "nullable": True}
            if len(non_null) == 1 and not {"properties", "enum"} & node.keys() & non_null[0].keys():
                del node[key]
                node = non_null[0] | node
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for key, null in (("type", "null"), ("enum", None)):
        if isinstance(node.get(key), list) and null in node[key] and len(node[key]) > 1:
            node |= {key: [item for item in node[key] if item != null], "nullable": True}
    match node:
        case {"type": [single_type]}:
            node["type"] = single_type
        case {"enum": [*values]} if all(isinstance(value, str) for value in values):
            node.setdefault("type", "string")
    if node.get("nullable") and node.get("default") is None:
        node.pop("default", None)
    return node


def _reduce_schema(schema: Any) -> dict[str, Any]:
    """Return only the type of a parameter that the template rejects."""
    match schema:
        case {"type": "string" | "number" | "integer" | "boolean" | "array" | "object" as name}:
            return {"type": name, "description": ""}
    return {"description": ""}
