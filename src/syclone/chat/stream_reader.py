"""Incremental text parsing. A parser is a generator that yields when it needs more input."""

import json
import re
from collections.abc import Callable, Collection, Generator

from syclone.chat.text_pattern import TextPattern

type ParseCoroutine[T] = Generator[None, None, T]
type TextSink = Callable[[str], object]

PYTHON_KEYWORDS = {"None": "null", "True": "true", "False": "false"}
_PYTHON_ESCAPES = {"'": "'", "\\": "\\\\", "x": "\\u00"}
"""The JSON for a backslash and each of these characters. Other escapes are the same in JSON."""


class StreamReader:
    """A buffer of streamed text, with parsing primitives that suspend until they can decide."""

    def __init__(self) -> None:
        self.buffer = ""
        """Input that has been received but not consumed."""
        self.at_eof = False
        """Whether all input has been received."""

    def split_at_delimiter(
        self, delimiters: Collection[str], trim: Collection[str] = ()
    ) -> tuple[str, str | None]:
        """Consume the text that certainly precedes the first delimiter, and that delimiter.

        Returns both; the delimiter is None if none is complete yet. Whitespace before a delimiter
        that is in `trim` is dropped.
        """
        text = self.buffer
        safe_end = min(
            (_find_partial_match(text, delimiter) for delimiter in delimiters if not self.at_eof),
            default=len(text),
        )
        if matches := [(i, d) for d in delimiters if 0 <= (i := text.find(d)) <= safe_end]:
            offset, delimiter = min(matches)
            self.buffer = text[offset + len(delimiter) :]
            return text[:offset].rstrip() if delimiter in trim else text[:offset], delimiter
        if not self.at_eof:
            text = text[:safe_end].rstrip() if trim else text[:safe_end]
        self.buffer = self.buffer[len(text) :]
        return text, None

    def read_until(
        self, delimiters: Collection[str], emit: TextSink, trim: Collection[str] = ()
    ) -> ParseCoroutine[str | None]:
        """Emit the text before the first delimiter. Return that delimiter, or None at EOF."""
        while True:
            text, delimiter = self.split_at_delimiter(delimiters, trim)
            if text:
                emit(text)
            if delimiter or self.at_eof:
                return delimiter
            yield

    def consume_prefix(self, prefixes: Collection[str]) -> ParseCoroutine[str | None]:
        """Consume and return the longest of `prefixes` that the input starts with, if any."""
        while not self.at_eof and any(
            p.startswith(self.buffer) and p != self.buffer for p in prefixes
        ):
            yield
        prefix = max(filter(self.buffer.startswith, prefixes), key=len, default=None)
        self.buffer = self.buffer[len(prefix or "") :]
        return prefix

    def peek_pattern(self, pattern: TextPattern) -> ParseCoroutine[re.Match[str] | None]:
        """Match `pattern` at the start of the input, once more input cannot extend the match."""
        while not self.at_eof and re.fullmatch(pattern.prefix_regex, self.buffer):
            yield
        return re.match(pattern.regex, self.buffer)

    def consume_pattern(self, pattern: TextPattern) -> ParseCoroutine[re.Match[str] | None]:
        if match := (yield from self.peek_pattern(pattern)):
            self.buffer = self.buffer[match.end() :]
        return match

    def skip_whitespace(self) -> ParseCoroutine[None]:
        while not self.buffer.strip() and not self.at_eof:
            yield
        self.buffer = self.buffer.lstrip()

    def read_raw_string(self, terminator: str, emit: TextSink) -> ParseCoroutine[bool]:
        """Emit the text before `terminator` as a JSON string. Return False if it is truncated."""
        emit('"')
        delimiter = yield from self.read_until(
            [terminator], lambda text: emit(dump_json(text)[1:-1])
        )
        emit('"' if delimiter else "")
        return delimiter is not None

    def read_container(self, emit: TextSink, quote: str | None = None) -> ParseCoroutine[bool]:
        """Emit an object or array as JSON. Return False if it is truncated.

        Keys may be unquoted, and keywords may be Python's. Strings may also be between two `quote`
        delimiters: with Python's escapes if `quote` is an apostrophe, and otherwise unescaped.
        """
        delimiters, depth = [*'{}[],:"', *filter(None, [quote])], 0
        while True:
            fragments: list[str] = []
            delimiter = yield from self.read_until(delimiters, fragments.append)
            text = "".join(fragments)
            if delimiter == ":" and text.strip():
                text = dump_json(text.strip())
            emit(PYTHON_KEYWORDS.get(text.strip(), text))
            if delimiter is None:
                return False
            if delimiter == "'":
                yield from self._read_python_string(emit)
            elif delimiter == quote:
                yield from self.read_raw_string(delimiter, emit)
            else:
                emit(delimiter)
                if delimiter == '"':
                    yield from self.read_json_string(emit)
                depth += (delimiter in "{[") - (delimiter in "}]")
                if not depth:
                    return True

    def _read_python_string(self, emit: TextSink) -> ParseCoroutine[None]:
        """Emit, as JSON, a single-quoted string whose opening quote has been consumed."""
        emit('"')
        while (delimiter := (yield from self.read_until("'\"\\", emit))) not in ("'", None):
            if delimiter == '"':
                emit('\\"')
            else:
                escape = yield from self.consume_prefix(_PYTHON_ESCAPES)
                emit(_PYTHON_ESCAPES.get(escape or "", "\\"))
        emit('"' if delimiter else "")

    def read_json_string(self, emit: TextSink) -> ParseCoroutine[None]:
        """Emit the remainder of a JSON string whose opening quote has been consumed."""
        while (delimiter := (yield from self.read_until('"\\', emit))) == "\\":
            emit(delimiter + ((yield from self.consume_prefix('"\\')) or ""))
        emit(delimiter or "")


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _find_partial_match(text: str, delimiter: str) -> int:
    """Return the offset of the longest suffix of `text` that is a proper prefix of `delimiter`."""
    offset = text.find(delimiter[0], max(0, len(text) - len(delimiter) + 1))
    while offset >= 0 and not delimiter.startswith(text[offset:]):
        offset = text.find(delimiter[0], offset + 1)
    return len(text) if offset < 0 else offset
