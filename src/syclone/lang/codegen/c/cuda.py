"""CUDA C for NVRTC. It includes no headers, and uses inline PTX in place of their functions."""

from dataclasses import replace

from syclone.lang.codegen.c.writer import Dialect, write_c
from syclone.lang.ir.nodes import Function
from syclone.lang.ir.ops import Opcode
from syclone.lang.ir.target import Target
from syclone.lang.ir.values import F32, U8, U16, U32, DType

WARP_SIZE = 32


def _format_ptx(
    instruction: str, outputs: str = "", inputs: str = "", volatile: bool = False
) -> str:
    """Return an inline PTX statement. `outputs` and `inputs` are the constraint letters."""
    results = ", ".join(f'"={constraint}"({{r{i}}})' for i, constraint in enumerate(outputs))
    args = ", ".join(
        '"l"({pointer})' if constraint == "l" else f'"{constraint}"({{{i}}})'
        for i, constraint in enumerate(inputs)
    )
    text = instruction.replace("{", "{{").replace("}", "}}")
    clobber = ' : "memory"' if volatile and not (outputs or inputs) else ""
    return f'asm{" volatile" * volatile}("{text}" : {results} : {args}{clobber});'


def _predicate_on_elected_lane(*instructions: str) -> str:
    """Predicate `instructions` on one elected lane of the warp.

    After a branch on the lane index, ptxas would stop using uniform registers.
    """
    return "{.reg .pred p; elect.sync _|p, 0xffffffff; @p " + " @p ".join(instructions) + "}"


def _format_streaming_load(dtype: DType, count: int) -> str:
    """Return a load of `count` elements that bypasses the L1 cache.

    It is not marked `.nc`, because ptxas would then move it after a dependent-launch wait.
    """
    shape, registers = "", "%0"
    if count > 1:
        shape, registers = f".v{count}", "{" + ", ".join(f"%{i}" for i in range(count)) + "}"
    instruction = f"ld.global.L1::no_allocate{shape}.{dtype} {registers}, [%{count}];"
    return _format_ptx(instruction, "r" * count, "l", volatile=True)


def _format_wgmma(count: int) -> str:
    """Return `wgmma` with `count` accumulators per thread.

    The descriptor bits 0x40000040 select 128-byte swizzled rows.
    """
    accumulators, a = (
        ", ".join(f"%{i}" for i in r) for r in (range(count), range(count, count + 4))
    )
    text = (
        f"{{{{.reg .b64 d; .reg .pred p; setp.eq.u32 p, 0, 0; "
        f"mov.b64 d, {{{{%{count + 4}, 0x40000040}}}}; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.f16.f16 "
        f"{{{{{accumulators}}}}}, {{{{{a}}}}}, d, p, 1, 1, {{transposed:d}};}}}}"
    )
    copies = " ".join(f"{{r{i}}} = {{{i}}};" for i in range(count))
    results = ", ".join(f'"+f"({{r{i}}})' for i in range(count))
    args = ", ".join(f'"r"({{{i}}})' for i in range(count, count + 5))
    return f'{copies} asm volatile("{text}" : {results} : {args});'


CUDA = Dialect(
    prelude=(
        "typedef unsigned char uchar;\ntypedef unsigned short ushort;\ntypedef unsigned int uint;\n"
        "extern __shared__ __align__(1024) uchar local_memory[];\n"
    ),
    header='extern "C" __global__ void __launch_bounds__({threads}, {resident}) {name}',
    local="{type}* {name} = ({type}*)(local_memory + {offset});",
    address_spaces=("", ""),
    vector="make_{type}{count}({0})",
    lowerings={
        Opcode.GROUP_ID: "(int)blockIdx.{letter}",
        Opcode.GROUP_COUNT: "(int)gridDim.{letter}",
        Opcode.THREAD_ID: "(int)threadIdx.x",
        # The shuffle marks the value as warp-uniform, which makes branches on it cheap.
        Opcode.SUBGROUP_ID: "__shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0)",
        Opcode.LANE_ID: "(int)(threadIdx.x & 31)",
        Opcode.BARRIER: "__syncthreads();",
        Opcode.SHUFFLE: "__shfl_sync(0xffffffffu, {0}, {1})",
        Opcode.SHUFFLE_XOR: "__shfl_xor_sync(0xffffffffu, {0}, {mask})",
        Opcode.ATOMIC_ADD: "atomicAdd({pointer}, {1});",
        Opcode.ACCUMULATE: "atomicAdd({pointer}, {1});",
        (Opcode.MIN, F32): "fminf({0}, {1})",
        (Opcode.MAX, F32): "fmaxf({0}, {1})",
        Opcode.ABS: "fabsf({0})",
        Opcode.EXP2: _format_ptx("ex2.approx.ftz.f32 %0, %1;", "f", "f"),
        Opcode.LOG2: "log2f({0})",
        Opcode.RSQRT: "rsqrtf({0})",
        Opcode.SIN: "sinf({0})",
        Opcode.COS: "cosf({0})",
        (Opcode.BITCAST, F32): "__uint_as_float({0})",
        Opcode.BITCAST: "({type})__float_as_uint({0})",
        Opcode.PACK_F16X2: _format_ptx(
            "{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}",
            "r",
            "ff",
        ),
        Opcode.UNPACK_F16X2: _format_ptx(
            "{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}", "ff", "r"
        ),
        Opcode.PICK_BYTES: "__byte_perm({0}, {1}, {selector:#06x})",
        Opcode.PERMUTE_BYTES: _format_ptx("prmt.b32 %0, %1, %2, %3;", "r", "rrr"),
        Opcode.SUBGROUP_MAX_I32: _format_ptx(
            "redux.sync.max.s32 %0, %1, 0xffffffff;", "r", "r", volatile=True
        ),
        Opcode.DOT4: _format_ptx("dp4a.u32.s32 %0, %1, %2, %3;", "r", "rrr"),
        Opcode.MMA: _format_ptx(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};",
            "ffff",
            "rrrrrrffff",
            volatile=True,
        ),
        **{
            (Opcode.LOAD_STREAMING, U32, count): _format_streaming_load(U32, count)
            for count in (1, 2, 4)
        },
        **{
            (Opcode.LOAD_STREAMING, dtype, 1): _format_streaming_load(dtype, 1)
            for dtype in (U8, U16)
        },
        Opcode.PREFETCH: _format_ptx("prefetch.global.L2 [%0];", "", "l", volatile=True),
        Opcode.FMA_F16X2: _format_ptx("fma.rn.f16x2 %0, %1, %2, %3;", "r", "rrr"),
        Opcode.LOCAL_ADDRESS: "(uint)__cvta_generic_to_shared({pointer})",
        Opcode.COPY_ASYNC: _format_ptx(
            "cp.async.cg.shared.global [%1], [%0], 16;", "", "lr", volatile=True
        ),
        Opcode.COMMIT_COPIES: _format_ptx("cp.async.commit_group;", volatile=True),
        Opcode.WAIT_COPIES: 'asm volatile("cp.async.wait_group {pending};" : : : "memory");',
        Opcode.INIT_MBARRIER: (
            'asm volatile("mbarrier.init.shared.b64 [%0], {arrivals};" : : "r"({0}));'
        ),
        Opcode.ARRIVE_MBARRIER: _format_ptx(
            _predicate_on_elected_lane("mbarrier.arrive.shared.b64 _, [%0];"),
            "",
            "r",
            volatile=True,
        ),
        Opcode.WAIT_MBARRIER: _format_ptx(
            "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; "
            "@!p bra again;}",
            inputs="rr",
            volatile=True,
        ),
        Opcode.COPY_BULK_ASYNC: _format_ptx(
            _predicate_on_elected_lane(
                "mbarrier.arrive.expect_tx.shared.b64 _, [%2], %3;",
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                "[%1], [%0], %3, [%2];",
            ),
            inputs="lrrr",
            volatile=True,
        ),
        Opcode.NAMED_BARRIER: _format_ptx("barrier.sync 1;", volatile=True),
        Opcode.FENCE_ASYNC_PROXY: _format_ptx("fence.proxy.async.shared::cta;", volatile=True),
        Opcode.FENCE_WGMMA: _format_ptx("wgmma.fence.sync.aligned;", volatile=True),
        **{(Opcode.WGMMA, count): _format_wgmma(count) for count in range(4, 129, 4)},
        Opcode.COMMIT_WGMMA: _format_ptx("wgmma.commit_group.sync.aligned;", volatile=True),
        Opcode.WAIT_WGMMA: _format_ptx("wgmma.wait_group.sync.aligned 0;", volatile=True),
        (Opcode.PIN_REGISTER, F32): '{r0} = {0}; asm volatile("" : "+f"({r0}));',
        (Opcode.PIN_REGISTER, U32): '{r0} = {0}; asm volatile("" : "+r"({r0}));',
        Opcode.RELEASE_NEXT: _format_ptx("griddepcontrol.launch_dependents;", volatile=True),
        Opcode.WAIT_FOR_PREVIOUS: _format_ptx("griddepcontrol.wait;", volatile=True),
    },
)

_MMA_K8 = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
_TURING_MMA = _format_ptx(
    "{.reg .f32 a, b, c, d; "
    + _MMA_K8
    + "{a, b, c, d}, {%4, %5}, {%8}, {%10, %11, %12, %13}; "
    + _MMA_K8
    + "{%0, %1, %2, %3}, {%6, %7}, {%9}, {a, b, c, d};}",
    "ffff",
    "rrrrrrffff",
    volatile=True,
)
"""sm_75 has no m16n8k16, so the K axis is split into two m16n8k8 instructions."""

_MIN_CAPABILITY = {
    "accumulate": 75,
    "dot4": 75,
    "pick_bytes": 75,
    "prefetch": 75,
    "stream": 75,
    "permute_bytes": 75,
    "fma_f16x2": 75,
    "mma": 75,
    "async_copy": 80,
    "largest_integer": 80,
    "wait_for_previous": 90,
}
"""The lowest compute capability that has each feature."""


def make_cuda_target(capability: int) -> Target:
    """Return the target for a compute capability, such as 90."""
    native = tuple(name for name, minimum in _MIN_CAPABILITY.items() if capability >= minimum)
    if capability == 90:  # Later architectures have different MMA instructions.
        return Target("cuda", "sm_90a", WARP_SIZE, (*native, "wgmma", "bulk_copy"))
    return Target("cuda", f"sm_{capability}", WARP_SIZE, native)


def write_cuda(function: Function) -> str:
    if function.target.arch == "sm_75":
        return write_c(
            function, replace(CUDA, lowerings={**CUDA.lowerings, Opcode.MMA: _TURING_MMA})
        )
    return write_c(function, CUDA)
