"""Renders a chat template in Jinja's sandbox, without letting user text inject control tokens.

Before compilation, each control token in the template's literals is prefixed with a sentinel. In
the output, only tokens that follow a sentinel become ids. A sentinel is a lone surrogate, which
valid text cannot contain, so no trimming, splitting or joining of user text can produce one.
"""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context

from syclone.chat.jinja_limits import (
    LimitedSandbox,
    TemplateLimitError,
    apply_filter,
    charge_value,
    limit_steps,
)
from syclone.errors import InputError
from syclone.tokenizer.added_tokens import TokenMatcher
from syclone.tokenizer.tokenizer import Tokenizer

_TOKEN_SENTINEL = "\ud800"
# For templates that assemble a token, as in `'<|' + message.role + '|>'`.
_ROLE_SENTINEL = "\ud801"
_SENTINELS = re.compile(f"([{_TOKEN_SENTINEL}{_ROLE_SENTINEL}])")
_STRING_SEARCH_METHODS = frozenset({
    "count", "endswith", "find", "index", "partition", "removeprefix", "removesuffix", "replace",
    "rfind", "rindex", "rpartition", "rsplit", "split", "startswith",
})  # fmt: skip


class JinjaRenderer:
    """A compiled template. `roles` are the only values that a message's role may have."""

    def __init__(self, source: str, tokenizer: Tokenizer, roles: Iterable[str]) -> None:
        boundary_ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        self._token_ids = dict(tokenizer.control_tokens)
        variables = dict.fromkeys(boundary_ids, "")
        for variable, id in boundary_ids.items():
            if id is not None and (piece := tokenizer.get_piece(id, special=True)):
                name = piece.decode(errors="replace")
                self._token_ids[name] = id
                variables[variable] = _TOKEN_SENTINEL + name
        role_prefixes = {
            token: token[: token.index(role)]
            for role in roles
            for token in self._token_ids
            if token.find(role) > 0
        }
        self._role_prefixes = set(role_prefixes.values())
        self._token_matchers = {
            _TOKEN_SENTINEL: TokenMatcher(self._token_ids),
            _ROLE_SENTINEL: TokenMatcher(role_prefixes),
        }

        sandbox = _Sandbox()
        tree = sandbox.parse(source)
        self._variable_names = {node.name for node in tree.find_all(nodes.Name)}
        self._string_literals = {
            n.value for n in tree.find_all(nodes.Const) if isinstance(n.value, str)
        }
        self._tag_literals(tree)
        self._compiled = sandbox.from_string(
            sandbox.instrument_tree(tree, ["prepare_operand"]), variables
        )

    def uses_variable(self, variable: str) -> bool:
        """Whether the template refers to `variable`."""
        return variable in self._variable_names

    def has_string_literal(self, text: str) -> bool:
        """Whether the template contains `text` as a string literal."""
        return text in self._string_literals

    def render_segments(self, **variables: Any) -> list[str | int]:
        """Return text segments alternating with the ids of the control tokens between them.

        `variables` must not contain lone surrogates.
        """
        try:
            with limit_steps(item_count=0):
                output = self._compiled.render(variables)
        except TemplateLimitError:
            raise
        except Exception as error:  # A template is a program, so it can raise anything.
            reason = _strip_sentinels(str(error)) or type(error).__name__
            raise InputError(f"the chat template cannot render these messages: {reason}") from error
        text, *rest = _SENTINELS.split(output)
        segments: list[str | int] = []
        for sentinel, following in zip(rest[::2], rest[1::2], strict=True):
            if token := self._token_matchers[sentinel].match_at(following, 0):
                segments += text, self._token_ids[token]
                text = following[len(token) :]
            else:
                text += following
        return [*segments, text]

    def render_probe(self, **variables: Any) -> str | None:
        """Return the output without control tokens, or `None` if the template rejects the input."""
        try:
            segments = self.render_segments(**variables)
        except TemplateLimitError:
            raise
        except InputError:
            return None
        return " ".join(segment for segment in segments if isinstance(segment, str))

    def _tag_literals(self, tree: nodes.Template) -> None:
        for data in tree.find_all(nodes.TemplateData):
            data.data = self._insert_sentinels(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self._insert_sentinels(constant.value)
        # Sentinels must not change the result of a comparison with user text.
        for comparison in list(tree.find_all(nodes.Compare)):
            operands: list[nodes.Compare | nodes.Operand] = [comparison, *comparison.ops]
            for operand in operands:
                if isinstance(operand.expr, nodes.Const):
                    operand.expr.value = _strip_sentinels(operand.expr.value)
                else:
                    operand.expr = apply_filter(operand.expr, "prepare_operand")

    def _insert_sentinels(self, literal: str) -> str:
        *parts, tail = self._token_matchers[_TOKEN_SENTINEL].split_text(literal)
        tagged = "".join(_TOKEN_SENTINEL * (index % 2) + part for index, part in enumerate(parts))
        prefix = max(filter(tail.endswith, self._role_prefixes), key=len, default="")
        return tagged + (tail.removesuffix(prefix) + _ROLE_SENTINEL + prefix if prefix else tail)


class _Sandbox(LimitedSandbox):
    """The Jinja environment that chat templates expect, as defined by `transformers`."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTagExtension]
        )
        self.filters.update(
            tojson=_dump_json, prepare_operand=_prepare_operand, replace=_replace_substring
        )
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args and function.__name__ in _STRING_SEARCH_METHODS:
            args = _adapt_needle(text, args[0]), *args[1:]
        return super().call(context, function, *args, **kwargs)


class _GenerationTagExtension(Extension):
    """`{% generation %}` tags assistant text for training and does not affect the output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _prepare_operand(value: Any) -> Any:
    return _strip_sentinels(charge_value(value))


def _strip_sentinels(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(
            _strip_sentinels(item) if isinstance(item, str) else item for item in value
        )
    return _SENTINELS.sub("", value) if isinstance(value, str) and not value.isascii() else value


def _adapt_needle(text: str, needle: Any) -> Any:
    """Strip sentinels from `needle` unless it occurs in `text`: user text has no sentinels."""
    return needle if isinstance(needle, str) and needle in text else _strip_sentinels(needle)


def _replace_substring(value: object, old: object, new: object, count: int | None = None) -> str:
    text = str(value)
    return text.replace(_adapt_needle(text, str(old)), str(new), -1 if count is None else count)


def _dump_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
