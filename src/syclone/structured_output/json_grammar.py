"""Translates a JSON schema to llguidance's Lark dialect.

llguidance's own translation (as of 1.11) rounds integers to float64, and does not bound the digits
of a number. It is used only for `pattern`, `format` and `multipleOf`.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from syclone.structured_output.number_patterns import build_number_pattern
from syclone.structured_output.schema_branches import Branch, Node, Scalar, SchemaExpander
from syclone.structured_output.schema_exclusion import find_discriminator_keys
from syclone.structured_output.schema_rewrite import Schema
from syclone.structured_output.string_patterns import translate_search_pattern
from syclone.structured_output.unique_items import UNIQUE_ARRAY_CAPTURE

MAX_UNORDERED_MEMBERS = 64
"""A rule's parameter has 64 bits, each of which records that one member has been generated."""
_MAX_REPETITIONS = 1_000_000
_MAX_EXACT_FLOAT = 2**53 - 1
_COMMON_DEFINITIONS = r"""
SPACE: / |\r?\n[ \t]{0,40}/
COMMA: "," SPACE?
COLON: / ?: ?/
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
CHARACTER: /[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}/
    | /\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}/
CANONICAL_CHARACTER: /[^"\\\x00-\x1F]|\\["\\bfnrt]/
"""
"""A canonical character has one spelling, so that different texts are different strings."""


@dataclass
class _Members:
    """The properties of an object or the items of a set, as rule bodies."""

    bodies: list[str]
    required: list[bool]
    repeatable: str | None = None
    """Matches any property that `bodies` does not list."""
    min_count: int = 0
    max_count: int | None = None


class SchemaTranslator:
    """Translates one schema. Subclasses override the syntax, for notations other than JSON.

    Each `add_*` method returns a symbol or a sequence of them; None if no value is valid.
    """

    def __init__(self, root: Schema, any_order: bool) -> None:
        self.definitions: list[str] = []
        self._root, self._expander, self._any_order = root, SchemaExpander(root), any_order
        self._symbols_by_body: dict[str, str] = {}
        self._value_rules: dict[tuple[int, ...], str | None] = {}
        self._reused_rules: set[str | None] = set()
        self._name_count = 0

    def build_lark_source(self) -> str:
        """Return the Lark source. Raises `ValueError` if the schema cannot be enforced."""
        try:
            start = self.add_root()
        except RecursionError:
            raise ValueError("its references are nested too deeply") from None
        except OverflowError:
            raise ValueError("a numeric bound exceeds the range of float64") from None
        if start is None:
            raise ValueError("Unsatisfiable schema: no value is valid")
        return "\n".join([f"start: {start}{_COMMON_DEFINITIONS}", *self.definitions])

    def format_literals(self, values: Iterable[Scalar]) -> str:
        """Return Lark alternatives for the JSON texts of `values`."""
        texts = []
        for value in values:
            texts.append(json.dumps(value, ensure_ascii=False))
            if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT:
                texts.append(str(int(value)))
        return " | ".join(map(json.dumps, texts))

    def format_key(self, key: str) -> str:
        return self.format_literals([key])

    def format_unlisted_key(self) -> str:
        return r'"\"" CANONICAL_CHARACTER* "\""'

    def add_root(self) -> str | None:
        return self.add_value([self._root])

    def add_value(self, nodes: Sequence[Node]) -> str | None:
        nodes = list({id(node): node for node in nodes if node not in (True, {})}.values())
        branches = self._expander.expand_nodes(nodes)
        if (key := tuple(map(id, nodes))) in self._value_rules:
            self._reused_rules.add(self._value_rules[key])
            return self._value_rules[key]
        name = self._value_rules[key] = self._create_name("value")
        options = [option for branch in branches for option in self._add_branch(branch) if option]
        if options:
            self.definitions.append(f"{name}: {' | '.join(dict.fromkeys(options))}")
            return name
        if name in self._reused_rules:
            raise ValueError("a recursive subschema is unsatisfiable")
        self._value_rules[key] = None
        return None

    def _create_name(self, prefix: str) -> str:
        self._expander.count_steps()
        self._name_count += 1
        return f"{prefix}_{self._name_count}"

    def _add_definition(self, prefix: str, body: str, attributes: str = "") -> str:
        """An uppercase `prefix` defines a terminal, and a lowercase one a rule."""
        if (key := f"{prefix}: {body}") not in self._symbols_by_body:
            self._expander.count_steps(len(body) // 100)
            name = self._symbols_by_body[key] = self._create_name(prefix)
            self.definitions.append(f"{name}{attributes}: {body}")
        return self._symbols_by_body[key]

    def _add_branch(self, branch: Branch) -> list[str | None]:
        if branch.enumeration is None:
            return self._add_types(branch)
        options: list[str | None] = []
        if scalars := self._expander.list_scalars(branch):
            options.append(self._add_definition("ENUM", self.format_literals(scalars)))
        for container in self._expander.list_container_branches(branch):
            options += self._add_types(container)
        return options

    def _add_types(self, branch: Branch) -> list[str | None]:
        options: list[str | None] = []
        for type_name in branch.types:
            discriminators = find_discriminator_keys(self._expander, branch, type_name)
            match type_name:
                case "null":
                    options.append(self.format_literals([None]))
                case "boolean":
                    options.append(self.format_literals([True, False]))
                case "string":
                    options.append(self._add_string(branch))
                case "array":
                    options.append(self._add_array(branch))
                case "object":
                    options.append(self._add_object(branch, discriminators))
                case _ if type_name == "number" or "number" not in branch.types:
                    options.append(self._add_number(branch, type_name))
        return options

    def _add_native_schema(self, schema: Schema, escapes: str = 'nrbtf\\"u') -> str:
        options = {"whitespace_flexible": False, "json_allowed_escapes": escapes}
        return self._add_definition(
            "native", f"%json {json.dumps(schema | {'x-guidance': options})}"
        )

    def _add_string(self, branch: Branch, is_canonical: bool = False) -> str | None:
        low, high = branch.get_size_range("Length")
        if high is not None and low > high:
            return None
        if schema := branch.build_string_schema():
            schema |= {"minLength": low} | ({} if high is None else {"maxLength": high})
            return self._add_native_schema(schema, 'nrbtf\\"' + "u" * (not is_canonical))
        character = "CANONICAL_CHARACTER" if is_canonical else "CHARACTER"
        return self._add_definition("STRING", rf'"\"" {_repeat_symbol(character, low, high)} "\""')

    def _add_number(self, branch: Branch, type_name: str) -> str | None:
        low, high = branch.get_numeric_range(type_name == "integer")
        if not (pattern := build_number_pattern(low, high, type_name == "integer")):
            return None
        if not (divisors := branch.collect_values("multipleOf")):
            return self._add_definition("NUMBER", f"/{pattern}/")
        limit = Fraction(_MAX_EXACT_FLOAT)
        return self._add_native_schema({
            "type": type_name,
            "minimum": float(-limit if low is None else max(low, -limit)),
            "maximum": float(limit if high is None else min(high, limit)),
            "allOf": [{"multipleOf": divisor} for divisor in divisors],
        })  # fmt: skip

    def _add_array(self, branch: Branch) -> str | None:
        low, high = branch.get_size_range("Items")
        leading_nodes, item_nodes = branch.get_item_nodes()
        if any(branch.collect_values("uniqueItems")) and (high is None or high > 1):
            if leading_nodes:
                raise ValueError("uniqueItems is not supported together with prefixItems")
            return self._add_set(item_nodes, low, high)
        leading: list[str] = []
        for nodes in leading_nodes[:high]:
            if not (item := self.add_value(nodes)):
                return self._add_sequence(leading, None, low, high)
            leading.append(item)
        return self._add_sequence(leading, self.add_value(item_nodes), low, high)

    def _add_sequence(
        self,
        leading: list[str],
        item: str | None,
        low: int,
        high: int | None,
        brackets: tuple[str, str] = ("OPEN_ARRAY", "CLOSE_ARRAY"),
    ) -> str | None:
        """Match `low` to `high` items: those of `leading`, and then repetitions of `item`."""
        if (high is not None and low > high) or (not item and low > len(leading)):
            return None
        leading = leading or ([item] if item and high != 0 else [])
        count, tail = len(leading), ""
        if item and high != count:
            remaining = None if high is None else high - count
            tail = _repeat_symbol(f"(COMMA {item})", max(low - count, 0), remaining)
        for index, symbol in reversed(list(enumerate(leading))):
            body = f"{'COMMA ' * bool(index)}{symbol} {tail}"
            tail = self._add_definition("items", body) + "?" * (index >= low)
        return f"{brackets[0]} {tail} {brackets[1]}"

    def _add_set(self, nodes: list[Node], low: int, high: int | None) -> str | None:
        """A small finite set is enforced by the grammar, and any other by `UniqueItemsFilter`."""
        literals: list[str] = []
        symbols: list[str | None] = []
        for branch in self._expander.expand_nodes(nodes):
            if (values := self._list_finite_values(branch)) is not None:
                literals += [self.format_literals([value]) for value in values]
            elif branch.excluded or set(branch.types) - {"string", "integer", "null"}:
                raise ValueError("uniqueItems is supported only for strings, integers and enums")
            else:
                literals += [self.format_literals([None])] * ("null" in branch.types)
                if "string" in branch.types:
                    symbols.append(self._add_string(branch, is_canonical=True))
                if "integer" in branch.types:
                    symbols.append(self._add_number(branch, "integer"))
        literals = list(dict.fromkeys(literals))
        if not any(symbols) and len(literals) <= MAX_UNORDERED_MEMBERS:
            members = _Members(
                [f"({x})" for x in literals], [False] * len(literals), None, low, high
            )
            return self._add_unordered_members(members, "OPEN_ARRAY", "CLOSE_ARRAY")
        if literals:
            symbols.append(self._add_definition("ENUM", " | ".join(literals)))
        item = self._add_definition("item", " | ".join(filter(None, symbols)))
        opening, closing = (
            self._add_definition("bracket", terminal, f'[capture="{UNIQUE_ARRAY_CAPTURE}"]')
            for terminal in ("OPEN_ARRAY", "CLOSE_ARRAY")
        )
        return self._add_sequence([], item, low, high, (opening, closing))

    def _list_finite_values(self, branch: Branch) -> list[Scalar] | None:
        if branch.enumeration is not None:
            has_containers = self._expander.list_container_branches(branch)
            return None if has_containers else self._expander.list_scalars(branch)
        candidates: list[Scalar] = [None, True, False]
        if "integer" in branch.types:
            low, high = branch.get_numeric_range(is_integer=True)
            if low is None or high is None or high - low >= MAX_UNORDERED_MEMBERS:
                return None
            candidates += range(int(low), int(high) + 1)
        if set(branch.types) - {"null", "boolean", "integer"}:
            return None
        enumerated = Branch([{"enum": candidates}, *branch.nodes], branch.excluded)
        return self._expander.list_scalars(enumerated)

    def _add_object(self, branch: Branch, discriminators: list[str]) -> str | None:
        required = dict.fromkeys([*branch.collect_keys("required"), *discriminators])
        keys = list(dict.fromkeys([*branch.collect_keys("properties"), *required]))
        name_nodes, members = branch.collect_values("propertyNames"), _Members([], [])
        self._expander.count_steps(len(keys) * branch.lookup_cost)
        for key in keys:
            is_allowed = not name_nodes or self._expander.is_valid_scalar(key, name_nodes)
            if is_allowed and (value := self.add_value(branch.get_property_nodes(key))):
                members.bodies.append(f"({self.format_key(key)}) COLON {value}")
                members.required.append(key in required)
            elif key in required:
                return None
        members.repeatable = self._add_unlisted_property(branch, keys)
        members.min_count, members.max_count = low, high = branch.get_size_range("Properties")
        if members.repeatable and low > len(members.bodies) + 1:
            raise ValueError("minProperties exceeds the number of listed properties by more than 1")
        if not members.bodies:
            brackets = ("OPEN_OBJECT", "CLOSE_OBJECT")
            return self._add_sequence([], members.repeatable, low, high, brackets)
        has_count = low > len(required) or (
            high is not None and (high < len(keys) or bool(members.repeatable))
        )
        is_small = len(members.bodies) < MAX_UNORDERED_MEMBERS
        if has_count and not is_small:
            raise ValueError(
                f"minProperties and maxProperties require under {MAX_UNORDERED_MEMBERS} properties"
            )
        if has_count or (self._any_order and is_small):
            return self._add_unordered_members(members, "OPEN_OBJECT", "CLOSE_OBJECT")
        return self._add_ordered_properties(members)

    def _add_unlisted_property(self, branch: Branch, listed_keys: list[str]) -> str | None:
        patterns = {
            pattern: rf'("\"" (/[^"\\\x00-\x1F]*/ & {translate_search_pattern(pattern)}) "\"")'
            for pattern in branch.collect_keys("patternProperties")
        }
        self._expander.count_steps(len(patterns) * branch.lookup_cost)
        name_nodes, options = branch.collect_values("propertyNames"), []
        for pattern in [*patterns, *([] if branch.is_closed else [None])]:
            if not (value := self.add_value(branch.get_unlisted_property_nodes(pattern))):
                continue
            exclusions = [self.format_key(key) for key in listed_keys]
            exclusions += [terminal for other, terminal in patterns.items() if other != pattern]
            if name_nodes and (listed_keys or patterns):
                raise ValueError("propertyNames is not supported together with listed properties")
            if name_nodes:
                key = self.add_value([*name_nodes, {"type": "string"}])
            else:
                # A pattern is matched against the JSON text, so its keys have no escapes.
                unmatched = (
                    r'/"[^"\\\x00-\x1F]*"/' if patterns else f"({self.format_unlisted_key()})"
                )
                body = unmatched if pattern is None else patterns[pattern]
                key = self._add_definition(
                    "KEY", body + f" & ~({' | '.join(exclusions)})" * bool(exclusions)
                )
            options += [f"{key} COLON {value}"] if key else []
        return self._add_definition("property", " | ".join(options)) if options else None

    def _add_ordered_properties(self, members: _Members) -> str:
        # `choices` match the remaining properties and the brace; `can_close` if none is required.
        choices, can_close = "", True
        if extra := members.repeatable:
            choices = self._add_definition("members", f"{extra} (COMMA {extra})* CLOSE_OBJECT")
        for body, required in reversed(list(zip(members.bodies, members.required, strict=True))):
            endings = [f"COMMA {choices}"] * bool(choices) + ["CLOSE_OBJECT"] * can_close
            skip = f" | {choices}" if choices and not required else ""
            choices = self._add_definition("members", f"{body} ({' | '.join(endings)}){skip}")
            can_close &= not required
        return f"OPEN_OBJECT ({choices}{' | CLOSE_OBJECT' * can_close})"

    def _add_unordered_members(self, members: _Members, opening: str, closing: str) -> str | None:
        """The parameter's bits are the required members, the optional ones, then the repeatable."""
        pairs = zip(members.bodies, members.required, strict=True)
        bodies = [body for body, _ in sorted(pairs, key=lambda pair: not pair[1])]
        required_count, listed_count = sum(members.required), len(bodies)
        low, high, extra = members.min_count, members.max_count, members.repeatable
        if max(low, required_count) > min(
            listed_count + bool(extra), _MAX_REPETITIONS if high is None else high
        ):
            return None
        if not bodies or high == 0:
            return f"{opening} {closing}"
        if extra:
            # Unlisted keys may repeat, so only the first of them counts towards the minimum.
            extra_count = 1 if high is None else high - max(low - 1, required_count)
            bodies += [extra] * min(extra_count, MAX_UNORDERED_MEMBERS - listed_count)
        member, tail = self._create_name("member"), self._create_name("tail")
        options = []
        for bit, body in enumerate(bodies):
            conditions = [] if bit == listed_count and high is None else [f"bit_clear({bit})"]
            conditions += [f"bit_set({bit - 1})"] * (bit > listed_count)
            if high is not None and bit >= required_count:
                conditions.append(
                    f"bit_count_lt([{required_count}:64], {min(high - required_count, 64)})"
                )
            options.append(f"{body} {tail}::set_bit({bit}){_format_condition(conditions)}")
        complete = [f"is_ones([0:{required_count}])"] * bool(required_count)
        complete.append(f"bit_count_ge([0:{listed_count + bool(extra)}], {low})")
        max_count = min(len(bodies), _MAX_REPETITIONS if high is None else high)
        can_continue = [] if extra and high is None else [f"bit_count_lt(_, {max_count})"]
        self.definitions += [
            f"{member}::_: {' | '.join(options)}",
            f"{tail}::_: COMMA {member}::_{_format_condition(can_continue)}"
            f" | {closing}{_format_condition(complete)}",
        ]
        empty = f" | {opening} {closing}" * (not required_count and not low)
        return self._add_definition("unordered", f"{opening} {member}::0{empty}")


def _format_condition(conditions: list[str]) -> str:
    combined = conditions[0] if conditions else ""
    for condition in conditions[1:]:
        combined = f"and({combined}, {condition})"
    return f" %if {combined}" if combined else ""


def _repeat_symbol(symbol: str, low: int, high: int | None) -> str:
    if high == 0:
        return ""
    return f"{symbol}{{{low},{'' if high is None else min(high, max(low, _MAX_REPETITIONS))}}}"
