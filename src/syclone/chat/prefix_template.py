"""A chat template that consists of one fixed prefix for each role."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from syclone.chat.messages import normalize_messages, require_continuable
from syclone.chat.template import ensure_bos
from syclone.tokenizer.added_tokens import TokenMatcher
from syclone.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class RolePrefixes:
    preamble: str
    """Precedes the whole conversation."""
    system: str
    """Also used for the `developer` and `tool` roles."""
    user: str
    assistant: str


class PrefixTemplate:
    """A `PromptEncoder`. The prefixes may contain control tokens; message text never yields any."""

    source = ""

    def __init__(self, prefixes: RolePrefixes, tokenizer: Tokenizer) -> None:
        self._tokenizer, control_matcher = tokenizer, TokenMatcher(tokenizer.control_tokens)

        def split_segments(text: str) -> list[str | int]:
            parts = enumerate(control_matcher.split_text(text))
            return [tokenizer.control_tokens[part] if index % 2 else part for index, part in parts]

        self._preamble = split_segments(prefixes.preamble)
        self._system = split_segments(prefixes.system)
        self._role_segments = {
            "user": split_segments(prefixes.user),
            "assistant": split_segments(prefixes.assistant),
        }

    def encode_messages(
        self,
        messages: Any,
        tools: Any = None,
        variables: Any = None,
        *,
        continue_final_message: bool = False,
    ) -> list[int]:
        segments, conversation = list(self._preamble), normalize_messages(messages)
        for message in conversation:
            segments += *self._role_segments.get(message["role"], self._system), message["content"]
        if continue_final_message:
            require_continuable(conversation)
        else:
            segments += self._role_segments["assistant"]
        # Adjacent text segments are tokenized as one string.
        merged: list[str | int] = []
        for kind, group in groupby(segments, type):
            items = list(group)
            merged += ["".join(map(str, items))] if kind is str else items
        return ensure_bos(self._tokenizer.encode_parts(merged), self._tokenizer)
