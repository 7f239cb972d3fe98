"""Reads UTF-8 or UTF-16 text, with an optional byte order mark and any line endings."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from syclone.errors import InputError

MAX_CHARACTERS = 100_000_000
_ENCODING_ERROR = "the text is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8"
"""No code page is guessed, because a wrong guess would corrupt the text silently."""


def read_text(path: Path, max_characters: int = MAX_CHARACTERS) -> str:
    """Return the text of a file. Error messages never quote its contents."""
    with _translate_errors(path), path.open("rb") as file:
        return read_stream(file, path, max_characters)


def read_stream(stream: BinaryIO, name: object, max_characters: int = MAX_CHARACTERS) -> str:
    """Return the text of `stream`, which error messages call `name`."""
    with _translate_errors(name), _open_decoder(stream) as decoder:
        text = _reject_nulls(decoder.read(max_characters + 1), name)
    if len(text) > max_characters:
        raise InputError(f"{name}: the text has more than {max_characters:,} characters")
    return text


def read_lines(stream: BinaryIO, name: object) -> Iterator[str]:
    """Yield each line of `stream` as soon as it arrives, without its line ending."""
    with _translate_errors(name), _open_decoder(stream) as decoder:
        for line in decoder:
            yield _reject_nulls(line.removesuffix("\n"), name)


def _open_decoder(stream: Any) -> io.TextIOWrapper:
    """Detect UTF-16 by its byte order mark, whose first byte never occurs in UTF-8."""
    if not isinstance(stream, io.BufferedReader):
        stream = io.BufferedReader(stream)
    is_utf16 = stream.peek(1).startswith((b"\xff", b"\xfe"))
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig")


def _reject_nulls(text: str, name: object) -> str:
    """UTF-16 or UTF-32 without a byte order mark decodes as UTF-8 with interspersed NULs."""
    if "\0" in text:
        raise InputError(f"{name}: {_ENCODING_ERROR}")
    return text


@contextmanager
def _translate_errors(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{name}: {_ENCODING_ERROR}") from None
