"""Constraints on a completion: the syntax of its content, and its minimum length."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from syclone.engine.request import Constraint
from syclone.errors import InputError
from syclone.structured_output.grammar import build_grammar_spec
from syclone.structured_output.json_schema import MAX_BYTES
from syclone.structured_output.lark import GrammarSpec, create_lark_spec
from syclone.tokenizer.tokenizer import require_unicode
from syclone.utils.math import ceil_div


def build_content_spec(json_schema: object, grammar: object, regex: object) -> GrammarSpec | None:
    """Validate the one constraint that is not None, and return its grammar."""
    if regex is None:
        return build_grammar_spec(json_schema, grammar)
    from llguidance import regex_to_lark

    if json_schema is not None or grammar is not None:
        raise InputError("regex cannot be combined with a JSON schema or a grammar")
    if not isinstance(regex, str) or not 0 < len(regex) <= MAX_BYTES:
        raise InputError(f"regex must be a string of 1 to {MAX_BYTES:,} characters")
    require_unicode(regex)
    return create_lark_spec(f"start: /{regex_to_lark(regex)}/")


class MinimumLength:
    """A `Constraint` that masks `stop_ids` for the first `min_tokens` tokens.

    `grammar` also applies, and takes precedence if it allows nothing but a stop token.
    """

    def __init__(
        self,
        min_tokens: int,
        stop_ids: Collection[int],
        vocab_size: int,
        grammar: Constraint | None,
    ) -> None:
        self._remaining_count, self._grammar = min_tokens, grammar
        is_allowed = np.ones(32 * ceil_div(vocab_size, 32), bool)
        is_allowed[vocab_size:] = is_allowed[list(stop_ids)] = False
        self._mask = np.packbits(is_allowed, bitorder="little").view(np.int32)

    def compute_mask(self) -> NDArray[np.int32] | None:
        grammar_mask = self._grammar.compute_mask() if self._grammar else None
        if self._remaining_count <= 0:
            return grammar_mask
        mask = self._mask if grammar_mask is None else self._mask & grammar_mask
        return mask if mask.any() else grammar_mask

    def accept_token(self, token: int) -> bool:
        self._remaining_count -= 1
        return self._grammar is not None and self._grammar.accept_token(token)
