"""Parse kernel functions, reject unsupported expressions, and compile the others."""

import ast
import functools
import inspect
import textwrap
import threading
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from syclone.errors import KernelError

_UNSUPPORTED_NODES = (
    ast.Await,
    ast.Dict,
    ast.DictComp,
    ast.NamedExpr,
    ast.Set,
    ast.SetComp,
    ast.Yield,
)
_MUTATING_LIST_METHODS = ("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort")
_parse_lock = threading.Lock()


def _parse_source(source: str, mode: str) -> Any:
    """Parse `source` under a lock, because kernels are translated in threads.

    Some releases of Python 3.11 and 3.12 fail if two threads parse concurrently, which happens when
    the garbage collector runs a finalizer during a parse.
    """
    with _parse_lock:
        return ast.parse(source, mode=mode)


@functools.cache
def parse_function(function: Callable[..., Any]) -> ast.FunctionDef:
    lines, first_line = inspect.getsourcelines(function)
    tree = _parse_source(textwrap.dedent("".join(lines)), "exec")
    definition = ast.increment_lineno(tree, first_line - 1).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


@functools.cache
def compile_expression(node: ast.expr, filename: str) -> CodeType:
    """Compile `node`, with calls in place of the operators that Python cannot overload."""
    # The transformer mutates its input, so parse a copy.
    text = ast.unparse(node)
    text = f"__index[{text}]" if isinstance(node, ast.Slice) else f"({text})"
    tree = _OperatorRewriter().visit(_parse_source(text, "eval"))
    ast.increment_lineno(ast.fix_missing_locations(tree), node.lineno - 1)
    code: CodeType = compile(tree, filename, "eval")
    return code


def find_assigned_names(statements: Iterable[ast.AST]) -> list[str]:
    """Return the names that `statements` assign, directly or by subscript."""
    return list(dict.fromkeys(name for node in statements for name in _find_names_in_node(node)))


@functools.cache
def _find_names_in_node(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
        root: ast.expr = node
        while isinstance(root, ast.Subscript):
            root = root.value
        return [root.id] if isinstance(root, ast.Name) else []
    if isinstance(node, ast.comprehension):
        return []
    return find_assigned_names(ast.iter_child_nodes(node))


def _make_lazy_call(name: str, first: ast.expr, *deferred: ast.expr) -> ast.expr:
    """Build a call of `name` that passes each of `deferred` as a lambda."""
    no_arguments = ast.arguments([], [], None, [], [], None, [])
    thunks = [ast.Lambda(no_arguments, node) for node in deferred]
    return ast.Call(ast.Name(name, ast.Load()), [first, *thunks], [])


class _OperatorRewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _UNSUPPORTED_NODES):
            raise KernelError(f"'{type(node).__name__}' is not part of the kernel language")
        if isinstance(node, ast.Attribute) and node.attr in _MUTATING_LIST_METHODS:
            raise KernelError(f"lists are values: build a new one instead of using '{node.attr}'")
        match node := self.generic_visit(node):
            case ast.IfExp(test, body, orelse):
                return _make_lazy_call("__branch", test, body, orelse)
            case ast.BoolOp(op, values):
                return self._chain_calls("__and" if isinstance(op, ast.And) else "__or", values)
            case ast.UnaryOp(ast.Not(), operand):
                return _make_lazy_call("__not", operand)
            case ast.Compare(left, ops, rights) if len(ops) > 1:
                comparisons = zip([left, *rights], ops, rights, strict=False)
                return self._chain_calls(
                    "__and", [ast.Compare(a, [op], [b]) for a, op, b in comparisons]
                )
        return node

    def _chain_calls(self, name: str, values: list[ast.expr]) -> ast.expr:
        return functools.reduce(lambda left, right: _make_lazy_call(name, left, right), values)
