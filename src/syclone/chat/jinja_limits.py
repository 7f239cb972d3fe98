"""A Jinja sandbox that limits the steps of a template and the size of the values that it builds.

Every operation that can build a value is intercepted, so all values are within `MAX_SIZE`. An
operation whose result can be far larger than its operands is checked before it runs.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import nodes
from jinja2.nodes import EvalContext
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from syclone.errors import InputError

MAX_SIZE = 32_000_000
"""The maximum characters in the output, and in any intermediate value."""
BASE_STEPS = 2_000_000
STEPS_PER_ITEM = 10_000
"""Additional steps for each message and tool: published templates have quadratic loops."""
MAX_STEPS = 20_000_000

_MAX_INTEGER_BITS = 4096
_CALL_STEPS = 10
_CHARACTERS_PER_STEP = 256
_NODES_PER_STEP = 64
_ELEMENT_SIZE = 8
_CONTAINERS = (list, tuple, dict, set, MappingView)
# The cost of these filters does not depend on the size of their operand.
_CONSTANT_TIME_FILTERS = frozenset({"count", "d", "default", "first", "last", "length"})
# These filters process a string in native code. The others take a step for each character.
_NATIVE_FILTERS = frozenset({
    "capitalize", "center", "e", "escape", "format", "indent", "lower", "replace", "safe", "string",
    "tojson", "trim", "upper",
})  # fmt: skip
_FORMAT_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #_^\d.*]*|\{[^{}]*")


class TemplateLimitError(InputError):
    """A template exceeded the step limit or the size limit."""


class _Budget:
    def __init__(self, max_steps: int) -> None:
        self._max_steps = self._remaining_steps = max_steps
        self.output_size = 0
        # By id. Each entry references its container, so that the id is not reused.
        self._container_sizes: dict[int, tuple[object, int]] = {}

    def charge_steps(self, step_count: int) -> None:
        self._remaining_steps -= step_count
        if self._remaining_steps < 0:
            raise TemplateLimitError(
                f"the chat template exceeded the limit of {self._max_steps:,} steps"
            )

    def charge_value[T](self, value: T) -> T:
        size = len(value) if isinstance(value, str) else self.measure_size(value)
        if size >= _CHARACTERS_PER_STEP:
            _check_size(size)
            self.charge_steps(size // _CHARACTERS_PER_STEP)
        return value

    def measure_size(self, value: Any) -> int:
        """Approximate `len(str(value))`, counting a shared element once for each reference."""
        if cached := self._container_sizes.get(id(value)):
            return cached[1]
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            _check_integer_bits(value.bit_length())
            return 1 + value.bit_length() // 3
        if isinstance(value, range):
            return len(value) * _ELEMENT_SIZE
        if not isinstance(value, _CONTAINERS):
            return 1
        elements: Any = [*value, *value.values()] if isinstance(value, dict) else value
        self.charge_steps(len(elements))
        size = len(elements) * _ELEMENT_SIZE + sum(map(self.measure_size, elements))
        self._container_sizes[id(value)] = value, size
        return size


_current_budget: ContextVar[_Budget] = ContextVar("template_budget")


@contextmanager
def limit_steps(item_count: int) -> Iterator[None]:
    """Share one step limit between the renderings for `item_count` messages and tools.

    A nested block uses the limit of the outer block.
    """
    max_steps = min(BASE_STEPS + STEPS_PER_ITEM * item_count, MAX_STEPS)
    budget = _current_budget.get(None) or _Budget(max_steps)
    budget.output_size = 0
    token = _current_budget.set(budget)
    try:
        yield
    finally:
        _current_budget.reset(token)


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """Renders the templates from `instrument_tree`, inside `limit_steps`."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def instrument_tree(
        self, tree: nodes.Template, exempt_filters: Iterable[str]
    ) -> nodes.Template:
        """Add the checks to `tree` and to the filters. Call it once, after adding any filters.

        `exempt_filters` call `charge_value` themselves.
        """
        for name in self.filters.keys() - _CONSTANT_TIME_FILTERS - set(exempt_filters):
            self.filters[name] = _limit_function(name, self.filters[name])
        for name in ("in", "eq", "equalto", "==", "ne", "!=", "lower", "upper"):
            test: Any = self.tests[name]
            self.tests[name] = _limit_function("string", test)
        self.filters.update(
            charge_loop=_charge_loop,
            charge_output=_charge_output,
            charge_value=charge_value,
            charge_slice=_charge_slice,
        )
        del self.globals["lipsum"]
        self.globals["namespace"] = _OpaqueNamespace
        _Instrumenter().visit(tree)
        tree.set_environment(self)
        return tree

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _current_budget.get()
        if operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    _check_size(budget.measure_size(sequence) * count)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_integer_bits((abs(left).bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str | bytes):
            _check_size(_estimate_result_size("format", left, [right]))
        return budget.charge_value(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _current_budget.get()
        budget.charge_steps(_CALL_STEPS)
        if isinstance(function, LoopContext) and args:
            args = _charge_loop(args[0], 1), *args[1:]
        # The sandbox wraps `str.format` in a function.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str | bytes | int | list | tuple):
            budget.charge_value(subject)
            args = tuple(map(_materialize_iterator, args))
            # Jinja passes the variables of the enclosing loop and block as keyword arguments.
            options = [value for name, value in kwargs.items() if not name.startswith("_")]
            operands = [subject, *args, *options]
            if function.__name__ == "join":
                operands.reverse()
            _check_size(_estimate_result_size(function.__name__, operands[0], operands[1:]))
        elif len(args) + len(kwargs) > 1:
            budget.charge_value(args)  # A macro can read them as one value, `varargs`.
        return budget.charge_value(super().call(context, function, *args, **kwargs))


class _OpaqueNamespace(Namespace):
    """A namespace is mutable, so its size is unknown, and its text must omit its attributes."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Instrumenter(NodeTransformer):
    """Adds a filter to each construct for which the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For():
                step_count = 1 + sum(1 for _ in node.find_all(nodes.Node)) // _NODES_PER_STEP
                node.iter = apply_filter(node.iter, "charge_loop", nodes.Const(step_count))
            case nodes.Output():
                node.nodes = [apply_filter(child, "charge_output") for child in node.nodes]
            case nodes.Concat():
                return apply_filter(nodes.List(node.nodes, lineno=node.lineno), "join")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return apply_filter(node, "charge_value")
            case nodes.Getitem(arg=nodes.Slice()):
                return apply_filter(node, "charge_slice")
        return node


def apply_filter(expression: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    """Return the node for `expression | name(*arguments)`."""
    return nodes.Filter(expression, name, list(arguments), [], None, None, lineno=expression.lineno)


def charge_value[T](value: T) -> T:
    """Return `value`, after charging the steps to read it."""
    return _current_budget.get().charge_value(value)


def _charge_slice(value: Sized) -> Sized:
    """A slice is no larger than its source, so only the copy is charged."""
    size = len(value) * (1 if isinstance(value, str) else _ELEMENT_SIZE)
    _current_budget.get().charge_steps(1 + size // _CHARACTERS_PER_STEP)
    return value


def _charge_loop(iterable: Any, steps_per_iteration: int) -> Any:
    """Charge all iterations in advance, so that the loop's body needs no check."""
    iterable = _materialize_iterator(iterable)
    if isinstance(iterable, Sized):
        _current_budget.get().charge_steps(1 + len(iterable) * steps_per_iteration)
    return iterable


def _charge_output(value: object) -> object:
    budget = _current_budget.get()
    budget.output_size += budget.measure_size(budget.charge_value(value))
    _check_size(budget.output_size)
    return value


def _materialize_iterator(value: Any) -> Any:
    if not hasattr(type(value), "__next__") or isinstance(value, LoopContext):
        return value
    elements, size, budget = [], 0, _current_budget.get()
    for element in value:
        size += _ELEMENT_SIZE + budget.measure_size(budget.charge_value(element))
        _check_size(size)
        elements.append(element)
    return elements


def _limit_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the filter or test `function`. At compile time it raises, so Jinja does not fold it."""
    is_native = name in _NATIVE_FILTERS

    @wraps(function)
    def call_limited(*args: Any, **kwargs: Any) -> Any:
        budget = _current_budget.get()
        start = int(isinstance(args[0], Context | EvalContext | LimitedSandbox))
        subject, arguments = _materialize_iterator(args[start]), args[start + 1 :]
        budget.charge_steps(1)
        budget.charge_value(subject)
        if not is_native:
            _charge_loop(subject, 1)
        if arguments or kwargs or not is_native:
            options = [budget.charge_value(value) for value in (*arguments, *kwargs.values())]
            _check_size(_estimate_result_size(name, subject, options))
        return budget.charge_value(function(*args[:start], subject, *arguments, **kwargs))

    return call_limited


def _estimate_result_size(name: str, subject: Any, arguments: list[Any]) -> int:
    """Bound the size that the filter or method `name` adds to `subject`, before it runs."""
    measure_size = _current_budget.get().measure_size
    # An integer argument is a width or a count.
    width = max(
        (abs(value) if isinstance(value, int) else measure_size(value) for value in arguments),
        default=0,
    )
    match name:
        case "center" | "ljust" | "rjust" | "zfill" | "to_bytes":
            return width
        case "batch" | "slice":
            return width * (_ELEMENT_SIZE + sum(map(measure_size, arguments)))
        case "round":
            _check_integer_bits(width)
        case "join" | "translate" | "wordwrap" | "urlize" if isinstance(subject, Sized):
            return len(subject) * width
        case "sum" if any(isinstance(value, list | tuple) for value in arguments):
            return len(subject) * measure_size(subject)
        case "indent":
            return (len(str(subject).splitlines()) + 1) * width
        case "expandtabs":
            return len(subject) * width
        case "tojson":
            return _count_indentations(subject, 1) * width if width else 0
        case "replace":
            texts = [value for value in arguments if not isinstance(value, int)]
            return max(
                (
                    _convert_to_text(subject).count(_convert_to_text(old)) * measure_size(new)
                    for old, new in zip(texts, reversed(texts), strict=True)
                ),
                default=0,
            )
        case "format" | "format_map":
            return _estimate_format_size(_convert_to_text(subject), arguments)
    return 0


def _convert_to_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _count_indentations(value: object, depth: int) -> int:
    """Return the sum of the nesting depths of the lines of `value` as indented JSON."""
    _current_budget.get().charge_steps(1)
    if not isinstance(value, Mapping | list | tuple):
        return depth
    children = value.values() if isinstance(value, Mapping) else value
    return 2 * depth + sum(_count_indentations(child, depth + 1) for child in children)


def _estimate_format_size(pattern: str, arguments: list[Any]) -> int:
    """Bound the size of the fields of a `%` or `str.format` pattern."""
    budget, size = _current_budget.get(), 0
    argument_size = budget.measure_size(arguments)
    for field in _FORMAT_FIELD.finditer(pattern):
        budget.charge_steps(_CALL_STEPS)
        widths = field[0]
        if widths.endswith("*") or "*." in widths or pattern.startswith("{", field.end()):
            widths += str(arguments)  # The width is an argument.
        size += argument_size + sum(int(digits[:20]) for digits in re.findall(r"[1-9]\d*", widths))
    return size


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise TemplateLimitError(
            f"the chat template exceeded the size limit of {MAX_SIZE:,} characters"
        )


def _check_integer_bits(bit_count: int) -> None:
    if bit_count > _MAX_INTEGER_BITS:
        raise TemplateLimitError(
            f"the chat template exceeded the integer size limit of {_MAX_INTEGER_BITS:,} bits"
        )
