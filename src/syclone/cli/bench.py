"""`syclone bench`, with llama-bench's options."""

import csv
import itertools
import json
import os
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import syclone
from syclone.cli import options

if TYPE_CHECKING:
    from syclone.tools.bench import BenchmarkCase

type ResultRow = dict[str, Any]


class ReportFormat(StrEnum):
    md = "md"
    json = "json"
    jsonl = "jsonl"
    csv = "csv"


def bench(
    models: Annotated[list[str], typer.Option("--model", "-m", help=options.MODEL_HELP)],
    prompt_lengths: Annotated[
        str, typer.Option("--n-prompt", "-p", help="Prompt lengths, such as 64,512.")
    ] = "512",
    generation_lengths: Annotated[
        str, typer.Option("--n-gen", "-n", help="Tokens to generate.")
    ] = "128",
    depths: Annotated[str, typer.Option("--n-depth", "-d", help="Context depths in tokens.")] = "0",
    users: Annotated[str, typer.Option(help="Concurrent users, such as 1,8,32.")] = "1",
    threads: options.Threads = None,
    repetitions: options.Repetitions = 5,
    output: Annotated[ReportFormat, typer.Option("--output", "-o")] = ReportFormat.md,
    device: options.Device = None,
    gpu_layers: options.GpuLayers = None,
    batch_size: options.BatchSize = None,
    cache_type: options.CacheType = options.LoadOptions.cache_type,
    matmul: Annotated[
        str | None, typer.Option(help="Matmul libraries to compare, such as onednn,onemkl,builtin.")
    ] = None,
) -> None:
    """Measure prefill (pp) and decode (tg) tokens per second."""
    from syclone.devices.blas.policy import resolve_matmul_name

    cases = _parse_cases(prompt_lengths, generation_lengths, depths, users)
    variants = [
        options.LoadOptions(
            device=device,
            gpu_layers=gpu_layers,
            threads=threads,
            matmul=resolve_matmul_name(library.strip()),
            cache_type=cache_type,
        )
        for library in (matmul or "").split(",")
    ]
    names = [name for m in models for name in ([m] if os.path.exists(m) else m.split(","))]
    rows = []
    for name, load_options in itertools.product(names, variants):
        rows += _benchmark_model(name, cases, repetitions, load_options, batch_size)
    _print_report(rows, output)


def _parse_cases(
    prompt_lengths: str, generation_lengths: str, depths: str, users: str
) -> list["BenchmarkCase"]:
    from syclone.tools.bench import BenchmarkCase

    cases = []
    for depth in _parse_counts("-d", depths):
        cases += [
            BenchmarkCase(count, 0, depth) for count in _parse_counts("-p", prompt_lengths) if count
        ]
        pairs = itertools.product(
            _parse_counts("-n", generation_lengths), _parse_counts("--users", users)
        )
        cases += [
            BenchmarkCase(0, count, depth, user_count)
            for count, user_count in pairs
            if count and user_count
        ]
    if not cases:
        raise syclone.InputError("there is nothing to measure: -p and -n are both 0")
    return cases


def _parse_counts(flag: str, text: str) -> list[int]:
    if not all(part.strip().isdecimal() and len(part) < 12 for part in text.split(",")):
        raise syclone.InputError(f"{flag} takes comma-separated integers, not '{text}'")
    return [int(part) for part in text.split(",")]


def _benchmark_model(
    name: str,
    cases: list["BenchmarkCase"],
    repetitions: int,
    load_options: options.LoadOptions,
    batch_size: int | None,
) -> list[ResultRow]:
    from syclone.devices import open_device
    from syclone.formats.gguf.file import GGUFFile
    from syclone.models.architectures.registry import build_model
    from syclone.tools.bandwidth import measure_read_bandwidth
    from syclone.tools.bench import (
        get_bytes_per_token,
        get_load_arguments,
        measure_throughput,
        summarize_speeds,
    )

    arguments = get_load_arguments(cases) | asdict(load_options)
    with syclone.load(name, batch_size=batch_size, **arguments) as model:
        all_speeds = [measure_throughput(model, case, repetitions) for case in cases]
    peak_bandwidth = measure_read_bandwidth(open_device(model.device.id, load_options.threads))
    with GGUFFile(model.path) as file:
        decoder, rows = build_model(file), []
        for case, speeds in zip(cases, all_speeds, strict=True):
            statistics = summarize_speeds(speeds)
            achieved_bandwidth = statistics["avg_ts"] * get_bytes_per_token(decoder, case)
            rows.append(
                {
                    "model_filename": str(model.path),
                    "model_size": file.size,
                    "device": model.device.id,
                    "device_name": model.device.name,
                    "matmul": model.shares[-1].matmul,
                    "test": case.name,
                    **asdict(case),
                    **statistics,
                    "samples_ts": speeds,
                    "read_bandwidth": peak_bandwidth,
                    "bandwidth_share": achieved_bandwidth / peak_bandwidth if case.n_gen else None,
                }
            )
    return rows


def _print_report(rows: list[ResultRow], report_format: ReportFormat) -> None:
    if report_format is ReportFormat.json:
        print(json.dumps(rows, indent=2))
    elif report_format is ReportFormat.jsonl:
        print("\n".join(map(json.dumps, rows)))
    elif report_format is ReportFormat.csv:
        writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    else:
        table = [["model", "device", "matmul", "test", "tokens/s", "memory bandwidth"]]
        table += map(_format_cells, rows)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        for cells in table:
            print(f"| {' | '.join(map(str.ljust, cells, widths))} |")


def _format_cells(row: ResultRow) -> list[str]:
    utilization = row["bandwidth_share"]
    return [
        Path(row["model_filename"]).name,
        row["device"],
        row["matmul"],
        row["test"],
        f"{row['avg_ts']:,.1f} ± {row['stddev_ts']:,.1f}",
        f"{utilization:.0%} of {row['read_bandwidth'] / 1e9:,.0f} GB/s" if utilization else "",
    ]
