"""Removes the constraints of a schema that cannot be enforced. No valid value becomes invalid."""

from typing import Any

from syclone.structured_output.schema_keywords import (
    UNSUPPORTED_KEYWORDS,
    is_well_formed,
    resolve_reference,
)
from syclone.structured_output.schema_rewrite import SCHEMA_MAP_KEYWORDS, Schema
from syclone.structured_output.validation import find_schema_problem

_SUBSCHEMA_KEYWORDS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf"),
}
_REMOVED_KEYWORDS = {*UNSUPPORTED_KEYWORDS, "uniqueItems", "minProperties", "maxProperties"}
_STRUCTURAL_KEYWORDS = {
    *("type", "enum", "const", "properties", "required", "additionalProperties", "items"),
    *("prefixItems", "anyOf", "oneOf", "$ref", "$defs", "definitions"),
}
_PROPERTY_SOURCES = {
    *("patternProperties", "unevaluatedProperties", "dependentSchemas", "dependencies"),
    *("then", "else", "allOf", "oneOf", "$ref", "minProperties"),
}
"""Keywords that can introduce keys which `properties` does not list."""


def remove_unenforceable_constraints(schema: Schema) -> Schema:
    """Return the most specific of four increasingly general versions that can be enforced."""
    for structure_only in (False, True):
        relaxed = _SchemaRelaxer(schema, structure_only).relax_object(schema)
        if not find_schema_problem(relaxed):
            return relaxed
    properties = dict.fromkeys(relaxed.get("properties", ()), True)
    outline: Schema = {key: relaxed[key] for key in ("type", "required") if key in relaxed}
    outline |= {"properties": properties, "additionalProperties": True}
    return {} if find_schema_problem(outline) else outline


class _SchemaRelaxer:
    def __init__(self, root: Schema, structure_only: bool) -> None:
        self._root, self._structure_only = root, structure_only

    def relax_object(self, node: Schema) -> Schema:
        result: Schema = {}
        for key, value in node.items():
            if not self._should_keep_keyword(key, value):
                continue
            if key in SCHEMA_MAP_KEYWORDS:
                result[key] = {name: self._relax_node(child) for name, child in value.items()}
            else:
                result[key] = self._relax_node(value) if key in _SUBSCHEMA_KEYWORDS else value
        if alternatives := result.pop("oneOf", None):
            result.setdefault("anyOf", alternatives)
        removed = node.keys() - result.keys() - ({"oneOf"} if alternatives else set())
        if "patternProperties" in removed or (
            removed & _PROPERTY_SOURCES
            and node.get("unevaluatedProperties") is not False
            and "additionalProperties" not in node
        ):
            result["additionalProperties"] = True
        return result

    def _relax_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._relax_node(item) for item in node]
        return self.relax_object(node) if isinstance(node, dict) else node is not False and {}

    def _should_keep_keyword(self, key: str, value: Any) -> bool:
        if key in _REMOVED_KEYWORDS or not is_well_formed(key, value):
            return False
        if self._structure_only and key not in _STRUCTURAL_KEYWORDS:
            return False
        match key:
            case "pattern" | "format" | "multipleOf" | "propertyNames":
                return not find_schema_problem({key: value})
            case "patternProperties":
                return not find_schema_problem({key: dict.fromkeys(value, True)})
            case "$ref":
                return resolve_reference(self._root, value) is not None
            case "enum" | "anyOf" | "oneOf" | "type":
                return bool(value)
        return True
