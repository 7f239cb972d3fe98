"""Proves that the values generated for one alternative of a `oneOf` match no other alternative."""

from syclone.structured_output.schema_branches import Branch, Node, SchemaExpander

_MAX_DEPTH = 3
"""How many levels of nested objects are searched for a difference."""


def find_discriminator_keys(expander: SchemaExpander, branch: Branch, type_name: str) -> list[str]:
    """Return the optional keys that must be generated so that no excluded alternative matches.

    Raises `ValueError` if the values of `branch` with the type `type_name` may match one anyway.
    """
    keys = []
    for other in (other for node in branch.excluded for other in expander.expand_nodes([node])):
        if _is_disjoint(expander, branch, type_name, other, _MAX_DEPTH):
            continue
        candidates = (
            key
            for key in (branch.collect_keys("properties") if type_name == "object" else ())
            if _is_property_disjoint(expander, branch, other, key, _MAX_DEPTH)
        )
        if (key := next(candidates, None)) is None:
            raise ValueError("a value can match several alternatives of a oneOf; use anyOf")
        keys.append(key)
    return keys


def _is_disjoint(
    expander: SchemaExpander, branch: Branch, type_name: str, other: Branch, depth: int
) -> bool:
    expander.count_steps()
    is_numeric = type_name in ("integer", "number")
    if ("integer" if is_numeric else type_name) not in other.types:
        return True
    if other.enumeration is not None:
        if type_name in ("array", "object"):
            return not expander.list_container_branches(other)
        nodes: list[Node] = [*branch.nodes, {"type": type_name}]
        return not any(expander.is_valid_scalar(v, nodes) for v in other.enumeration.values())
    if is_numeric:
        is_integer = type_name == "integer"
        low, high = branch.get_numeric_range(is_integer)
        other_low, other_high = other.get_numeric_range(is_integer)
        pairs = ((high, other_low), (other_high, low))
        return any(end is not None and start is not None and end < start for end, start in pairs)
    if type_name != "object" or not depth:
        return False
    required, other_required = branch.collect_keys("required"), other.collect_keys("required")
    listed = {*branch.collect_keys("properties"), *required}
    expander.count_steps((len(listed) + len(other_required)) // 16)
    has_fixed_keys = branch.is_closed and not branch.collect_keys("patternProperties")
    if has_fixed_keys and not listed.issuperset(other_required):
        return True
    return any(
        _is_property_disjoint(expander, branch, other, key, depth - 1)
        for key in required + other_required
    )


def _is_property_disjoint(
    expander: SchemaExpander, branch: Branch, other: Branch, key: str, depth: int
) -> bool:
    expander.count_steps(branch.lookup_cost + other.lookup_cost)
    other_nodes = other.get_property_nodes(key)
    for child in expander.expand_nodes(branch.get_property_nodes(key)):
        if child.enumeration is not None and not expander.list_container_branches(child):
            if any(expander.is_valid_scalar(v, other_nodes) for v in expander.list_scalars(child)):
                return False
        elif not all(
            _is_disjoint(expander, child, type_name, other_child, depth)
            for type_name in child.types
            for other_child in expander.expand_nodes(other_nodes)
        ):
            return False
    return True
