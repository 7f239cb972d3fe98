"""Parsing and validation of boards and moves that users supply."""

from collections.abc import Iterable

import chess

from syclone.errors import InputError

_TOLERATED_STATUS = chess.Status.TOO_MUCH_MATERIAL | chess.Status.IMPOSSIBLE_CHECK
"""No game reaches such a position, but its legal moves are well defined."""
MAX_QUOTED_LENGTH = 100
"""Characters of user input that an error message repeats."""


def validate_board(board: chess.Board) -> None:
    if not isinstance(board, chess.Board):
        raise InputError(f"a position must be a chess.Board, not {type(board).__name__}")
    if board.uci_variant != "chess":
        raise InputError(f"the variant {board.uci_variant} is not supported")
    if problems := board.status() & ~_TOLERATED_STATUS:
        names = ", ".join(str(problem.name).lower().replace("_", " ") for problem in problems)
        raise InputError(f"the position {board.board_fen()} is not legal: {names}")


def parse_board(fen: str, moves: Iterable[str] = (), chess960: bool = False) -> chess.Board:
    """Return the board after `moves`, which are in UCI notation. `fen` may be `startpos`."""
    try:
        board = chess.Board(chess.STARTING_FEN if fen == "startpos" else fen, chess960=chess960)
    except ValueError as error:
        raise InputError(f"this is not a FEN: {str(error)[: 2 * MAX_QUOTED_LENGTH]}") from error
    validate_board(board)
    for text in moves:
        board.push(parse_move(board, text))
    return board


def parse_move(board: chess.Board, text: str) -> chess.Move:
    try:
        if move := board.parse_uci(text):
            return move
    except ValueError:
        pass
    raise InputError(f"{text[:MAX_QUOTED_LENGTH]!r} is not a legal move in {board.fen()}")
