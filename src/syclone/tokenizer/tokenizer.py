"""The tokenizer of a GGUF file. Without a normalizer, it produces llama.cpp's token ids."""

import os
import string
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Self

from syclone.errors import InputError
from syclone.formats.gguf.file import GGUFFile
from syclone.tokenizer.added_tokens import TokenMatcher
from syclone.tokenizer.bpe import create_algorithm
from syclone.tokenizer.normalizer import Normalizer
from syclone.tokenizer.vocabulary import TokenType, Vocabulary, is_phi3_name


class Tokenizer:
    """Converts between text and token ids.

    `control_tokens` maps the text of each control token to its id. `stop_ids` end a generation,
    and `suppressed_ids` must never be generated.
    """

    def __init__(self, file: GGUFFile) -> None:
        self._vocabulary = vocabulary = Vocabulary(file)
        self._algorithm = create_algorithm(vocabulary)
        self.bos_id = vocabulary.get_special_id("bos")
        self.eos_id = vocabulary.get_special_id("eos")
        self.stop_ids = vocabulary.stop_ids
        self.suppressed_ids = vocabulary.get_suppressed_ids()
        adds_bos = file.get_value("tokenizer.ggml.add_bos_token", bool, self._algorithm.adds_bos)
        # Early Gemma 4 files store false, but the model does not work without BOS.
        self.adds_bos = (adds_bos or vocabulary.model == "gemma4") and self.bos_id is not None
        self._adds_eos = file.get_value("tokenizer.ggml.add_eos_token", bool, False)

        self.control_tokens: Mapping[str, int] = vocabulary.get_tokens_of_type(
            TokenType.CONTROL, TokenType.UNKNOWN
        )
        self._control_ids = frozenset(vocabulary.get_tokens_of_type(TokenType.CONTROL).values())
        self._normalizer = Normalizer(vocabulary)
        user_defined = {
            token: id
            for token, id in vocabulary.get_tokens_of_type(TokenType.USER_DEFINED).items()
            if id not in self._normalizer.token_ids
        }
        self._added_ids = {**user_defined, **self.control_tokens}
        self._user_defined_matcher = TokenMatcher(user_defined)
        self._added_matcher = TokenMatcher(self._added_ids)

        rstrip_tokens = (
            self._added_ids if is_phi3_name(file.get_value("general.name", str, "")) else {}
        )
        self._rstrip_ids = frozenset(
            id
            for token, id in rstrip_tokens.items()
            if token not in ("<unk>", "<s>", "<|endoftext|>")
        )

    @classmethod
    def from_gguf(cls, source: GGUFFile | str | os.PathLike[str]) -> Self:
        """Read the tokenizer of a model, or of a file that holds only a vocabulary."""
        if isinstance(source, GGUFFile):
            return cls(source)
        with GGUFFile(source) as file:
            return cls(file)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """Return the token ids of `text`.

        `add_special` adds BOS and EOS if the file enables them. With `parse_special`, the text of
        a control token is encoded as that token; otherwise it is encoded as plain text.
        """
        require_unicode(text)
        ids = self._encode_segments(
            self._split_added_tokens(
                text, self._added_matcher if parse_special else self._user_defined_matcher
            )
        )
        if add_special and self.adds_bos and self.bos_id is not None:
            ids.insert(0, self.bos_id)
        if add_special and self._adds_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return ids

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encode `parts`, which are plain texts and control token ids. Adds no BOS or EOS."""
        segments: list[str | int] = []
        for part in parts:
            if isinstance(part, str):
                require_unicode(part)
                segments += self._split_added_tokens(part, self._user_defined_matcher)
            else:
                segments.append(part)
        return self._encode_segments(segments)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, without control tokens. Invalid UTF-8 becomes U+FFFD.

        The space prefix that a SentencePiece tokenizer adds is removed.
        """
        text = b"".join(map(self.get_piece, ids)).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._algorithm.adds_space_prefix else text

    def get_piece(self, id: int, special: bool = False) -> bytes:
        """Return the bytes of a token, which may be an incomplete UTF-8 sequence.

        A control token has none, unless `special` is set.
        """
        if not isinstance(id, Integral) or not 0 <= id < len(self):
            raise InputError(f"{id!r} is not a token id: the vocabulary has {len(self):,} tokens")
        match self._vocabulary.types[id]:
            case TokenType.NORMAL | TokenType.BYTE:
                return self._algorithm.get_piece(id)
            case TokenType.USER_DEFINED:
                return self._vocabulary.tokens[id].encode()
            case TokenType.CONTROL | TokenType.UNKNOWN if special:
                return self._vocabulary.tokens[id].encode()
        return b""

    def _split_added_tokens(self, text: str, matcher: TokenMatcher) -> Iterator[str | int]:
        for index, part in enumerate(matcher.split_text(text)):
            yield self._added_ids[part] if index % 2 else part

    def _encode_segments(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if not isinstance(part, str):
                ids.append(part)
                continue
            should_strip = ids and ids[-1] in self._rstrip_ids
            if text := part.lstrip(string.whitespace) if should_strip else part:
                for segment in self._normalizer.normalize_and_split(text):
                    ids += self._encode_text(segment) if isinstance(segment, str) else [segment]
        return ids

    def _encode_text(self, text: str) -> list[int]:
        """Encode plain text. If merges produce a control token, it is split into characters."""
        ids = self._algorithm.encode_text(text)
        if self._control_ids.isdisjoint(ids):
            return ids
        return [part for id in ids for part in self._split_control_token(id)]

    def _split_control_token(self, id: int) -> list[int]:
        if id not in self._control_ids:
            return [id]
        characters = (self._vocabulary.ids.get(c) for c in self._vocabulary.tokens[id])
        return [part for part in characters if part is not None and part not in self._control_ids]


def require_unicode(text: str) -> None:
    """Raise `InputError` unless `text` is a string that can be encoded as UTF-8."""
    if not isinstance(text, str):
        raise InputError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None
