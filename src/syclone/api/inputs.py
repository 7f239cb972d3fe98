"""Validate the arguments of the Python API, and convert them to the parts of a request."""

from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from syclone.chat.output_parser import OutputFormat
from syclone.chat.processor import ChatProcessor
from syclone.engine.request import Constraint
from syclone.engine.sampling_params import Sampling
from syclone.errors import ContextLengthError, InputError
from syclone.structured_output.lark import GrammarSpec
from syclone.tokenizer.tokenizer import Tokenizer
from syclone.utils.validation import check_number

_MAX_STOP_TOKEN_IDS = 1024
_SAMPLING_OPTIONS = {field.name for field in fields(Sampling)} - {"prompt_length"}


@dataclass(frozen=True)
class InputProcessor:
    """Checks prompts and generation options against one model's limits."""

    tokenizer: Tokenizer
    ctx_size: int
    vocab_size: int
    default_sampling: Sampling

    def encode_prompt(self, prompt: str | Iterable[int]) -> "array[int]":
        """Return the token ids of `prompt`: between 1 and `ctx_size`, all in the vocabulary."""
        if isinstance(prompt, bytes | bytearray):
            raise InputError("a prompt must be text or token ids, not bytes")
        try:
            ids = self.tokenizer.encode(prompt, True, False) if isinstance(prompt, str) else prompt
            tokens = array("i", ids)
        except TypeError as error:
            raise InputError(f"a prompt must be text or token ids: {error}") from None
        except OverflowError:
            raise InputError(f"a token id must be from 0 to {self.vocab_size - 1}") from None
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) > self.ctx_size:
            raise ContextLengthError(
                f"a prompt of {len(tokens)} tokens exceeds the context length of {self.ctx_size}"
            )
        values = np.asarray(tokens)
        for token in (int(values.min()), int(values.max())):
            check_number("a token id", token, 0, self.vocab_size - 1)
        return tokens

    def get_max_length(self, prompt_length: int, max_tokens: int | None) -> int:
        """Return the limit on prompt plus completion. The last sample needs no cache entry."""
        if max_tokens is None:
            return self.ctx_size + 1
        check_number("max_tokens", max_tokens, 0, integer=True)
        return min(self.ctx_size + 1, prompt_length + max_tokens)

    def get_stop_ids(self, stop_token_ids: object, ignore_eos: bool) -> Collection[int]:
        """Return `stop_token_ids` and, unless `ignore_eos` is set, the model's own stop tokens."""
        ids = () if stop_token_ids is None else stop_token_ids
        if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > _MAX_STOP_TOKEN_IDS:
            raise InputError(f"stop_token_ids must be a list of at most {_MAX_STOP_TOKEN_IDS} ids")
        for token in ids:
            check_number("an id in stop_token_ids", token, 0, self.vocab_size - 1, integer=True)
        return {*ids, *(() if ignore_eos else self.tokenizer.stop_ids)}

    def build_sampling(self, options: Mapping[str, Any], prompt_length: int) -> Sampling:
        """Return `default_sampling` with `options` applied and the suppressed tokens banned."""
        if unknown := set(options) - _SAMPLING_OPTIONS:
            raise InputError(f"unknown option {min(unknown)}")
        sampling = replace(self.default_sampling, **options, prompt_length=prompt_length)
        if suppressed_ids := self.tokenizer.suppressed_ids:
            sampling = sampling.suppress_tokens(suppressed_ids)
        for token in sampling.logit_bias:
            check_number("a token id in logit_bias", token, 0, self.vocab_size - 1)
        return sampling


class OutputHandlers:
    """Creates the constraint and the parser of each completion that has one output format."""

    def __init__(
        self,
        chat_processor: ChatProcessor,
        output_format: OutputFormat,
        content: GrammarSpec | None,
        stop_strings: Iterable[str],
    ) -> None:
        """`content`, if given, restricts the content of `output_format`."""
        self._chat_processor = chat_processor
        if content:
            output_format = replace(output_format, content=content)
            # Compile it alone too: if unsatisfiable, it would else fail only after the reasoning.
            if output_format.create_parser() and (
                content_grammar := OutputFormat(content=content).build_grammar()
            ):
                chat_processor.grammar_compiler.create_matcher(content_grammar)
        self._grammar = output_format.build_grammar()
        self.create_parser = output_format.create_parser
        self.visible_special_ids = chat_processor.find_control_ids(stop_strings)
        """Special tokens that decode to their names, as delimiters or parts of stop strings."""
        if self._grammar or self.create_parser():
            self.visible_special_ids |= chat_processor.delimiter_ids

    def create_constraint(self) -> Constraint | None:
        if not self._grammar:
            return None
        return self._chat_processor.grammar_compiler.create_matcher(self._grammar)
