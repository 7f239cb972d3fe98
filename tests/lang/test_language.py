"""The kernel language: supported constructs, and the errors for unsupported ones."""

import ast
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from syclone import KernelError
from syclone.lang import (
    Buffer,
    barrier,
    cos,
    dot4,
    exp2,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    local,
    log2,
    pack_halves,
    pick_bytes,
    rolled,
    rsqrt,
    sin,
    subgroup_max,
    subgroup_sum,
    thread_id,
    u32,
    unpack_halves,
)
from syclone.lang.codegen.c.opencl import OPENCL, make_opencl_target
from syclone.lang.codegen.c.writer import write_c
from syclone.lang.frontend.syntax import compile_expression


@dataclass(frozen=True)
class ScaledBuffer:
    values: Buffer[i32]
    factor: int

    @inline
    def load_scaled(self, index):
        return self.values[index] * self.factor


def compute_collatz_checksum(n):
    """Runs both as ordinary Python and inlined into a kernel."""
    steps, pair = 0, [1, 2]
    while n != 1 and steps < 50:
        n = 3 * n + 1 if n % 2 == 1 else n // 2
        steps += 1
        if not 4 <= n < 20 or n == 10:
            pair = [pair[1], pair[0]]
        else:
            pair[0] += 3
    a, b = 0, 1
    for i in range(steps % 7, steps, 3):
        for j in range(2):
            a, b = b, (a + b + i * j) % 1000
    return max(a, 7) + 1000 * (pair[0] - pair[1]) + min(steps, 30)


@kernel
def run_control_flow(out: Buffer[i32], source: ScaledBuffer, count: i32):
    index = (group_id(1) * group_count(0) + group_id(0)) * group_size() + thread_id()
    if index < count and source.load_scaled(index) > 0:
        out[index] = inline(compute_collatz_checksum)(source.load_scaled(index))


def test_control_flow_matches_python(device, rng):
    threads = device.tuning.subgroup
    values = rng.integers(-5, 200, 6 * threads - 3).astype(np.int32)
    out, source = device.alloc(i32, 6 * threads), ScaledBuffer(device.put(i32, values), 3)
    device.run(run_control_flow.over((2, 3), threads)(out, source, len(values)))
    expected = [compute_collatz_checksum(3 * int(n)) if n > 0 else 0 for n in values]
    assert device.download(out).tolist() == [*expected, 0, 0, 0]


@kernel
def exchange_values(out: Buffer[f32], values: Buffer[f32]):
    shared = local(f32, group_size())
    shared[thread_id()] = values[thread_id()]
    barrier()
    x = shared[group_size() - 1 - thread_id()]
    out.store(2 * thread_id(), [subgroup_sum(x), subgroup_max(x, 2, 2)])


def test_threads_exchange_values(device, rng):
    threads, lanes = min(device.tuning.threads, 128), device.tuning.subgroup
    values, out = rng.standard_normal(threads, np.float32), device.alloc(f32, 2 * threads)
    device.run(exchange_values.over(1, threads)(out, device.put(f32, values)))
    sums, maxima = device.download(out).reshape(-1, 2).T
    x = values[::-1]
    np.testing.assert_allclose(sums, x.reshape(-1, lanes).sum(1).repeat(lanes), atol=1e-5)
    assert (maxima == np.maximum(x, x[np.arange(threads) ^ 2])).all()


def compute_offsets(x):
    return [(x + 24) >> 3, (x + -16) >> 2, (x + 6) >> 2, ((x + 2) * 4 + 8) >> 4]


@kernel
def store_offsets(values: Buffer[i32]):
    values.store(4 * thread_id(), compute_offsets(values[4 * thread_id()]))


def test_constant_reassociation_preserves_results(device, rng):
    values = rng.integers(-99, 99, (device.tuning.subgroup, 4), np.int32)
    buffer = device.put(i32, values)
    device.run(store_offsets.over(1, len(values))(buffer))
    assert (device.download(buffer) == np.stack(compute_offsets(values[:, 0]), 1).ravel()).all()


@kernel
def evaluate_intrinsics(floats: Buffer[f32], words: Buffer[u32]):
    offset = 8 * (group_id() * group_size() + thread_id())
    x, (a, b) = floats[offset], words.load(offset, 2)
    round_tripped = unpack_halves(pack_halves(x, -x))
    floats.store(
        offset,
        [exp2(x), log2(abs(x)), rsqrt(abs(x)), sin(x * 4096), cos(x * 4096), *round_tripped, 1 / x],
    )
    words.store(
        offset, [u32(dot4(a, b, -9)), pick_bytes(a, b, (7, 0, 5, 2)), a // 7, u32(i32(a) >> 3)]
    )


def test_intrinsics_match_numpy(device, rng):
    count = 4 * device.tuning.subgroup
    x = rng.uniform(-20, 20, (count, 8)).astype(np.float32)
    w = rng.integers(0, 2**32, (count, 8), np.uint32)
    floats, words = device.put(f32, x), device.put(u32, w)
    device.run(evaluate_intrinsics.over(4, device.tuning.subgroup)(floats, words))
    x, raw, half = x[:, 0].astype(np.float64), w.view(np.uint8), x[:, 0].astype(np.float16)
    trigonometric = np.sin(x * 4096), np.cos(x * 4096)
    expected = [2**x, np.log2(abs(x)), abs(x) ** -0.5, *trigonometric, half, -half, 1 / x]
    np.testing.assert_allclose(device.download(floats).reshape(-1, 8).T, expected, 1e-5, 1e-6)
    dots, picked, divided, shifted = device.download(words).reshape(-1, 8).T[:4]
    assert (
        dots.astype(np.int32) == (raw[:, :4] * raw[:, 4:8].view(np.int8).astype(int)).sum(1) - 9
    ).all()
    assert (picked == raw[:, [7, 0, 5, 2]].copy().view(np.uint32)[:, 0]).all()
    assert (divided == w[:, 0] // 7).all()
    assert (shifted.astype(np.int32) == w[:, 0].astype(np.int32) >> 3).all()


def generate_source(function, *args):
    launch = kernel(function).over(1, 16)(Buffer(f32, None), *args)
    return write_c(launch.build_ir(make_opencl_target("xe", 16)), OPENCL)


def test_compile_time_arguments_fold_and_variable_names_are_kept():
    def scale_values(out: Buffer[f32], twice: bool):
        unused = exp2(out[9])  # noqa: F841
        for i in range(3):
            before = out[i]
            out[i] = before * 2.0 if twice else log2(before)

    source = generate_source(scale_values, True)
    assert source.count("float before_") == 3
    assert not any(word in source for word in ("for (", "if (", "log2", "exp2"))


def mixes_types(out):
    out[0] = out[1] + thread_id()  # error


def breaks_from_loop(out):
    for _ in rolled(4):
        break  # error


def returns_early(out):
    if thread_id() > 0:
        return  # error


def indexes_registers(out):
    out[0] = [1.0, 2.0][thread_id()]  # error


def appends_to_list(out):
    [].append(1)  # error


def changes_type(out):
    total = 0
    for i in rolled(4):  # error
        total = out[i]
    out[0] = total


def reads_out_of_scope_name(out):
    if thread_id() > 0:
        inner = 1.0
    out[0] = inner  # error


def branches_on_integer(out):
    if thread_id():  # error
        out[0] = 1.0


def overflows_i32(out):
    out[thread_id() + 2**31] = 0.0  # error


def swaps_buffers(out):
    if thread_id() > 0:  # error
        out = local(f32, 4)
    out[0] = 1.0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (mixes_types, "expected f32, not i32"),
        (breaks_from_loop, "'Break' statement is not part of the kernel language"),
        (returns_early, "cannot return from a run-time branch"),
        (indexes_registers, "where a compile-time integer is needed"),
        (appends_to_list, "lists are values"),
        (changes_type, "expected i32, not f32"),
        (reads_out_of_scope_name, "'inner' is not defined"),
        (branches_on_integer, "a condition must be a comparison"),
        (overflows_i32, "2147483648 is not a valid i32"),
        (swaps_buffers, "a buffer cannot be chosen at run time"),
    ],
)
def test_error_includes_source_line(function, message):
    lines, first_line = inspect.getsourcelines(function)
    line_number, line = next(
        (first_line + i, line) for i, line in enumerate(lines) if "# error" in line
    )
    with pytest.raises(KernelError) as caught:
        generate_source(function)
    assert str(caught.value).startswith(f"{__file__}:{line_number}: ")
    assert message in str(caught.value)
    assert line.strip() in str(caught.value)


def test_parsing_is_serialized(monkeypatch):
    nodes = [ast.parse(f"x + {i}").body[0].value for i in range(8)]
    active_calls, concurrency_levels = [], []

    def parse_slowly(*args, original_parse=ast.parse, **options):
        active_calls.append(None)
        time.sleep(0.005)
        concurrency_levels.append(len(active_calls))
        active_calls.pop()
        return original_parse(*args, **options)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(ast, "parse", parse_slowly)
        codes = list(pool.map(compile_expression, nodes, ["test"] * 8))
    assert [eval(code, {"x": 1}) for code in codes] == [*range(1, 9)]
    assert concurrency_levels == [1] * 8
