"""Rewrites the unenforceable constructs that schema generators emit into enforceable ones.

A rewritten schema never accepts a value that the original rejects.
"""

from typing import Any

from syclone.structured_output.string_patterns import split_leading_lookaheads

type Schema = dict[str, Any]

SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_LITERAL_KEYWORDS = ("const", "enum", "default", "examples")
_NO_OP_KEYWORDS = {"uniqueItems": False, "propertyNames": {"type": "string"}}

_NATIVE_FORMATS = {
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
}  # fmt: skip
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_FORMAT_REWRITES: dict[str, Schema] = {
    **{name: {} for name in ("binary", "directory-path", "file-path", "password", "path")},
    **{
        f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)
    },
    "base64": _BASE64,
    "byte": _BASE64,
    "jwt": {"pattern": r"^[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*$"},
    "url": {"format": "uri"},
}
"""Replacements for formats of pydantic, zod and OpenAPI. An empty schema accepts any string."""
_LOOKAHEAD_REWRITES = {
    # zod's email address
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)": r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*",
    # zod's duration
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)": (
        r"^(?=P(\d|T\d))(?=[^T]*(T\d.*)?$)P(?:(\d+W)|(\d+Y)?(\d+M)?(\d+D)?(T"
    ),
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
"""Known pattern prefixes that use lookahead, and equivalents with at most leading ones."""


def rewrite_schema(schema: Schema) -> Schema:
    """Return a copy of `schema` with all rewrites applied recursively."""
    definitions = schema.get("$defs")
    return _rewrite_object(schema, definitions if isinstance(definitions, dict) else {})


def _rewrite_node(node: Any, definitions: Schema) -> Any:
    if isinstance(node, list):
        return [_rewrite_node(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    return False if node.get("not") == {} else _rewrite_object(node, definitions)


def _rewrite_object(node: Schema, definitions: Schema) -> Schema:
    result: Schema = {}
    for key, value in node.items():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {name: _rewrite_node(child, definitions) for name, child in value.items()}
        elif key in _LITERAL_KEYWORDS and (key, value) != ("enum", None):
            result[key] = value
        elif not _should_drop_keyword(key, value):
            result[key] = _rewrite_node(value, definitions)
    return _expand_property_names(_rewrite_string_constraints(result), definitions)


def _should_drop_keyword(key: str, value: object) -> bool:
    return value is None or (key, value) in _NO_OP_KEYWORDS.items()


def _rewrite_string_constraints(node: Schema) -> Schema:
    if isinstance(pattern := node.get("pattern"), str):
        for prefix, replacement in _LOOKAHEAD_REWRITES.items():
            if pattern.startswith(prefix):
                node["pattern"] = replacement + pattern.removeprefix(prefix)
        node["pattern"], *others = split_leading_lookaheads(node["pattern"])
        if others and isinstance(conjuncts := node.get("allOf", []), list):
            node["allOf"] = [*conjuncts, *({"pattern": other} for other in others)]
    name = node.get("format")
    if not isinstance(name, str) or name in _NATIVE_FORMATS:
        return node
    rest = {key: value for key, value in node.items() if key != "format"}
    if name in _FORMAT_REWRITES:
        constraint = _FORMAT_REWRITES[name]
        return {"allOf": [constraint, rest]} if constraint.keys() & rest else constraint | rest
    # Beside an explicit constraint, a generator-specific format is only an annotation.
    return rest if node.keys() & {"pattern", "enum", "const"} else node


def _expand_property_names(node: Schema, definitions: Schema) -> Schema:
    """Replace an enum under `propertyNames` with one entry in `properties` for each value."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = definitions.get(str(names["$ref"]).removeprefix("#/$defs/"))
    if (
        not isinstance(names, dict)
        or not isinstance(keys := names.get("enum"), list)
        or not names.keys() <= {"enum", "type", "title", "description"}
        or not all(isinstance(key, str) for key in keys)
        or node.keys() & {"properties", "patternProperties"}
    ):
        return node
    del node["propertyNames"]
    properties = dict.fromkeys(keys, node.get("additionalProperties", {}))
    return node | {"properties": properties, "additionalProperties": False}
