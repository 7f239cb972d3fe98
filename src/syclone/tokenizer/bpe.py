"""The BPE variants that GGUF vocabularies use, on top of the `tokenizers` library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, override

import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import PreTokenizer, Split

from syclone.errors import InputError, ModelError
from syclone.tokenizer.pretokenizers import PRE_TOKENIZERS
from syclone.tokenizer.vocabulary import TokenType, Vocabulary

_SPACE = "▁"
_MAX_RUN_LENGTH = 1_000_000
_MAX_GIL_TEXT_LENGTH = 8192
"""The most characters to pass to a library call that holds the GIL: a few milliseconds."""
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_LOOKUP_BUDGET = 500_000
"""How many substring lookups are done before switching to the full merge table."""
_MAX_LOOKUP_TEXT_LENGTH = 1 << 16
"""A longer text uses the full merge table, as splitting it into words would hold the GIL."""
_LOOKUP_COST_PER_CALL = 2_000
"""The fixed cost of building a partial merge table, in substring lookups."""

# Byte-level vocabularies write each printable Latin-1 byte as itself, and the others from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTER_TO_BYTE = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _UNPRINTABLE}
_CHARACTER_TO_BYTE |= {chr(0x100 + n): bytes([byte]) for n, byte in enumerate(_UNPRINTABLE)}

type _Merges = list[tuple[str, str]]


def create_algorithm(vocabulary: Vocabulary) -> "SubwordAlgorithm":
    """Return the algorithm that `tokenizer.ggml.model` names."""
    if vocabulary.model == "llama":
        return SentencePiece(vocabulary)
    return CharacterBPE(vocabulary) if vocabulary.model == "gemma4" else ByteLevelBPE(vocabulary)


class SubwordAlgorithm(ABC):
    """Encodes plain text. `adds_bos` is the default of `tokenizer.ggml.add_bos_token`.

    Building the full merge table of a large vocabulary takes 1 to 2 seconds. So the first few
    prompts use partial tables, with only the merges whose result is a substring of the input.
    """

    adds_bos = True
    adds_space_prefix = False

    def __init__(
        self,
        vocabulary: Vocabulary,
        fallbacks: dict[str, int],
        pre_tokenizer: PreTokenizer | None,
        **options: Any,
    ) -> None:
        """`fallbacks` are the tokens for out-of-vocabulary input. `options` go to `BPE`."""
        self._vocabulary, self._fallbacks = vocabulary, fallbacks
        self._pre_tokenizer, self._options = pre_tokenizer, options
        self._max_token_length = max(map(len, vocabulary.tokens), default=0)
        self._remaining_lookups = _LOOKUP_BUDGET

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, without matching added tokens."""
        candidates = self._find_candidate_tokens(text)
        if candidates is None:
            tokenizer = self._full_tokenizer
        else:
            tokenizer = self._build_tokenizer(candidates, self._get_merges(candidates))
        # Only the batch call releases the GIL, but it also starts the library's thread pool.
        is_long = len(text) > _MAX_GIL_TEXT_LENGTH
        encoding = tokenizer.encode_batch_fast([text])[0] if is_long else tokenizer.encode(text)
        ids: list[int] = encoding.ids
        return ids

    def get_piece(self, id: int) -> bytes:
        """Return the bytes of a normal token or a byte token."""
        token = self._vocabulary.tokens[id]
        if self._vocabulary.types[id] == TokenType.BYTE and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return token.replace(_SPACE, " ").encode()

    @abstractmethod
    def _get_merges(self, ids: dict[str, int]) -> _Merges:
        """Return the merges among the tokens in `ids`, highest priority first."""

    def _get_all_merges(self) -> _Merges:
        return self._get_merges(self._vocabulary.ids)

    @cached_property
    def _full_tokenizer(self) -> tokenizers.Tokenizer:
        return self._build_tokenizer(self._vocabulary.ids, self._get_all_merges())

    def _find_candidate_tokens(self, text: str) -> dict[str, int] | None:
        """Return the tokens that occur in a word of `text`, or None once the budget is spent."""
        self._remaining_lookups -= _LOOKUP_COST_PER_CALL + len(text)
        if self._remaining_lookups < 0 or len(text) > _MAX_LOOKUP_TEXT_LENGTH:
            return None
        words = {text}
        if self._pre_tokenizer:
            words = {word for word, _ in self._pre_tokenizer.pre_tokenize_str(text)}
        ids, max_length = self._vocabulary.ids, self._max_token_length
        self._remaining_lookups -= sum(len(word) * min(len(word), max_length) for word in words)
        if self._remaining_lookups < 0:
            return None
        substrings = (
            word[start:end]
            for word in words
            for start in range(len(word))
            for end in range(start + 1, min(len(word), start + max_length) + 1)
        )
        return {token: ids[token] for token in substrings if token in ids}

    def _build_tokenizer(self, ids: dict[str, int], merges: _Merges) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer(BPE(self._fallbacks | ids, merges, **self._options))
        except Exception as error:  # the library raises nothing more specific
            raise self._make_merges_error(error) from error
        if self._pre_tokenizer:
            tokenizer.pre_tokenizer = self._pre_tokenizer
        return tokenizer

    def _make_merges_error(self, cause: object) -> ModelError:
        return ModelError(f"{self._vocabulary.file.path}: the merges are corrupt: {cause}")


class SentencePiece(SubwordAlgorithm):
    """Merges the adjacent pair with the highest-scoring result, as in Llama 2, Gemma 2 and 3."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space_prefix = vocabulary.file.get_value(
            "tokenizer.ggml.add_space_prefix", bool, True
        )
        self._scores: list[float] = vocabulary.get_token_values("scores", 0.0).tolist()
        fallbacks, unknown = vocabulary.get_tokens_of_type(TokenType.BYTE), None
        if (id := vocabulary.get_special_id("unknown")) is not None:
            unknown = vocabulary.tokens[id]
            fallbacks[unknown] = id
        super().__init__(vocabulary, fallbacks, None, unk_token=unknown, byte_fallback=True)

    @override
    def encode_text(self, text: str) -> list[int]:
        return super().encode_text((" " * self.adds_space_prefix + text).replace(" ", _SPACE))

    @override
    def _get_merges(self, ids: dict[str, int]) -> _Merges:
        # SentencePiece breaks a tie by taking the leftmost pair. Scores tie among runs of spaces,
        # where ranking the longer token first has the same effect.
        ranked = sorted(ids, key=lambda token: (-self._scores[ids[token]], -len(token), ids[token]))
        return _list_splits(ranked, ids)


class _RankedBPE(SubwordAlgorithm):
    """A vocabulary whose file lists its merges, highest priority first."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        fallbacks: dict[str, int],
        pre_tokenizer: PreTokenizer,
        **options: Any,
    ) -> None:
        super().__init__(vocabulary, fallbacks, pre_tokenizer, **options)
        self._merge_list = vocabulary.get_strings("merges")
        self._ranks = dict(zip(self._merge_list, range(len(self._merge_list)), strict=True))

    @override
    def _get_merges(self, ids: dict[str, int]) -> _Merges:
        ranks = {pair: self._ranks.get(" ".join(pair), -1) for pair in _list_splits(ids, ids)}
        return sorted((pair for pair in ranks if ranks[pair] >= 0), key=ranks.__getitem__)

    @override
    def _get_all_merges(self) -> _Merges:
        if _get_max_byte_length(self._merge_list) > _get_max_byte_length(self._vocabulary.ids) + 1:
            # The library would panic on such a merge.
            raise self._make_merges_error("a merge is longer than every token")
        return [merge.partition(" ")[::2] for merge in self._merge_list]


class ByteLevelBPE(_RankedBPE):
    """Ranked merges over the bytes of each word, as in GPT-2, Llama 3 and Qwen."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        name = vocabulary.file.get_value("tokenizer.ggml.pre", str, "default")
        if name not in PRE_TOKENIZERS:
            raise ModelError(f"{vocabulary.file.path}: the pre-tokenizer {name!r} is not supported")
        spec = PRE_TOKENIZERS[name]
        self.adds_bos = spec.adds_bos
        # A byte with no token is dropped, but nothing may merge across its position.
        self._placeholder_id = len(vocabulary.tokens)
        placeholders = dict.fromkeys(_CHARACTER_TO_BYTE, self._placeholder_id)
        super().__init__(
            vocabulary, placeholders, spec.build_pre_tokenizer(), ignore_merges=spec.ignore_merges
        )

    @override
    def encode_text(self, text: str) -> list[int]:
        # The library's regular expressions panic after ten million backtracking steps in one word.
        for end in range(_MAX_RUN_LENGTH, len(text), _MAX_RUN_LENGTH):
            if (run := text[end - _MAX_RUN_LENGTH : end]).isspace() or run.isalpha():
                raise InputError(
                    f"the text has a run of over {_MAX_RUN_LENGTH:,} letters or spaces"
                )
        return [id for id in super().encode_text(text) if id != self._placeholder_id]

    @override
    def get_piece(self, id: int) -> bytes:
        token = self._vocabulary.tokens[id]
        return b"".join(_CHARACTER_TO_BYTE.get(c) or c.encode() for c in token)


class CharacterBPE(_RankedBPE):
    """Ranked merges over the characters of each line, as in Gemma 4."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        names = (f"<0x{byte:02X}>" for byte in range(256))
        fallbacks = {name: vocabulary.ids[name] for name in names if name in vocabulary.ids}
        lines = Split(tokenizers.Regex(r"\n+"), "isolated")
        super().__init__(vocabulary, fallbacks, lines, byte_fallback=True)

    @override
    def encode_text(self, text: str) -> list[int]:
        return super().encode_text(text.replace(" ", _SPACE))


def _list_splits(tokens: Iterable[str], ids: dict[str, int]) -> _Merges:
    """Return every split of one of `tokens` into two tokens in `ids`."""
    return [
        (token[:index], token[index:])
        for token in tokens
        for index in range(len(token) - 1, 0, -1)
        if token[:index] in ids and token[index:] in ids
    ]


def _get_max_byte_length(strings: Iterable[str]) -> int:
    return max(map(len, map(str.encode, strings)), default=0)
