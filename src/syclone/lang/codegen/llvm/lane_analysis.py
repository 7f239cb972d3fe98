"""Uniformity analysis: how each value differs between the lanes of a sub-group.

If the differences are known at compile time, only the first lane's value is computed. Such a
condition needs no mask, and such an index needs no gather. As in C, an i32 must not overflow.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import gcd
from typing import NamedTuple

from syclone.lang.ir.nodes import Block, For, Function, If, Op, While
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.values import I32, Value


class LanePattern(NamedTuple):
    """Lane i holds `offsets[i]`, plus a multiple of `modulus` that all lanes share."""

    modulus: int
    offsets: tuple[int, ...]

    @property
    def is_uniform(self) -> bool:
        return len(set(self.offsets)) == 1

    @property
    def constant(self) -> int | None:
        return self.offsets[0] if self.is_uniform and not self.modulus else None

    @property
    def steps(self) -> list[int]:
        """Each lane's difference from the first lane."""
        return [x - self.offsets[0] for x in self.offsets]

    def has_uniform_quotient(self, size: int) -> bool:
        """Whether all lanes always have the same quotient when divided by `size`."""
        return len({x // gcd(self.modulus, size) for x in self.offsets}) == 1


_FOLDABLE_OPS: dict[Opcode, Callable[[int, int], int]] = {Opcode.MIN: min, Opcode.MAX: max}
_FOLDABLE_OPS |= {
    Opcode.MUL: operator.mul,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
}
_COMPARISON_THRESHOLDS = {Opcode.LT: 0, Opcode.GE: 0, Opcode.LE: 1, Opcode.GT: 1}
"""Each comparison of a and b depends only on whether `a - b` is below this threshold."""


class LaneAnalysis:
    """The pattern of each value of a function. A value that has none is *varying*."""

    def __init__(self, function: Function) -> None:
        self.count = function.target.subgroup
        self._uniform = LanePattern(1, (0,) * self.count)
        self._patterns: dict[int, LanePattern | None] = {}
        self._analyze_block(function.body)

    def get_pattern(self, value: Value) -> LanePattern | None:
        if value.constant is not None and value.dtype is I32:
            return LanePattern(0, (int(value.constant),) * self.count)
        return self._patterns.get(id(value), self._uniform)

    def is_uniform(self, value: Value) -> bool:
        pattern = self.get_pattern(value)
        return pattern is not None and pattern.is_uniform

    def is_divergent(self, statement: If | For | While) -> bool:
        """Whether lanes may take different paths through `statement`."""
        if isinstance(statement, For):
            return not _is_comparison_uniform(
                Opcode.LT, self.get_pattern(statement.index), self.get_pattern(statement.stop)
            )
        if isinstance(statement, If):
            return not self.is_uniform(statement.condition)
        return not self.is_uniform(statement.test.yields[0])

    def _analyze_block(self, block: Block) -> None:
        for statement in block.body:
            if isinstance(statement, Op):
                pattern = self._analyze_op(statement)
                self._patterns.update((id(result), pattern) for result in statement.results)
            elif isinstance(statement, If):
                self._analyze_block(statement.then)
                self._analyze_block(statement.otherwise)
                self._merge_yields(
                    statement, map(self.get_pattern, statement.then.yields), statement.otherwise
                )
            else:
                self._analyze_loop(statement)

    def _analyze_loop(self, loop: For | While) -> None:
        if isinstance(loop, For):
            start = self.get_pattern(loop.start)
            self._patterns[id(loop.index)] = _join_patterns(
                start, _add_patterns(start, self.get_pattern(loop.step), 1)
            )
        before, after = None, [self.get_pattern(x) for x in loop.initial]
        self._patterns.update(zip(map(id, loop.results), after, strict=True))
        while before != after:
            if isinstance(loop, While):
                self._analyze_block(loop.test)
            self._analyze_block(loop.body)
            before, after = after, self._merge_yields(loop, after, loop.body)

    def _merge_yields(
        self, statement: If | For | While, patterns: Iterable[LanePattern | None], block: Block
    ) -> list[LanePattern | None]:
        diverges, pairs = self.is_divergent(statement), zip(patterns, block.yields, strict=True)
        merged = [None if diverges else _join_patterns(a, self.get_pattern(b)) for a, b in pairs]
        self._patterns.update(zip(map(id, statement.results), merged, strict=True))
        return merged

    def _analyze_op(self, op: Op) -> LanePattern | None:
        args = [self.get_pattern(arg) for arg in op.args]
        if op.opcode is Opcode.LANE_ID:
            return LanePattern(0, tuple(range(self.count)))
        if op.opcode in _COMPARISON_THRESHOLDS and op.args[0].dtype is I32:
            return self._uniform if _is_comparison_uniform(op.opcode, *args) else None
        known = [pattern for pattern in args if pattern]
        if len(known) < len(args) or ("array" in op.attrs and op.attrs["array"].private):
            return None
        if (
            op.results
            and op.results[0].dtype is I32
            and (inferred := _infer_integer_pattern(op.opcode, known))
        ):
            return inferred
        return self._uniform if all(pattern.is_uniform for pattern in known) else None


def _add_patterns(a: LanePattern | None, b: LanePattern | None, sign: int) -> LanePattern | None:
    if a is None or b is None:
        return None
    offsets = tuple(x + sign * y for x, y in zip(a.offsets, b.offsets, strict=True))
    return LanePattern(gcd(a.modulus, b.modulus), offsets)


def _join_patterns(a: LanePattern | None, b: LanePattern | None) -> LanePattern | None:
    """Return a pattern that covers both `a` and `b`, or None if there is none."""
    difference = _add_patterns(a, b, -1)
    if a is None or difference is None or not difference.is_uniform:
        return None
    return LanePattern(gcd(difference.modulus, difference.offsets[0]), a.offsets)


def _is_comparison_uniform(
    comparison: Opcode, a: LanePattern | None, b: LanePattern | None
) -> bool:
    """Whether `comparison` of `a` and `b` has the same result in all lanes."""
    if (difference := _add_patterns(a, b, -1)) is None:
        return False
    modulus = difference.modulus
    margins = [x - _COMPARISON_THRESHOLDS[comparison] for x in difference.offsets]
    return len({x // modulus if modulus else x < 0 for x in margins}) == 1


def _infer_integer_pattern(opcode: Opcode, args: Sequence[LanePattern]) -> LanePattern | None:
    """Return the pattern of an i32 operation, or None if no rule beyond uniformity applies."""
    match opcode, args:
        case Opcode.COPY, [a]:
            return a
        case Opcode.SELECT, [condition, a, b] if condition.is_uniform:
            return _join_patterns(a, b)
        case Opcode.ADD | Opcode.SUB, [a, b]:
            return _add_patterns(a, b, 1 if opcode is Opcode.ADD else -1)
        case _, [a, b] if opcode in _FOLDABLE_OPS and not a.modulus and not b.modulus:
            return LanePattern(0, tuple(map(_FOLDABLE_OPS[opcode], a.offsets, b.offsets)))
        case Opcode.MIN | Opcode.MAX, [a, b]:
            return _join_patterns(a, b)
        case _, [a, b] if (c := b.constant) is not None:
            return _infer_with_constant(opcode, a, c)
    return None


def _infer_with_constant(opcode: Opcode, a: LanePattern, c: int) -> LanePattern | None:
    if opcode in (Opcode.SHL, Opcode.SHR):
        opcode, c = Opcode.MUL if opcode is Opcode.SHL else Opcode.FLOOR_DIV, 1 << c % 32
    elif opcode is Opcode.AND and c >= 0 and (c + 1).bit_count() == 1:
        opcode, c = Opcode.MOD, c + 1
    if opcode is Opcode.MUL:
        return LanePattern(a.modulus * abs(c), tuple(x * c for x in a.offsets))
    if opcode not in (Opcode.FLOOR_DIV, Opcode.MOD):
        return None
    # Other divisions are unsigned, and the first lane may be inactive and negative.
    exact = a.modulus % c == 0 and (c.bit_count() == 1 or (not a.modulus and min(a.offsets) >= 0))
    if opcode is Opcode.FLOOR_DIV and exact:
        return LanePattern(a.modulus // c, tuple(x // c for x in a.offsets))
    if exact:
        return LanePattern(0, tuple(x % c for x in a.offsets))
    if not a.has_uniform_quotient(c):
        return None
    if opcode is Opcode.FLOOR_DIV:
        return LanePattern(1, (0,) * len(a.offsets))
    common = gcd(a.modulus, c)
    return LanePattern(common, tuple(x % common for x in a.offsets))
