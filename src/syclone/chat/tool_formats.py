"""The syntax of tool calls and reasoning, and the formats that no template's output determines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from syclone.chat.text_pattern import (
    WHITESPACE,
    TextPattern,
    match_any,
    match_characters,
    match_literal,
    match_sequence,
)
from syclone.chat.tool_arguments import JsonArguments
from syclone.structured_output.schema_rewrite import Schema

TOOL_NAME = match_characters(r"[A-Za-z0-9_.:\/-]", 128)
JSON_NAME_KEY = match_sequence(['"type"', ":", '"function"', ","]).make_optional() + match_sequence(
    ['"name"']
)
JSON_ARGUMENTS_KEY = match_any('"arguments"', '"parameters"')
"""Models confuse the two keys, whichever their template has."""


@dataclass(frozen=True)
class ToolCallFormat:
    """Tool calls have the syntax `OPENER CALL (next_prefix CALL)* closing`.

    CALL is the function name, `name_suffix`, the arguments and `call_suffix`.
    """

    openers: Mapping[str, TextPattern]
    """Each text that ends the content and starts a call, with the pattern up to the name."""
    name_suffix: TextPattern
    call_suffix: TextPattern = field(default_factory=TextPattern)
    next_prefix: TextPattern | None = None
    closing: TextPattern = field(default_factory=TextPattern)
    argument_syntax: Callable[[Schema, bool], JsonArguments] = JsonArguments
    """Takes the schema of a tool, and whether the tool is strict."""
    undelimited_prefix: TextPattern | None = None
    """An alternative to `openers` at the start of a completion."""
    reasoning_opener: str = ""
    """The text up to the name of a call that also ends the reasoning."""
    content_prefix: str = ""
    """Markup that precedes content."""
    stray_delimiters: tuple[str, ...] = ()
    """Markup that is removed from content."""
    reasoning_delimiters: tuple[str, str] | None = None
    """The opening and closing delimiters of reasoning."""
    markup: str = ""
    """Contains every control token that can occur in a tool call."""
    call_text: tuple[str, str, str] = ("", "", "")
    """The text before the name, between the name and JSON arguments, and after the arguments."""
    template_lists_tools: bool = True
    """If not, the tools are described in the first message."""
    template_renders_calls: bool = True
    """If not, earlier calls and their results are written into the content of messages."""
    one_call_per_message: bool = False
    """Whether the template can render only one call in each message."""

    @property
    def delimiter_text(self) -> str:
        """A string that contains every control token that can occur in a completion."""
        return " ".join([self.markup, *(self.reasoning_delimiters or ())])


_JSON_PREFIX = match_sequence(["{"]) + JSON_NAME_KEY + match_sequence([":", '"'])
_END_TAG = match_sequence(["</tool_call>"]).make_optional()
GENERIC = ToolCallFormat(
    openers={"<tool_call>": _JSON_PREFIX},
    name_suffix=match_literal('"') + match_sequence([",", JSON_ARGUMENTS_KEY, ":"]) + WHITESPACE,
    call_suffix=match_sequence(["}"]),
    next_prefix=_END_TAG + match_sequence(["<tool_call>"]) + _JSON_PREFIX,
    closing=_END_TAG,
    undelimited_prefix=_JSON_PREFIX,
    markup="<tool_call></tool_call>",
    call_text=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    template_lists_tools=False,
    template_renders_calls=False,
)
"""The fallback for templates that render no tool calls."""

_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_TYPE_MARKER = match_any(match_sequence(["<|constrain|>"]) + WHITESPACE, " ")
HARMONY = ToolCallFormat(
    openers={f"{channel} to=functions.": TextPattern() for channel in (*_CHANNELS, "")},
    name_suffix=match_sequence([match_any(*_CHANNELS)]).make_optional()
    + (_TYPE_MARKER + match_any("json", "code")).make_optional()
    + match_sequence(["<|message|>"]),
    reasoning_delimiters=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    markup="<|constrain|>",
    one_call_per_message=True,
)
"""gpt-oss writes the parts of a header in several orders, of which its template renders one."""

GEMMA_REASONING = ("<|channel>thought", "<channel|>")
_REASONING_DELIMITERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), GEMMA_REASONING)


def find_reasoning_delimiters(source: str) -> tuple[str, str] | None:
    """Search the Jinja `source`, because most templates do not render earlier reasoning."""
    pairs = (pair for pair in _REASONING_DELIMITERS if any(text in source for text in pair))
    return next(pairs, None)
