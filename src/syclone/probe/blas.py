"""Compare each BLAS library of a device with NumPy, for each kind of GEMM that it supports."""

from dataclasses import replace

import numpy as np

from syclone.devices import Device, Gemm
from syclone.devices.device import INTEGER_WEIGHTS
from syclone.devices.gemm import SCALE_GROUP_SIZE
from syclone.errors import DeviceError
from syclone.lang import Buffer, u32
from syclone.probe.check import Check

_M, _N, _K = 24, 40, 64


def build_blas_checks(device: Device) -> list[Check]:
    checks = []
    for library in device.blas.libraries:
        variant = device.with_blas_libraries(library)
        unallocated: Buffer[u32] = Buffer(u32, None)
        basic = Gemm(unallocated, unallocated, unallocated, _M, _N, _K, _N, library.half)
        templates = [basic, replace(basic, half=False, batch=2)]
        templates += [replace(basic, half_out=True, batch=2)] * library.half
        if INTEGER_WEIGHTS in device.features:
            templates += [replace(basic, scales=unallocated, bits=bits) for bits in (4, 8)]
        supported = [
            template
            for template in templates
            if template is basic or library.supports_gemm(template)
        ]
        checks += [_build_gemm_check(variant, library.name, template) for template in supported]
    return checks


def _build_gemm_check(device: Device, library_name: str, template: Gemm) -> Check:
    # Sums of such small integers are exact in any order, even in fp16.
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (template.batch, rows, _K), np.int8) for rows in (_M, _N))
    input_dtype, output_dtype = (
        np.float16 if half else np.float32 for half in (template.half, template.half_out)
    )
    weights, stored = b.astype(np.float32), b.astype(input_dtype).view(np.uint8)
    if template.bits:
        scales = rng.integers(1, 4, (_K // SCALE_GROUP_SIZE, _N)).astype(np.float16)
        weights *= scales.T.repeat(SCALE_GROUP_SIZE, axis=1)
        template, stored = replace(template, scales=device.put(u32, scales)), b.view(np.uint8)
        if template.bits == 4:
            stored = (stored[..., ::2] & 15 | stored[..., 1::2] << 4).astype(np.uint8)
    expected = a @ weights.transpose(0, 2, 1)
    out = device.put(u32, np.zeros(expected.shape, output_dtype))
    gemm = replace(
        template, out=out, a=device.put(u32, a.astype(input_dtype)), b=device.put(u32, stored)
    )

    def verify_gemm() -> None:
        if not np.array_equal(device.download(out).view(output_dtype), expected.ravel()):
            raise DeviceError(f"it gave wrong results in a GEMM by {library_name}")

    return Check(library_name, device, [gemm], verify_gemm)
