"""Builds grammars in llguidance's Lark dialect."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from syclone.errors import InputError
from syclone.structured_output.json_grammar import SchemaTranslator
from syclone.structured_output.schema_rewrite import Schema

type GrammarSpec = dict[str, Any]
"""One entry of llguidance's `grammars` list."""

ANY_TEXT = "/(?s:.*)/"
# Even where the grammar fixes the text, the model chooses how it is tokenized.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}\n'


def create_lark_spec(source: str) -> GrammarSpec:
    return {"lark_grammar": _LARK_OPTIONS + source}


def create_json_spec(schema: Schema, any_order: bool = False) -> GrammarSpec:
    """Properties are in schema order; with `any_order`, only in objects that list 64 or more.

    Raises `InputError` if `schema` cannot be enforced.
    """
    try:
        return create_lark_spec(_translate_encoded_schema(json.dumps(schema), any_order))
    except ValueError as error:
        raise InputError(f"the schema cannot be enforced: {summarize_error(str(error))}") from error


@functools.lru_cache(128)
def _translate_encoded_schema(encoded_schema: str, any_order: bool) -> str:
    return SchemaTranslator(json.loads(encoded_schema), any_order).build_lark_source()


def summarize_error(message: str) -> str:
    """Keep the first line; the others dump the generated grammar or the parser state."""
    summary, *details = message.split("\n")
    if summary.endswith("regex parse error:"):  # The cause follows the pattern.
        summary += "".join(line.removeprefix("error:") for line in details if line[:6] == "error:")
    return summary[:300]


def quote_literal(text: str) -> str:
    return json.dumps(text)


def join_alternatives(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def exclude_substring(substring: str) -> str:
    """Return a pattern that matches any text that does not contain `substring`."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {quote_literal(substring)} {ANY_TEXT}))"


class LarkBuilder:
    """Accumulates a grammar. Each `add_*` method returns a symbol that refers to what it added.

    The lexer is greedy and never backtracks, so free text and the delimiter that ends it must be
    part of the same terminal.
    """

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._terminal_names: dict[str, str] = {}
        self._subgrammars: dict[str, GrammarSpec] = {}

    def add_rule(self, body: str = '""', name: str | None = None) -> str:
        """With `name`, replace the body of an existing rule, which allows recursion."""
        name = name or f"r{len(self._definitions)}"
        self._definitions[name] = body
        return name

    def add_terminal(self, pattern: str) -> str:
        name = self._terminal_names.setdefault(pattern, f"T{len(self._terminal_names)}")
        return self.add_rule(pattern, name)

    def add_subgrammar(self, spec: GrammarSpec) -> str:
        named = {"name": f"g{len(self._subgrammars)}", **spec}
        return f"@{self._subgrammars.setdefault(json.dumps(spec), named)['name']}"

    def add_json_schema(self, schema: Schema, any_order: bool = False) -> str:
        return self.add_subgrammar(create_json_spec(schema, any_order))

    def serialize_grammar(self, start: str) -> str:
        """Return llguidance's JSON for the grammar whose start rule has the body `start`."""
        lines = [f"{name}: {body}" for name, body in {"start": start, **self._definitions}.items()]
        main = create_lark_spec("\n".join(lines))
        return json.dumps({"grammars": [main, *self._subgrammars.values()]})
