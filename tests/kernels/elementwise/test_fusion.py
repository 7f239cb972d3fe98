"""Prologues and epilogues in the elementwise kernels."""

from dataclasses import replace

import numpy as np
import pytest
from support.buffers import GuardedMatrix
from support.numpy_reference import compute_rms_norm, compute_swiglu

from syclone.kernels.elementwise.fusion import GatherPrologue, ResidualAddEpilogue, materialize_rows
from syclone.kernels.elementwise.gating import make_gate_prologue
from syclone.kernels.elementwise.rms_norm import RmsNormParameters, launch_rms_norm
from syclone.lang import f32, i32


@pytest.mark.parametrize("segment_size", [16, 40, 8 * 1031])
def test_row_segments_are_normalized_and_added_to_the_residual(device, rng, segment_size):
    x, initial = rng.standard_normal((2, 2, 3 * segment_size))
    weight, residual = (
        rng.uniform(0.5, 1.5, segment_size).astype("f4"),
        GuardedMatrix(device, initial),
    )
    epilogue = ResidualAddEpilogue(residual.rows, device.put(f32, np.array([0.5], "f4")))
    norm = RmsNormParameters(device.put(f32, weight), 0.1)
    device.run(
        launch_rms_norm(device, epilogue, GuardedMatrix(device, x).rows, norm, segment_size, 2)
    )
    normalized = compute_rms_norm(x.reshape(2, 3, segment_size), weight, 0.1).reshape(2, -1)
    np.testing.assert_allclose(residual.download_values(), (initial + normalized) / 2, atol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_prologues_compose(device, rng, interleaved):
    x, scale, bias = (rng.standard_normal(s, np.float32) for s in ((5, 208), (5, 1), 208))
    x[0, :2] = -1e4, 1e4
    rows = replace(
        GuardedMatrix(device, x).rows, scale=device.put(f32, scale), bias=device.put(f32, bias)
    )
    row_indices, output = (
        np.array([4, 0, 0], np.int32),
        GuardedMatrix.create_unwritten(device, 3, 104),
    )
    prologue = GatherPrologue(
        make_gate_prologue("silu", rows, interleaved), device.put(i32, row_indices)
    )
    device.run(materialize_rows.over((2, 3), device.tuning.subgroup)(output.rows, prologue))
    y = (x * scale + bias)[row_indices].astype(np.float64)
    expected = (
        compute_swiglu(y[:, ::2], y[:, 1::2])
        if interleaved
        else compute_swiglu(*np.split(y, 2, axis=1))
    )
    np.testing.assert_allclose(output.download_values(), expected, rtol=1e-4, atol=1e-5)
