"""Print the tables of docs/performance.md, with speedups over llama.cpp on an H100 80GB HBM3.

    python benchmarks/gpu_peer.py [targets] [wide] [sizes] [start] [--device D] [--chart FILE]

Models have their full size and random weights. They are written to a temporary directory, a few
at a time, which needs 45 GB. The chart needs matplotlib.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import support_path  # noqa: F401
from support.gguf_generator import write_random_model

import syclone
from syclone.devices import Device, open_device
from syclone.formats.gguf.file import GGUFFile
from syclone.models.architectures.registry import build_model
from syclone.tools.bandwidth import measure_read_bandwidth
from syclone.tools.bench import (
    BenchmarkCase,
    get_bytes_per_token,
    get_load_arguments,
    measure_throughput,
)

PREFILL_CASE = BenchmarkCase(512, 0, 0)
DECODE_CASE = BenchmarkCase(0, 128, 0)
LONG_CONTEXT_CASE = BenchmarkCase(0, 128, 16384)
LLAMA_CPP_SPEEDS = {
    "llama2-7b Q4_0": (12_030, 345.4),
    "llama2-7b Q4_K_M": (10_469, 290.9),
    "llama3-8b Q4_K_M": (9_940, 269.5),
    "qwen2-1.5b Q4_0": (32_066, 648.3),
    "qwen2-1.5b Q4_K_M": (28_549, 567.8),
    "gemma2-2b Q4_K_M": (18_728, 394.4),
    "phi3-3b Q4_0": (18_065, 385.3),
    "phi3-3b Q4_K_M": (15_491, 336.5),
    "solar-10.7b Q6_K": (5_800, 141.4),
    "qwen3-30b-a3b Q4_K_M": (10_479, 300.2),
}
"""llama.cpp 0c1e57098 with CUDA 13.0, `llama-bench -fa on`: pp512 and tg128, medians of 11 runs."""
MAIN_MODEL = "llama3-8b Q4_K_M"
LLAMA_CPP_MAIN_MODEL_SPEEDS = {
    BenchmarkCase(8192, 0, 0): 10_372,
    BenchmarkCase(512, 0, 16384): 6_973,
    LONG_CONTEXT_CASE: 209.9,
    BenchmarkCase(0, 128, 512, 4): 685,
    BenchmarkCase(0, 128, 512, 8): 946,
    BenchmarkCase(0, 128, 512, 32): 2_925,
}
OTHER_MODELS = [
    *(f"llama3-8b {mix}" for mix in ("Q5_K_M", "Q8_0", "IQ4_XS", "NINE")),
    *(f"{name} Q4_K_M" for name in ("qwen35-9b", "qwen35-35b-a3b", "gemma4-e4b", "gemma4-26b-a4b")),
    "gpt-oss-20b MXFP4_MOE",
]
PROMPT_LENGTHS = (2, 9, 33, 100, 700)
USER_COUNTS = (2, 3, 5, 16, 24, 48, 64)
SAMPLING_OPTIONS = {
    "default": {},
    "greedy": {"temperature": 0},
    "top-p alone": {"top_k": 0, "min_p": 0},
    "top-p and penalties": {"top_k": 0, "min_p": 0, "repeat_penalty": 1.1, "presence_penalty": 0.5},
}
PEAK_FLOPS = 798e12
"""The FLOP/s of that GPU in one large 16-bit GEMM."""


@dataclass
class Measurement:
    speed: float
    """Tokens per second."""
    utilization: float
    """The fraction of `PEAK_FLOPS` for prefill, and of the read bandwidth for decode."""

    def format_cells(self, baseline_speed: float | None = None) -> list[str]:
        speedup = [f"{self.speed / baseline_speed:.2f}×"] if baseline_speed else []
        return [f"{self.speed:,.0f}", *speedup, f"{self.utilization:.0%}"]


@dataclass
class BenchmarkRunner:
    device: Device
    directory: Path
    bandwidth: float
    """The device's read bandwidth, in bytes per second."""

    def iterate_models(self, names: list[str]) -> Iterator[tuple[str, Path]]:
        """Yield each model's name and path, then delete it. The next two are written meanwhile."""
        paths = [self.directory / f"{name}.gguf" for name in names]
        jobs = [(*name.split(), path) for name, path in zip(names, paths, strict=True)]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            futures = [pool.submit(write_random_model, *job) for job in jobs[:2]]
            for i, (name, path) in enumerate(zip(names, paths, strict=True)):
                futures[i].result()
                futures += [pool.submit(write_random_model, *job) for job in jobs[i + 2 : i + 3]]
                yield name, path
                path.unlink()

    def measure_model(
        self, path: Path, cases: list[BenchmarkCase], repetitions: int = 5
    ) -> tuple[list[Measurement], float]:
        """Return the median of each case, and the ratio of used device memory to file size.

        The memory excludes the cache.
        """
        gc.collect()
        free_bytes = self.device.get_free_bytes() or 0
        with syclone.load(path, self.device, **get_load_arguments(cases)) as model:
            speeds = [
                statistics.median(measure_throughput(model, case, repetitions)) for case in cases
            ]
            used_bytes = free_bytes - (self.device.get_free_bytes() or 0) - model.memory["cache"]
        with GGUFFile(path) as file:
            decoder, measurements = build_model(file), []
            for case, speed in zip(cases, speeds, strict=True):
                min_seconds_per_token = get_bytes_per_token(decoder, case) / self.bandwidth
                if case.n_prompt:
                    flops = decoder.count_prefill_flops(case.n_prompt, case.n_depth)
                    min_seconds_per_token = flops / case.n_prompt / PEAK_FLOPS
                measurements.append(Measurement(speed, speed * min_seconds_per_token))
            return measurements, used_bytes / file.size


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def print_speedup_tables(runner: BenchmarkRunner, chart_path: Path | None) -> None:
    print_header(
        "Model", "pp512", "Speedup", "Utilization", "tg128", "Speedup", "Utilization", "Memory"
    )
    speedups = {}
    for name, path in runner.iterate_models(list(LLAMA_CPP_SPEEDS)):
        (prefill, decode), memory_ratio = runner.measure_model(path, [PREFILL_CASE, DECODE_CASE])
        prefill_baseline, decode_baseline = LLAMA_CPP_SPEEDS[name]
        speedups[name] = prefill.speed / prefill_baseline, decode.speed / decode_baseline
        print_row(
            name,
            *prefill.format_cells(prefill_baseline),
            *decode.format_cells(decode_baseline),
            f"{memory_ratio:.2f}",
        )
        if name == MAIN_MODEL:
            main_measurements, _ = runner.measure_model(path, list(LLAMA_CPP_MAIN_MODEL_SPEEDS), 3)
    means = [
        f"**{statistics.geometric_mean(column):.2f}×**"
        for column in zip(*speedups.values(), strict=True)
    ]
    print_row("Geometric mean", "", means[0], "", "", means[1], "", "")
    print_header(MAIN_MODEL, "Tokens per second", "Speedup", "Utilization")
    for (case, baseline_speed), measurement in zip(
        LLAMA_CPP_MAIN_MODEL_SPEEDS.items(), main_measurements, strict=True
    ):
        print_row(case.name, *measurement.format_cells(baseline_speed))
    if chart_path:
        draw_chart(speedups, chart_path)


def print_other_models_table(runner: BenchmarkRunner) -> None:
    print_header(
        "Model",
        "pp512",
        "Utilization",
        "tg128",
        "Utilization",
        LONG_CONTEXT_CASE.name,
        "Utilization",
    )
    for name, path in runner.iterate_models(OTHER_MODELS):
        measurements, _ = runner.measure_model(
            path, [PREFILL_CASE, DECODE_CASE, LONG_CONTEXT_CASE], 3
        )
        print_row(
            name, *(cell for measurement in measurements for cell in measurement.format_cells())
        )


def print_batch_and_sampling_tables(runner: BenchmarkRunner) -> None:
    for name, path in runner.iterate_models([MAIN_MODEL, "gemma2-2b Q4_K_M"]):
        if name == MAIN_MODEL:
            cases = [BenchmarkCase(length, 0, 0) for length in PROMPT_LENGTHS]
            cases += [BenchmarkCase(0, 32, 512, user_count) for user_count in USER_COUNTS]
            print_header(name, "Tokens per second", "Milliseconds per step")
            measurements, _ = runner.measure_model(path, cases, 1)
            for case, measurement in zip(cases, measurements, strict=True):
                step_seconds = (case.n_prompt or case.users) / measurement.speed
                print_row(case.name, f"{measurement.speed:,.0f}", f"{step_seconds * 1e3:.1f}")
            continue
        print_header(f"Sampling, {name}", "tg128")
        with syclone.load(path, runner.device, 256) as model:
            for label, sampling in SAMPLING_OPTIONS.items():
                speeds = measure_throughput(model, DECODE_CASE, 3, **sampling)
                print_row(label, f"{statistics.median(speeds):,.0f}")


def print_startup_table(runner: BenchmarkRunner) -> None:
    """Time `syclone run` from process start to first output, with the file in the page cache."""
    print_header(f"Time to first token, {MAIN_MODEL}", "Seconds")
    for _, path in runner.iterate_models([MAIN_MODEL]):
        command = [sys.executable, "-m", "syclone", "run", path, "Hello there", "--raw", "-n", "8"]
        environment = {
            "SYCLONE_CACHE": str(runner.directory / "cache"),
            "SYCLONE_DEVICE": runner.device.info.id,
        }
        for label in ("No probe result or kernel cached", "Warm caches"):
            start_time = time.perf_counter()
            with subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | environment,
            ) as process:
                assert process.stdout and process.stdout.read(1), "`syclone run` produced no output"
                print_row(label, f"{time.perf_counter() - start_time:.1f}")
                process.stdout.read()


def draw_chart(speedups: dict[str, tuple[float, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for column, (plot, title) in enumerate(
        zip(axes, ("Prefill (pp512)", "Decode (tg128)"), strict=True)
    ):
        bars = plot.barh(
            list(speedups), [pair[column] for pair in speedups.values()], color="#2a78b5"
        )
        plot.bar_label(bars, fmt="%.2f×", padding=3)
        plot.axvline(1, color="black", linewidth=1)
        plot.set(title=title, xlabel="Speedup over llama.cpp", xlim=(0, 5))
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", default=["targets", "wide", "sizes", "start"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    device = open_device(args.device)
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(device, Path(directory), measure_read_bandwidth(device))
        bandwidth = f"read bandwidth {runner.bandwidth / 1e12:.2f} TB/s"
        print(f"{device.info.name}, {device.info.driver}, {bandwidth}")
        tables = {
            "targets": lambda runner: print_speedup_tables(runner, args.chart),
            "wide": print_other_models_table,
            "sizes": print_batch_and_sampling_tables,
            "start": print_startup_table,
        }
        for name in args.tables:
            tables[name](runner)


if __name__ == "__main__":
    main()
