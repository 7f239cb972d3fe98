#!/usr/bin/env python3
"""Measure the GEMV bandwidth of each tensor type, in GGUF bytes per second.

The matrix has the shape of Llama 3 8B's gate and up projections. Successive GEMVs cycle through
a buffer that is far larger than any cache. Each result is the best of a few rounds over all types.

    type_bandwidth.py cpu [cuda:0 ...] [--types Q6_K,IQ4_XS] [--rounds 5]
"""

import argparse
import time

import numpy as np

from syclone.devices import Device, open_device
from syclone.kernels.elementwise.fusion import RowBuffer
from syclone.kernels.elementwise.rms_norm import MatmulInput
from syclone.kernels.matmul.gemv import launch_gemv
from syclone.kernels.quant.repack import WeightLayout, WeightMatrix, get_repacked_bytes
from syclone.kernels.quant.types import WEIGHT_FORMATS
from syclone.lang import Buffer, Launch, f32, u32

ROW_COUNT, COLUMN_COUNT = 28672, 4096
BASELINE_TYPE = "Q4_0"
BUFFER_BYTES = 512 << 20
GPU_PASSES = 8
"""Passes over the buffer per graph, so that its run time far exceeds the submission time."""


def get_gguf_bytes(tensor_type: str) -> int:
    format = WEIGHT_FORMATS[tensor_type]
    return ROW_COUNT * COLUMN_COUNT // format.block_size * format.block_bytes


def make_random_weights(device: Device) -> Buffer[u32]:
    """Return random words that are normal, finite numbers both as fp16 and as fp32."""
    words = np.random.default_rng(0).integers(0, 1 << 32, 1 << 22, np.uint32)
    words = words & 0xBFFFBFFF | 0x20002000
    data = device.alloc(u32, BUFFER_BYTES // 4)
    for start in range(0, data.size, words.size):
        device.upload_async(data.slice(start), words)
    return data


def build_gemv_launches(
    device: Device, tensor_type: str, data: Buffer[u32], output: RowBuffer, x: RowBuffer
) -> list[Launch]:
    shape = (
        WEIGHT_FORMATS[tensor_type],
        ROW_COUNT,
        COLUMN_COUNT,
        WeightLayout.from_tuning(device.tuning),
    )
    words = get_repacked_bytes(*shape) // 4
    slices = [data.slice(start, words) for start in range(0, data.size - words + 1, words)]
    launches = [
        launch_gemv(device, output, [(0, WeightMatrix(*shape, weights))], MatmulInput(x))
        for weights in slices
    ]
    return launches * (GPU_PASSES if device.info.is_gpu else 1)


def measure_bandwidth(
    device: Device, tensor_types: list[str], round_count: int
) -> dict[str, float]:
    """Return the best bandwidth of each tensor type, in bytes per second."""
    data = make_random_weights(device)
    values = np.random.default_rng(1).standard_normal(COLUMN_COUNT, "f4")
    x = RowBuffer(device.put(f32, values), COLUMN_COUNT, COLUMN_COUNT)
    output = RowBuffer(device.alloc(f32, ROW_COUNT), ROW_COUNT, ROW_COUNT)
    launches = {
        tensor_type: build_gemv_launches(device, tensor_type, data, output, x)
        for tensor_type in tensor_types
    }
    device.record([steps[0] for steps in launches.values()])  # Compiles all types in parallel.
    graphs = {tensor_type: device.record(steps) for tensor_type, steps in launches.items()}
    best_bandwidth = dict.fromkeys(tensor_types, 0.0)
    for _ in range(round_count):
        for tensor_type, graph in graphs.items():
            device.wait_until_idle()
            start = time.perf_counter()
            graph()
            device.wait_until_idle()
            seconds = time.perf_counter() - start
            bandwidth = len(launches[tensor_type]) * get_gguf_bytes(tensor_type) / seconds
            best_bandwidth[tensor_type] = max(best_bandwidth[tensor_type], bandwidth)
    return best_bandwidth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--types", default=",".join(WEIGHT_FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tensor_types = list(dict.fromkeys([BASELINE_TYPE, *args.types.split(",")]))
    results = [
        measure_bandwidth(open_device(device), tensor_types, args.rounds) for device in args.devices
    ]
    print("| Type | Bits |" + "".join(f" `{x}`, GB/s | Of {BASELINE_TYPE} |" for x in args.devices))
    print("|---|--:|" + "--:|--:|" * len(results))
    for tensor_type in sorted(tensor_types, key=get_gguf_bytes, reverse=True):
        cells = [
            f" {x[tensor_type] / 1e9:,.1f} | {x[tensor_type] / x[BASELINE_TYPE]:.0%} |"
            for x in results
        ]
        bits = 8 * get_gguf_bytes(tensor_type) / (ROW_COUNT * COLUMN_COUNT)
        print(f"| {tensor_type} | {bits:.2f} |" + "".join(cells))


if __name__ == "__main__":
    main()
