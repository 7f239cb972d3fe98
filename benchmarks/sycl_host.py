"""Print the host overhead of a SYCL launch, and the prefill speed of each BLAS library.

python benchmarks/sycl_host.py MODEL.gguf --device sycl:cpu
"""

import argparse
import statistics
import time

import syclone
from syclone.devices import Device, open_device
from syclone.kernels.elementwise.fusion import ResidualAddPrologue, RowBuffer, materialize_rows
from syclone.lang import f32
from syclone.tools.bench import BenchmarkCase, measure_throughput

LAUNCH_COUNT = 300
_BUSY_ELEMENTS = 1 << 26


def measure_launch_microseconds(device: Device) -> float:
    """Return the time to enqueue a kernel with six buffers, which is typical of a decode step.

    The device is kept busy, as it would be by the previous step. A CPU device then competes for the
    host's cores, so only this thread's CPU time is counted.
    """
    a, b = (RowBuffer(device.alloc(f32, 8), 8, 8, *[device.alloc(f32, 8)] * 2) for _ in range(2))
    replay = device.record(
        [materialize_rows.over(1, device.tuning.subgroup)(None, ResidualAddPrologue(a, b))]
        * LAUNCH_COUNT
    )
    large = RowBuffer(device.alloc(f32, _BUSY_ELEMENTS), _BUSY_ELEMENTS, _BUSY_ELEMENTS)
    threads = device.tuning.subgroup
    enqueue_busy_kernel = device.record(
        [materialize_rows.over(_BUSY_ELEMENTS // 8 // threads, threads)(large, large)]
    )
    seconds = []
    for _ in range(31):
        device.wait_until_idle()
        enqueue_busy_kernel()
        start = time.thread_time()
        replay()
        seconds.append(time.thread_time() - start)
    return statistics.median(seconds) / LAUNCH_COUNT * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="sycl")
    args = parser.parse_args()
    device = open_device(args.device)
    print(f"{device.info.name}, {device.info.compute_unit_count} compute units\n")
    print("| Launch | µs |\n|---|--:|")
    print(f"| Direct | {measure_launch_microseconds(device):.1f} |")
    through_sycl = device.disable_features(["direct launches"])
    print(f"| Through SYCL | {measure_launch_microseconds(through_sycl):.1f} |")
    print("\n| Matmul | pp512, tokens/s |\n|---|--:|")
    for name in [*(library.name for library in device.blas.libraries), "builtin"]:
        with syclone.load(args.model, device, 512, sequences=1, matmul=name) as model:
            speed = statistics.median(measure_throughput(model, BenchmarkCase(512, 0, 0), 5))
            print(f"| {name} | {speed:,.1f} |")


if __name__ == "__main__":
    main()
