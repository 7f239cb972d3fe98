"""The keywords of JSON Schema: which are supported, their value types, and `$ref` resolution."""

from typing import Any
from urllib.parse import unquote

from syclone.structured_output.schema_rewrite import SCHEMA_MAP_KEYWORDS, Schema

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")
UNSUPPORTED_KEYWORDS = frozenset({
    "not", "if", "then", "else", "contains", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
})  # fmt: skip


def is_well_formed(keyword: str, value: Any) -> bool:
    """Whether `value` has the type that `keyword` requires. Subschemas are not inspected."""
    is_number = type(value) in (int, float)
    match keyword:
        case "type":
            names = value if isinstance(value, list) else [value]
            return all(name in TYPE_NAMES for name in names)
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "enum" | "allOf" | "anyOf" | "oneOf" | "prefixItems":
            return isinstance(value, list)
        case "pattern" | "format" | "$ref":
            return isinstance(value, str)
        case "minimum" | "maximum":
            return is_number
        case "exclusiveMinimum" | "exclusiveMaximum":
            return is_number or isinstance(value, bool)
        case "multipleOf":
            return is_number and value > 0
        case (
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties"
        ):
            return is_number and value >= 0 and value == int(value)
    return keyword not in SCHEMA_MAP_KEYWORDS or isinstance(value, dict)


def resolve_reference(root: Schema, reference: str) -> Schema | bool | None:
    """Return the subschema of `root` that `reference` names, or None if there is none."""
    document, _, fragment = reference.partition("#")
    if document not in ("", root.get("$id")) or fragment[:1] not in ("", "/"):
        return _find_identified_schema(root, reference)
    node: Any = root
    for segment in unquote(fragment).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict):
            return None
        node = node.get(segment.replace("~1", "/").replace("~0", "~"))
    return node if isinstance(node, dict | bool) else None


def _find_identified_schema(root: Schema, reference: str) -> Schema | None:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            if reference in (node.get("$id"), f"#{node.get('$anchor')}"):
                return node
            pending += node.values()
    return None
