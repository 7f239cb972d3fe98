"""Write an IR function as LLVM IR, in which a work-group is one vector with a lane per thread.

The entry point is `void(ptr arguments, ptr local_memory, i32 first, i32 stop)`, and runs the groups
in [first, stop). `arguments` holds 8 bytes per grid axis, then 8 bytes per parameter.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from syclone.errors import KernelError
from syclone.lang.codegen.c.writer import get_entry_point_name
from syclone.lang.codegen.llvm.arithmetic import (
    ELEMENT_TYPES,
    convert_f16_to_f32,
    convert_f16x2_to_f32,
    convert_f32_to_f16,
    emit_arithmetic,
)
from syclone.lang.codegen.llvm.dot_product import (
    emit_byte_lookup,
    emit_dot_bytes,
    emit_dot_f16_f32,
    has_lookup,
    has_mixed_sign_dot,
)
from syclone.lang.codegen.llvm.ir_builder import ModuleBuilder, Register, Variable
from syclone.lang.codegen.llvm.lane_analysis import LaneAnalysis
from syclone.lang.codegen.llvm.memory import VectorAccess
from syclone.lang.ir.nodes import (
    Array,
    Block,
    For,
    Function,
    If,
    Op,
    While,
    get_blocks,
    get_operands,
    walk_statements,
)
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import Value

_AXIS_COUNT = 3


def make_llvm_target(triple: str, cpu_name: str, features: Collection[str], lanes: int) -> Target:
    """Return the target for a CPU. `cpu_name` and `features` use LLVM's names."""
    native = ["dot_bytes" if has_mixed_sign_dot(features) else "centered_bytes", "stream"]
    native += ["lookup"] * has_lookup(features) + ["dot_f16"] * _has_f16_conversion(
        triple, features
    )
    return Target("llvm", " ".join([triple, cpu_name, *sorted(features)]), lanes, tuple(native))


def _has_f16_conversion(triple: str, features: Collection[str]) -> bool:
    return "f16c" in features or triple.startswith(("aarch64", "arm64"))


def write_llvm(function: Function) -> str:
    if function.threads != function.target.subgroup:
        raise KernelError(
            f"{function.name} has {function.threads} threads in a work-group; "
            f"the CPU target requires {function.target.subgroup}"
        )
    return _Writer(function).write_source()


class _Writer:
    def __init__(self, function: Function) -> None:
        self.function, self.analysis, self.code = function, LaneAnalysis(function), ModuleBuilder()
        triple, _, *self.features = function.target.arch.split()
        self.has_f16_conversion = _has_f16_conversion(triple, self.features)
        self.registers: dict[int, Register] = {}
        """By value id: a vector if the value is varying, otherwise its first lane."""
        self.mask: Register | None = None
        """The active lanes, or None if all are active. At least one is always active."""
        self.grid: dict[Opcode, list[Register]] = {}
        self.used_value_ids = {
            id(x) for s in walk_statements(function.body) for x in get_operands(s)
        }
        self.used_value_ids |= {
            id(x) for s in walk_statements(function.body) for b in get_blocks(s) for x in b.yields
        }

    def write_source(self) -> str:
        code, function, params = self.code, self.function, ("ptr", "ptr noalias", "i32", "i32")
        with code.define_function(get_entry_point_name(function.name), "void", *params) as (
            arguments,
            local,
            first,
            stop,
        ):
            x, y, z = (
                arguments.offset_pointer("i64", axis).emit_load("i32")
                for axis in range(_AXIS_COUNT)
            )
            for i, param in enumerate(function.params, _AXIS_COUNT):
                element = "ptr" if isinstance(param, Array) else ELEMENT_TYPES[param.dtype]
                self.registers[id(param)] = arguments.offset_pointer("i64", i).emit_load(element)
            for array, offset in function.get_local_offsets()[0].items():
                self.registers[id(array)] = local.offset_pointer("i8", offset)
            for array in function.privates:
                self.registers[id(array)] = code.allocate_words(
                    self.analysis.count * (array.size or 0)
                )
            counter = code.allocate_variable("i32")
            counter.store_value(first)
            with code.emit_loop() as break_unless:
                group = counter.load_value()
                break_unless(group.emit_compare("slt", stop))
                group_indices = [
                    group.emit_binary_op("urem", x),
                    (group / x).emit_binary_op("urem", y),
                    group / x / y,
                ]
                self.grid = {Opcode.GROUP_ID: group_indices, Opcode.GROUP_COUNT: [x, y, z]}
                self._write_block(function.body)
                counter.store_value(group + 1)
            code.append_line("ret void")
        return str(code)

    def _get_register(self, value: Value, as_vector: bool = False) -> Register:
        """Return all lanes of `value`, as a scalar if it is uniform and `as_vector` is false."""
        pattern = self.analysis.get_pattern(value)
        if pattern is None:
            return self.registers[id(value)]
        first = self._get_first_lane(value)
        if pattern.is_uniform:
            return first.broadcast_to(self.analysis.count * as_vector)
        return first + self.code.make_constant_vector("i32", pattern.steps)

    def _get_first_lane(self, value: Value) -> Register:
        if value.constant is None:
            return self.registers[id(value)]
        return self.code.make_constant(ELEMENT_TYPES[value.dtype], value.constant)

    def _write_block(self, block: Block) -> None:
        for statement in block.body:
            if isinstance(statement, Op):
                self._bind_registers(statement.results, self._write_op(statement))
            elif isinstance(statement, If):
                self._write_if(statement)
            else:
                self._write_loop(statement)

    def _bind_registers(self, values: Sequence[Value], registers: Sequence[Register]) -> None:
        for value, register in zip(values, registers, strict=True):
            is_varying = self.analysis.get_pattern(value) is None
            self.registers[id(value)] = register.broadcast_to(self.analysis.count * is_varying)

    def _allocate_variables(self, values: Sequence[Value]) -> list[Variable]:
        counts = [
            0 if self.analysis.get_pattern(value) else self.analysis.count for value in values
        ]
        pairs = zip(values, counts, strict=True)
        return [
            self.code.allocate_variable(ELEMENT_TYPES[value.dtype], count) for value, count in pairs
        ]

    def _assign_variables(
        self, variables: Sequence[Variable], values: Sequence[Value], mask: Register | None = None
    ) -> None:
        for variable, value in zip(variables, values, strict=True):
            new = (
                self._get_register(value, as_vector=True)
                if variable.count
                else self._get_first_lane(value)
            )
            variable.store_value(mask.emit_select(new, variable.load_value()) if mask else new)

    @contextmanager
    def _apply_mask(self, mask: Register | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask or self.mask
        yield
        self.mask = outer

    def _write_if(self, statement: If) -> None:
        variables = self._allocate_variables(statement.results)
        condition = self._get_register(statement.condition)

        def make_branch_writer(block: Block, mask: Register | None = None) -> Callable[[], None]:
            def write_branch() -> None:
                with self._apply_mask(mask):
                    self._write_block(block)
                self._assign_variables(variables, block.yields, mask)

            return write_branch

        if self.analysis.is_divergent(statement):
            for variable in variables:
                variable.store_value(
                    self.code.make_constant(variable.element, 0).broadcast_to(variable.count)
                )
            for block, taken in (
                (statement.then, condition),
                (statement.otherwise, condition ^ 1),
            ):
                mask = self.mask.emit_select(taken, 0) if self.mask else taken
                with self.code.emit_if(mask.reduce_vector("or")):
                    make_branch_writer(block, mask)()
        else:
            self.code.emit_if_else(
                condition,
                make_branch_writer(statement.then),
                make_branch_writer(statement.otherwise),
            )
        self._bind_registers(statement.results, [variable.load_value() for variable in variables])

    def _write_loop(self, loop: For | While) -> None:
        code, diverges = self.code, self.analysis.is_divergent(loop)
        variables = self._allocate_variables(loop.results)
        active_mask = code.allocate_variable("i1", self.analysis.count)
        self._assign_variables(variables, loop.initial)
        active_mask.store_value(
            self.mask or code.make_constant("i1", 1).broadcast_to(self.analysis.count)
        )
        if isinstance(loop, For):
            (counter,) = self._allocate_variables([loop.index])
            self._assign_variables([counter], [loop.start])
        with code.emit_loop() as break_unless:
            self._bind_registers(loop.results, [variable.load_value() for variable in variables])
            if isinstance(loop, For):
                self._bind_registers([loop.index], [counter.load_value()])
                get_operand = self._get_register if diverges else self._get_first_lane
                condition = get_operand(loop.index).emit_compare("slt", get_operand(loop.stop))
            else:
                with self._apply_mask(active_mask.load_value() if diverges else None):
                    self._write_block(loop.test)
                condition = self._get_register(loop.test.yields[0])
            mask = active_mask.load_value().emit_select(condition, 0) if diverges else None
            if mask:
                active_mask.store_value(mask)
            break_unless(mask.reduce_vector("or") if mask else condition)
            with self._apply_mask(mask):
                self._write_block(loop.body)
            self._assign_variables(variables, loop.body.yields, mask)
            if isinstance(loop, For):
                counter.store_value(
                    counter.load_value().emit_binary_op("add nsw", self._get_register(loop.step))
                )

    def _write_op(self, op: Op) -> list[Register]:
        if "array" in op.attrs:
            return self._write_access(op)
        if op.opcode is Opcode.BARRIER:
            return []
        if op.opcode is Opcode.LANE_ID:
            return [self.code.make_constant("i32", 0)]
        if op.opcode in self.grid:
            return [self.grid[op.opcode][op.attrs["axis"]]]
        if op.opcode in (Opcode.DOT_BYTES, Opcode.DOT_F16_F32, Opcode.LOOKUP):
            vectors = self._write_vector_op(op)
            return (
                [x.extract_element(0) for x in vectors]
                if self.analysis.get_pattern(op.results[0])
                else vectors
            )
        args = list(
            map(
                self._get_first_lane
                if self.analysis.get_pattern(op.results[0])
                else self._get_register,
                op.args,
            )
        )
        x, count = args[0], self.analysis.count
        match op.opcode:
            case Opcode.SHUFFLE | Opcode.SHUFFLE_XOR if not x.count:
                return [x]
            case Opcode.SHUFFLE_XOR:
                return [x.shuffle_vector([lane ^ op.attrs["mask"] for lane in range(count)])]
            case Opcode.SHUFFLE:
                sources = (args[1] & count - 1).broadcast_to(count)
                return [
                    self.code.build_vector(
                        [x.extract_element(sources.extract_element(i)) for i in range(count)]
                    )
                ]
            case Opcode.PACK_F16X2:
                return [
                    convert_f32_to_f16(x, self.has_f16_conversion)
                    | convert_f32_to_f16(args[1], self.has_f16_conversion) << 16
                ]
            case Opcode.UNPACK_F16X2 if (
                self.has_f16_conversion and x.count and self._are_all_used(op.results)
            ):
                return convert_f16x2_to_f32(x)
            case Opcode.UNPACK_F16X2:
                return [convert_f16_to_f32(word, self.has_f16_conversion) for word in (x, x >> 16)]
        return [emit_arithmetic(op, args)]

    def _write_vector_op(self, op: Op) -> list[Register]:
        """Lower an operation that has no scalar form."""
        if op.opcode is Opcode.LOOKUP:
            indices = self._get_register(op.args[0], as_vector=True)
            return [emit_byte_lookup(self.features, op.attrs["table"], indices)]
        if op.opcode is Opcode.DOT_F16_F32:
            count = len(op.args) // 3
            words = [self._get_register(x, as_vector=True) for x in op.args[:count]]
            return [emit_dot_f16_f32(words, [self._get_register(x) for x in op.args[count:]])]
        left, right = op.attrs["shape"]
        size = len(op.args) // (left + right)
        steps = (
            [self._get_register(x, as_vector=True) for x in op.args[i::size]] for i in range(size)
        )
        operand_pairs = ((words[:left], words[left:]) for words in steps)
        return emit_dot_bytes(self.features, self.analysis.count, operand_pairs, op.attrs["bits"])

    def _are_all_used(self, values: Sequence[Value]) -> bool:
        return self.used_value_ids.issuperset(map(id, values))

    def _write_access(self, op: Op) -> list[Register]:
        (index, *values), array, dtype = op.args, op.attrs["array"], op.attrs["element"]
        element = ELEMENT_TYPES[dtype]
        pattern = self.analysis.get_pattern(index)
        count = self.analysis.count
        indices, mask = self._get_register(index, as_vector=True), self.mask
        first, steps = (self._get_first_lane(index), pattern.steps) if pattern else (None, [])
        if array.private:  # The lanes' copies of an element are adjacent.
            indices = indices * count + self.code.make_constant_vector("i32", range(count))
            first = first and first.emit_binary_op("mul nsw", count)
            steps = [step * count + lane for lane, step in enumerate(steps)]
        access = VectorAccess(self.registers[id(array)], element, indices, first, steps, mask)
        if op.opcode is Opcode.LOAD_STREAMING and pattern:
            access.prefetch_stream(len(op.results), pattern)
        if op.results:
            value_element = ELEMENT_TYPES[dtype.value_type]
            return [
                x.emit_cast("zext", value_element) for x in access.load_elements(len(op.results))
            ]
        if op.opcode is Opcode.ATOMIC_ADD:
            access.add_atomically(self._get_register(values[0]))
        else:
            access.store_elements(
                [self._get_register(value).emit_cast("trunc", element) for value in values]
            )
        return []
