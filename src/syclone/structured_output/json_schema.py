"""Validates user-supplied JSON schemas and prepares them for llguidance."""

import json

from syclone.errors import InputError
from syclone.structured_output.schema_relaxation import remove_unenforceable_constraints
from syclone.structured_output.schema_rewrite import Schema, rewrite_schema

MAX_DEPTH = 64
"""Maximum nesting of objects and arrays in a schema."""
MAX_VALUES = 10_000
MAX_BYTES = 1 << 20

_KEYWORDS = {
    *("type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "title", "description"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
    *("minProperties", "maxProperties", "items", "prefixItems", "contains", "uniqueItems"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "$ref", "$schema"),
}
"""A non-empty schema with none of these is rejected: it is likely an example of the output."""


def unwrap_schema(schema: object) -> object:
    """Extract the schema from an OpenAI `response_format` or `json_schema` object, if it is one."""
    match schema:
        case {"type": "json_schema", "json_schema": {"schema": inner}}:
            return inner
        case {"schema": dict(inner), **rest} if rest.keys() <= {"name", "description", "strict"}:
            return inner
    return schema


def relax_schema(schema: object) -> Schema:
    """Return the enforceable part of `schema`, which accepts every value that `schema` accepts.

    The result is rewritten as by `prepare_schema`. It is empty if `schema` exceeds the size limits.
    """
    try:
        return remove_unenforceable_constraints(prepare_schema(schema, "the schema"))
    except InputError:
        return {}


def prepare_schema(schema: object, label: str) -> Schema:
    """Check the size limits and return a rewritten copy. `label` names the schema in errors."""
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise InputError(f"{label} must be an object")
    depth_error = InputError(f"{label} is nested more than {MAX_DEPTH} levels deep")
    try:
        encoded = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise depth_error from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{label} must be JSON data: {error}") from None
    if len(encoded) > MAX_BYTES:
        raise InputError(f"{label} exceeds {MAX_BYTES:,} bytes")
    level, value_count = [copy := json.loads(encoded)], 0
    for _ in range(MAX_DEPTH):
        if (value_count := value_count + sum(map(len, level))) > MAX_VALUES:
            raise InputError(f"{label} has more than {MAX_VALUES:,} values")
        children = (
            child for node in level for child in (node.values() if isinstance(node, dict) else node)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise depth_error
    if copy and not copy.keys() & _KEYWORDS:
        raise InputError(
            f"{label} has no keyword such as type or properties, so it accepts any value"
        )
    return rewrite_schema(copy)
