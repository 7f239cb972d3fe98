r"""Translates GBNF, llama.cpp's grammar notation, to the Lark dialect that llguidance reads.

`llguidance.gbnf_to_lark` (as of 1.11) cannot replace this module. It copies the `\[` escape into
Lark strings, where the lexer rejects it; fails on a rule named `start`; excludes newlines from
`.`; has no nesting limit; and quotes the source in its errors, which would disclose a
`grammar_file` to an HTTP client.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from syclone.errors import InputError
from syclone.structured_output.lexer_conflicts import find_safe_terminals, split_literal

MAX_NESTING = 64
"""Maximum depth of parentheses, and of rules that are inlined into one regular expression."""
MAX_NODES = 5000
"""Maximum total number of rules, parenthesized groups and repetitions."""

_ESCAPE = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[][\\"nrt-])"""
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<rule>[\w-]+)[ \t]*::=
    |(?P<reference>[\w-]+)
    |"(?P<literal>(?:[^"\\]|{_ESCAPE})*)"
    |\[(?P<character_class>(?:[^]\\]|{_ESCAPE})*)\]
    |(?P<repeat>[*+?]|\{{\s*\d{{1,6}}\s*(?:,\s*\d{{0,6}}\s*)?\}})
    |(?P<operator>[.|()])""",
    re.VERBOSE,
)
_CHARACTER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)


@dataclass
class _Rule:
    tokens: list[str] = field(default_factory=list)
    """Each is Lark text, or `@` followed by the name of a GBNF rule."""
    depth: int = 0
    """Number of unclosed parentheses."""

    def append_token(self, kind: str, token: str) -> None:
        previous = self.tokens[-1] if self.tokens else "|"
        if kind == "repeat" and (previous in ("|", "(") or previous[0] in "*+?{"):
            raise ValueError("there is nothing to repeat")
        if token in ("|", ")") and previous in ("|", "("):
            self.tokens.append('""')
        self.depth += (token == "(") - (token == ")")
        if not 0 <= self.depth <= MAX_NESTING:
            raise ValueError("parentheses are unbalanced or nested too deeply")
        self.tokens.append(token)


def translate_to_lark(source: str) -> str:
    """Errors never quote `source`, which may be a file that the client is not allowed to read."""
    rules = _parse_rules(source.removeprefix("\ufeff"))
    if "root" not in rules:
        raise InputError("the grammar has no rule named root")
    bodies = {
        f"@{name}": rule.tokens if rule.tokens and rule.tokens[-1] != "|" else [*rule.tokens, '""']
        for name, rule in rules.items()
    }
    # A non-recursive rule can be a terminal: one regular expression, which matches much faster.
    regular = {f"@{name}" for name in _find_non_recursive_rules(rules)}
    terminals = find_safe_terminals(bodies, regular)
    indices = {name: index for index, name in enumerate(bodies)}

    def translate_terminal_token(token: str) -> str:
        return f"T{indices[token]}" if token in indices else token

    def translate_rule_token(token: str) -> str:
        if token in terminals:
            return translate_terminal_token(token)
        if token in indices:
            return f"r{indices[token]}"
        return f"({' '.join(parts)})" if len(parts := split_literal(token)) > 1 else token

    lines = [f"start: {translate_rule_token('@root')}"]
    for name, tokens in bodies.items():
        if name in regular:
            lines.append(f"T{indices[name]}: {' '.join(map(translate_terminal_token, tokens))}")
        if name not in terminals and "@root" not in terminals:
            lines.append(f"r{indices[name]}: {' '.join(map(translate_rule_token, tokens))}")
    return "\n".join(lines)


def _parse_rules(source: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    reference_offsets: dict[str, int] = {}
    rule, offset, node_count = None, 0, 0
    try:
        while offset < len(source):
            if not (match := _TOKEN.match(source, offset)) or not (kind := match.lastgroup):
                raise ValueError("invalid GBNF syntax")
            node_count += kind in ("rule", "repeat") or match[0] == "("
            if node_count > MAX_NODES:
                raise ValueError(f"more than {MAX_NODES:,} rules, groups and repetitions")
            if kind == "rule":
                if rule and rule.depth:
                    raise ValueError("a parenthesis before this rule is not closed")
                rule = rules[match[kind]] = _Rule()
            elif kind != "space":
                if rule is None:
                    raise ValueError("a rule must start with a name and ::=")
                rule.append_token(kind, _translate_token(kind, match[kind]))
                if kind == "reference":
                    reference_offsets[match[kind]] = offset
            offset = match.end()
        if rule and rule.depth:
            raise ValueError("a parenthesis is not closed")
        if undefined := reference_offsets.keys() - rules.keys():
            offset = min(reference_offsets[name] for name in undefined)
            raise ValueError("reference to an undefined rule")
    except ValueError as error:
        line, column = source.count("\n", 0, offset) + 1, offset - source.rfind("\n", 0, offset)
        raise InputError(f"line {line}, column {column} of the grammar: {error}") from None
    return rules


def _translate_token(kind: str, token: str) -> str:
    match kind:
        case "reference":
            return f"@{token}"
        case "literal":
            return json.dumps("".join(map(_unescape_character, _CHARACTER.findall(token))))
        case "character_class":
            ranges = "".join(_translate_ranges(token.removeprefix("^")))
            return f"/[{'^' * token.startswith('^')}{ranges}]/"
    return "/(?s:.)/" if token == "." else "".join(token.split())


def _translate_ranges(character_class: str) -> Iterator[str]:
    stack = _CHARACTER.findall(character_class)[::-1]
    if not stack:
        raise ValueError("a character class is empty")
    while stack:
        low = high = ord(_unescape_character(stack.pop()))
        if len(stack) > 1 and stack[-1] == "-":
            _, high = stack.pop(), ord(_unescape_character(stack.pop()))
        if low > high:
            raise ValueError("a character range is reversed")
        yield rf"\x{{{low:x}}}-\x{{{high:x}}}"


def _unescape_character(escaped: str) -> str:
    if len(escaped) > 2:
        if (code := int(escaped[2:], 16)) > 0x10FFFF or 0xD800 <= code < 0xE000:
            raise ValueError("an escape is not a valid Unicode code point")
        return chr(code)
    return {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(escaped, escaped[-1])


def _find_non_recursive_rules(rules: dict[str, _Rule]) -> Iterator[str]:
    """Yield, in topological order, the rules whose references end within `MAX_NESTING` levels."""
    dependencies = {
        name: {token[1:] for token in rule.tokens if token[0] == "@"}
        for name, rule in rules.items()
    }
    dependents = defaultdict(list)
    for name, references in dependencies.items():
        for reference in references:
            dependents[reference].append(name)
    level = [name for name, references in dependencies.items() if not references]
    for _ in range(MAX_NESTING):
        yield from level
        resolved, level = level, []
        for name in resolved:
            for dependent in dependents[name]:
                dependencies[dependent].remove(name)
                if not dependencies[dependent]:
                    level.append(dependent)
