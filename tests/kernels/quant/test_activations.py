"""Conversion of a matmul's input to fp16 activations."""

import numpy as np
from support.buffers import GuardedMatrix

from syclone.kernels.elementwise.fusion import ResidualAddPrologue
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.quant.activations import FloatActivations, prepare_activations
from syclone.lang import f32, u32


def test_fp16_rows_are_scaled_into_range_and_the_residual_is_updated_once(device, rng):
    magnitudes = np.array([[1e-12], [1.0], [1e9], [0.0]])
    initial, update = (magnitudes * rng.standard_normal((4, 1000)) for _ in range(2))
    residual, row_scales = GuardedMatrix(device, initial), device.alloc(f32, 4)
    activations = FloatActivations(device.alloc(u32, 4 * 512), 1024, lanes_per_row=1, is_fp16=True)
    input = MatmulInput(ResidualAddPrologue(residual.rows, GuardedMatrix(device, update).rows))
    device.run(prepare_activations.over(4, device.tuning.threads)(activations, row_scales, input))

    stored = device.download(activations.data).view(np.float16).reshape(4, 1024)
    actual = stored * device.download(row_scales).astype(np.float64)[:, None]
    expected = initial + update
    assert (abs(actual - np.pad(expected, ((0, 0), (0, 24)))) <= 4e-3 * magnitudes).all()
    assert (abs(residual.download_values() - expected) <= 1e-6 * magnitudes).all()
