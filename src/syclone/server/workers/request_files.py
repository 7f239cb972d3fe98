"""Opens the files that a `LoadRequest` names. No error discloses the contents of a file."""

import os
from pathlib import Path

from syclone.errors import InputError
from syclone.structured_output.grammar import build_grammar_spec
from syclone.structured_output.json_schema import MAX_BYTES
from syclone.utils.text_io import read_text


def require_gguf_file(path: str) -> None:
    """Accept only a local GGUF file, so that a request cannot start a download or conversion."""
    try:
        with _require_regular_file(path).open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path}: this is not a GGUF file")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_grammar_file(path: str) -> str:
    """Return the validated GBNF source in `path`."""
    grammar = read_text(_require_regular_file(path), MAX_BYTES)
    try:
        build_grammar_spec(None, grammar)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return grammar


def _require_regular_file(path: str) -> Path:
    """Reject pipes and device files, on which a read could block."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    return Path(path)
