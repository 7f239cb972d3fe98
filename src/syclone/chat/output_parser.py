"""The structure of a completion: a grammar that enforces it, and a streaming parser for it."""

import re
import secrets
import string
from dataclasses import dataclass, field, replace
from typing import Any, Literal, override

from syclone.chat.stream_reader import ParseCoroutine, StreamReader
from syclone.chat.text_pattern import WHITESPACE, TextPattern, match_any, match_literal
from syclone.chat.tool_arguments import JsonArguments
from syclone.chat.tool_formats import GENERIC, TOOL_NAME, ToolCallFormat
from syclone.errors import InputError
from syclone.structured_output.lark import (
    ANY_TEXT,
    GrammarSpec,
    LarkBuilder,
    exclude_substring,
    join_alternatives,
    quote_literal,
)

type ReasoningMode = Literal["none", "optional", "started"]
"""Whether a completion may open a reasoning block; `started` if the prompt has opened one."""

_REASONING_SEPARATORS = ("\n", "\n\n")
"""The whitespace that may follow the closing delimiter of reasoning."""


@dataclass(frozen=True)
class ToolCall:
    """A tool call or, in a stream, a delta of one. Only the first delta has `id` and `name`."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text. It is incomplete if the completion was truncated."""

    def to_openai_dict(self) -> dict[str, Any]:
        if not self.id:
            return {"function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class _ParsedOutput:
    """Accumulates what a parser has produced since it was last drained."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self.call_count = 0
        """Includes the calls that have been drained."""

    def start_call(self, name: str) -> None:
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(24))
        self.calls.append(ToolCall(self.call_count, f"call_{id}", name, ""))
        self.call_count += 1

    def append_arguments(self, text: str) -> None:
        if text:
            last = self.calls.pop() if self.calls else ToolCall(self.call_count - 1, "", "", "")
            self.calls.append(replace(last, arguments=last.arguments + text))


@dataclass(frozen=True)
class OutputFormat:
    """What one completion may contain: optional reasoning, then content, tool calls or both."""

    tool_format: ToolCallFormat = GENERIC
    reasoning: ReasoningMode = "none"
    content: GrammarSpec | None = None
    """Constrains the content; None allows any text."""
    tools: dict[str, JsonArguments] = field(default_factory=dict)
    """The argument syntax of each tool that may be called, by name."""
    require_call: bool = False
    parallel_calls: bool = True
    continues_message: bool = False
    """Whether the prompt ends inside a message: in its reasoning if `started`, else its content."""

    def build_grammar(self) -> str | None:
        """Return llguidance's JSON for the completion, or None if it is unconstrained."""
        if self.content is None and not self.tools:
            return None
        lark = LarkBuilder()
        try:
            return lark.serialize_grammar(self._build_lark_source(lark))
        except RecursionError:
            raise InputError("a tool's schema has too long a chain of references") from None

    def create_parser(self) -> "OutputParser | None":
        """Return None if the whole completion is content."""
        has_markup = self.tool_format.content_prefix or self.tool_format.stray_delimiters
        return OutputParser(self) if self.tools or self.reasoning != "none" or has_markup else None

    def parse_completion(self, reader: StreamReader, output: _ParsedOutput) -> ParseCoroutine[None]:
        tool_format = self.tool_format
        if (yield from self._parse_reasoning(reader, output)):
            yield from self._parse_calls(reader, output, TextPattern())
            return
        if prefix := self._get_undelimited_prefix():
            yield from self._parse_calls(reader, output, prefix)
            if output.call_count:
                return
        if self.require_call:
            yield from reader.skip_whitespace()
        elif tool_format.content_prefix and not self.continues_message:
            yield from reader.consume_prefix([tool_format.content_prefix])
        openers = tool_format.openers if self.tools else {}
        if self.content is None and not self.require_call:
            delimiters = [*openers, *tool_format.stray_delimiters]
            while True:
                opener = yield from reader.read_until(delimiters, output.content.append, openers)
                if opener not in tool_format.stray_delimiters:
                    break
        else:
            opener = yield from reader.consume_prefix(openers)
        if opener:
            yield from self._parse_calls(reader, output, openers[opener])
        elif not self.require_call:
            yield from reader.read_until([], output.content.append)

    def _parse_reasoning(self, reader: StreamReader, output: _ParsedOutput) -> ParseCoroutine[bool]:
        """Parse the reasoning block, if there is one. Return whether a call interrupted it."""
        if self.reasoning == "none" or not self.tool_format.reasoning_delimiters:
            return False
        opening, closing = self.tool_format.reasoning_delimiters
        if self.reasoning == "optional" and not (yield from reader.consume_prefix([opening])):
            return False
        if not self.continues_message:
            yield from reader.skip_whitespace()
        openers = self._get_reasoning_openers()
        ends = [closing, *openers]
        if (yield from reader.read_until(ends, output.reasoning.append, ends)) in openers:
            return True
        yield from reader.consume_prefix(_REASONING_SEPARATORS)
        return False

    def _parse_calls(
        self, reader: StreamReader, output: _ParsedOutput, prefix: TextPattern | None
    ) -> ParseCoroutine[None]:
        """Parse consecutive calls. `prefix` precedes the first name. Other text is not consumed."""
        tool_format = self.tool_format
        while prefix:
            header = yield from reader.peek_pattern(
                prefix + TOOL_NAME.make_capturing() + tool_format.name_suffix
            )
            # A name at the end of the input may be a truncated longer one.
            if not header or header[1] not in self.tools or header.end(1) == len(reader.buffer):
                return
            reader.buffer = reader.buffer[header.end() :]
            if not (yield from self._parse_call(reader, output, header[1])):
                return
            yield from reader.consume_pattern(tool_format.call_suffix)
            prefix = tool_format.next_prefix

    def _parse_call(
        self, reader: StreamReader, output: _ParsedOutput, name: str
    ) -> ParseCoroutine[bool]:
        output.start_call(name)
        return self.tools[name].parse_arguments(reader, output.append_arguments)

    def _get_reasoning_openers(self) -> list[str]:
        opener = self.tool_format.reasoning_opener
        return [opener] if self.tools and opener else []

    def _get_undelimited_prefix(self) -> TextPattern | None:
        """There is none if it could also start constrained content, or continue a message."""
        is_ambiguous = self.content is not None or self.continues_message
        if not self.tools or (is_ambiguous and not self.require_call):
            return None
        return self.tool_format.undelimited_prefix

    def _build_lark_source(self, lark: LarkBuilder) -> str:
        tool_format = self.tool_format
        reserved_prefixes: list[str] = []
        reasoning, first_calls = "", []
        call_rules = self._add_call_rules(lark)
        any_call = self._add_named_call_rule(lark, call_rules, TextPattern())
        if self.reasoning != "none" and tool_format.reasoning_delimiters:
            opening, closing = tool_format.reasoning_delimiters
            openers = self._get_reasoning_openers()
            text = _exclude_substrings([closing, *openers])
            if self.reasoning == "optional":
                reserved_prefixes.append(quote_literal(opening))
                text = f"{quote_literal(opening)} {text}"
            separator = join_alternatives(map(quote_literal, _REASONING_SEPARATORS))
            reasoning = lark.add_terminal(f"{text} {quote_literal(closing)} {separator}?")
            reasoning += "?" * (self.reasoning == "optional")
            for opener in openers:
                start = lark.add_terminal(f"{text} {quote_literal(opener)}")
                first_calls.append(f"{start} {any_call}")
        if prefix := self._get_undelimited_prefix():
            header = prefix + match_any(*self.tools) + tool_format.name_suffix
            reserved_prefixes.append(f"({header.lark})")
            first_calls.append(f"{reasoning} {self._add_named_call_rule(lark, call_rules, prefix)}")
        alternatives, free_text = [], WHITESPACE.lark if self.require_call else ""
        if not self.require_call and self.content is not None:
            alternatives.append(f"{reasoning} {lark.add_subgrammar(self.content)}")
        elif not self.require_call:
            pattern = _exclude_substrings(list(tool_format.openers))
            if reserved_prefixes:
                pattern += f" & ~({join_alternatives(reserved_prefixes)} {ANY_TEXT})"
            free_text = lark.add_terminal(pattern)
            alternatives.append(f"{reasoning} {free_text}")
        if self.tools:
            opener_pattern = match_any(
                *(match_literal(opener) + rest for opener, rest in tool_format.openers.items())
            )
            start = lark.add_terminal(f"{free_text} {opener_pattern.lark}")
            first_calls.append(f"{reasoning} {start} {any_call}")
            later_calls = self._build_later_calls_rule(lark, any_call)
            alternatives.append(f"{join_alternatives(first_calls)} {later_calls}")
        return join_alternatives(alternatives)

    def _add_call_rules(self, lark: LarkBuilder) -> dict[str, str]:
        """Return, by tool name, the rule for the arguments and the suffix of a call."""
        suffix = _add_pattern(lark, self.tool_format.call_suffix)
        return {
            name: lark.add_rule(f"{arguments.build_grammar(lark)} {suffix}")
            for name, arguments in self.tools.items()
        }

    def _add_named_call_rule(
        self, lark: LarkBuilder, call_rules: dict[str, str], prefix: TextPattern
    ) -> str:
        """Return the rule for `prefix`, the name of any tool, and the rest of its call."""
        suffix = self.tool_format.name_suffix
        alternatives = [
            f"{_add_pattern(lark, prefix + match_literal(name) + suffix)} {rule}"
            for name, rule in call_rules.items()
        ]
        return lark.add_rule(join_alternatives(alternatives)) if alternatives else ""

    def _build_later_calls_rule(self, lark: LarkBuilder, any_call: str) -> str:
        if not self.parallel_calls or not self.tool_format.next_prefix:
            return _add_pattern(lark, self.tool_format.closing)
        # Any other text may follow; it ends the completion and is discarded. Forbidding it would
        # force a model that prefers to continue with text into an endless series of calls.
        next_prefix = _add_pattern(lark, self.tool_format.next_prefix)
        trailing_text = lark.add_terminal(f"{ANY_TEXT} & ~({next_prefix} {ANY_TEXT})")
        return f"({next_prefix} {any_call})* {trailing_text}"


def _add_pattern(lark: LarkBuilder, pattern: TextPattern) -> str:
    return lark.add_terminal(pattern.lark) if pattern.lark else ""


def _exclude_substrings(substrings: list[str]) -> str:
    return f"({' & '.join(map(exclude_substring, substrings))})"


class HarmonyOutputFormat(OutputFormat):
    """A gpt-oss completion is a series of messages, each with a header that names its channel."""

    _HEADER_END, _MESSAGE_END, _NEXT_MESSAGE = "<|message|>", "<|end|>", "<|start|>assistant"
    _RECIPIENT = re.compile(rf" to=functions\.({TOOL_NAME.regex})")

    @override
    def create_parser(self) -> "OutputParser":
        return OutputParser(self)

    @override
    def parse_completion(self, reader: StreamReader, output: _ParsedOutput) -> ParseCoroutine[None]:
        if self.continues_message:
            yield from self._parse_message(reader, output, "<|channel|>final")
        while start := (yield from reader.consume_prefix(["<|channel|>", " to="])):
            fragments = [start]
            if not (yield from reader.read_until([self._HEADER_END], fragments.append)):
                return
            header = "".join(fragments)
            if (recipient := self._RECIPIENT.search(header)) and recipient[1] in self.tools:
                yield from self._parse_call(reader, output, recipient[1])
                return
            yield from self._parse_message(reader, output, header)
        # The remainder is content without a header, unless it is a truncated header.
        header_starts = self._NEXT_MESSAGE, "<|channel|>"
        if not any(start.startswith(reader.buffer) for start in header_starts):
            yield from reader.read_until([], output.content.append)

    def _parse_message(
        self, reader: StreamReader, output: _ParsedOutput, header: str
    ) -> ParseCoroutine[None]:
        target = output.reasoning if "<|channel|>analysis" in header else output.content
        is_last = self.content is not None and "<|channel|>final" in header
        yield from reader.read_until([] if is_last else [self._MESSAGE_END], target.append)
        yield from reader.consume_prefix([self._NEXT_MESSAGE])

    @override
    def _build_lark_source(self, lark: LarkBuilder) -> str:
        free_text = exclude_substring(self._MESSAGE_END)
        message_body = f"{free_text} {quote_literal(self._MESSAGE_END + self._NEXT_MESSAGE)}"

        def add_message(channel: str) -> str:
            header = quote_literal(f"<|channel|>{channel}{self._HEADER_END}")
            return lark.add_terminal(f"{header} {message_body}")

        alternatives, spec = [], self.content
        if not self.require_call:
            body = lark.add_subgrammar(spec) if spec else lark.add_terminal(free_text)
            if self.continues_message:
                return body
            content_type = match_any(" <|constrain|>json", " json").make_optional()
            header = match_literal("<|channel|>final") + content_type
            header += match_literal(self._HEADER_END)
            alternatives.append(f"{_add_pattern(lark, header)} {body}")
        if self.tools:
            preamble = "" if self.require_call or spec else add_message("commentary") + "?"
            call = self._add_named_call_rule(lark, self._add_call_rules(lark), TextPattern())
            start = _add_pattern(lark, match_any(*self.tool_format.openers))
            alternatives.append(f"{preamble} {start} {call}")
        unfinished = lark.add_terminal(message_body) if self.continues_message else ""
        return f"{unfinished} {add_message('analysis')}* {join_alternatives(alternatives)}"


class OutputParser:
    """Incrementally splits one completion into content, reasoning and tool calls."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._reader, self._output = StreamReader(), _ParsedOutput()
        self._coroutine = output_format.parse_completion(self._reader, self._output)
        self.is_complete = False
        """Whether the tool calls have ended, so that any further text would be discarded."""

    @property
    def has_tool_calls(self) -> bool:
        return self._output.call_count > 0

    @property
    def has_pending_output(self) -> bool:
        """Whether the end of the completion may flush more output."""
        return bool(self._reader.buffer) or self.has_tool_calls

    def feed_text(self, text: str, is_last: bool) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Return the content, reasoning and tool-call deltas that `text` makes unambiguous.

        `is_last` signals the end of the completion.
        """
        self._reader.buffer += text
        self._reader.at_eof = is_last
        if next(self._coroutine, True) and not is_last:
            self.is_complete = self.has_tool_calls
        output = self._output
        delta = "".join(output.content), "".join(output.reasoning), tuple(output.calls)
        for pending in (output.content, output.reasoning, output.calls):
            pending.clear()
        return delta
