"""Boards for the chess tests, and lc0's recorded outputs for some of them."""

import json
import random
from pathlib import Path

import chess
import pytest

_REPOSITORY = next(path for path in Path(__file__).parents if (path / "pyproject.toml").exists())
LC0_DATA_DIRECTORY = _REPOSITORY.parent / "shared" / "chess"

START_FENS = [
    chess.STARTING_FEN,
    "r3k2r/1P4p1/8/8/3pP3/8/1p4P1/R3K2R b KQkq e3 0 20",
    "r3k2r/6P1/8/2pP4/8/8/8/R3K2R w Kq c6 0 20",
    "8/8/1k6/8/5N2/8/2r5/6KB w - - 31 70",
    "k7/8/8/8/8/5K2/6r1/8 w - - 3 70",
    "1r2k1r1/p7/8/8/8/8/7P/R3K1R1 w GAgb - 2 9",
    "4k3/3p4/8/K3P2r/8/8/8/8 b - - 0 1",
]


def generate_random_boards(count, seed=0):
    """Return boards after random moves. Many reverse an earlier move, to cause repetitions."""
    rng, boards = random.Random(seed), []
    for i in range(count):
        fen = START_FENS[i % len(START_FENS)]
        board = chess.Board(fen, chess960="GAgb" in fen)
        for _ in range(rng.randrange(24) if i >= len(START_FENS) else 0):
            moves = list(board.legal_moves)
            reversals = [chess.Move(m.to_square, m.from_square) for m in board.move_stack[-2:-1]]
            reversals = [move for move in reversals if move in moves and rng.random() < 0.7]
            if moves:
                board.push(rng.choice(reversals or moves))
        boards.append(board)
    return boards


def load_lc0_outputs():
    """Return lc0's recorded outputs for several networks, and the boards that it evaluated."""
    if not (LC0_DATA_DIRECTORY / "expected.json").exists():
        pytest.skip("../shared/chess is absent")
    data, boards = json.loads((LC0_DATA_DIRECTORY / "expected.json").read_text()), []
    for position in data["positions"]:
        boards.append(board := chess.Board(position["fen"]))
        for move in position["moves"]:
            board.push_uci(move)
    return data, boards
