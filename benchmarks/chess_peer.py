#!/usr/bin/env python3
"""Benchmark networks of lc0's usual shapes against lc0, or play a game at a short time control.

    chess_peer.py speed DIRECTORY [--device cuda]
    chess_peer.py clock NET [--device cuda] [--precision fp16] [--seconds 5] [--increment 0.05]

`speed` writes the networks that DIRECTORY lacks. Its speedups are valid only on an H100 80GB HBM3,
where lc0 (v0.33 development, 909a408, CUDA backend) was timed with `backendbench` and `benchmark`.
"""

import argparse
import gc
import sys
import time
from pathlib import Path

import chess
import chess.engine
from shaped_lc0 import write_named_network

import syclone.chess
from syclone.chess.bench import measure_throughput, run_benchmark_searches

BATCH_SIZES = (1, 64, 256, 1024)
LC0_EVALUATIONS_PER_SECOND = {
    ("t3", "fp16"): (713, 24_827, 37_185, 44_852),
    ("t3", "fp32"): (404, 6_257, 7_353, 7_656),
    ("bt4", "fp16"): (628, 14_445, 18_494, 20_058),
    ("se-20x256", "fp16"): (1_321, 65_130, 115_502, 122_123),
}
LC0_NODES_PER_SECOND = 47_261


def run_speed_benchmark(args: argparse.Namespace) -> None:
    gc.disable()
    args.path.mkdir(parents=True, exist_ok=True)
    print("| Network | Precision | Batch | Per second | lc0 | Speedup |")
    print("|---|---|--:|--:|--:|--:|")
    for (name, precision), lc0_rates in LC0_EVALUATIONS_PER_SECOND.items():
        path = args.path / f"{name}.pb.gz"
        if not path.exists():
            write_named_network(name, path, seed=1)
        with syclone.chess.load(
            path, args.device, precision, batch_size=max(BATCH_SIZES)
        ) as network:
            rows = [
                (size, measure_throughput(network, size, 1), lc0_rate)
                for size, lc0_rate in zip(BATCH_SIZES, lc0_rates, strict=True)
            ]
        if (name, precision) == ("t3", "fp16"):
            with syclone.chess.load(path, args.device, precision) as network:
                reports = list(run_benchmark_searches(network, 8))
            node_rate = sum(x.node_count for x in reports) / sum(x.seconds for x in reports)
            rows.append(("search", node_rate, LC0_NODES_PER_SECOND))
        for size, rate, lc0_rate in rows:
            rates = f"{rate:,.0f} | {lc0_rate:,} | {rate / lc0_rate:.2f}"
            print(f"| {name} | {precision} | {size} | {rates} |")


def run_clock_game(args: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "syclone", "chess", "uci", str(args.path)]
    command += ["--device", args.device, "--precision", args.precision]
    board, clocks, min_clock = chess.Board(), [args.seconds] * 2, args.seconds
    with chess.engine.SimpleEngine.popen_uci(command, timeout=600) as engine:
        engine.ping()
        while min_clock > 0 and not board.is_game_over(claim_draw=True):
            limit = chess.engine.Limit(
                white_clock=clocks[chess.WHITE],
                black_clock=clocks[chess.BLACK],
                white_inc=args.increment,
                black_inc=args.increment,
            )
            start_time = time.perf_counter()
            move = engine.play(board, limit).move
            remaining = clocks[board.turn] - (time.perf_counter() - start_time)
            min_clock, clocks[board.turn] = min(min_clock, remaining), remaining + args.increment
            board.push(move)
        result = board.result(claim_draw=True) if min_clock > 0 else "lost on time"
        print(f"{result} after {board.ply()} plies; the minimum clock was {min_clock:.3f} s")
        with engine.analysis(chess.Board()) as analysis:
            time.sleep(2)
            start_time = time.perf_counter()
            analysis.stop()
            analysis.wait()
            print(f"stop took {1000 * (time.perf_counter() - start_time):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=("speed", "clock"))
    parser.add_argument("path", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--increment", type=float, default=0.05)
    args = parser.parse_args()
    (run_speed_benchmark if args.mode == "speed" else run_clock_game)(args)


if __name__ == "__main__":
    main()
