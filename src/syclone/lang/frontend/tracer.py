"""Trace Python functions: compile-time values are folded, and run-time operations are recorded.

Statements are interpreted here. Python itself evaluates expressions, on a mix of ordinary objects
and `Value`s.
"""

import ast
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from syclone.errors import KernelError
from syclone.lang.frontend import control_flow
from syclone.lang.frontend.buffer import Buffer
from syclone.lang.frontend.syntax import compile_expression, find_assigned_names, parse_function
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import Value

_BUILTINS = {
    "range": control_flow.make_range,
    "min": control_flow.extend_min_max(min, Opcode.MIN),
    "max": control_flow.extend_min_max(max, Opcode.MAX),
    "__branch": control_flow.trace_branch,
    "__and": control_flow.trace_and,
    "__or": control_flow.trace_or,
    "__not": control_flow.trace_not,
    "__index": np.s_,
}
_AUGMENTED_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
}


class SourceLocatedError(KernelError):
    """An error whose message already includes its source file and line."""

    frame: "_Frame"
    """The outermost frame that the error's notes mention so far."""


def inline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function or method as kernel code. Each call is inlined."""
    signature = functools.cache(lambda: inspect.signature(function))

    @functools.wraps(function)
    def trace_call(*args: P.args, **kwargs: P.kwargs) -> Any:
        bound = signature().bind(*args, **kwargs)
        bound.apply_defaults()
        frame = _Frame(function, bound.arguments)
        frame.execute_block(parse_function(function).body)
        return frame.result

    return trace_call


class _Frame:
    """The interpreter state of one function call."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        code = function.__code__
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        self.enclosing_scope = _BUILTINS | function.__globals__
        self.enclosing_scope.update(zip(code.co_freevars, cells, strict=True))
        self.namespace = self.enclosing_scope | arguments
        self.local_names = set(arguments)
        self.filename = code.co_filename
        self.result: Any = None
        self.has_returned = False
        self.run_time_depth = 0

    def execute_block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.has_returned:
                return
            try:
                self._execute_statement(statement)
            except SourceLocatedError as error:
                if error.frame is not self:
                    error.frame = self
                    error.add_note(f"called from {self.filename}:{statement.lineno}")
                raise
            except Exception as error:
                line = linecache.getline(self.filename, statement.lineno).strip()
                located = SourceLocatedError(
                    f"{self.filename}:{statement.lineno}: {error}\n    {line}"
                )
                located.frame = self
                raise located from error

    def _execute_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value):
                self._evaluate_expression(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign_target(target, self._evaluate_expression(value))
            case ast.AugAssign(target, op, value) if type(op) in _AUGMENTED_OPERATORS:
                old = self._evaluate_expression(target)
                self._assign_target(
                    target, _AUGMENTED_OPERATORS[type(op)](old, self._evaluate_expression(value))
                )
            case ast.If():
                self._execute_if(statement)
            case ast.For(orelse=[]):
                self._execute_for(statement)
            case ast.While(orelse=[]):
                self._execute_while(statement)
            case ast.Return(value):
                if self.run_time_depth:
                    raise KernelError("cannot return from a run-time branch or loop")
                self.result, self.has_returned = value and self._evaluate_expression(value), True
            case ast.Assert(test, message):
                if not self._evaluate_expression(test):
                    raise KernelError(
                        self._evaluate_expression(message) if message else "assertion failed"
                    )
            case ast.Pass():
                pass
            case _:
                kind = type(statement).__name__
                raise KernelError(f"this '{kind}' statement is not part of the kernel language")

    def _evaluate_expression(self, node: ast.expr) -> Any:
        return eval(compile_expression(node, self.filename), self.namespace)

    def _assign_target(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._bind_names([name], [value])
            case ast.Tuple([*targets, ast.Starred(rest)]):
                self._assign_target(ast.Tuple(targets), value[: len(targets)])
                self._assign_target(rest, list(value[len(targets) :]))
            case ast.Tuple(targets) | ast.List(targets):
                for inner, item in zip(targets, value, strict=True):
                    self._assign_target(inner, item)
            case ast.Subscript(base, index):
                container = self._evaluate_expression(base)
                if isinstance(container, Buffer):
                    container[self._evaluate_expression(index)] = value
                else:  # Lists are values: the assignment must not affect aliases.
                    changed = list(container)
                    changed[self._evaluate_expression(index)] = value
                    self._assign_target(base, changed)
            case _:
                raise KernelError("only names and elements can be assigned to")

    def _bind_names(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self.namespace[name] = value
            self.local_names.add(name)
            _assign_debug_name(value, name)

    def _execute_if(self, statement: ast.If) -> None:
        condition = self._evaluate_expression(statement.test)
        if not isinstance(condition, Value):
            return self.execute_block(statement.body if condition else statement.orelse)
        names, state = self._get_assigned_state(statement)
        merged = control_flow.trace_branch(
            condition,
            lambda: self._trace_block(statement.body, names, state),
            lambda: self._trace_block(statement.orelse, names, state),
        )
        self._bind_names(names, merged)

    def _execute_for(self, statement: ast.For) -> None:
        items = self._evaluate_expression(statement.iter)
        if not isinstance(items, control_flow.Range):
            outer_names = set(self.local_names)
            for item in items:
                self._assign_target(statement.target, item)
                self.execute_block(statement.body)
            return self._exit_scope(outer_names)
        names, state = self._get_assigned_state(statement)

        def trace_body(index: Value, state: list[Any]) -> list[Any]:
            return self._trace_block(statement.body, names, state, (statement.target, index))

        self._bind_names(names, control_flow.trace_for_loop(items, state, trace_body))

    def _execute_while(self, statement: ast.While) -> None:
        names, state = self._get_assigned_state(statement)

        def trace_test(state: list[Any]) -> Any:
            self._bind_names(names, state)
            return self._evaluate_expression(statement.test)

        def trace_body(state: list[Any]) -> list[Any]:
            return self._trace_block(statement.body, names, state)

        self._bind_names(names, control_flow.trace_while_loop(trace_test, state, trace_body))

    def _get_assigned_state(self, statement: ast.stmt) -> tuple[list[str], list[Any]]:
        """Return the names and values of the existing variables that `statement` may assign."""
        names = [name for name in find_assigned_names([statement]) if name in self.local_names]
        names = [name for name in names if not isinstance(self.namespace[name], Buffer)]
        return names, [self.namespace[name] for name in names]

    def _trace_block(
        self,
        statements: list[ast.stmt],
        names: list[str],
        state: list[Any],
        index: tuple[ast.expr, Value] | None = None,
    ) -> list[Any]:
        """Trace a run-time block with `names` bound to `state`, and return their final values.

        `index` is the target and the induction variable of a `for` statement.
        """
        self._bind_names(names, state)
        outer_names = set(self.local_names)
        buffers = {name: self.namespace[name] for name in outer_names.difference(names)}
        if index:
            self._assign_target(*index)
        self.run_time_depth += 1
        self.execute_block(statements)
        self.run_time_depth -= 1
        if any(self.namespace[name] is not buffer for name, buffer in buffers.items()):
            raise KernelError("a buffer cannot be chosen at run time")
        self._exit_scope(outer_names)
        return [self.namespace[name] for name in names]

    def _exit_scope(self, outer_names: set[str]) -> None:
        """End a block: unbind the names that are not in `outer_names`."""
        for name in self.local_names - outer_names:
            del self.namespace[name]
            if name in self.enclosing_scope:
                self.namespace[name] = self.enclosing_scope[name]
        self.local_names = outer_names


def _assign_debug_name(value: Any, name: str) -> None:
    """Name unnamed values and arrays after their Python variable, for the generated source."""
    if isinstance(value, list | tuple):
        for item in value:
            _assign_debug_name(item, name)
    elif isinstance(value, Value):
        value.name = value.name or name
    elif isinstance(value, Buffer):
        value.memory.name = value.memory.name or name
