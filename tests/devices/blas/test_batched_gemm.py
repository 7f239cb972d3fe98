import numpy as np
import pytest

from syclone.devices import Gemm
from syclone.lang import f32


def test_a_batch_multiplies_each_pair_of_matrices(real_device, rng):
    device = real_device
    if device.blas_library is None:
        pytest.skip("this device has no BLAS library")
    a, b = (rng.standard_normal((3, rows, 16), np.float32) for rows in (5, 8))
    out = device.alloc(f32, 3 * 5 * 12)
    device.run(Gemm(out, device.put(f32, a), device.put(f32, b), 5, 8, 16, 12, False, batch=3))
    actual = device.download(out).reshape(3, 5, 12)
    np.testing.assert_allclose(actual[..., :8], a @ b.transpose(0, 2, 1), atol=1e-5)
    assert not actual[..., 8:].any()
