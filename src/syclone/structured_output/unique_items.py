"""Enforces `uniqueItems` for strings and integers, which no context-free grammar can express."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

UNIQUE_ARRAY_CAPTURE = "unique_array_bracket"
"""The grammar captures both brackets of such an array under this name."""

_STRING_START = rb'"(?:[^"\\]|\\.)*+'
_ITEM = re.compile(_STRING_START + rb'"|[\w.+-]++')
_OPEN_ARRAY = re.compile(
    rb'\[\s*+(?P<items>(?:(?:%s),\s*+)*+)(?P<last>%s["\\]?|[\w.+-]*+)\Z'
    % (_ITEM.pattern, _STRING_START)
)
_TERMINATORS = (b",", b"]", b" ", b"\r", b"\n")
_LOOKBACK_BYTES = 64
"""An opening bracket is captured only after the whitespace that follows it."""


class TokenIndex:
    """Finds tokens by a prefix of their bytes."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces

    @cached_property
    def _sorted_ids(self) -> list[int]:
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    @cached_property
    def digit_ids(self) -> list[int]:
        return [id for digit in range(10) for id in self.find_exact_tokens(b"%d" % digit)]

    def find_tokens(self, prefix: bytes) -> list[int]:
        return self._find_range(prefix, prefix + b"\xff")

    def find_exact_tokens(self, piece: bytes) -> list[int]:
        return self._find_range(piece, piece + b"\0") if piece else []

    def _find_range(self, *bounds: bytes) -> list[int]:
        start, end = (
            bisect.bisect_left(self._sorted_ids, bound, key=self.pieces.__getitem__)
            for bound in bounds
        )
        return self._sorted_ids[start:end]


class UniqueItemsFilter:
    """Follows the text of one completion, and finds the tokens that would repeat an item."""

    def __init__(self, index: TokenIndex) -> None:
        self._index, self._text, self._is_in_array = index, b"", False

    def accept_token(self, token: int, last_bracket: bytes | None) -> None:
        """`last_bracket` is the latest `UNIQUE_ARRAY_CAPTURE`, after `token` has been consumed."""
        self._text = self._text if self._is_in_array else self._text[-_LOOKBACK_BYTES:]
        self._text += self._index.pieces[token]
        self._is_in_array = last_bracket is not None and b"[" in last_bracket

    def find_forbidden_tokens(self, count_valid: Callable[[list[int]], int]) -> Iterator[int]:
        """`count_valid` returns how many leading tokens of a list the grammar allows next."""
        if not self._is_in_array or not (array := _OPEN_ARRAY.search(self._text)):
            return
        items, last = set(_ITEM.findall(array["items"])), array["last"]
        prefixes = [item[len(last) :] for item in items if item.startswith(last)]
        # One token can also hold the separator and a whole item.
        separators = [b" "]
        if last:
            closing = b"" if _ITEM.fullmatch(last) else b'"'
            separators = [closing + b",", closing + b", "]
            items.add(last + closing)
        prefixes += [separator + item for separator in separators for item in items]
        for prefix in prefixes:
            if prefix.endswith(b'"'):
                yield from self._index.find_tokens(prefix)
                continue
            for terminator in _TERMINATORS:
                yield from self._index.find_tokens(prefix + terminator)
            # A repeated integer is allowed only as the start of a longer one.
            for token in self._index.find_exact_tokens(prefix):
                if not any(count_valid([token, digit]) == 2 for digit in self._index.digit_ids):
                    yield token
