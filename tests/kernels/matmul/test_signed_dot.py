"""GEMV on a GPU whose int8 dot product is only signed by signed, such as CDNA."""

from dataclasses import replace

import numpy as np
import pytest
from support.buffers import GuardedMatrix, make_random_matrix
from support.devices import require_device
from support.numpy_reference import compute_relative_error

from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.matmul.gemv import launch_gemv
from syclone.lang.codegen.c.opencl import OPENCL
from syclone.lang.ir.ops import Opcode


@pytest.mark.xdist_group("cdna")
@pytest.mark.parametrize("tensor_type", ["Q8_0", "Q6_K", "IQ4_XS"])
def test_gemv_centers_8_bit_weights_for_signed_dot4(rng, monkeypatch, tensor_type):
    terms = (f"as_char4({{0}}).s{i} * as_char4({{1}}).s{i}" for i in range(4))
    monkeypatch.setitem(OPENCL.lowerings, Opcode.SIGNED_DOT4, f"({{2}} + {' + '.join(terms)})")
    device = require_device("cdna")
    device = replace(device, target=replace(device.target, native=("signed_dot4",)))
    matrix, weights = make_random_matrix(device, rng, tensor_type, 20, 256)
    # Integers with a 127 in each quant group quantize to int8 exactly.
    x = rng.integers(-127, 128, (1, 256)).astype(np.float32)
    x[0, ::32] = 127
    output = GuardedMatrix.create_unwritten(device, 1, 20)
    device.run(
        launch_gemv(device, output.rows, [(0, matrix)], MatmulInput(GuardedMatrix(device, x).rows))
    )
    assert compute_relative_error(output.download_values(), x @ weights.T) < 3e-6
