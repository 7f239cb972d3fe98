"""Translates a tool's schema to a grammar for the native notations of arguments."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import override

from syclone.chat.text_pattern import TextPattern, match_characters, match_sequence
from syclone.structured_output.json_grammar import MAX_UNORDERED_MEMBERS, SchemaTranslator
from syclone.structured_output.lark import (
    exclude_substring,
    join_alternatives,
    quote_literal,
)
from syclone.structured_output.schema_branches import Branch, Node, Scalar
from syclone.structured_output.schema_rewrite import Schema
from syclone.structured_output.string_patterns import translate_search_pattern

UNLISTED_TAG_KEY = match_characters(r'[^<>"\n]', 128)
_CONTAINER_OPENERS = {"array": "[", "object": "{"}
_UNQUOTED_KEY = r'[^\s{}\[\],:"<]([^\n{}\[\],:"<]*[^\s{}\[\],:"<])?'
_PYTHON_CHARACTER = r"/[^'\\\x00-\x1F]|\\['\\nrt]|\\x[0-9a-f]{2}/"
_MAX_EXCLUSION_LENGTH = 16
_MAX_LENGTH = 1_000_000
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?([zZ]|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}
"""llguidance applies its own formats only to JSON strings."""


@dataclass(frozen=True)
class ParameterTags:
    """A parameter is `key_prefix`, its key, `key_suffix`, its value and `end_tag`."""

    key_prefix: TextPattern
    key_suffix: TextPattern
    end_tag: str
    escape_delimiters: tuple[str, str]
    """May enclose a string, as CDATA does. Both are empty if the template has none."""
    call_suffix: TextPattern
    """Follows the last parameter, and is parsed as part of the arguments."""

    @property
    def spaced_end_tag(self) -> TextPattern:
        """The end tag after a value other than a string, where whitespace has no meaning."""
        return match_sequence([self.end_tag.strip()])


class _NativeTranslator(SchemaTranslator, ABC):
    """Accepts JSON too, and Python's `True`, `False` and `None`."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        super().__init__(root, any_order=True)
        self._is_strict = is_strict

    @abstractmethod
    def format_native_string(self, text: str) -> str | None:
        """Return the native spelling of `text`, if it has one."""

    @override
    def format_literals(self, values: Iterable[Scalar]) -> str:
        values = list(values)
        texts = [str(value) for value in values if value is None or isinstance(value, bool)]
        texts += filter(None, (self.format_native_string(v) for v in values if isinstance(v, str)))
        return " | ".join([super().format_literals(values), *map(quote_literal, texts)])

    def _list_text_constraints(self, branch: Branch) -> list[str] | None:
        """Return the patterns and formats of `branch`; None if a strict tool needs JSON for one."""
        if needs_json_string(branch, self._is_strict):
            return None
        formats = branch.collect_values("format")
        return [
            *map(translate_search_pattern, branch.collect_values("pattern")),
            *(f"/{_FORMAT_PATTERNS[name]}/" for name in formats if name in _FORMAT_PATTERNS),
        ]

    def _add_raw_string(
        self, branch: Branch, opening: str, closing: str, reserved_initials: str = ""
    ) -> str | None:
        """Match unescaped text between `opening` and the first `closing`.

        The text does not start with any character of `reserved_initials`.
        """
        low, high = branch.get_size_range("Length")
        constraints = self._list_text_constraints(branch)
        if constraints is None or (high is not None and low > high):
            return None
        if high == 0:
            return quote_literal(opening + closing)
        initial = f"[^{re.escape(reserved_initials)}]" if reserved_initials else "."
        counts = f"{max(low - 1, 0)},{'' if high is None else min(high, _MAX_LENGTH) - 1}"
        constraints.append(f"/(?s:{initial}.{{{counts}}}){'' if low else '?'}/")
        # Counting many characters while excluding `closing` exceeds the lexer's state limit. A
        # lazy rule also ends at `closing`, but only once the text satisfies its constraints.
        is_lazy = max(low, high or 0) > _MAX_EXCLUSION_LENGTH
        if not is_lazy:
            constraints.append(exclude_substring(closing))
        rule = self._add_definition("TEXT", f"({' & '.join(constraints)}) {quote_literal(closing)}")
        rule = self._add_definition("text", rule, "[lazy]") if is_lazy else rule
        return f"{quote_literal(opening)} {rule}" if opening else rule

    @override
    def _add_unlisted_property(self, branch: Branch, listed_keys: list[str]) -> str | None:
        """Constraints on keys apply only to JSON keys, so only a strict tool keeps them."""
        patterns = branch.collect_values("patternProperties")
        if not self._is_strict and (patterns or branch.collect_values("propertyNames")):
            options = [node for table in patterns for node in table.values()]
            options.append({"allOf": branch.collect_values("additionalProperties")})
            branch = Branch([{"additionalProperties": {"anyOf": options}}], [])
        return super()._add_unlisted_property(branch, listed_keys)


class RawQuoteTranslator(_NativeTranslator):
    """Objects have unquoted keys, and strings are unescaped text between two `quote` tokens."""

    def __init__(self, root: Schema, is_strict: bool, quote: str) -> None:
        super().__init__(root, is_strict)
        self._quote = quote

    @override
    def format_native_string(self, text: str) -> str | None:
        return None if self._quote in text else self._quote + text + self._quote

    @override
    def format_key(self, key: str) -> str:
        unquoted = [quote_literal(key)] if re.fullmatch(_UNQUOTED_KEY, key) else []
        return join_alternatives([self.format_literals([key]), *unquoted])

    @override
    def format_unlisted_key(self) -> str:
        quote = quote_literal(self._quote)
        quoted = f"{quote} {exclude_substring(self._quote)} {quote}"
        return join_alternatives([super().format_unlisted_key(), f"/{_UNQUOTED_KEY}/", quoted])

    @override
    def _add_string(self, branch: Branch, is_canonical: bool = False) -> str | None:
        json_string = super()._add_string(branch, is_canonical)
        if (is_canonical and self._is_strict) or not json_string:
            return json_string
        raw_string = self._add_raw_string(branch, self._quote, self._quote)
        return join_alternatives([json_string, raw_string]) if raw_string else json_string


class TaggedTranslator(_NativeTranslator):
    """Each parameter is between tags. A string is unescaped; other values are JSON or Python."""

    def __init__(self, root: Schema, is_strict: bool, tags: ParameterTags) -> None:
        super().__init__(root, is_strict)
        self._tags = tags

    @override
    def format_native_string(self, text: str) -> str | None:
        return repr(text) if repr(text)[0] == "'" else None

    @override
    def format_key(self, key: str) -> str:
        return join_alternatives([self.format_literals([key])])

    @override
    def format_unlisted_key(self) -> str:
        return join_alternatives([super().format_unlisted_key(), r"/'[^'\\\x00-\x1F]*'/"])

    @override
    def _add_string(self, branch: Branch, is_canonical: bool = False) -> str | None:
        json_string = super()._add_string(branch, is_canonical)
        constraints = self._list_text_constraints(branch)
        if (is_canonical and self._is_strict) or not json_string or constraints is None:
            return json_string
        low, high = branch.get_size_range("Length")
        if high == 0:
            return join_alternatives([json_string, quote_literal("''")])
        character = r"/[^'\\\x00-\x1F]/" if constraints else _PYTHON_CHARACTER
        text = " & ".join(
            [f"{character}{{{low},{'' if high is None else min(high, _MAX_LENGTH)}}}", *constraints]
        )
        return f"""({json_string} | {self._add_definition("PYTHON", f'''"'" ({text}) "'"''')})"""

    @override
    def add_root(self) -> str | None:
        branches = self._expander.expand_nodes([self._root])
        if self._is_strict and any(map(_has_object_constraints, branches)):
            json_object = super().add_root()
            return json_object and f"{json_object} {self._add_call_suffix()}"
        options = [option for branch in branches if (option := self._add_parameters(branch))]
        return join_alternatives(options) if options else None

    def _add_parameters(self, branch: Branch) -> str | None:
        """Match the parameters in any order. A bit mask records which ones have occurred."""
        required, bodies = dict.fromkeys(branch.collect_keys("required")), []
        keys = list(required | dict.fromkeys(branch.collect_keys("properties")))
        for key in keys:
            if value := self._add_parameter_value(branch.get_property_nodes(key)):
                bodies.append(f"{self._add_start_tag(quote_literal(key))} {value}")
            elif key in required:
                return None
        tracked, untracked = bodies[:MAX_UNORDERED_MEMBERS], bodies[MAX_UNORDERED_MEMBERS:]
        overflow_count = max(len(required) - len(tracked), 0)
        last_required, repeatable = untracked[:overflow_count], untracked[overflow_count:]
        has_patterns = bool(branch.collect_keys("patternProperties"))
        nodes = [] if has_patterns else branch.collect_values("additionalProperties")
        if (has_patterns or not branch.is_closed) and (value := self._add_parameter_value(nodes)):
            listed = f" & ~{join_alternatives(map(quote_literal, keys))}" if keys else ""
            repeatable.append(
                f"{self._add_start_tag(f'({UNLISTED_TAG_KEY.lark}{listed})')} {value}"
            )
        name, required_count = self._create_name("parameters"), len(required) - overflow_count
        options = [
            f"{body} {name}::set_bit({bit}) %if bit_clear({bit})"
            for bit, body in enumerate(tracked)
        ]
        options += [f"{body} {name}::_" for body in repeatable]
        condition = f" %if is_ones([0:{required_count}])" if required_count else ""
        ending = " ".join([*last_required, self._add_call_suffix()])
        if not tracked:
            return f"{join_alternatives(repeatable)}* {ending}" if repeatable else ending
        self.definitions.append(f"{name}::_: {' | '.join([*options, ending + condition])}")
        return f"{name}::0"

    def _add_call_suffix(self) -> str:
        return self._add_definition("END", self._tags.call_suffix.lark)

    def _add_start_tag(self, key_pattern: str) -> str:
        tags = self._tags
        body = f"{tags.key_prefix.lark} {key_pattern} {tags.key_suffix.lark}"
        return self._add_definition("START_TAG", body)

    def _add_parameter_value(self, nodes: list[Node]) -> str | None:
        """Match a value and its end tag."""
        branches, tags = self._expander.expand_nodes(nodes), self._tags
        end_tag, options = tags.spaced_end_tag.lark, []
        # The parser cannot validate a container, so a strict tool's string must not resemble one.
        reserved_initials = "".join(
            opener
            for type_name, opener in _CONTAINER_OPENERS.items()
            if self._is_strict and any(type_name in branch.types for branch in branches)
        )
        for branch in branches:
            types = [name for name in branch.types if name != "string"]
            if branch.enumeration is not None:
                texts = [v for v in self._expander.list_scalars(branch) if isinstance(v, str)]
                options += self._add_raw_literals(texts)
            elif "string" in branch.types:
                options += self._add_raw_strings(branch, reserved_initials)
            # The lexer does not backtrack from a string, so a keyword includes the end tag.
            if keywords := [
                v for v in (None, True, False) if self._expander.is_valid_scalar(v, nodes)
            ]:
                body = f"({self.format_literals(keywords)}) {end_tag}"
                options.append(self._add_definition("KEYWORD", body))
            if types := [name for name in types if name not in ("null", "boolean")]:
                others = self._add_branch(Branch([*branch.nodes, {"type": types}], branch.excluded))
                end = self._add_definition("END", end_tag)
                options += [f"{option} {end}" for option in others if option]
        body = " | ".join(dict.fromkeys(options))
        return self._add_definition("parameter", body) if body else None

    def _add_raw_literals(self, texts: list[str]) -> list[str]:
        end_tag, (start, end) = self._tags.end_tag, self._tags.escape_delimiters
        spellings = [text for text in texts if end_tag not in text]
        spellings += [start + text + end for text in texts if start and end not in text]
        body = " | ".join(quote_literal(text + end_tag) for text in spellings)
        return [self._add_definition("ENUM", body)] if body else []

    def _add_raw_strings(self, branch: Branch, reserved_initials: str) -> list[str]:
        end_tag, (start, end) = self._tags.end_tag, self._tags.escape_delimiters
        if self._list_text_constraints(branch) is None:
            json_string = SchemaTranslator._add_string(self, branch)
            end_symbol = self._add_definition("END", self._tags.spaced_end_tag.lark)
            return [f"{json_string} {end_symbol}"] if json_string else []
        options = [self._add_raw_string(branch, "", end_tag, reserved_initials + start[:1])]
        options += [self._add_raw_string(branch, start, end + end_tag)] if start else []
        return [option for option in options if option]


def needs_json_string(branch: Branch, is_strict: bool) -> bool:
    """Whether `branch` has a format that must be enforced, and can be only in a JSON string."""
    return is_strict and not _FORMAT_PATTERNS.keys() >= set(branch.collect_values("format"))


def _has_object_constraints(branch: Branch) -> bool:
    """Whether `branch` constrains the arguments in a way that only their JSON grammar enforces."""
    keywords = ("patternProperties", "propertyNames", "minProperties", "maxProperties")
    return bool(
        branch.excluded
        or branch.enumeration is not None
        or any(map(branch.collect_values, keywords))
    )
