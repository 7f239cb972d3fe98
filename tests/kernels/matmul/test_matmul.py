"""GEMV, MMA GEMM and SIMD GEMM, with their fused prologues and epilogues."""

import numpy as np
import pytest
from support.buffers import GuardedMatrix, make_random_matrix
from support.numpy_reference import compute_relative_error, compute_rms_norm, compute_swiglu

from syclone.kernels.elementwise.fusion import ResidualAddEpilogue, RowBuffer
from syclone.kernels.elementwise.gating import GateEpilogue
from syclone.kernels.elementwise.rms_norm import MatmulInput, RmsNormParameters
from syclone.kernels.matmul.gemv import launch_gemv
from syclone.kernels.matmul.mma_gemm.b_tile import create_b_tile
from syclone.kernels.matmul.mma_gemm.heuristics import list_tile_shapes, select_tile_shape
from syclone.kernels.matmul.mma_gemm.kernel import launch_mma_gemm
from syclone.kernels.matmul.simd_gemm import launch_simd_gemm
from syclone.kernels.quant.activations import (
    PreparedActivations,
    create_activations,
    get_activation_row_words,
    prepare_activations,
)
from syclone.lang import f32, u32
from syclone.utils.math import round_up

# Quantizing Gaussian values to int8, in groups of 32, has a relative error of about 0.55%.
INT8_TOLERANCE = 8e-3


def make_normalized_input(device, rng, x):
    """Return `x` as a matmul input with a random RMSNorm, and the normalized reference."""
    weight = rng.uniform(0.5, 1.5, x.shape[1]).astype(np.float32)
    input = MatmulInput(
        GuardedMatrix(device, x).rows, RmsNormParameters(device.put(f32, weight), 1e-5)
    )
    return input, compute_rms_norm(x, weight, 1e-5)


def build_prepare_launch(device, activations, input, token_count):
    """Return the launch that converts `input` to `activations`, and the matmul's input."""
    row_scales = device.alloc(f32, token_count)
    launch = prepare_activations.over(token_count, device.tuning.threads)(
        activations, row_scales, input
    )
    return launch, PreparedActivations(activations, row_scales)


def allocate_activations(device, matrix, token_count):
    return create_activations(
        matrix, device.alloc(u32, token_count * get_activation_row_words(matrix))
    )


def test_gemv_multiplies_matrices_of_different_types_in_one_launch(device, rng):
    shapes = (("Q4_K", 301), ("Q6_K", 13), ("Q8_0", 70))
    matrices, weights = zip(
        *(make_random_matrix(device, rng, *s, 1280) for s in shapes), strict=True
    )
    input, x = make_normalized_input(device, rng, 1e6 * rng.standard_normal((1, 1280)))
    output, parts = (
        GuardedMatrix.create_unwritten(device, 1, 384),
        list(zip((0, 301, 314), matrices, strict=True)),
    )
    device.run(launch_gemv(device, output.rows, parts, input))
    assert (
        compute_relative_error(output.download_values(), x @ np.concatenate(weights).T)
        < INT8_TOLERANCE
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 32), (21001, 96), (19, 9248)])
def test_gemv_adds_to_the_residual(device, rng, row_count, column_count):
    matrix, weights = make_random_matrix(device, rng, "Q4_0", row_count, column_count)
    x, initial = rng.standard_normal((1, column_count)), rng.standard_normal((1, row_count))
    residual, input = GuardedMatrix(device, initial), MatmulInput(GuardedMatrix(device, x).rows)
    device.run(launch_gemv(device, ResidualAddEpilogue(residual.rows), [(0, matrix)], input))
    np.testing.assert_allclose(residual.download_values(), initial + x @ weights.T, atol=0.04)


@pytest.mark.parametrize(("tensor_type", "token_count"), [("Q6_K", 2), ("Q4_1", 24), ("BF16", 8)])
def test_batched_gemv_with_a_swiglu_epilogue(device, rng, tensor_type, token_count):
    matrix, weights = make_random_matrix(device, rng, tensor_type, 2 * 53, 768)
    input, x = make_normalized_input(device, rng, rng.standard_normal((token_count, 768)))
    activations = allocate_activations(device, matrix, token_count)
    prepare_launch, prepared = build_prepare_launch(device, activations, input, token_count)
    output = GuardedMatrix.create_unwritten(device, token_count, 53)
    epilogue = GateEpilogue("silu", output.rows)
    device.run(prepare_launch, launch_gemv(device, epilogue, [(0, matrix)], prepared, token_count))
    gate_up = x @ weights.T
    tolerance = 1e-5 if tensor_type == "BF16" else 2 * INT8_TOLERANCE
    assert (
        compute_relative_error(
            output.download_values(), compute_swiglu(gate_up[:, ::2], gate_up[:, 1::2])
        )
        < tolerance
    )


@pytest.mark.parametrize(
    ("tensor_types", "token_count", "split_k"),
    [(("Q6_K", "F16"), 5, 3), (("Q4_K",), 131, 1), (("Q5_1",), 30, 2)],
)
def test_mma_gemm_matches_the_reference(device, rng, tensor_types, token_count, split_k):
    if not list_tile_shapes(device):
        pytest.skip("this device has no MMA unit")
    shapes = zip(tensor_types, (301, 38), strict=False)
    matrices, weights = zip(
        *(make_random_matrix(device, rng, *s, 1280) for s in shapes), strict=True
    )
    input, x = make_normalized_input(device, rng, 1e6 * rng.standard_normal((token_count, 1280)))
    parts = list(zip((0, 301), matrices, strict=False))
    expected, shape = (
        x @ np.concatenate(weights).T,
        select_tile_shape(device, parts, token_count)[0],
    )
    data = device.alloc(u32, round_up(token_count, shape.tokens) * 640)
    activations = create_b_tile(device, shape).create_activations(data, 1280)
    prepare_launch, prepared = build_prepare_launch(device, activations, input, token_count)
    width = round_up(expected.shape[1], 8)
    partial_sums = device.put(f32, np.zeros((token_count, split_k * width), "f4"))
    output = RowBuffer(partial_sums, width, split_k * width, split_count=split_k)
    device.run(prepare_launch, launch_mma_gemm(device, output, parts, prepared, token_count, shape))
    actual = device.download(partial_sums).reshape(token_count, split_k, width).sum(1)
    assert compute_relative_error(actual[:, : expected.shape[1]], expected) < 1e-3
    assert not actual[:, expected.shape[1] :].any()


@pytest.mark.parametrize("tensor_type", ["Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ1_M", "F16"])
def test_simd_gemm_handles_any_token_count(real_device, rng, tensor_type):
    device = real_device
    if not device.tuning.gemm.simd_shape:
        pytest.skip("this device does not use the SIMD GEMM")
    matrix, weights = make_random_matrix(device, rng, tensor_type, 2 * 53, 512)
    tolerance = 1e-5 if tensor_type == "F16" else 3 * INT8_TOLERANCE
    for token_count in (1, 7, device.tuning.gemm.simd_shape.group_tokens + 3):
        input, x = make_normalized_input(device, rng, rng.standard_normal((token_count, 512)))
        activations = allocate_activations(device, matrix, token_count)
        prepare_launch, prepared = build_prepare_launch(device, activations, input, token_count)
        output = GuardedMatrix.create_unwritten(device, token_count, 53)
        epilogue = GateEpilogue("silu", output.rows)
        device.run(
            prepare_launch, launch_simd_gemm(device, epilogue, 0, matrix, prepared, token_count)
        )
        gate_up = x @ weights.T
        assert (
            compute_relative_error(
                output.download_values(), compute_swiglu(gate_up[:, ::2], gate_up[:, 1::2])
            )
            < tolerance
        )
