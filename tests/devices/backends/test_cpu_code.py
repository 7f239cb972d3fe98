"""The `cpu` backend's code for each instruction set: compiled, and run if the host has it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.devices import run_checks

from syclone.devices.backends.cpu import runtime as cpu
from syclone.devices.backends.cpu.worker import generate_worker_source
from syclone.devices.compilers import llvm_jit
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.matmul.gemv import launch_gemv
from syclone.kernels.matmul.simd_gemm import launch_simd_gemm
from syclone.kernels.quant.activations import PreparedActivations, create_activations
from syclone.kernels.quant.repack import WeightMatrix
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import (
    Buffer,
    cos,
    dot_bytes,
    dot_bytes_batched,
    exp2,
    f32,
    get_byte_zero_point,
    i32,
    kernel,
    lane_id,
    log2,
    pack_halves,
    private,
    rolled,
    rsqrt,
    sin,
    u32,
    unpack_halves,
)
from syclone.lang.codegen.llvm.writer import make_llvm_target, write_llvm
from syclone.lang.intrinsics.fp16 import dot_f16_f32
from syclone.lang.intrinsics.lookup import lookup_nibbles, pack_indices
from syclone.probe.known_answers import build_model_checks

_SSE2 = "64bit cmov cx8 sse sse2"
_AVX2 = f"{_SSE2} sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512vl avx512dq avx512bw"
# Values are (CPU features, lane count, pattern of the int8 multiply instruction).
INSTRUCTION_SETS = {
    "sse2": (_SSE2, 8, r"pmullw|pmaddwd"),
    "ssse3": (f"{_SSE2} sse3 ssse3", 8, r"\spmaddubsw"),
    "avx2": (_AVX2, 8, r"vpmaddubsw.*ymm"),
    "avxvnni": (f"{_AVX2} avxvnni", 8, r"vpdpbusd.*ymm"),
    "avx512bw": (_AVX512, 16, r"vpmaddubsw.*zmm"),
    "avx512vnni": (f"{_AVX512} avx512vnni", 16, r"vpdpbusd.*zmm"),
    "neon": ("neon", 8, r"smull|smlal"),
    "dotprod": ("neon dotprod", 8, r"\ssdot"),
}
ARM = ("neon", "dotprod")
BITS = (2, 4, 5, 6, 7, 8)


def create_device_for(name, triple=None):
    """With a `triple`, the device can only translate kernels, not run them."""
    features, lanes, _ = INSTRUCTION_SETS[name]
    if triple is None:
        triple, _, present = llvm_jit.get_host_target()
        if (name in ARM) == ("x86" in triple) or not present.issuperset(features.split()):
            pytest.skip(f"this CPU has no {name}")
    device = cpu.create_device(replace(cpu.list_devices()[0], subgroups=(lanes,)))
    target = make_llvm_target(
        triple, "generic" if name in ARM else "x86-64", features.split(), lanes
    )
    return replace(device, target=target)


@kernel
def compute_byte_dots(out: Buffer[i32], left: Buffer[u32], right: Buffer[u32]):
    signed = right.load(8 * lane_id(), 8)
    for i, bits in enumerate(BITS):
        unsigned = [word & (2**bits - 1) * 0x01010101 for word in left.load(8 * lane_id(), 8)]
        center = get_byte_zero_point(bits) * dot_bytes([0x01010101] * 8, signed, 1)
        out[len(BITS) * lane_id() + i] = dot_bytes(unsigned, signed, bits) + center


def check_dots(device, rng):
    lanes = device.tuning.subgroup
    left = rng.integers(0, 256, (lanes, 32)).astype(np.uint8)
    right = rng.integers(-127, 128, (lanes, 32)).astype(np.int8)
    left[:4], right[:4] = [[255], [255], [0], [0]], [[127], [-127], [127], [-127]]
    out = device.alloc(i32, lanes * len(BITS))
    device.run(compute_byte_dots.over(1, lanes)(out, device.put(u32, left), device.put(u32, right)))
    expected = [((left & 2**bits - 1) * right.astype(int)).sum(1) for bits in BITS]
    assert (expected == device.download(out).reshape(lanes, -1).T).all()


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_int8_dot_products_are_exact_at_extreme_values(name, rng):
    check_dots(create_device_for(name), rng)


LEVELS = tuple(range(255, -1, -17))


@kernel
def compute_lookup_dots(out: Buffer[i32], left: Buffer[u32], right: Buffer[u32]):
    """Two rows of each lane with three that all lanes share."""
    words = left.load(16 * lane_id(), 16)
    words = [
        x for i in range(0, 16, 2) for x in lookup_nibbles(LEVELS, pack_indices(*words[i : i + 2]))
    ]
    signed = [right.load(8 * i, 8) for i in range(3)]
    for i, total in enumerate(dot_bytes_batched([words[:8], words[8:]], signed, 8)):
        center = get_byte_zero_point(8) * dot_bytes([0x01010101] * 8, signed[i // 2], 1)
        out[6 * lane_id() + i] = total + center


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_lookup_and_dot_each_cover_every_row_and_token(name, rng):
    device = create_device_for(name)
    lanes = device.tuning.subgroup
    left = rng.integers(0, 16, (lanes, 2, 32)).astype(np.uint8)
    right, out = rng.integers(-127, 128, (3, 32)).astype(np.int8), device.alloc(i32, 6 * lanes)
    device.run(
        compute_lookup_dots.over(1, lanes)(out, device.put(u32, left), device.put(u32, right))
    )
    expected = np.einsum("lrk,tk->ltr", np.array(LEVELS)[left], right.astype(int))
    assert (device.download(out) == expected.ravel()).all()


@kernel
def compute_fp16_dots(out: Buffer[f32], halves: Buffer[u32], others: Buffer[f32]):
    words = halves.load(4 * lane_id(), 4)
    out.store(2 * lane_id(), [dot_f16_f32(words, others.load(i, 8)) for i in (0, 8 * lane_id())])


@pytest.mark.parametrize("name", ["sse2", "avx2", "neon"])
def test_fp16_dot_with_uniform_and_per_lane_floats(name, rng):
    device = create_device_for(name)
    halves, others = rng.standard_normal((8, 8)).astype("f2"), rng.standard_normal((8, 8), "f4")
    out = device.alloc(f32, 16)
    device.run(compute_fp16_dots.over(1, 8)(out, device.put(u32, halves), device.put(f32, others)))
    expected = np.stack([halves @ others[0], (halves * others).sum(1)], 1)
    np.testing.assert_allclose(device.download(out), expected.ravel(), atol=1e-5)


def test_each_fast_path_can_be_disabled_alone(rng):
    (info,) = cpu.list_devices()
    for path in cpu.create_device(info).fast_paths:
        check_dots(cpu.create_device(info).disable_features([path]), rng)


@pytest.mark.parametrize("name", ["avx2", "dotprod"])
def test_a_whole_layer_runs(name):
    run_checks(build_model_checks(create_device_for(name)))


@kernel
def round_trip_fp16(values: Buffer[f32], count: i32):
    for index in range(lane_id(), count, 8):
        values[index] = unpack_halves(pack_halves(1e39, values[index]))[1]


@pytest.mark.parametrize("name", ["sse2", "avx2", "neon"])
def test_fp16_rounding_matches_numpy_with_and_without_hardware_support(name, rng):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        between = (halves[:-1] + halves[1:]) / 2
        x = np.concatenate([halves, between, np.nextafter(between, 0), [65520, 1e30]], dtype="f4")
        expected = x.astype(np.float16)
    device = create_device_for(name)
    values = device.put(f32, x)
    device.run(round_trip_fp16.over(1, 8)(values, x.size))
    np.testing.assert_array_equal(device.download(values), expected)


@kernel
def use_large_stack_frame(values: Buffer[f32]):
    """It needs several pages of stack, and every function that a C library would also have."""
    x = values[lane_id()]
    stack_array = private([x + i for i in range(600)])
    for i in rolled(599):
        stack_array[i + 1] += stack_array[i]
    rounded = unpack_halves(pack_halves(x, x))[0]
    values[lane_id()] = (
        stack_array[599] + sin(x) + cos(x) + exp2(x) + log2(x) + rsqrt(x) + max(rounded, 2.0)
    )


def test_a_kernel_may_use_many_pages_of_stack():
    device = cpu.create_device(*cpu.list_devices())
    x = np.arange(1.0, device.tuning.subgroup + 1)
    values = device.put(f32, x.astype(np.float32))
    device.run(use_large_stack_frame.over(1, x.size)(values))
    functions = np.sin(x) + np.cos(x) + 2**x + np.log2(x) + x**-0.5 + np.maximum(x, 2)
    np.testing.assert_allclose(device.download(values), 600 * x + 179_700 + functions, 1e-6)


def compile_to_assembly(device, launch):
    return llvm_jit.compile_assembly(write_llvm(launch.build_ir(device.target)), device.target.arch)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_gemv_uses_the_expected_instruction(name, kind):
    device = create_device_for(name, f"{'aarch64' if name in ARM else 'x86_64'}-unknown-linux-gnu")
    rows = RowBuffer(device.alloc(f32, 256), 256, 256)
    launch = launch_gemv(
        device,
        rows,
        [(0, WeightMatrix.allocate_on_device(device, WEIGHT_FORMATS[kind], 256, 256))],
        MatmulInput(rows),
    )
    # Quantizing the input also uses the instruction, but only twice.
    assert len(re.findall(INSTRUCTION_SETS[name][2], compile_to_assembly(device, launch))) >= 10


@pytest.mark.parametrize("name", ["avxvnni", "avx512bw", "avx512vnni", "dotprod"])
def test_simd_gemm_compiles_with_table_lookups(name):
    device = create_device_for(name, f"{'aarch64' if name in ARM else 'x86_64'}-unknown-linux-gnu")
    matrix = WeightMatrix.allocate_on_device(device, WEIGHT_FORMATS["IQ4_NL"], 256, 256)
    floats = Buffer(f32, None)
    input = PreparedActivations(create_activations(matrix, Buffer(u32, None)), floats)
    code = compile_to_assembly(
        device, launch_simd_gemm(device, RowBuffer(floats, 256, 256), 0, matrix, input, 8)
    )
    assert len(re.findall(INSTRUCTION_SETS[name][2], code)) >= 64
    assert re.search(r"\s(tbl|vpshufb)", code)
    assert not re.search(r"vmov(dqu|ups).*[yz]mm.*%rsp", code), "a spill is not aligned"


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        ("sse2", "x86_64-unknown-linux-gnu"),
        ("avx512vnni", "x86_64-pc-windows-msvc"),
        ("neon", "aarch64-unknown-linux-gnu"),
        ("dotprod", "arm64-apple-darwin23.0.0"),
    ],
)
def test_code_for_each_system_needs_no_library(name, triple):
    device = create_device_for(name, triple)
    code = compile_to_assembly(
        device, use_large_stack_frame.over(1, device.tuning.subgroup)(Buffer(f32, None))
    )
    code += llvm_jit.compile_assembly(generate_worker_source(name not in ARM), f"{triple} generic")
    called = set(re.findall(r"\t(?:callq|bl)\t(\w+)", code))
    # Every process on Windows has this one, from ntdll. It touches a deep frame's pages in order.
    assert called == ({"__chkstk"} if "windows" in triple else set())


def test_code_for_windows_is_elf():
    code = llvm_jit.compile_object(generate_worker_source(True), "x86_64-pc-windows-msvc generic")
    assert code.startswith(b"\x7fELF")


def test_arm_dotprod_is_detected(monkeypatch):
    monkeypatch.setitem(llvm_jit.__cpu_features__, "ASIMDDP", True)
    assert "dotprod" in llvm_jit.get_host_target.__wrapped__()[2]
