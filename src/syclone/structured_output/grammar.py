"""Compiles grammars with llguidance and computes their token bitmasks."""

import functools
import os
import threading
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from syclone.errors import InputError
from syclone.structured_output.gbnf import translate_to_lark
from syclone.structured_output.json_schema import MAX_BYTES, prepare_schema, unwrap_schema
from syclone.structured_output.lark import (
    GrammarSpec,
    create_json_spec,
    create_lark_spec,
    summarize_error,
)
from syclone.structured_output.schema_rewrite import Schema
from syclone.structured_output.unique_items import (
    UNIQUE_ARRAY_CAPTURE,
    TokenIndex,
    UniqueItemsFilter,
)
from syclone.structured_output.validation import (
    find_schema_problem,
    run_with_large_stack,
)
from syclone.tokenizer.tokenizer import Tokenizer, require_unicode
from syclone.utils.math import ceil_div

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMAR_COUNT = 16
_MAX_ROW_ITEMS = 12_000
"""The parser has about two items for each optional property that may come next."""
_MASK_SECONDS_PER_TOKEN = 60e-9
_MIN_MASK_SECONDS = 0.005
"""The sustained CPU time allowed for a mask: per token of the vocabulary, and at least."""
_BURST_SECONDS = 0.5
"""How far consecutive masks may exceed that. llguidance's own limits do not bound ambiguity."""


def build_grammar_spec(json_schema: object, grammar: object) -> GrammarSpec | None:
    """Validate a user's `json_schema` or GBNF `grammar`. Return None if both are None."""
    if json_schema is not None and grammar is not None:
        raise InputError("give a JSON schema or a grammar, not both")
    if json_schema is not None:
        return create_json_spec(prepare_schema(unwrap_schema(json_schema), "the JSON schema"))
    if grammar is None:
        return None
    if not isinstance(grammar, str) or len(grammar) > MAX_BYTES:
        raise InputError(f"grammar must be a string of at most {MAX_BYTES:,} characters")
    require_unicode(grammar)
    return create_lark_spec(translate_to_lark(grammar))


def require_enforceable(schema: Schema, label: str) -> None:
    """Raise `InputError`, naming the schema as `label`, if llguidance cannot fully enforce it."""
    if problem := find_schema_problem(schema):
        raise InputError(f"{label} cannot be enforced: {problem}")


class GrammarMatcher:
    """The grammar state of one completion. Implements the scheduler's `Constraint` protocol."""

    def __init__(
        self, matcher: "LLMatcher", vocab_size: int, unique_items: UniqueItemsFilter | None = None
    ) -> None:
        self._matcher, self._word_count = matcher, ceil_div(vocab_size, 32)
        self._unique_items = unique_items
        self._mask_seconds = max(_MIN_MASK_SECONDS, vocab_size * _MASK_SECONDS_PER_TOKEN)
        self._excess_seconds = 0.0

    def compute_mask(self) -> NDArray[np.int32]:
        """Return the allowed next tokens as a bitmask of shape [ceil(vocab_size / 32)]."""
        start = time.thread_time()
        bitmask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        self._charge_cpu_time(time.thread_time() - start)
        mask = np.frombuffer(bitmask, np.int32, self._word_count)  # llguidance adds a spare bit.
        if self._unique_items and (
            forbidden := list(
                self._unique_items.find_forbidden_tokens(self._matcher.validate_tokens)
            )
        ):
            mask, ids = mask.copy(), np.array(forbidden, np.int32)
            np.bitwise_and.at(mask, ids >> 5, ~(np.int32(1) << (ids & 31)))
            if not mask.any():
                raise _create_grammar_error("the model repeated an item of a uniqueItems array")
        return mask

    def accept_token(self, token: int) -> bool:
        """Advance past `token`. Return True if the grammar allows no further text."""
        self._matcher.consume_token(token)
        self._raise_if_failed()
        if self._unique_items:
            self._unique_items.accept_token(token, self._matcher.get_capture(UNIQUE_ARRAY_CAPTURE))
        return self._matcher.is_stopped()

    def _charge_cpu_time(self, seconds: float) -> None:
        self._excess_seconds = max(self._excess_seconds + seconds - self._mask_seconds, 0)
        if self._excess_seconds > _BURST_SECONDS:
            raise _create_grammar_error(
                f"its token masks take more than {self._mask_seconds * 1000:.0f} ms each; "
                "rewrite ambiguous rules, such as `a ::= a a | b`, as repetitions"
            )

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise _create_grammar_error(self._matcher.get_error())


def _create_grammar_error(message: str) -> InputError:
    return InputError(f"the schema or grammar cannot be enforced: {summarize_error(message)}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary.

    `vocab_size` includes the embedding's padding rows. The control tokens in `visible_special_ids`
    match their own text; all others, apart from the stop tokens, are never allowed.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, visible_special_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._visible_special_ids = visible_special_ids
        self._vocabulary: tuple[LLTokenizer, TokenIndex] | None = None
        self._compile_cached = functools.lru_cache(_CACHED_GRAMMAR_COUNT)(self._compile_grammar)
        self._locks: dict[int, threading.Lock] = {}

    def create_matcher(self, grammar: str) -> GrammarMatcher:
        """Return a new matcher for `grammar`, given as llguidance's JSON. Warnings are errors.

        Recently used grammars are copied instead of compiled.
        """
        _, index = self._get_vocabulary()
        unique_items = UniqueItemsFilter(index) if UNIQUE_ARRAY_CAPTURE in grammar else None
        matcher = self._compile_cached(grammar).deep_copy()
        return GrammarMatcher(matcher, self._vocab_size, unique_items)

    def _compile_grammar(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        trie, limits = (
            self.get_token_trie(),
            LLParserLimits(max_items_in_row=_MAX_ROW_ITEMS, verbose_errors=False),
        )
        compiled = run_with_large_stack(
            lambda: LLMatcher(trie, grammar, log_level=0, limits=limits)
        )
        if not compiled.is_error() and (warnings := compiled.get_grammar_warnings()):
            raise _create_grammar_error(warnings[0])
        # This raises if compilation failed or no first token is possible.
        GrammarMatcher(compiled, self._vocab_size).compute_mask()
        return compiled

    def get_token_trie(self) -> "LLTokenizer":
        """Return llguidance's index of the vocabulary. The first call builds it, in up to 1 s."""
        return self._get_vocabulary()[0]

    def _get_vocabulary(self) -> "tuple[LLTokenizer, TokenIndex]":
        from llguidance import LLTokenizer, TokenizerWrapper

        # A forked child must not wait for a lock that a thread of its parent held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._vocabulary is None:
                if not (stop_ids := sorted(self._tokenizer.stop_ids)):
                    raise InputError("a grammar requires an EOS token, and this model has none")
                adapter = _TokenizerAdapter(
                    self._tokenizer, self._vocab_size, self._visible_special_ids
                )
                trie = LLTokenizer(TokenizerWrapper(adapter), eos_token=stop_ids)
                self._vocabulary = trie, TokenIndex(adapter.tokens)
            return self._vocabulary


class _TokenizerAdapter:
    """The interface of llguidance's `TokenizerWrapper`. A token with no bytes is never allowed."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, visible_special_ids: Collection[int]
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.stop_ids)
        pieces = (
            tokenizer.get_piece(id, id in visible_special_ids) for id in range(len(tokenizer))
        )
        # The byte 0xFF never occurs in UTF-8, and llguidance uses it to prefix special tokens.
        self.tokens = [b"" if 0xFF in piece else piece for piece in pieces]
        self.tokens += [b""] * (vocab_size - len(tokenizer))
        self.special_token_ids = sorted(tokenizer.stop_ids)
        for id in tokenizer.stop_ids:
            self.tokens[id] = tokenizer.get_piece(id, special=True)

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_parts([text.decode()])
