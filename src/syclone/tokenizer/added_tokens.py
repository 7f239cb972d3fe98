"""Finds any of thousands of added tokens in a text, in time linear in the text's length."""

import re
from collections.abc import Iterable


class TokenMatcher:
    """A leftmost-longest matcher for a set of non-empty strings.

    A regular expression with one alternative per string would be slow to compile and to run.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = frozenset(tokens)
        self._lengths = sorted({len(token) for token in self._tokens}, reverse=True)
        prefixes = sorted({re.escape(token[:2]) for token in self._tokens})
        self._prefix_pattern = re.compile("|".join(prefixes) or "(?!)")

    def match_at(self, text: str, start: int) -> str | None:
        """Return the longest token that starts at index `start` of `text`."""
        candidates = (text[start : start + length] for length in self._lengths)
        return next((token for token in candidates if token in self._tokens), None)

    def split_text(self, text: str) -> list[str]:
        """Return the matched tokens at odd indices, and the surrounding text at even indices."""
        parts: list[str] = []
        consumed = position = 0
        while match := self._prefix_pattern.search(text, position):
            start = match.start()
            if token := self.match_at(text, start):
                parts += text[consumed:start], token
                consumed = position = start + len(token)
            else:
                position = start + 1
        return [*parts, text[consumed:]]
