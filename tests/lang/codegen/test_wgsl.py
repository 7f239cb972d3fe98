"""Legalization of the language features that WGSL does not support directly."""

import math

import numpy as np
import pytest

from syclone.kernels.common import is_nan
from syclone.lang import (
    Buffer,
    barrier,
    cos,
    exp2,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    kernel,
    lane_id,
    local,
    log2,
    pack_halves,
    private,
    rolled,
    shuffle,
    sin,
    subgroup_id,
    subgroup_sum,
    thread_id,
    u8,
    u16,
    u32,
    unpack_halves,
)
from syclone.lang.codegen.wgsl.writer import make_wgsl_target, write_wgsl

pytestmark = pytest.mark.xdist_group("vulkan")
THREADS = 64


@kernel
def copy_through_views(out: Buffer[u32], source: Buffer[u32], counts: Buffer[i32]):
    t = thread_id()
    shared, per_thread = local(u32, 4 * THREADS), private([u32(0), u32(0)])
    shared.store(4 * t, source.load(4 * t + 3, 4))
    per_thread.view(u8)[t % 8] = source.view(u8)[t + 1]
    barrier()
    out.view(u8)[t] = shared.view(u8)[15 * t]
    out.view(u16)[THREADS + t] = source.view(u16)[3 * t] + 0x10000
    out.store(2 * (THREADS + t) + 1, shared.load(2 * t + 2, 2))
    out[5 * THREADS + t] = per_thread[t % 8 // 4]
    counts.atomic_add(t % 3, -t)


def test_views_of_every_width_at_odd_offsets(shader_device, rng):
    device, t = shader_device, np.arange(THREADS)
    words, initial = rng.integers(0, 2**32, (2, 7 * THREADS), np.uint32)
    source, out, counts = device.put(u32, words), device.put(u32, initial), device.alloc(i32, 5)
    device.run(copy_through_views.over(1, THREADS)(out.slice(3), source.slice(1), counts.slice(1)))
    expected, words = initial[3:], words[1:]
    expected.view(np.uint8)[t] = words[3:].view(np.uint8)[15 * t]
    expected.view(np.uint16)[THREADS + t] = words.view(np.uint16)[3 * t]
    expected[2 * THREADS + 1 :][: 2 * THREADS] = words[5:][: 2 * THREADS]
    expected[5 * THREADS + t] = words.view(np.uint8)[t + 1].astype(np.uint32) << 8 * (t % 4)
    assert device.download(out).tolist() == initial.tolist()
    assert device.download(counts).tolist() == [0, *(-t[i::3].sum() for i in range(3)), 0]


@kernel
def write_then_read(first: Buffer[f32], second: Buffer[f32], out: Buffer[f32]):
    first[thread_id()] = f32(thread_id())
    barrier()
    out.store(4 * thread_id(), second.load(THREADS - 4 - thread_id() // 4 * 4, 4))


def test_arguments_may_alias(shader_device):
    device, t = shader_device, np.arange(4 * THREADS)
    allocation, other = device.alloc(f32, 5 * THREADS), device.alloc(f32, THREADS)
    out, launch = allocation.slice(THREADS), write_then_read.over(1, THREADS)
    device.run(launch(allocation, allocation, out))
    assert (device.download(out) == THREADS - 4 - t // 16 * 4 + t % 4).all()
    device.run(launch(allocation, other, out))
    assert not device.download(out).any()


@kernel
def sum_buffers(out: Buffer[i32], terms: tuple[Buffer[i32], ...]):
    out[thread_id()] = sum([term[thread_id()] for term in terms])


def test_kernel_accepts_24_buffers(vulkan, rng):
    values, out = rng.integers(-99, 99, (24, THREADS), np.int32), vulkan.alloc(i32, THREADS)
    vulkan.run(sum_buffers.over(1, THREADS)(out, tuple(vulkan.put(i32, row) for row in values)))
    assert (vulkan.download(out) == values.sum(0)).all()


@kernel
def store_group_indices(out: Buffer[i32]):
    index = (group_id(2) * group_count(1) + group_id(1)) * group_count(0) + group_id(0)
    if thread_id() == 0:
        out[index] += index + 1


@pytest.mark.parametrize("grid", [(65_540, 2, 1), (1, 65_536, 1), (2, 1, 65_537), (3, 0, 1)])
def test_grid_may_exceed_dispatch_limit(vulkan, grid):
    out = vulkan.alloc(i32, math.prod(grid) + 1)
    vulkan.run(store_group_indices.over(grid, vulkan.tuning.subgroup)(out))
    assert np.array_equal(vulkan.download(out), [*range(1, out.size), 0])


@kernel
def sum_rotated_lanes(out: Buffer[i32]):
    total = i32(0)
    for i in range(subgroup_id() + 1):
        total += shuffle(thread_id(), lane_id() + i + 1)
    out.store(2 * thread_id(), [total, subgroup_sum(thread_id())])


def test_subgroups_may_diverge(shader_device):
    lanes, out = shader_device.tuning.subgroup, shader_device.alloc(i32, 2 * THREADS)
    shader_device.run(sum_rotated_lanes.over(1, THREADS)(out))
    for t, (total, subgroup_total) in enumerate(shader_device.download(out).reshape(-1, 2)):
        first = t - t % lanes
        assert total == sum(first + (t + i + 1) % lanes for i in range(t // lanes + 1))
        assert subgroup_total == sum(range(first, first + lanes))


@kernel
def evaluate_math_functions(out: Buffer[f32], values: Buffer[f32]):
    index = group_id() * group_size() + thread_id()
    x = values[index]
    out.store(4 * index, [sin(x), cos(x), log2(abs(x)), unpack_halves(pack_halves(1.0, x))[1]])


def test_math_functions_are_accurate_over_the_f32_range(vulkan, rng):
    magnitudes = [
        2.0 ** rng.uniform(-120, 127.9, 8 * THREADS),
        2.0 ** rng.uniform(-26, 15.9, 8 * THREADS),
        1 + np.arange(-THREADS, THREADS) * 2.0**-23,
        1 + np.arange(THREADS) * 2.0**-11,  # halfway between two fp16
        np.arange(1, THREADS + 1) * np.pi / 4,
    ]
    x = (np.concatenate(magnitudes) * rng.choice([-1, 1], 20 * THREADS)).astype(np.float32)
    out = vulkan.alloc(f32, 4 * x.size)
    vulkan.run(evaluate_math_functions.over(20, THREADS)(out, vulkan.put(f32, x)))
    sines, cosines, logarithms, rounded = vulkan.download(out).reshape(-1, 4).T
    exact, small = x.astype(np.float64), abs(x) <= 65504
    np.testing.assert_allclose([sines, cosines], [np.sin(exact), np.cos(exact)], 0, 2e-7)
    np.testing.assert_allclose(sines[abs(x) < 1], np.sin(exact[abs(x) < 1]), 3e-7)
    np.testing.assert_allclose(logarithms, np.log2(abs(exact)), 2e-6)
    assert (rounded[small] == x[small].astype(np.float16)).all()


@kernel
def store_extreme_values(out: Buffer[f32], words: Buffer[u32], nan: f32, low: f32):
    if thread_id() == 0:
        clamped = -3e38 if nan < -3e38 and not is_nan(nan) else nan
        out.store(0, [-math.inf, math.nan, 1e39, f32(3e38) * 10.0])
        out.store(4, [exp2(low), max(low, -3e38), clamped, f32(nan != nan)])
        out.store(8, [sin(low), log2(exp2(low)), *unpack_halves(pack_halves(low, nan))])
        words.store(0, [u32(2**31) * 6 - 1, u32(i32(-(2**31))), u32(i32(1) << 31), u32(i32(-2))])


def test_infinities_and_constants_that_overflow(vulkan):
    out, words, inf, nan = vulkan.alloc(f32, 12), vulkan.alloc(u32, 4), math.inf, math.nan
    vulkan.run(store_extreme_values.over(1, vulkan.tuning.subgroup)(out, words, nan, -inf))
    expected = np.array([-inf, nan, inf, inf, 0, -3e38, nan, 1, nan, -inf, -inf, nan], np.float32)
    np.testing.assert_array_equal(vulkan.download(out), expected)
    assert vulkan.download(words).tolist() == [2**32 - 1, 2**31, 2**31, 2**32 - 2]


def generate_source(function, metal=False):
    launch = kernel(function).over(1, THREADS)(Buffer(f32, None), Buffer(f32, None))
    return write_wgsl(launch.build_ir(make_wgsl_target("any", 32, metal))).source


def test_vector_elements_are_used_unless_component_stores_are_unsafe():
    def mix_access_widths(out, table):
        out[thread_id()] = sum(out.load(4 * THREADS, 4)) + sum(table.load(0, 4)) + table[5]

    for metal, element in ((False, "vec4<u32>"), (True, "u32")):
        source = generate_source(mix_access_widths, metal)
        assert f"var<storage, read_write> out_0: array<{element}>;" in source
        assert "var<storage, read> table_0: array<vec4<u32>>;" in source


def test_only_barriers_between_accesses_to_a_written_buffer_fence_it():
    def write_after_barrier(out, table):
        x = table[0]
        barrier()
        out[thread_id()] += x + table[1]

    def write_in_loop(out, table):
        for i in rolled(4):
            out[thread_id() ^ i] += table[i]
            barrier()

    assert "storageBarrier" not in generate_source(write_after_barrier)
    assert "storageBarrier" in generate_source(write_in_loop)
