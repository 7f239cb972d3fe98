"""Appends statements to the function that is being translated."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, cast

from syclone.errors import KernelError
from syclone.lang.ir.nodes import Block, Function, Op, Statement
from syclone.lang.ir.ops import Opcode, TypeSet
from syclone.lang.ir.values import DType, Value, active_recorder, get_recorder


class Builder:
    """The `OpRecorder` of a function. It checks signatures and merges equal pure operations."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.has_wait = self.has_release = False
        """Whether the kernel has called `wait_for_previous` and `release_next`."""
        self._blocks = [function.body]
        self._pure_ops: list[dict[Hashable, Op]] = [{}]
        """For each open block, its pure operations by opcode, types, operands and attributes."""

    @contextmanager
    def record_operations(self) -> Iterator[None]:
        """Send the operations on values inside the `with` statement to this builder."""
        token = active_recorder.set(self)
        try:
            yield
        finally:
            active_recorder.reset(token)

    @contextmanager
    def open_block(self) -> Iterator[Block]:
        """Collect the statements appended inside the `with` statement into a new block."""
        self._blocks.append(Block())
        self._pure_ops.append({})
        try:
            yield self._blocks[-1]
        finally:
            self._blocks.pop()
            self._pure_ops.pop()

    def append_statement(self, statement: Statement) -> None:
        self._blocks[-1].body.append(statement)

    def record_op(
        self,
        opcode: Opcode,
        result_types: Sequence[DType],
        args: Sequence[Value],
        attrs: dict[str, Any],
    ) -> tuple[Value, ...]:
        """Append an operation and return its results, or those of an equal pure one in scope."""
        key = None
        if opcode.is_pure:
            operands = [id(x) if x.constant is None else (x.dtype, repr(x.constant)) for x in args]
            key = (opcode, *result_types, *operands, *attrs.items())
            for pure_ops in self._pure_ops:
                if key in pure_ops:
                    return pure_ops[key].results
        _check_signature(opcode, tuple([x.dtype for x in args]), tuple(result_types), *attrs)
        op = Op(opcode, tuple(args), tuple(map(Value, result_types)), attrs)
        if key:
            self._pure_ops[-1][key] = op
        self._blocks[-1].body.append(op)
        return op.results


def get_builder() -> Builder:
    """Return the active builder. Raise `KernelError` outside a kernel."""
    return cast(Builder, get_recorder())


@functools.cache
def _check_signature(
    opcode: Opcode,
    operand_types: tuple[DType, ...],
    result_types: tuple[DType, ...],
    *attributes: str,
) -> None:
    signature = opcode.signature
    if not _match_types(operand_types, signature.operands, signature.variadic_operands):
        raise KernelError(f"'{opcode}' does not accept operands of types {list(operand_types)}")
    if not _match_types(result_types, signature.results, signature.variadic_results):
        raise KernelError(f"'{opcode}' cannot produce results of types {list(result_types)}")
    if set(attributes) != set(signature.attributes):
        raise KernelError(
            f"'{opcode}' expects attributes {list(signature.attributes)}, not {list(attributes)}"
        )


def _match_types(actual: Sequence[DType], required: Sequence[TypeSet], variadic: TypeSet) -> bool:
    return all(
        dtype is not None and dtype.code in (allowed or variadic)
        for dtype, allowed in zip_longest(actual, required)
    )
