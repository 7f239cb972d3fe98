#!/usr/bin/env python3
"""Benchmark llama.cpp and syclone on this CPU, and compare decode with its read bandwidth.

Rounds alternate between the engines and each result is the best round, so that other load on the
machine affects all engines equally. Needs Linux, and `llama-cpp-python` built for this CPU.
Without files, it writes published model shapes with fewer layers, and also measures startup time.

    cpu_peer.py [model.gguf ...] [--whole] [--devices cpu] [--first-devices sycl:cpu] [--rounds 3]
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import support_path  # noqa: F401
from support.gguf_generator import MODEL_SHAPES, write_random_model

import syclone
from syclone.devices import open_device
from syclone.formats.gguf.file import GGUFFile
from syclone.loader.resolve import resolve_model
from syclone.tools.bandwidth import measure_read_bandwidth

LAYER_COUNTS = {"llama3-1b": 4, "phi3-3b": 4, "llama3-8b": 2}
"""The number of layers to keep, by model shape."""
QUANT_MIXES = ("Q4_0", "Q4_K_M", "Q8_0")
STARTUP_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Engine(NamedTuple):
    prefill: Callable[[list[int]], object]
    """Processes a prompt."""
    decode: Callable[[int], object]
    """Generates the given number of tokens."""


def load_llama_cpp(path: Path, context_length: int, thread_count: int) -> Engine:
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        n_ctx=context_length,
        n_threads=thread_count,
        n_threads_batch=thread_count,
        flash_attn=True,
        verbose=False,
    )

    def run_prefill(tokens: list[int]) -> None:
        model.reset()
        model.eval(tokens)

    def run_decode(token_count: int) -> None:
        model.reset()
        for token in range(token_count):  # Like llama-bench, this omits sampling.
            model.eval([token])

    return Engine(run_prefill, run_decode)


def load_syclone(path: Path, context_length: int, device: str) -> Engine:
    model = syclone.load(path, device, context_length)
    options = {"ignore_eos": True, "temperature": 0}
    return Engine(
        lambda tokens: list(model.generate(tokens, 1, **options)),
        lambda token_count: list(model.generate([1], token_count, **options)),
    )


def get_decode_read_bytes(path: Path) -> int:
    """Return the size of all tensors but an untied embedding, of which decode reads one row."""
    with GGUFFile(path) as file:
        sizes = {name: tensor.data.nbytes for name, tensor in file.tensors.items()}
    return sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)


def measure_seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def make_prompt(length: int) -> list[int]:
    return np.random.default_rng(0).integers(300, 2000, length).tolist()


def measure_peak_memory(path: Path, prompt_length: int, context_length: int) -> str:
    """Format the peak RSS of a prefill, and its limit: 1.2 times the file, the cache and 300 MB.

    Call this in a new process.
    """
    with syclone.load(path, "cpu", context_length) as model:
        list(model.generate(make_prompt(prompt_length), 2, ignore_eos=True))
    peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    limit_bytes = 1.2 * path.stat().st_size + model.memory["cache"] + 300e6
    return f"{peak_bytes / 1e6:,.0f} of {limit_bytes / 1e6:,.0f} MB"


def compare_engines(
    path: Path, devices: list[str], prompt_length: int, decode_length: int, round_count: int
) -> None:
    """Print one table row for llama.cpp and one for each of `devices`."""
    cpu, context_length = open_device("cpu"), max(prompt_length, decode_length) + 2
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        memory = executor.submit(measure_peak_memory, path, prompt_length, context_length).result()
    engines = {"llama.cpp": load_llama_cpp(path, context_length, cpu.info.compute_unit_count)}
    engines |= {device: load_syclone(path, context_length, device) for device in devices}
    tokens = make_prompt(prompt_length)
    best_rates, bandwidth = {name: np.zeros(2) for name in engines}, 0.0
    for _ in range(round_count):  # The first round also compiles, and pages the weights in.
        for name, (prefill, decode) in engines.items():
            prefill_rate = prompt_length / measure_seconds(prefill, tokens)
            decode_rate = decode_length / measure_seconds(decode, decode_length)
            best_rates[name] = np.maximum(best_rates[name], (prefill_rate, decode_rate))
        bandwidth = max(bandwidth, measure_read_bandwidth(cpu))
    for name, rates in best_rates.items():
        ratios = rates / best_rates["llama.cpp"]
        utilization = rates[1] * get_decode_read_bytes(path) / bandwidth
        cells = [f"{rate:.1f} ({ratio:.2f}x)" for rate, ratio in zip(rates, ratios, strict=True)]
        row = [path.stem, name, *cells, f"{utilization:.0%} of {bandwidth / 1e9:.1f} GB/s"]
        print(f"| {' | '.join(row)} | {memory if name == 'cpu' else ''} |", flush=True)


def iterate_random_models(directory: Path, keep_all_layers: bool) -> Iterator[Path]:
    """Yield the path of each generated model, which is deleted when the next is requested."""
    for name, layer_count in LAYER_COUNTS.items():
        shape, suffix = MODEL_SHAPES[name], ""
        if not keep_all_layers:
            suffix = f", {layer_count} of {shape.layer_count} layers"
            vocab_size = shape.vocab_size * layer_count // shape.layer_count // 8 * 8
            shape = replace(shape.with_layer_count(layer_count), vocab_size=vocab_size)
        for mix in QUANT_MIXES:
            path = directory / f"{name} {mix}{suffix}.gguf"
            write_random_model(shape, mix, path)
            yield path
            path.unlink()


def measure_time_to_first_token(path: Path, environment: dict[str, str]) -> float:
    """Return the seconds from the start of `syclone run` to its first output."""
    command = [sys.executable, "-m", "syclone", "run", str(path), "Hello", "--max-tokens", "1"]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, "--temperature", "0"],
        env=environment,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout and process.stdout.read(1), "`syclone run` produced no output"
        return time.perf_counter() - start


def print_startup_table(directory: Path, round_count: int) -> None:
    # Populate the bytecode cache first, as an installation does.
    environment = os.environ | {
        "PYTHONPYCACHEPREFIX": str(directory),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    measure_time_to_first_token(path := resolve_model(STARTUP_MODEL_ID), environment)
    environment["SYCLONE_CACHE"] = str(directory / "cache")
    cold, *warm = (
        measure_time_to_first_token(path, environment) for _ in range(2 * round_count + 1)
    )
    print("| `syclone run` on SmolLM2-135M in F16 | First token |\n|---|--:|")
    print(f"| With no kernels cached | {cold:.2f} s |\n| With warm caches | {min(warm):.2f} s |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--whole", action="store_true", help="keep all layers of the shapes")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument(
        "--first-devices", default="sycl:cpu", help="additional devices for the first model"
    )
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if not args.models:
            print_startup_table(Path(directory), args.rounds)
            print(
                "The weights are random. The vocabulary is reduced in proportion to the layers.\n"
            )
        test_columns = f"pp{args.prompt} | tg{args.generate}"
        print(
            f"| Model | Engine | {test_columns} | Read bandwidth used | Peak memory, of the limit |"
        )
        print("|---|---|--:|--:|--:|--:|", flush=True)
        for i, path in enumerate(args.models or iterate_random_models(Path(directory), args.whole)):
            names = f"{args.devices},{'' if i else args.first_devices}".split(",")
            compare_engines(
                path, [name for name in names if name], args.prompt, args.generate, args.rounds
            )


if __name__ == "__main__":
    main()
