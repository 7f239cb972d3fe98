"""Opcode signatures, and the build options that are derived from a function's operations."""

import pytest

from syclone import KernelError
from syclone.lang import Buffer, f32, i32, kernel, u32
from syclone.lang.codegen.c.opencl import get_build_options, make_opencl_target, write_opencl
from syclone.lang.intrinsics.mma import dpas
from syclone.lang.ir import Function, Opcode
from syclone.lang.ir.builder import Builder
from syclone.lang.ir.values import emit_op


def test_no_opcode_is_an_alias_of_another():
    assert len(Opcode) == len(Opcode.__members__)


@pytest.mark.parametrize(
    ("opcode", "result_types", "operand_types", "message"),
    [
        (Opcode.EXP2, [f32], [i32], "does not accept operands"),
        (Opcode.EXP2, [f32], [], "does not accept operands"),
        (Opcode.EXP2, [f32], [f32, f32], "does not accept operands"),
        (Opcode.EXP2, [i32], [f32], "cannot produce results"),
        (Opcode.GROUP_ID, [i32], [], "expects attributes"),
    ],
)
def test_builder_rejects_signature_mismatch(opcode, result_types, operand_types, message):
    builder = Builder(Function("test", make_opencl_target("xe", 16), 16, 1))
    with builder.record_operations(), pytest.raises(KernelError, match=message):
        emit_op(opcode, result_types, [dtype(1) for dtype in operand_types])


@kernel
def store_dpas_result(out: Buffer[f32]):
    out.store(0, dpas([u32(0)] * 8, [u32(0)] * 8, out.load(0, 8)))


@pytest.mark.parametrize(
    ("has_dpas", "threads", "expected"),
    [(True, 512, "-cl-intel-256-GRF-per-thread"), (True, 1024, ""), (False, 512, "")],
)
def test_dpas_kernels_request_large_registers(has_dpas, threads, expected):
    launch = store_dpas_result.over(1, threads)(Buffer(f32, None))
    function = launch.build_ir(make_opencl_target("xe", 16, has_dpas))
    assert get_build_options(function) == expected
    assert write_opencl(function).startswith(f"// Build with {expected}") == bool(expected)
