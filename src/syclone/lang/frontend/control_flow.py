"""Run-time branches and loops, over values that may be nested in lists and tuples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from syclone.errors import KernelError
from syclone.lang.ir.builder import get_builder
from syclone.lang.ir.nodes import Block, For, If, Op, While
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import (
    BOOL,
    I32,
    Value,
    coerce_value,
    emit_binary,
    emit_op,
    emit_value,
    unify_values,
)

Thunk = Callable[[], Any]


@dataclass(frozen=True)
class Range:
    """The bounds of a run-time loop: a `range` with a run-time bound, or `rolled(...)`."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[int]:
        raise KernelError("only a 'for' statement can loop over a run-time range")


def rolled(*bounds: int) -> Range:
    """Like `range`, but the loop is never unrolled, and its index is a run-time value."""
    return Range(*((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]))


def make_range(*bounds: Any) -> range | Range:
    return rolled(*bounds) if any(isinstance(x, Value) for x in bounds) else range(*bounds)


def extend_min_max(builtin: Callable[..., Any], opcode: Opcode) -> Callable[..., Any]:
    """Extend `builtin`, which is `min` or `max`, to run-time values."""

    def reduce_arguments(*args: Any) -> Any:
        best, *others = args if len(args) > 1 else args[0]
        for x in others:
            if isinstance(best, Value) or isinstance(x, Value):
                best = emit_binary(opcode, best, x)
            else:
                best = builtin(best, x)
        return best

    return reduce_arguments


def trace_branch(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    """Trace `then() if condition else otherwise()`. Only the taken branch accesses memory.

    If both branches are pure and cannot trap, the results are merged with selects instead.
    """
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    builder = get_builder()
    statement = If(_check_condition(condition), Block(), Block(), [])
    with builder.open_block() as statement.then:
        then_result = then()
    with builder.open_block() as statement.otherwise:
        else_result = otherwise()
    body = statement.then.body + statement.otherwise.body
    use_select = all(
        isinstance(op, Op) and op.opcode.is_pure and op.opcode not in _MAY_TRAP for op in body
    )

    def merge_results(a: Any, b: Any) -> Any:
        if a is b or (not isinstance(a, Value) and not isinstance(b, Value) and a == b):
            return a
        a, b = unify_values(a, b)
        if use_select:
            return emit_value(Opcode.SELECT, a.dtype, condition, a, b)
        statement.then.yields.append(a)
        statement.otherwise.yields.append(b)
        statement.results.append(Value(a.dtype))
        return statement.results[-1]

    for inner in body if use_select else [statement]:
        builder.append_statement(inner)
    return _map_leaves(merge_results, then_result, else_result)


_MAY_TRAP = (Opcode.FLOOR_DIV, Opcode.MOD)


def trace_and(left: Any, right: Thunk) -> Any:
    return trace_branch(left, right, lambda: False if isinstance(left, Value) else left)


def trace_or(left: Any, right: Thunk) -> Any:
    return trace_branch(left, lambda: True if isinstance(left, Value) else left, right)


def trace_not(x: Any) -> Any:
    return emit_value(Opcode.NOT, BOOL, _check_condition(x)) if isinstance(x, Value) else not x


def trace_for_loop(bounds: Range, state: Any, body: Callable[[Value, Any], Any]) -> Any:
    """Record `for index in bounds: state = body(index, state)`, and return the final state."""
    start, stop, step = (coerce_value(x, I32) for x in (bounds.start, bounds.stop, bounds.step))
    if step.constant is not None and step.constant <= 0:
        raise KernelError("a run-time loop must have a positive step")
    loop = For(Value(I32), start, stop, step, Block(), [], [])
    state = _make_loop_state(loop, state)
    _trace_loop_body(loop, state, lambda: body(loop.index, state))
    return state


def trace_while_loop(test: Callable[[Any], Any], state: Any, body: Callable[[Any], Any]) -> Any:
    """Record `while test(state): state = body(state)`, and return the final state."""
    loop = While(Block(), Block(), [], [])
    state = _make_loop_state(loop, state)
    with get_builder().open_block() as loop.test:
        condition = test(state)
        if not isinstance(condition, Value):
            raise KernelError("the condition of a 'while' loop must be a run-time value")
        loop.test.yields.append(_check_condition(condition))
    _trace_loop_body(loop, state, lambda: body(state))
    return state


def _make_loop_state(loop: For | While, state: Any) -> Any:
    """Replace each leaf of `state` with a loop-carried value."""

    def make_carried_value(x: Any) -> Value:
        loop.initial += unify_values(x)
        loop.results.append(Value(loop.initial[-1].dtype))
        return loop.results[-1]

    return _map_leaves(make_carried_value, state)


def _trace_loop_body(loop: For | While, state: Any, body: Thunk) -> None:
    carried = set(map(id, loop.results))

    def yield_value(old: Value, new: Any) -> None:
        new = coerce_value(new, old.dtype)
        if new is not old and id(new) in carried:  # A swap would overwrite it first.
            (new,) = emit_op(Opcode.COPY, [new.dtype], [new])
        loop.body.yields.append(new)

    with get_builder().open_block() as loop.body:
        _map_leaves(yield_value, state, body())
    get_builder().append_statement(loop)


def _check_condition(x: Value) -> Value:
    if x.dtype is not BOOL:
        raise KernelError(f"a condition must be a comparison, not {x.dtype}")
    return x


def _map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    sizes = {len(tree) if isinstance(tree, list | tuple) else None for tree in trees}
    if len(sizes) > 1:
        raise KernelError("a list changes its length in a run-time branch or loop")
    if sizes == {None}:
        return function(*trees)
    return [_map_leaves(function, *items) for items in zip(*trees, strict=True)]
