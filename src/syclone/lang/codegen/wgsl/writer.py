"""WGSL for the Vulkan backend. A function is first legalized into operations that WGSL has.

wgpu cannot set the sub-group size: the driver chooses it per shader. The target's size is therefore
the smallest that the driver may choose, and a larger hardware sub-group holds several logical ones.

Binding 0 holds 32-bit words: the dispatch's first group and the full grid size, each for three
axes, then one per parameter. A buffer's word is its byte offset in its allocation.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np

from syclone.lang.codegen.c.writer import Dialect, Writer, get_entry_point_name
from syclone.lang.codegen.wgsl import math_functions
from syclone.lang.codegen.wgsl.memory import Storage, find_fenced_barriers
from syclone.lang.ir.builder import Builder, get_builder
from syclone.lang.ir.nodes import (
    Array,
    Block,
    Function,
    Op,
    get_blocks,
    remove_dead_code,
    walk_statements,
)
from syclone.lang.ir.ops import Opcode, TypeCode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import F32, I32, U32, DType, Value, emit_op, emit_value
from syclone.utils.math import ceil_div

_VEC2_F32 = DType("vec2<f32>", 8, "", TypeCode.COMPOSITE)
_WGSL = Dialect(
    prelude="fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }\n",
    header=(
        "@compute @workgroup_size({threads})\n"
        "fn {name}(\n"
        "    @builtin(workgroup_id) group: vec3<u32>,\n"
        "    @builtin(subgroup_id) real_subgroup: u32,\n"
        "    @builtin(subgroup_size) real_size: u32,\n"
        "    @builtin(subgroup_invocation_id) real_lane: u32) {{"
    ),
    local="var<{space}> {name}: array<{type}, {size}>;",
    address_spaces=("storage", "workgroup"),
    vector="",
    lowerings={
        Opcode.DISPATCH_GROUP_ID: "i32(group.{letter})",
        Opcode.HARDWARE_LANE_ID: "i32(real_lane)",
        Opcode.THREAD_ID: "i32(real_subgroup * real_size + real_lane)",
        Opcode.BARRIER: "workgroupBarrier();",
        Opcode.STORAGE_BARRIER: "storageBarrier();",
        Opcode.SHUFFLE: "subgroupShuffle({0}, u32({1}))",
        Opcode.SHUFFLE_XOR: "subgroupShuffleXor({0}, {mask}u)",
        Opcode.READ_ELEMENT: "{0}[{1}]",
        Opcode.READ_COMPONENT: "{0}[{1}][{2}]",
        Opcode.READ_ATOMIC: "atomicLoad(&{0}[{1}])",
        Opcode.WRITE_ELEMENT: "{0}[{1}] = {2};",
        Opcode.WRITE_COMPONENT: "{0}[{1}][{2}] = {3};",
        Opcode.UPDATE_ATOMIC: "{function}(&{0}[{1}], {2});",
        Opcode.EXTRACT_COMPONENT: "{0}.{letter}",
        Opcode.MAKE_VECTOR2: "vec2({0}, {1})",
        Opcode.MAKE_VECTOR4: "vec4({0}, {1}, {2}, {3})",
        Opcode.FLOOR_DIV: "{type}(u32({0}) / u32({1}))",
        Opcode.MOD: "{type}(u32({0}) % u32({1}))",
        (Opcode.SHL, I32): "({0} << u32({1}))",
        (Opcode.SHR, I32): "({0} >> u32({1}))",
        Opcode.NE: "!({0} == {1})",  # WGSL's `!=` may be false for NaN.
        Opcode.SELECT: "select({2}, {1}, {0})",
        Opcode.CAST: "{type}({0})",
        Opcode.BITCAST: "bitcast<{type}>({0})",
        Opcode.RSQRT: "inverseSqrt({0})",
        Opcode.ALIAS: "{0}",
        Opcode.ABS: "abs({0})",
        Opcode.EXP2: "exp2({0})",
        Opcode.LOG2: "log2({0})",
        Opcode.ROUND: "round({0})",
        Opcode.PACK_F16X2: "pack2x16float(vec2({0}, {1}))",
        Opcode.UNPACK_F16X2_VECTOR: "unpack2x16float({0})",
        Opcode.SIGNED_DOT4: "(dot4I8Packed({0}, {1}) + {2})",
    },
)


@dataclass(frozen=True)
class Shader:
    source: str
    bindings: list[tuple[int, bool]]
    """From binding 1 on: the parameter whose allocation is bound, and whether it is written."""


def make_wgsl_target(architecture: str, subgroup: int, metal: bool = False) -> Target:
    """Return the target for an adapter. In Metal, a store to one vector component may write all."""
    native = ("signed_dot4", *(() if metal else ("component_stores",)))
    return Target("wgsl", architecture, subgroup, native)


def write_wgsl(function: Function, alias_indices: Sequence[int] = ()) -> Shader:
    """Return the shader for `function`, which is modified in place and cannot be reused.

    `alias_indices` holds, for each parameter, the index of the first parameter in the same
    allocation. Those share a binding, because WGSL forbids overlapping bindings if one is written.
    """
    legalizer = _Legalizer(function, alias_indices or range(len(function.params)))
    bound = [storage for storage in legalizer.storages if not storage.first_array.is_local]
    parameter_indices = {id(param): i for i, param in enumerate(function.params)}
    bindings = [(parameter_indices[id(storage.first_array)], storage.written) for storage in bound]
    return Shader(_Writer(legalizer).write_source(), bindings)


class _Legalizer:
    """Rewrites a function in place into operations that WGSL has."""

    def __init__(self, function: Function, alias_indices: Sequence[int]) -> None:
        self.function, params = function, function.params
        self._first_groups = [Value(I32, "first_group") for _ in range(3)]
        self._group_counts = [Value(I32, "groups") for _ in range(3)]
        self._byte_offsets = {
            x: Value(I32, f"{x.name}_start") for x in params if isinstance(x, Array)
        }
        self.uniform_words = [*self._first_groups, *self._group_counts]
        self.uniform_words += [self._byte_offsets[x] if isinstance(x, Array) else x for x in params]

        self._storage_by_array: dict[Array, Storage] = {}
        for param, first_alias in zip(params, (params[i] for i in alias_indices), strict=True):
            if isinstance(param, Array) and isinstance(first_alias, Array):
                shared = self._storage_by_array.get(first_alias)
                self._storage_by_array[param] = shared or Storage(first_alias)
        self._storage_by_array |= {
            array: Storage(array) for array in function.locals + function.privates
        }
        for op in walk_statements(function.body):
            if isinstance(op, Op) and "array" in op.attrs:
                self._storage_by_array[op.attrs["array"]].accesses.append(op)
        self.storages = [x for x in dict.fromkeys(self._storage_by_array.values()) if x.accesses]
        for storage in self.storages:
            storage.choose_element_type("component_stores" in function.target.native)
        self._fenced_barriers = find_fenced_barriers(function.body, self.storages)

        with Builder(function).record_operations():
            self._legalize_block(function.body)
        remove_dead_code(function.body, set())

    def _legalize_block(self, block: Block) -> None:
        builder = get_builder()
        with builder.open_block() as rewritten:
            for statement in block.body:
                for inner in get_blocks(statement):
                    self._legalize_block(inner)
                results = self._legalize_op(statement) if isinstance(statement, Op) else None
                if results is None:
                    builder.append_statement(statement)
                    continue
                for old, new in zip(statement.results, results, strict=True):
                    builder.append_statement(Op(Opcode.ALIAS, (new,), (old,), {}))
        block.body = rewritten.body

    def _legalize_op(self, op: Op) -> Sequence[Any] | None:
        """Record the replacement of `op` and return its results, or return None to keep `op`."""
        lanes, args = self.function.target.subgroup, op.args
        if array := op.attrs.get("array"):
            return self._storage_by_array[array].legalize_access(op, self._byte_offsets.get(array))
        if op.opcode in _EMULATED_OPS:
            return [_EMULATED_OPS[op.opcode](*args)]
        match op.opcode:
            case Opcode.GROUP_ID:
                return [
                    emit_value(Opcode.DISPATCH_GROUP_ID, I32, **op.attrs)
                    + self._first_groups[op.attrs["axis"]]
                ]
            case Opcode.GROUP_COUNT:
                return [self._group_counts[op.attrs["axis"]]]
            case Opcode.SUBGROUP_ID:
                return [emit_value(Opcode.THREAD_ID, I32) // lanes]
            case Opcode.LANE_ID:
                return [emit_value(Opcode.HARDWARE_LANE_ID, I32) % lanes]
            case Opcode.SHUFFLE:
                source_lane = emit_value(Opcode.HARDWARE_LANE_ID, I32) & -lanes | args[1] % lanes
                return emit_op(Opcode.SHUFFLE, [args[0].dtype], [args[0], source_lane])
            case Opcode.UNPACK_F16X2:
                pair = emit_value(Opcode.UNPACK_F16X2_VECTOR, _VEC2_F32, *args)
                return [
                    emit_value(Opcode.EXTRACT_COMPONENT, F32, pair, letter=letter)
                    for letter in "xy"
                ]
            case Opcode.BARRIER if op in self._fenced_barriers:
                emit_op(Opcode.STORAGE_BARRIER, [], [])
        return None


def _round_and_pack_f16x2(*values: Any) -> Value:
    return emit_value(
        Opcode.PACK_F16X2, U32, *[F32(math_functions.round_to_f16(x)) for x in values]
    )


_EMULATED_OPS: dict[Opcode, Callable[..., Any]] = {
    Opcode.PACK_F16X2: _round_and_pack_f16x2,
    Opcode.SIN: math_functions.sin,
    Opcode.COS: math_functions.cos,
    Opcode.LOG2: math_functions.log2,
}


class _Writer(Writer):
    def __init__(self, legalizer: _Legalizer) -> None:
        super().__init__(legalizer.function, _WGSL)
        self.legalizer = legalizer

    @override
    def write_source(self) -> str:
        function, lines = self.function, ["struct Arguments {"]
        for word in self.legalizer.uniform_words:
            lines.append(f"  {self._assign_name(word)}: {word.dtype},")
            self.expressions[id(word)] = f"arguments.{self._format_value(word)}"
        lines += ["}", "@group(0) @binding(0) var<uniform> arguments: Arguments;"]
        for binding, storage in enumerate(self.legalizer.storages, 1):
            lines.append(self._format_storage(storage, binding))
        self._count_uses(function.body)
        self._write_block(function.body)
        header = _WGSL.header.format(
            name=get_entry_point_name(function.name), threads=function.threads
        )
        return "\n".join([*lines, "", _WGSL.prelude, header, *self.lines, "}\n"])

    def _format_storage(self, storage: Storage, binding: int) -> str:
        array = storage.first_array
        name = self._assign_name(storage.variable)
        element = storage.variable.dtype
        if array.size is None:
            space = "storage, read_write" if storage.written else "storage, read"
            return f"@group(0) @binding({binding}) var<{space}> {name}: array<{element}>;"
        size = ceil_div(array.size * array.dtype.size, element.size)
        space = "private" if array.private else "workgroup"
        return _WGSL.local.format(space=space, name=name, type=element, size=size)

    @override
    def _format_type(self, dtype: DType) -> str:
        return dtype.name

    @override
    def _assign_name(self, item: Array | Value) -> str:
        item.name = item.name.lstrip("_")
        return super()._assign_name(item)

    @override
    def _format_value(self, value: Value) -> str:
        x = value.constant
        if x is not None and value.dtype is I32:
            return f"{x}i" if x >= 0 else f"i32({x})"
        if x is not None and value.dtype is F32:
            with np.errstate(over="ignore"):
                as_f32 = np.float32(x)
            if not math.isfinite(as_f32):  # WGSL rejects non-finite constant expressions.
                return f"from_bits({as_f32.view(np.uint32):#x}u)"
        return super()._format_value(value)

    @override
    def _declare_variables(
        self, values: Iterable[Value], initial: Iterable[str] | None = None
    ) -> None:
        initializers = iter(initial or ())
        for value in values:
            initializer = f" = {next(initializers)}" if initial else ""
            self._write_line(f"var {self._assign_name(value)}: {value.dtype}{initializer};")

    @override
    def _define_value(self, value: Value, expression: str) -> None:
        self._write_line(f"let {self._assign_name(value)} = {expression};")

    @override
    def _format_loop_counter(self, name: str) -> str:
        return f"var {name}"

    @override
    def _write_op(self, op: Op) -> None:
        is_copy = op.opcode in (Opcode.COPY, Opcode.ALIAS)
        if op.args and not is_copy and all(x.constant is not None for x in op.args):
            # WGSL rejects overflow in a constant expression, but not once an operand is a `let`.
            named = Value(op.args[0].dtype)
            self._define_value(named, self._format_value(op.args[0]))
            op = replace(op, args=(named, *op.args[1:]))
        super()._write_op(op)
