"""Benchmarks a network alone, as lc0's `backendbench` does, and inside a search."""

import time
from collections.abc import Iterator

from syclone.chess.board.parsing import parse_board
from syclone.chess.board.position import PositionFactory
from syclone.chess.network.evaluator import Network
from syclone.chess.search.controller import Search, SearchLimits, SearchReport

_SEARCH_POSITIONS = (
    ("startpos", ""),
    ("startpos", "e2e4 c7c5 g1f3 d7d6 d2d4 c5d4 f3d4 g8f6 b1c3 a7a6 c1e3 e7e5 d4b3 c8e6"),
    ("startpos", "d2d4 d7d5 c2c4 e7e6 b1c3 g8f6 c4d5 e6d5 c1g5 c7c6 e2e3 f8e7 f1d3 e8g8"),
    ("3r2k1/pp3pp1/2p1b2p/8/2P1N3/1P4P1/P4PKP/4R3 w - - 0 28", ""),
)
_GPU_WARM_UP_BATCHES = 3
_MIN_TIMED_BATCHES = 3


def measure_throughput(network: Network, batch_size: int, seconds: float) -> float:
    """Return evaluations per second over sequential batches of the starting position.

    The time includes packing, upload, evaluation and download.
    """
    position = PositionFactory(network.input_format).encode_board(parse_board("startpos"))
    positions = [position] * batch_size
    for _ in range(_GPU_WARM_UP_BATCHES if network.device.is_gpu else 1):
        network.submit_batch(positions)()
    start_time, batch_count = time.perf_counter(), 0
    while batch_count < _MIN_TIMED_BATCHES or time.perf_counter() - start_time < seconds:
        network.submit_batch(positions)()
        batch_count += 1
    return batch_count * batch_size / (time.perf_counter() - start_time)


def run_benchmark_searches(network: Network, total_seconds: float) -> Iterator[SearchReport]:
    """Search an opening, two middlegames and an endgame, each with an empty tree and cache."""
    network.warm_up()
    for fen, moves in _SEARCH_POSITIONS:
        board = parse_board(fen, moves.split())
        deadline = time.perf_counter() + total_seconds / len(_SEARCH_POSITIONS)
        yield Search(network).search_position(board, SearchLimits(deadline=deadline))
