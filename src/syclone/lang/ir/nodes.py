"""IR nodes, their traversal, and dead code elimination."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import DType, Value
from syclone.utils.math import round_up


@dataclass(eq=False)
class Array:
    """Indexable memory: a buffer parameter, or a local or private array of `size` elements."""

    name: str
    dtype: DType
    size: int | None = None
    written: bool = False
    private: bool = False
    """Whether each thread has its own copy."""

    @property
    def is_local(self) -> bool:
        return self.size is not None


@dataclass(eq=False, slots=True)
class Op:
    """One operation. `attrs` holds its compile-time attributes."""

    opcode: Opcode
    args: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: dict[str, Any]


@dataclass(eq=False)
class Block:
    """A list of statements, and the values that it yields to the enclosing statement."""

    body: list[Statement] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class If:
    """A branch. `results` receive the yields of the block that was executed."""

    condition: Value
    then: Block
    otherwise: Block
    results: list[Value]


@dataclass(eq=False)
class For:
    """A counted loop. `results` start as `initial`, and receive the body's yields per iteration."""

    index: Value
    start: Value
    stop: Value
    step: Value
    body: Block
    initial: list[Value]
    results: list[Value]


@dataclass(eq=False)
class While:
    """Like `For`, but runs while the single yield of `test` is true."""

    test: Block
    body: Block
    initial: list[Value]
    results: list[Value]


Statement = Op | If | For | While


@dataclass(eq=False)
class Function:
    """One specialization of a kernel, for work-groups of `threads` threads on `target`."""

    name: str
    target: Target
    threads: int
    resident: int
    """The number of work-groups that should fit on one compute unit."""
    params: list[Array | Value] = field(default_factory=list)
    locals: list[Array] = field(default_factory=list)
    privates: list[Array] = field(default_factory=list)
    body: Block = field(default_factory=Block)

    def get_local_offsets(self) -> tuple[dict[Array, int], int]:
        """Return each local array's byte offset, aligned for vector loads, and the total bytes."""
        offsets, total_bytes = {}, 0
        for array in self.locals:
            offsets[array] = total_bytes
            total_bytes += round_up((array.size or 0) * array.dtype.size, 16)
        return offsets, total_bytes

    def contains_op(self, opcode: Opcode) -> bool:
        """Whether any operation, at any depth, has this opcode."""
        return any(isinstance(op, Op) and op.opcode is opcode for op in walk_statements(self.body))


def get_blocks(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case If():
            return statement.then, statement.otherwise
        case For():
            return (statement.body,)
        case While():
            return statement.test, statement.body
    return ()


def get_operands(statement: Statement) -> tuple[Value, ...]:
    """Return the values that `statement` reads, excluding those that its blocks read."""
    match statement:
        case If():
            return (statement.condition,)
        case For():
            return statement.start, statement.stop, statement.step, *statement.initial
        case While():
            return tuple(statement.initial)
    return statement.args


def walk_statements(block: Block) -> Iterator[Statement]:
    """Yield the statements of `block` and of its nested blocks, in pre-order."""
    for statement in block.body:
        yield statement
        for inner in get_blocks(statement):
            yield from walk_statements(inner)


def remove_dead_code(block: Block, live: set[int]) -> None:
    """Remove unused statements without side effects. `live` holds the ids of values read later."""
    live.update(map(id, block.yields))
    kept: list[Statement] = []
    for statement in reversed(block.body):
        is_used = any(id(result) in live for result in statement.results)
        if is_used or _has_side_effect(statement):
            for inner in get_blocks(statement):
                remove_dead_code(inner, live)
            live.update(map(id, get_operands(statement)))
            kept.append(statement)
    block.body = kept[::-1]


def _has_side_effect(statement: Statement) -> bool:
    if isinstance(statement, Op):
        return statement.opcode.has_side_effect
    return any(_has_side_effect(inner) for block in get_blocks(statement) for inner in block.body)
