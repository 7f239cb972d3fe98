"""HIP C++ for AMD GPUs. It uses only clang built-ins, so it needs no headers or libraries."""

import re

from syclone.lang.codegen.c.writer import Dialect, Lowerings, format_vector_call, write_c
from syclone.lang.ir.nodes import Function
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import F32

_VECTOR_TYPES = [
    (type_name, count) for type_name in ("int", "uint", "float") for count in (2, 4, 8)
]
_VECTOR_TYPES += [("half", count) for count in (2, 4, 8, 16)]
_THREAD_ID = "(int)__builtin_amdgcn_workitem_id_x()"
_LANE_ID = f"({_THREAD_ID} & (SUBGROUP - 1))"


def _format_bit_cast(type_name: str, x: str) -> str:
    return f"__builtin_bit_cast({type_name}, {x})"


def _make_f16_operand(word_count: int) -> tuple[str, int]:
    return _format_bit_cast(f"half{2 * word_count}", f"(uint{word_count}{{{{{{}}}}}})"), word_count


def _format_mma(name: str, word_count: int, accumulator_count: int, modifiers: str = "") -> str:
    operands = (
        _make_f16_operand(word_count),
        _make_f16_operand(word_count),
        (f"float{accumulator_count}{{{{{{}}}}}}", accumulator_count),
    )
    return format_vector_call(
        f"__builtin_amdgcn_{name}({{}}{modifiers})", f"float{accumulator_count}", *operands
    )


def _format_shuffle(lane: str) -> str:
    return _format_bit_cast(
        "{type}", f"__builtin_amdgcn_ds_bpermute({lane} << 2, {_format_bit_cast('int', '{0}')})"
    )


def _format_trigonometric(name: str) -> str:
    """The instruction takes revolutions. Range reduction in fp64 keeps large angles accurate."""
    revolutions = "((double){0} * 0.15915494309189535)"
    return f"__builtin_amdgcn_{name}f((float)({revolutions} - __builtin_rint{revolutions}))"


_HALF2_ARGS = _format_bit_cast("half2", "{0}"), _format_bit_cast("half2", "{1}")
_LOWERINGS: Lowerings = {
    Opcode.GROUP_ID: "(int)__builtin_amdgcn_workgroup_id_{letter}()",
    Opcode.GROUP_COUNT: (
        "(int)(__builtin_amdgcn_grid_size_{letter}() / __builtin_amdgcn_workgroup_size_{letter}())"
    ),
    Opcode.THREAD_ID: _THREAD_ID,
    Opcode.SUBGROUP_ID: f"__builtin_amdgcn_readfirstlane({_THREAD_ID} / SUBGROUP)",
    Opcode.LANE_ID: _LANE_ID,
    Opcode.BARRIER: (
        '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); '
        '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");'
    ),
    Opcode.SHUFFLE: _format_shuffle("{1}"),
    Opcode.SHUFFLE_XOR: _format_shuffle(f"({_LANE_ID} ^ {{mask}})"),
    Opcode.ATOMIC_ADD: (
        "__hip_atomic_fetch_add({pointer}, {1}, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);"
    ),
    Opcode.MIN: "__builtin_elementwise_min({0}, {1})",
    (Opcode.MIN, F32): "__builtin_fminf({0}, {1})",
    Opcode.MAX: "__builtin_elementwise_max({0}, {1})",
    (Opcode.MAX, F32): "__builtin_fmaxf({0}, {1})",
    Opcode.ABS: "__builtin_fabsf({0})",
    Opcode.EXP2: "__builtin_amdgcn_exp2f({0})",
    Opcode.LOG2: "__builtin_log2f({0})",
    Opcode.RSQRT: "__builtin_amdgcn_rsqf({0})",
    Opcode.SIN: _format_trigonometric("sin"),
    Opcode.COS: _format_trigonometric("cos"),
    Opcode.BITCAST: _format_bit_cast("{type}", "{0}"),
    (Opcode.BITCAST, F32): _format_bit_cast("float", "{0}"),
    Opcode.PACK_F16X2: _format_bit_cast("uint", "(half2{{(_Float16){0}, (_Float16){1}}})"),
    Opcode.UNPACK_F16X2: f"{{r0}} = {_HALF2_ARGS[0]}.x; {{r1}} = {_HALF2_ARGS[0]}.y;",
    Opcode.DOT2: f"__builtin_amdgcn_fdot2({_HALF2_ARGS[0]}, {_HALF2_ARGS[1]}, {{2}}, false)",
    Opcode.DOT4: "__builtin_amdgcn_sudot4(false, {0}, true, {1}, {2}, false)",
    Opcode.SIGNED_DOT4: "__builtin_amdgcn_sdot4({0}, {1}, {2}, false)",
    Opcode.MFMA: _format_mma("mfma_f32_16x16x16f16", 2, 4, ", 0, 0, 0"),
    Opcode.WMMA11: _format_mma("wmma_f32_16x16x16_f16_w32", 8, 8),
    Opcode.WMMA12: _format_mma("wmma_f32_16x16x16_f16_w32_gfx12", 4, 8),
}

_FEATURES_BY_ARCHITECTURE = {
    "gfx(908|90a|94.|950)": ("signed_dot4", "dot2", "mfma"),
    "gfx(906|101[12]|103.)": ("signed_dot4", "dot2"),
    "gfx11[05].": ("dot4", "dot2", "wmma11"),
    "gfx120.": ("dot4", "dot2", "wmma12"),
}


def make_hip_target(architecture: str, subgroup: int) -> Target:
    """Return the target for an `architecture` such as gfx90a, with wavefront size `subgroup`."""
    matches = (
        names
        for pattern, names in _FEATURES_BY_ARCHITECTURE.items()
        if re.fullmatch(pattern, architecture)
    )
    return Target("hip", architecture, subgroup, next(matches, ()))


def get_compiler_options(target: Target) -> list[str]:
    """Return the options for clang and hipRTC. Kernels alias one buffer with several types."""
    wavefront_options = ["-mwavefrontsize64"] * (target.subgroup == 64)
    return [
        f"--offload-arch={target.arch}",
        "-O3",
        "-std=c++17",
        "-fno-strict-aliasing",
        *wavefront_options,
    ]


def write_hip(function: Function) -> str:
    # hipRTC declares classes with the vector type names, so macros redirect those names.
    vectors = [
        f"typedef {type_name} {type_name}x{count} __attribute__((ext_vector_type({count})));\n"
        f"#define {type_name}{count} {type_name}x{count}\n"
        for type_name, count in _VECTOR_TYPES
    ]
    dialect = Dialect(
        prelude=(
            "typedef unsigned char uchar;\ntypedef unsigned short ushort;\n"
            "typedef unsigned int uint;\n#define half _Float16\n"
            f"{''.join(vectors)}#define SUBGROUP {function.target.subgroup}\n"
        ),
        header=(
            'extern "C" __attribute__((global, amdgpu_flat_work_group_size({threads}, {threads})))'
            " void {name}"
        ),
        local="__attribute__((shared, aligned(16))) {type} {name}[{size}];",
        address_spaces=("", ""),
        vector="{type}{count}{{{0}}}",
        lowerings=_LOWERINGS,
    )
    return write_c(function, dialect)
