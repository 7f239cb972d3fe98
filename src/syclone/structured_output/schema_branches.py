"""Converts schemas to disjunctive normal form, by expanding `$ref`, `allOf`, `anyOf` and `oneOf`.

The functions here raise `ValueError` for a schema that is malformed or cannot be enforced.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from syclone.structured_output.number_patterns import Bound
from syclone.structured_output.schema_keywords import (
    TYPE_NAMES,
    UNSUPPORTED_KEYWORDS,
    is_well_formed,
    resolve_reference,
)
from syclone.structured_output.schema_rewrite import Schema
from syclone.structured_output.string_patterns import matches_string_schema

type Node = Schema | bool
type Scalar = str | int | float | bool | None

MAX_EXPANSION_STEPS = 200_000
_SCALAR_TYPES = {type(None): "null", bool: "boolean", str: "string", int: "integer"}


@dataclass
class Branch:
    """The values that satisfy all `nodes`, ignoring their applicators, and none of `excluded`."""

    nodes: list[Schema]
    excluded: list[Node]
    """The other alternatives of each `oneOf`."""

    def collect_values(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def collect_keys(self, keyword: str) -> list[str]:
        """Return the distinct keys or items of all values of `keyword`, in schema order."""
        return list(dict.fromkeys(key for keys in self.collect_values(keyword) for key in keys))

    @cached_property
    def types(self) -> list[str]:
        """The allowed type names. `number` is always accompanied by `integer`."""
        names = set(TYPE_NAMES)
        for value in self.collect_values("type"):
            allowed = {value} if isinstance(value, str) else set(value)
            names &= allowed | ({"integer"} if "number" in allowed else set())
        return [name for name in TYPE_NAMES if name in names]

    @cached_property
    def enumeration(self) -> dict[tuple[bool, Scalar], Scalar] | None:
        """The values that every `enum` and `const` lists, by `_get_scalar_key`. None if none do."""
        lists = self.collect_values("enum") + [[value] for value in self.collect_values("const")]
        tables = [
            {_get_scalar_key(value): value for value in values if not _is_container(value)}
            for values in lists
        ]
        if not tables:
            return None
        return {key: value for key, value in tables[0].items() if all(key in t for t in tables)}

    def get_size_range(self, noun: str) -> tuple[int, int | None]:
        """Return the inclusive bounds for `noun`: `Length`, `Items` or `Properties`."""
        return (
            max(map(int, self.collect_values(f"min{noun}")), default=0),
            min(map(int, self.collect_values(f"max{noun}")), default=None),
        )

    def get_numeric_range(self, is_integer: bool) -> tuple[Bound, Bound]:
        lower = self._collect_bounds("minimum", "exclusiveMinimum", 1, is_integer)
        upper = self._collect_bounds("maximum", "exclusiveMaximum", -1, is_integer)
        return max(lower, default=None), min(upper, default=None)

    def _collect_bounds(
        self, keyword: str, exclusive_keyword: str, direction: int, is_integer: bool
    ) -> Iterable[Fraction]:
        for node in self.nodes:
            if keyword in node:
                yield Fraction(repr(node[keyword]))
            bound = node.get(exclusive_keyword, False)
            if isinstance(bound, bool):  # In draft 4, it modifies the inclusive keyword.
                bound = node.get(keyword) if bound else None
            if bound is not None and is_integer:
                yield Fraction(direction * (math.floor(direction * bound) + 1))
            elif bound is not None:
                # A closer decimal would be parsed as the excluded float.
                yield Fraction(repr(math.nextafter(bound, direction * math.inf)))

    def build_string_schema(self) -> Schema | None:
        """Return the patterns and formats as one schema, or None if there are none."""
        parts = [{key: v} for key in ("format", "pattern") for v in self.collect_values(key)]
        return {"type": "string", "allOf": parts} if parts else None

    def get_property_nodes(self, key: str) -> list[Node]:
        result = []
        for node in self.nodes:
            matches = [node["properties"][key]] if key in node.get("properties", ()) else []
            for pattern, child in node.get("patternProperties", {}).items():
                if matches_string_schema({"type": "string", "pattern": pattern}, key):
                    matches.append(child)
            result += matches or [node.get("additionalProperties", True)]
        return result

    def get_unlisted_property_nodes(self, pattern: str | None) -> list[Node]:
        """Return the schemas for an unlisted key that matches only `pattern`, or no pattern."""
        return [
            node.get("patternProperties", {}).get(pattern, node.get("additionalProperties", True))
            for node in self.nodes
        ]

    @cached_property
    def lookup_cost(self) -> int:
        """The number of expansion steps that `get_property_nodes` counts as."""
        return len(self.nodes) + 20 * sum(map(len, self.collect_values("patternProperties")))

    def get_item_nodes(self) -> tuple[list[list[Node]], list[Node]]:
        """Return the schemas for each leading item of an array, and those for all later items."""
        layouts = [
            (node["items"], node.get("additionalItems", True))
            if isinstance(node.get("items"), list)
            else (node.get("prefixItems", []), node.get("items", True))
            for node in self.nodes
        ]
        leading = [
            [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            for index in range(max((len(prefix) for prefix, _ in layouts), default=0))
        ]
        return leading, [rest for _, rest in layouts]

    @cached_property
    def is_closed(self) -> bool:
        """Whether an object has no keys besides those that the schema lists or has patterns for."""
        if additional := self.collect_values("additionalProperties"):
            return any(node is False for node in additional)
        listed_count = len(self.collect_keys("properties"))
        return listed_count >= max(self.get_size_range("Properties")[0], 1)


@dataclass
class _EndMarker:
    """Follows the applicators of a node, so it is pending for as long as they are."""

    node_id: int


class SchemaExpander:
    """Expands the subschemas of `root`, within `MAX_EXPANSION_STEPS` in total."""

    def __init__(self, root: Schema) -> None:
        self._root, self._step_count = root, 0
        # An entry holds its nodes, so that their ids are not reused.
        self._cache: dict[tuple[int, ...], tuple[Sequence[Node], list[Branch]]] = {}
        self._constant_schemas: dict[int, Schema] = {}
        self._reference_targets: dict[str, Node | None] = {}

    def count_steps(self, step_count: int = 1) -> None:
        self._step_count += step_count
        if self._step_count > MAX_EXPANSION_STEPS:
            raise ValueError(f"its expansion takes more than {MAX_EXPANSION_STEPS:,} steps")

    def expand_nodes(self, nodes: Sequence[Node]) -> list[Branch]:
        """Return branches whose union is the intersection of `nodes`."""
        self.count_steps(len(nodes))
        if (key := tuple(map(id, nodes))) not in self._cache:
            self._cache[key] = nodes, list(self._generate_branches(nodes))
        return self._cache[key][1]

    def _generate_branches(self, nodes: Sequence[Node]) -> Iterable[Branch]:
        # Besides nodes and markers, `pending` has pairs of alternatives and their exclusivity.
        stack: list[tuple[list[Any], dict[int, Schema], list[Node]]] = [([*nodes][::-1], {}, [])]
        while stack:
            pending, visited, excluded = stack.pop()
            while pending:
                self.count_steps()
                if isinstance(node := pending.pop(), tuple):
                    options, is_exclusive = node
                    for index, option in reversed(list(enumerate(options))):
                        others = options[:index] + options[index + 1 :] if is_exclusive else []
                        self.count_steps(len(pending) + len(visited) + len(others))
                        stack.append(([*pending, option], dict(visited), excluded + others))
                    break
                if node is False:
                    break
                if node is True or isinstance(node, _EndMarker):
                    continue
                if id(node) not in visited:
                    if applicators := self._list_applicators(node):
                        pending += [_EndMarker(id(node)), *reversed(applicators)]
                    visited[id(node)] = node
                    continue
                self.count_steps(len(pending))
                if _EndMarker(id(node)) in pending:  # A reference cycle describes no value.
                    break
            else:
                yield Branch(list(visited.values()), excluded)

    def _list_applicators(self, node: Any) -> list[Any]:
        if not isinstance(node, dict):
            raise ValueError("a subschema must be an object or a boolean")
        for keyword, value in node.items():
            if keyword in UNSUPPORTED_KEYWORDS:
                raise ValueError(f"the keyword {keyword} is not supported")
            if not is_well_formed(keyword, value):
                raise ValueError(f"the value of {keyword} is invalid")
        self.count_steps((len(node) + len(node.get("required", ()))) // 16)
        applicators = list(node.get("allOf", ()))
        if (reference := node.get("$ref")) is not None:
            if reference not in self._reference_targets:
                self.count_steps(0 if reference.startswith("#/") else 100)
                self._reference_targets[reference] = resolve_reference(self._root, reference)
            if (target := self._reference_targets[reference]) is None:
                raise ValueError(f"the $ref {reference[:100]!r} is not defined in this document")
            applicators.append(target)
        if "anyOf" in node:
            applicators.append((node["anyOf"], False))
        if "oneOf" in node:
            applicators.append((node["oneOf"], not _are_distinct_constants(node["oneOf"])))
        return applicators

    def list_container_branches(self, branch: Branch) -> list[Branch]:
        """Return a branch without an enumeration for each array or object that `branch` lists."""
        lists = branch.collect_values("enum") + [[v] for v in branch.collect_values("const")]
        self.count_steps(math.prod(len(values) for values in lists[:2]) // 100)
        return [
            Branch([self._describe_container(value), *branch.nodes], branch.excluded)
            for value in lists[0]
            if _is_container(value) and all(value in values for values in lists[1:])
        ]

    def _describe_container(self, value: Any) -> Schema:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        else:
            properties = {key: {"const": item} for key, item in value.items()}
            schema = {"type": "object", "properties": properties, "required": list(value)}
            schema["additionalProperties"] = False
        return self._constant_schemas.setdefault(id(value), schema)

    def list_scalars(self, branch: Branch) -> list[Scalar]:
        """Return the scalars in the enumeration of `branch` that satisfy its other constraints."""
        values = (branch.enumeration or {}).values()
        return [value for value in values if self._is_valid_for_branch(value, branch)]

    def is_valid_scalar(self, value: Scalar, nodes: Sequence[Node]) -> bool:
        return any(self._is_valid_for_branch(value, branch) for branch in self.expand_nodes(nodes))

    def _is_valid_for_branch(self, value: Scalar, branch: Branch) -> bool:
        self.count_steps(1 + len(branch.nodes) // 4)
        if branch.enumeration is not None and _get_scalar_key(value) not in branch.enumeration:
            return False
        is_whole = isinstance(value, float) and value.is_integer()
        type_name = _SCALAR_TYPES.get(type(value), "integer" if is_whole else "number")
        if type_name not in branch.types:
            return False
        if isinstance(value, str):
            schema = branch.build_string_schema()
            if not _is_in_range(len(value), *branch.get_size_range("Length")) or (
                schema and not matches_string_schema(schema, value)
            ):
                return False
        elif type_name in ("integer", "number"):
            number, divisors = Fraction(repr(value)), branch.collect_values("multipleOf")
            if not _is_in_range(number, *branch.get_numeric_range(type_name == "integer")) or any(
                number % Fraction(repr(divisor)) for divisor in divisors
            ):
                return False
        return not any(self.is_valid_scalar(value, [node]) for node in branch.excluded)


def _is_container(value: object) -> bool:
    return isinstance(value, list | dict)


def _get_scalar_key(value: Scalar) -> tuple[bool, Scalar]:
    """In JSON, unlike in Python, `true` differs from 1."""
    return isinstance(value, bool), value


def _is_in_range(value: Fraction | int, low: Bound | int, high: Bound | int) -> bool:
    return (low is None or low <= value) and (high is None or value <= high)


def _are_distinct_constants(nodes: list[Any]) -> bool:
    constants = [node.get("const") if isinstance(node, dict) else None for node in nodes]
    return all(isinstance(value, str | int) for value in constants) and len(nodes) == len(
        set(map(json.dumps, constants))
    )
