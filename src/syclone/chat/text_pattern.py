"""Regular patterns that both the grammar and the streaming parser are generated from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from syclone.structured_output.lark import join_alternatives, quote_literal


@dataclass(frozen=True)
class TextPattern:
    """One pattern in three encodings. The default matches the empty string."""

    lark: str = ""
    """The body of a terminal."""
    regex: str = ""
    prefix_regex: str = ""
    """Matches each prefix of a match, provided that the input ends there."""

    def __add__(self, other: "TextPattern") -> "TextPattern":
        return TextPattern(
            f"{self.lark} {other.lark}".strip(),
            self.regex + other.regex,
            self.prefix_regex + other.prefix_regex,
        )

    def make_optional(self) -> "TextPattern":
        if not self.lark:
            return self
        return TextPattern(f"({self.lark})?", f"(?:{self.regex})?", f"(?:{self.prefix_regex})?")

    def make_capturing(self) -> "TextPattern":
        return TextPattern(self.lark, f"({self.regex})", self.prefix_regex)


def match_literal(text: str) -> TextPattern:
    prefix_regex = "".join(rf"(?:{re.escape(character)}|\Z)" for character in text)
    return TextPattern(quote_literal(text) if text else "", re.escape(text), prefix_regex)


def match_characters(character_class: str, max_count: int) -> TextPattern:
    """Match 1 to `max_count` characters of a class that is valid in Python's and Rust's regex."""
    regex = f"{character_class}{{1,{max_count}}}"
    return TextPattern(f"/{regex}/", regex, rf"(?:{regex}|\Z)")


def match_any(*options: TextPattern | str) -> TextPattern:
    patterns = [match_literal(item) if isinstance(item, str) else item for item in options]
    return TextPattern(
        join_alternatives(pattern.lark for pattern in patterns),
        f"(?:{'|'.join(pattern.regex for pattern in patterns)})",
        f"(?:{'|'.join(pattern.prefix_regex for pattern in patterns)})",
    )


def match_sequence(items: Iterable[TextPattern | str]) -> TextPattern:
    """Match `items` in order, each after optional whitespace."""
    patterns = (match_literal(item) if isinstance(item, str) else item for item in items)
    return sum((WHITESPACE + pattern for pattern in patterns), TextPattern())


WHITESPACE = match_characters(r"[ \t\n]", 12).make_optional()
"""Bounded, because a model could otherwise emit whitespace until the context is full."""
