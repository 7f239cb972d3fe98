"""Derives a model's tool-call format from how its template renders probe calls."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from syclone.chat.argument_grammars import ParameterTags
from syclone.chat.messages import ROLES, Message
from syclone.chat.text_pattern import (
    WHITESPACE,
    TextPattern,
    match_any,
    match_characters,
    match_literal,
    match_sequence,
)
from syclone.chat.tool_arguments import (
    JsonArguments,
    RawQuoteArguments,
    TaggedArguments,
)
from syclone.chat.tool_formats import (
    GEMMA_REASONING,
    GENERIC,
    HARMONY,
    JSON_ARGUMENTS_KEY,
    JSON_NAME_KEY,
    ToolCallFormat,
    find_reasoning_delimiters,
)
from syclone.errors import InputError
from syclone.tokenizer.tokenizer import Tokenizer

type _Renderer = Callable[[Message | None], str]
"""Renders a probe conversation that ends with an assistant message, or with the prompt for one."""

_NAME, _SECOND_NAME, _CONTENT, _CALL_ID = "ProbeFirst", "ProbeSecond", "ProbeContent", "ProbeIdX"
_ARGUMENTS = {"ProbeKeyA": "ProbeText", "ProbeKeyB": 7531, "ProbeKeyC": "Probe<&Markup"}
_STOP_TOKEN = "\0"
_MAX_MARKUP_LENGTH = 200
"""Longer text around a call is prose, such as instructions, and not markup."""
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_WORD = re.compile(rf"{_TAG}|\s+|(?:(?!{_CONTENT})[^\s<\[{{\0])+|.", re.DOTALL)
_LEXEME = re.compile(
    rf'(?:,\s*"id":\s*"{_CALL_ID}[AB]"|\[[A-Z_]+\]{_CALL_ID}[AB])'
    rf'|{_TAG}|"\w+"|[{{}}\[\],]|(?<="):|[^\s<{{}}\[\],"]+"?|<[^\s<]*|"'
)
_CALL_ID_PATTERN = match_characters("[A-Za-z0-9_-]", 64)
_NUMBER_PATTERN = match_characters("[0-9]", 9)
_TAGGED_ARGUMENTS = re.compile(
    r"(?P<head>.*)ProbeKeyA(?P<string_prefix>.+)ProbeText(?P<end>\s*</[^<>]+>)\s*(?P<key_prefix>.+)"
    r"ProbeKeyB(?P<value_prefix>.+)7531(?P=end).+ProbeKeyC(?P=string_prefix)"
    r"(?P<escape_start>.*)Probe<&Markup(?P<escape_end>.*?)(?P=end)",
    re.DOTALL,
)
_OBJECT_ARGUMENTS = re.compile(
    r'(?P<head>.*)\{\s*(?:"ProbeKeyA":\s*"|ProbeKeyA:(?P<quote><[^<>]+>))ProbeText'
    r".+?Markup[^}]+\}",
    re.DOTALL,
)


def detect_tool_call_format(source: str, tokenizer: Tokenizer) -> ToolCallFormat:
    """Return the format of the template with the Jinja `source`."""
    if "<|channel|>" in source and "<|message|>" in source:
        return HARMONY
    delimiters = find_reasoning_delimiters(source)
    render = _create_renderer(source, tokenizer) if "tool_calls" in source else None
    tool_format = (render and _probe_template(render, delimiters)) or GENERIC
    # Gemma 4 closes its thought channel even when it has not opened it.
    stray_delimiters = GEMMA_REASONING[1:] if delimiters == GEMMA_REASONING else ()
    return replace(tool_format, reasoning_delimiters=delimiters, stray_delimiters=stray_delimiters)


def _create_renderer(source: str, tokenizer: Tokenizer) -> _Renderer | None:
    from jinja2 import TemplateSyntaxError

    from syclone.chat.jinja_renderer import JinjaRenderer

    try:
        renderer = JinjaRenderer(source, tokenizer, ROLES)
    except (TemplateSyntaxError, SyntaxError, RecursionError):
        return None  # `ChatTemplate` reports this when it encodes messages.
    properties = {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for key, value in _ARGUMENTS.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [
        {
            "type": "function",
            "function": {"name": name, "description": "A tool.", "parameters": parameters},
        }
        for name in (_NAME, _SECOND_NAME)
    ]

    def decode_token(id: int) -> str:
        if id in tokenizer.stop_ids:
            return _STOP_TOKEN
        return tokenizer.get_piece(id, special=True).decode(errors="replace")

    def render_conversation(message: Message | None) -> str:
        messages = [{"role": "user", "content": "A question."}]
        messages += [{"role": "assistant"} | message] if message else []
        try:
            segments = renderer.render_segments(
                messages=messages, tools=tools, add_generation_prompt=not message
            )
        except InputError:
            return ""
        return "".join(item if isinstance(item, str) else decode_token(item) for item in segments)

    return render_conversation


def _probe_template(render: _Renderer, reasoning: tuple[str, str] | None) -> ToolCallFormat | None:
    prompt, answer = render(None), render({"content": _CONTENT})
    # Some templates need null content, or arguments as JSON text, unlike normalized messages.
    for content, arguments in product(("", None), (_ARGUMENTS, json.dumps(_ARGUMENTS))):
        calls: list[Any] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, id in ((_NAME, _CALL_ID + "A"), (_SECOND_NAME, _CALL_ID + "B"))
        ]
        one_call, two_calls = (
            _extract_calls(render({"content": content, "tool_calls": calls[:count]}), answer)
            for count in (1, 2)
        )
        if reasoning:
            one_call = one_call.rpartition(reasoning[1])[2].lstrip()
        if not (tool_format := _derive_format(one_call, two_calls)):
            continue
        tool_format = replace(
            tool_format,
            template_lists_tools=_SECOND_NAME in prompt,
            template_renders_calls=content == "" and arguments is _ARGUMENTS,
        )
        is_native = tool_format.template_lists_tools and tool_format.template_renders_calls
        if not is_native and tool_format.argument_syntax is not JsonArguments:
            return None  # Only JSON arguments can be written into a message.
        if prompt.endswith(opener := tool_format.call_text[0]):
            # The prompt has opened a call, so content is addressed to a pseudo-recipient.
            content_prefix = answer.partition(_CONTENT)[0].rpartition(opener)[2]
            return replace(
                tool_format, undelimited_prefix=TextPattern(), content_prefix=content_prefix
            )
        return tool_format
    return None


def _extract_calls(conversation: str, answer: str) -> str:
    """Return the part of `conversation` that replaces the content of the conversation `answer`."""
    actual, expected = (_WORD.findall(text) for text in (conversation, answer))
    calls = actual[_count_common_prefix(actual, expected) :]
    calls = calls[: len(calls) - _count_common_prefix(calls[::-1], expected[::-1])]
    return "".join(calls).partition(_STOP_TOKEN)[0].strip()


def _count_common_prefix(first: list[str], second: list[str]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _derive_format(one_call: str, two_calls: str) -> ToolCallFormat | None:
    """Read the markup off the text of one call, and the separator off the text of two."""
    prefix, _, rest = one_call.partition(_NAME)
    arguments = _OBJECT_ARGUMENTS.match(rest) or _TAGGED_ARGUMENTS.match(rest)
    if not arguments or not prefix:
        return None
    suffix, head = rest[arguments.end() :], arguments["head"]
    if len(prefix + head + suffix) > _MAX_MARKUP_LENGTH or _NAME in head + suffix:
        return None
    # A model may omit all that follows the first delimiter after the arguments.
    closers = _split_lexemes(suffix)
    separator_match = re.search(
        f"{re.escape(arguments[0])}(.*){_SECOND_NAME}", two_calls, re.DOTALL
    )
    separator = separator_match[1] if separator_match else suffix + prefix
    shared_count = _count_common_prefix(closers, _split_lexemes(separator))
    required_count = min(shared_count, 1 + (_CALL_ID in "".join(closers[:1])))
    call_suffix = _match_lexemes(closers[:required_count])
    optional_closers = [_match_lexemes([item]).make_optional() for item in closers[required_count:]]
    next_prefix = sum(optional_closers[: shared_count - required_count], TextPattern())
    reopening = _split_lexemes(separator)[shared_count:]
    tool_format = ToolCallFormat(
        openers={},
        name_suffix=_match_name_suffix(head) + WHITESPACE,
        call_suffix=call_suffix,
        next_prefix=next_prefix + _match_name_prefix(reopening),
        closing=sum(optional_closers, TextPattern()),
        markup=one_call + separator,
        call_text=(prefix, head, suffix),
        one_call_per_message=not separator_match,
    )
    if arguments.re is _OBJECT_ARGUMENTS:
        quote = arguments["quote"]
        syntax = partial(RawQuoteArguments, quote=quote) if quote else JsonArguments
        return _add_openers(replace(tool_format, argument_syntax=syntax), prefix)
    key_prefix = arguments["key_prefix"]
    if not head.endswith(key_prefix) or not required_count:
        return None
    tags = ParameterTags(
        key_prefix=match_sequence([key_prefix]),
        key_suffix=match_any(arguments["string_prefix"], arguments["value_prefix"]),
        end_tag=arguments["end"],
        escape_delimiters=(arguments["escape_start"], arguments["escape_end"]),
        call_suffix=call_suffix,
    )
    if reopening[:1] == _split_lexemes(prefix)[:1] and re.fullmatch(_TAG, reopening[0]):
        bare_prefix = _match_name_prefix(reopening[1:]) if reopening[1:] else None
        if bare_prefix:
            next_prefix += match_sequence(reopening[:1]).make_optional() + bare_prefix
            tool_format = replace(tool_format, next_prefix=next_prefix)
    tool_format = replace(
        tool_format,
        name_suffix=_match_name_suffix(head.removesuffix(key_prefix)),
        call_suffix=TextPattern(),
        argument_syntax=partial(TaggedArguments, tags=tags),
        reasoning_opener=prefix,
    )
    return _add_openers(tool_format, prefix)


def _add_openers(tool_format: ToolCallFormat, prefix: str) -> ToolCallFormat:
    """Set the ways to start the first call, given the `prefix` of its name in the template."""
    first, *others = lexemes = _split_lexemes(prefix)
    if first in "{[":
        # Llama 3 renders bare JSON, but also writes this token, and several calls in a message.
        pattern, opener = _match_name_prefix(lexemes), "<|python_tag|>"
        next_prefix = tool_format.next_prefix
        if tool_format.one_call_per_message:
            next_prefix = match_sequence([match_any(";", ",", opener)]).make_optional() + pattern
        return replace(
            tool_format,
            openers={opener: pattern},
            undelimited_prefix=pattern,
            next_prefix=next_prefix,
            markup=tool_format.markup + opener,
        )
    if not re.fullmatch(_TAG, first):
        return replace(tool_format, openers={prefix: TextPattern()})
    openers = {first: _match_name_prefix(others)}
    inner_prefix = prefix.removeprefix(first).lstrip()
    if inner_prefix.startswith("<") and _CALL_ID not in inner_prefix:
        openers[inner_prefix] = TextPattern()  # Models omit the outer of two tags.
    is_json = inner_prefix.startswith(("{", "["))
    return replace(
        tool_format, openers=openers, undelimited_prefix=openers[first] if is_json else None
    )


def _split_lexemes(markup: str) -> list[str]:
    return _LEXEME.findall(markup)


def _match_name_prefix(lexemes: list[str]) -> TextPattern:
    """Whitespace may separate a name from a tag, but not from a quote or other text."""
    ends_with_tag = not lexemes or re.fullmatch(_TAG, lexemes[-1])
    return _match_lexemes(lexemes) + (WHITESPACE if ends_with_tag else TextPattern())


def _match_name_suffix(markup: str) -> TextPattern:
    return _match_lexemes(_split_lexemes(markup), is_adjacent=not markup[:1].isspace())


def _match_lexemes(lexemes: list[str], is_adjacent: bool = False) -> TextPattern:
    """Match `lexemes` with any spacing, and with any call ids and call indices.

    With `is_adjacent`, no whitespace may precede the first lexeme, unless it is a tag.
    """
    pattern = TextPattern()
    for index, lexeme in enumerate(lexemes):
        if lexeme == '"name"':
            pattern += JSON_NAME_KEY
        elif lexeme in ('"arguments"', '"parameters"'):
            pattern += match_sequence([JSON_ARGUMENTS_KEY])
        elif re.fullmatch(_TAG, lexeme):
            pattern += match_sequence([lexeme])
        else:
            item = TextPattern() if is_adjacent and not index else WHITESPACE
            for part in re.split(rf"({_CALL_ID}[AB]|\d+|\s+)", lexeme):
                item += _match_lexeme_part(part)
            is_labeled_id = _CALL_ID in lexeme and lexeme[0] in ",["
            pattern += item.make_optional() if is_labeled_id else item
    return pattern


def _match_lexeme_part(part: str) -> TextPattern:
    if part.startswith(_CALL_ID):
        return _CALL_ID_PATTERN
    if part.isdigit():
        return _NUMBER_PATTERN
    return WHITESPACE if part.isspace() else match_literal(part)
