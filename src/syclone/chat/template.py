"""Encodes a conversation as token ids with the chat template of a GGUF file."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from syclone.chat.history import adapt_history
from syclone.chat.messages import (
    ROLES,
    Message,
    copy_json_data,
    copy_object_list,
    normalize_messages,
    require_continuable,
)
from syclone.chat.tool_definitions import Tool, adapt_tools, create_probe_tool
from syclone.errors import InputError, ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from syclone.chat.jinja_renderer import JinjaRenderer

_DEFAULT_TEMPLATE_KEY = "tokenizer.chat_template"
_TOOL_TEMPLATE_KEY = "tokenizer.chat_template.tool_use"
# A lone surrogate, which no message contains. It also keeps trailing whitespace from being trimmed.
_PREFILL_END = "\ud802"
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "self"}
)


class ChatTemplate:
    """The chat template of a GGUF file. It is compiled, and Jinja imported, on first use."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer) -> None:
        self._file = file
        self._tokenizer = tokenizer
        tool_source = file.get_value(_TOOL_TEMPLATE_KEY, str, "")
        self.source = tool_source or file.get_value(_DEFAULT_TEMPLATE_KEY, str, "")
        """Jinja source of the tool-use template if there is one, else of the default template."""

    def encode_messages(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Return the token ids of the prompt for the next assistant message.

        `messages` and `tools` are in OpenAI's format, and their text never yields control tokens.
        `variables` are additional template variables, such as `enable_thinking`. With
        `continue_final_message`, the prompt ends with the text of the last assistant message.
        """
        renderer = (self._tool_renderer if tools else None) or self._default_renderer
        if renderer is None:
            raise InputError(
                f"{self._file.path} has no chat template; send a raw prompt instead (--raw)"
            )
        if tools and not renderer.uses_variable("tools"):
            raise InputError(f"the chat template of {self._file.path} does not support tools")
        conversation = normalize_messages(messages)
        for message in conversation:
            if message["role"] == "developer" and not renderer.has_string_literal("developer"):
                message["role"] = "system"
        extra_variables = copy_json_data(variables or {}, "the template's variables")
        if not isinstance(extra_variables, dict) or extra_variables.keys() & _RESERVED_VARIABLES:
            reserved = ", ".join(sorted(_RESERVED_VARIABLES))
            raise InputError(f"the template's variables must be an object without {reserved}")
        if continue_final_message:
            require_continuable(conversation)
            conversation[-1]["content"] += _PREFILL_END
        extra_variables["add_generation_prompt"] = not continue_final_message
        definitions = copy_object_list(tools, "tools") if tools else None
        segments = _render_adapted(renderer, conversation, definitions, extra_variables)
        if continue_final_message:
            segments = _truncate_at_prefill_end(segments)
        return ensure_bos(self._tokenizer.encode_parts(segments), self._tokenizer)

    @cached_property
    def _default_renderer(self) -> "JinjaRenderer | None":
        return self._compile_template(_DEFAULT_TEMPLATE_KEY)

    @cached_property
    def _tool_renderer(self) -> "JinjaRenderer | None":
        return self._compile_template(_TOOL_TEMPLATE_KEY)

    def _compile_template(self, key: str) -> "JinjaRenderer | None":
        from jinja2 import TemplateSyntaxError

        from syclone.chat.jinja_renderer import JinjaRenderer

        source = self._file.get_value(key, str, "")
        try:
            return JinjaRenderer(source, self._tokenizer, ROLES) if source else None
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ModelError(
                f"{self._file.path}: the chat template is not valid: {error}"
            ) from error


def _render_adapted(
    renderer: "JinjaRenderer",
    messages: list[Message],
    tools: list[Tool] | None,
    variables: dict[str, Any],
) -> list[str | int]:
    """Render `messages` and `tools`, rewritten where the template would omit or reject them."""
    from syclone.chat.jinja_limits import limit_steps

    render_probe = partial(renderer.render_probe, **variables)
    probe_tools = [create_probe_tool()] if tools else None
    with limit_steps(len(messages) + len(tools or ())):
        messages = adapt_history(
            messages, lambda probe: render_probe(messages=probe, tools=probe_tools)
        )
        if tools:
            question = [{"role": "user", "content": "question"}]
            try:
                tools = adapt_tools(
                    tools, lambda probe: render_probe(messages=question, tools=probe)
                )
            except RecursionError as error:
                raise InputError("the schema of a tool is nested too deeply") from error
        return renderer.render_segments(messages=messages, tools=tools, **variables)


def _truncate_at_prefill_end(segments: list[str | int]) -> list[str | int]:
    for index, segment in enumerate(segments):
        if isinstance(segment, str) and _PREFILL_END in segment:
            return [*segments[:index], segment.partition(_PREFILL_END)[0]]
    raise InputError("the chat template omits the final message, so it cannot be continued")


def ensure_bos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Prepend BOS if the tokenizer requires it and the template has not already emitted it."""
    bos = tokenizer.bos_id
    return [bos, *ids] if tokenizer.adds_bos and bos is not None and ids[:1] != [bos] else ids
