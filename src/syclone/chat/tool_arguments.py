"""The notations of tool-call arguments: a grammar for a schema, and a parser that emits JSON."""

import json
from typing import override

from syclone.chat.argument_grammars import (
    UNLISTED_TAG_KEY,
    ParameterTags,
    RawQuoteTranslator,
    TaggedTranslator,
    needs_json_string,
)
from syclone.chat.stream_reader import (
    PYTHON_KEYWORDS,
    ParseCoroutine,
    StreamReader,
    TextSink,
    dump_json,
)
from syclone.chat.text_pattern import match_any, match_literal
from syclone.errors import InputError
from syclone.structured_output.json_grammar import SchemaTranslator
from syclone.structured_output.lark import LarkBuilder, create_lark_spec
from syclone.structured_output.schema_branches import Branch, Node, SchemaExpander
from syclone.structured_output.schema_rewrite import Schema

_KEYWORD_VALUES = {
    text: value for value in (None, True, False) for text in (str(value), json.dumps(value))
}


class JsonArguments:
    """The arguments of one tool, written as a JSON object."""

    def __init__(self, schema: Schema, is_strict: bool) -> None:
        self.schema, self.is_strict = schema, is_strict

    def build_grammar(self, lark: LarkBuilder) -> str:
        """Add the rules for the arguments to `lark`, and return their start symbol."""
        return lark.add_json_schema(self.schema, any_order=True)

    def parse_arguments(self, reader: StreamReader, emit: TextSink) -> ParseCoroutine[bool]:
        """Emit the arguments as JSON. Return False if they are truncated."""
        return reader.read_container(emit)


class RawQuoteArguments(JsonArguments):
    """`{city:<|"|>Paris<|"|>,days:2}`, where `quote` is `<|"|>`."""

    def __init__(self, schema: Schema, is_strict: bool, quote: str) -> None:
        super().__init__(schema, is_strict)
        self._quote = quote

    @override
    def build_grammar(self, lark: LarkBuilder) -> str:
        return _add_translation(lark, RawQuoteTranslator(self.schema, self.is_strict, self._quote))

    @override
    def parse_arguments(self, reader: StreamReader, emit: TextSink) -> ParseCoroutine[bool]:
        return reader.read_container(emit, self._quote)


class TaggedArguments(JsonArguments):
    """`<parameter=city>Paris</parameter>`. Only the schema tells a string from another value."""

    def __init__(self, schema: Schema, is_strict: bool, tags: ParameterTags) -> None:
        super().__init__(schema, is_strict)
        self._tags = tags

    @override
    def build_grammar(self, lark: LarkBuilder) -> str:
        return _add_translation(lark, TaggedTranslator(self.schema, self.is_strict, self._tags))

    @override
    def parse_arguments(self, reader: StreamReader, emit: TextSink) -> ParseCoroutine[bool]:
        tags, expander = self._tags, SchemaExpander(self.schema)
        if (yield from reader.peek_pattern(match_literal("{"))):
            is_complete = yield from reader.read_container(emit, "'")
            yield from reader.consume_pattern(tags.call_suffix)
            return is_complete
        roots = expander.expand_nodes([self.schema])
        keys = [key for root in roots for key in root.collect_keys("properties")]
        key_pattern = match_any(*keys, UNLISTED_TAG_KEY).make_capturing()
        start_tag = tags.key_prefix + key_pattern + tags.key_suffix
        emit("{")
        separator = ""
        while match := (yield from reader.consume_pattern(start_tag)):
            emit(f"{separator}{dump_json(match[1])}: ")
            owners = [root for root in roots if match[1] in root.collect_keys("properties")]
            alternatives = [
                {"allOf": root.get_property_nodes(match[1])} for root in owners or roots
            ]
            if not (yield from self._parse_value(reader, emit, {"anyOf": alternatives})):
                return False
            separator = ", "
        # Only the end of the call proves that no parameter was truncated.
        is_complete = bool((yield from reader.consume_pattern(tags.call_suffix)))
        emit("}" * is_complete)
        return is_complete

    def _parse_value(
        self, reader: StreamReader, emit: TextSink, node: Node
    ) -> ParseCoroutine[bool]:
        """Emit a value of the subschema `node`, and consume its end tag."""
        tags, expander = self._tags, SchemaExpander(self.schema)
        branches = expander.expand_nodes([node])
        types = {name for branch in branches for name in _list_types(branch, expander)}
        start, end = tags.escape_delimiters
        if start and (yield from reader.consume_prefix([start])):
            return (yield from reader.read_raw_string(end + tags.end_tag, emit))
        keywords = [k for k, v in _KEYWORD_VALUES.items() if expander.is_valid_scalar(v, [node])]
        keyword = match_any(*keywords).make_capturing() + tags.spaced_end_tag
        if keywords and (match := (yield from reader.consume_pattern(keyword))):
            emit(PYTHON_KEYWORDS.get(match[1], match[1]))
            return True
        is_quoted = any(needs_json_string(branch, self.is_strict) for branch in branches)
        if is_quoted and (yield from reader.consume_prefix('"')):
            emit('"')
            yield from reader.read_json_string(emit)
        elif "string" not in types and (yield from reader.peek_pattern(match_any("[", "{"))):
            yield from reader.read_container(emit, "'")
        elif types <= {"string", "null", "boolean"}:
            return (yield from reader.read_raw_string(tags.end_tag, emit))
        else:
            fragments: list[str] = []
            end_tag = tags.end_tag if "string" in types else tags.end_tag.strip()
            if not (yield from reader.read_until([end_tag], fragments.append)):
                return False
            emit(_convert_value("".join(fragments), types, node, expander))
            return True
        return bool((yield from reader.consume_pattern(tags.spaced_end_tag)))


def _add_translation(lark: LarkBuilder, translator: SchemaTranslator) -> str:
    try:
        return lark.add_subgrammar(create_lark_spec(translator.build_lark_source()))
    except ValueError as error:
        raise InputError(f"the schema of a tool cannot be enforced: {error}") from error


def _list_types(branch: Branch, expander: SchemaExpander) -> list[str]:
    """Return the types of `branch`, without those that its enumeration rules out."""
    if branch.enumeration is None:
        return branch.types
    types = [name for item in expander.list_container_branches(branch) for name in item.types]
    for value in expander.list_scalars(branch):
        types += ["string"] if isinstance(value, str) else ["number"] * (value is not None)
    return types


def _convert_value(text: str, types: set[str], node: Node, expander: SchemaExpander) -> str:
    """Return the JSON for `text`: a number or container if `node` allows it, else a string."""
    if "string" not in types:
        return text.strip()
    fragments: list[str] = []
    reader = StreamReader()
    reader.buffer, reader.at_eof = text, True
    try:
        if text.startswith(("[", "{")):
            next(reader.read_container(fragments.append, "'"), None)
        value = json.loads(converted := "".join(fragments) + reader.buffer)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return dump_json(text)
    if isinstance(value, list | dict):
        is_allowed = ("array" if isinstance(value, list) else "object") in types
    else:
        is_allowed = not isinstance(value, str) and expander.is_valid_scalar(value, [node])
    return converted if is_allowed else dump_json(text)
