"""Converts a conversation and its tools into a prompt and the format of the completion."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from syclone.chat.messages import normalize_messages
from syclone.chat.output_parser import HarmonyOutputFormat, OutputFormat, ReasoningMode
from syclone.chat.tool_formats import HARMONY, detect_tool_call_format
from syclone.chat.tools import (
    adapt_messages,
    build_parameter_schema,
    parse_tools,
    resolve_tool_choice,
)
from syclone.structured_output.grammar import GrammarCompiler
from syclone.tokenizer.tokenizer import Tokenizer

_REASONING_LOOKBACK = 32
"""How many tokens at the end of a prompt are searched for a reasoning delimiter."""


class PromptEncoder(Protocol):
    """A chat template."""

    source: str
    """The Jinja source from which the tool-call format is detected."""

    def encode_messages(
        self, messages: Any, tools: Any = None, variables: Any = None
    ) -> list[int]: ...


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt for `Model.generate` that requests the next assistant message."""

    token_ids: list[int]
    output_format: OutputFormat
    processor: "ChatProcessor"
    """The processor that built the prompt. Its delimiters and grammar compiler apply."""


class ChatProcessor:
    """Chat preprocessing for one template. `vocab_size` includes the embedding's padding rows."""

    def __init__(self, template: PromptEncoder, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.template, self.tokenizer = template, tokenizer
        self.tool_format = detect_tool_call_format(template.source)
        self.delimiter_ids = self.find_control_ids([self.tool_format.delimiter_text])
        """The control tokens that delimit reasoning and tool calls."""
        self.grammar_compiler = GrammarCompiler(tokenizer, vocab_size, self.delimiter_ids)

    def find_control_ids(self, texts: Iterable[str]) -> set[int]:
        """Return the ids of the control tokens that occur in `texts`, excluding stop tokens."""
        joined, controls = "\0".join(texts), self.tokenizer.control_tokens
        ids = {id for name, id in controls.items() if name in joined} if joined else set()
        return ids - self.tokenizer.stop_ids

    def build_prompt(
        self,
        messages: object,
        tools: object = None,
        tool_choice: object = "auto",
        parallel_tool_calls: bool = True,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
    ) -> ChatPrompt:
        """The arguments are in OpenAI's format; `variables` are additional template variables.

        `continue_final_message` defaults to whether the last message is the assistant's.
        """
        tool_format, tools_by_name = self.tool_format, parse_tools(tools)
        allowed_names, require_call = resolve_tool_choice(tool_choice, list(tools_by_name))
        allowed_tools = {
            name: tool_format.argument_syntax(build_parameter_schema(tools_by_name[name]))
            for name in allowed_names
        }
        prompt_tools = list(tools_by_name.values()) if allowed_names else []
        conversation = adapt_messages(normalize_messages(messages), prompt_tools, tool_format)
        template_tools = prompt_tools if tool_format.name != "generic" else None
        token_ids = self.template.encode_messages(conversation, template_tools, variables)
        names_one_tool = isinstance(tool_choice, Mapping) and "function" in tool_choice
        format_class = HarmonyOutputFormat if tool_format is HARMONY else OutputFormat
        output_format = format_class(
            tool_format,
            self._detect_reasoning_mode(token_ids),
            tools=allowed_tools,
            require_call=require_call,
            parallel_calls=parallel_tool_calls and not names_one_tool,
        )
        return ChatPrompt(token_ids, output_format, self)

    def _detect_reasoning_mode(self, token_ids: list[int]) -> ReasoningMode:
        """A template may end the prompt by opening the reasoning block, or by closing it."""
        if not (delimiters := self.tool_format.reasoning_delimiters):
            return "none"
        pieces = (
            self.tokenizer.get_piece(id, special=True) for id in token_ids[-_REASONING_LOOKBACK:]
        )
        suffix = b"".join(pieces).rstrip()
        opening, closing = (delimiter.encode() for delimiter in delimiters)
        if suffix.endswith(opening):
            return "started"
        return "none" if suffix.endswith(closing) else "optional"
