"""OpenCL C with Intel's sub-group extensions, for the SYCL backend."""

from dataclasses import replace

from syclone.lang.codegen.c.writer import Dialect, Lowerings, format_vector_call, write_c
from syclone.lang.ir.nodes import For, Function, walk_statements
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import F32

_DPAS = "intel_sub_group_f16_f16_matrix_mad_k16"
_DP4A = "__builtin_IB_dp4a_us"
_LARGE_REGISTERS_OPTION = "-cl-intel-256-GRF-per-thread"
"""Doubles the registers per thread, which halves the resident threads and the work-group limit."""
_LARGE_REGISTERS_MAX_THREADS = 512
_MAX_LOOP_CARRIED_VALUES = 40
"""A loop with more loop-carried values leaves too few of the 128 registers for computation."""

OPENCL = Dialect(
    prelude="#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n",
    header=(
        "__attribute__((reqd_work_group_size({threads}, 1, 1)))\n"
        "__attribute__((intel_reqd_sub_group_size({subgroup})))\n"
        "__kernel void {name}"
    ),
    local="__local {type} {name}[{size}] __attribute__((aligned(16)));",
    address_spaces=("__global ", "__local "),
    vector="({type}{count})({0})",
    lowerings={
        Opcode.GROUP_ID: "(int)get_group_id({axis})",
        Opcode.GROUP_COUNT: "(int)get_num_groups({axis})",
        Opcode.THREAD_ID: "(int)get_local_id(0)",
        Opcode.SUBGROUP_ID: "(int)get_sub_group_id()",
        Opcode.LANE_ID: "(int)get_sub_group_local_id()",
        Opcode.BARRIER: "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
        Opcode.SHUFFLE: "intel_sub_group_shuffle({0}, {1})",
        Opcode.SHUFFLE_XOR: "intel_sub_group_shuffle_xor({0}, {mask})",
        Opcode.ATOMIC_ADD: "atomic_add({pointer}, {1});",
        (Opcode.MIN, F32): "fmin({0}, {1})",
        (Opcode.MAX, F32): "fmax({0}, {1})",
        Opcode.ABS: "fabs({0})",
        Opcode.EXP2: "exp2({0})",
        Opcode.LOG2: "log2({0})",
        Opcode.RSQRT: "rsqrt({0})",
        Opcode.SIN: "sin({0})",
        Opcode.COS: "cos({0})",
        Opcode.BITCAST: "as_{type}({0})",
        (Opcode.BITCAST, F32): "as_float({0})",
        # With `half2`, the CPU device's compiler takes twenty times as long.
        Opcode.PACK_F16X2: "((uint)as_ushort((half){0}) | (uint)as_ushort((half){1}) << 16)",
        Opcode.UNPACK_F16X2: "{r0} = as_half((ushort){0}); {r1} = as_half((ushort)({0} >> 16));",
        # Some versions of Intel's compiler do not emit `dp4a` for the standard `dot`, and none
        # recognizes it in products of masked bytes.
        Opcode.DOT4: _DP4A + "({2}, (int){0}, (int){1}, false)",
    },
)


def make_opencl_target(architecture: str, subgroup: int, dpas: bool = False) -> Target:
    """Return the target for `architecture`. GPUs with `dpas` also have the large register mode."""
    native = () if architecture == "cpu" else ("dot4", *["dpas", "large_registers"] * dpas)
    return Target("opencl", architecture, subgroup, native)


def write_opencl(function: Function) -> str:
    words, is_simd8 = ("as_int8((uint8)({}))", 8), function.target.subgroup == 8
    rows = words if is_simd8 else ("as_short8(convert_ushort8((uint8)({})))", 8)
    dpas = format_vector_call(_DPAS + "({})", "float8", rows, words, ("(float8)({})", 8))
    # All drivers implement these functions, but not all declare them.
    a_type = "int8" if is_simd8 else "short8"
    prototypes = {
        Opcode.DPAS: f"float8 __attribute__((overloadable)) {_DPAS}({a_type}, int8, float8);\n",
        Opcode.DOT4: f"int __attribute__((const)) {_DP4A}(int, int, int, bool);\n",
    }
    prelude = OPENCL.prelude + "".join(
        x for opcode, x in prototypes.items() if function.contains_op(opcode)
    )
    if options := get_build_options(function):
        prelude = f"// Build with {options}\n{prelude}"
    lowerings: Lowerings = {**OPENCL.lowerings, Opcode.DPAS: dpas}
    return write_c(function, replace(OPENCL, prelude=prelude, lowerings=lowerings))


def get_build_options(function: Function) -> str:
    """Return the OpenCL compiler options that the source of `function` must be built with."""
    return _LARGE_REGISTERS_OPTION if _needs_large_registers(function) else ""


def _needs_large_registers(function: Function) -> bool:
    if (
        "large_registers" not in function.target.native
        or function.threads > _LARGE_REGISTERS_MAX_THREADS
    ):
        return False
    loops = (loop for loop in walk_statements(function.body) if isinstance(loop, For))
    return function.contains_op(Opcode.DPAS) or any(
        len(loop.results) > _MAX_LOOP_CARRIED_VALUES for loop in loops
    )
