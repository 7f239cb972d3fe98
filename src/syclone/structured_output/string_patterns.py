"""Inspects and evaluates the regular expressions of JSON schemas."""

import functools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher

_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]?|.", re.DOTALL)


def _find_top_level_tokens(pattern: str) -> Iterator[re.Match[str]]:
    """Yield the tokens after which no group is open."""
    depth = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            yield token


def split_leading_lookaheads(pattern: str) -> list[str]:
    """Return patterns that all match exactly if `pattern` does: `^(?=a)b` gives `^a` and `^b`."""
    if not pattern.startswith("^(?="):
        return [pattern]
    tokens = list(_find_top_level_tokens(pattern))
    if any(token[0] == "|" for token in tokens):
        return [pattern]
    patterns, offset = [], 1
    for token in tokens[1:]:
        if not pattern.startswith("(?=", offset):
            break
        body = pattern[offset + 3 : token.start()]
        has_alternatives = any(part[0] == "|" for part in _find_top_level_tokens(body))
        patterns.append(f"^(?:{body})" if has_alternatives else f"^{body}")
        offset = token.end()
    return [*patterns, "^" + pattern[offset:]]


def translate_search_pattern(pattern: str) -> str:
    """Return a Lark pattern for the texts in which `pattern` finds a match."""
    from llguidance import regex_to_lark

    ends = [token.start() for token in _find_top_level_tokens(pattern) if token[0] == "|"]
    options, start = [], 0
    for end in [*ends, len(pattern)]:
        tokens, start = _PATTERN_TOKEN.findall(pattern[start:end]), end + 1
        tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
        options.append(f"(?:{''.join(tokens)})")
    return f"/{regex_to_lark('|'.join(options), 'dw')}/"


def matches_string_schema(schema: dict[str, Any], text: str) -> bool:
    """Unlike `re`, llguidance takes linear time, whatever pattern `schema` has."""
    tokens = list(json.dumps(text, ensure_ascii=False).encode())
    matcher = _compile_string_schema(json.dumps(schema)).deep_copy()
    return matcher.validate_tokens(tokens) == len(tokens)


@functools.lru_cache(64)
def _compile_string_schema(encoded_schema: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLTokenizer

    grammar = LLMatcher.grammar_from_json_schema(encoded_schema)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher
