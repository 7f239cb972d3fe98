"""The encoding of boards as input planes and move codes."""

import random
from collections import Counter

import chess
import numpy as np
import pytest
from support.devices import require_device
from support.lc0.boards import START_FENS, generate_random_boards, load_lc0_outputs
from support.lc0.reference import encode_planes, unpack_bitboard

from syclone.chess.board.position import PositionFactory
from syclone.chess.network.io_kernels import launch_expand_planes
from syclone.chess.network.policy_map import build_classical_indices
from syclone.formats.lc0.reader import INPUT_FORMATS
from syclone.kernels.float_buffer import FloatBuffer, Tensor2D
from syclone.lang import u32

PINNED_BOARD = chess.Board(START_FENS[-1])
for text in ("d7d5", "a5a6", "e8f8", "a6a5", "f8e8"):  # A pin makes en passant illegal.
    PINNED_BOARD.push_uci(text)
SYMMETRIC_FENS = [
    "k7/8/8/8/8/8/8/7K w",
    "k7/8/8/8/8/8/6R1/6NK b",
    "k7/8/8/8/8/8/7B/6NK w",
    "K7/8/8/8/8/8/7b/6nk b",
]
BOARDS = [*generate_random_boards(120, seed=1), PINNED_BOARD, *map(chess.Board, SYMMETRIC_FENS)]


def expand_on_device(boards, input_format):
    """Return the input planes [boards, 112, 8, 8] that the device expands the records to."""
    device, factory = require_device("cpu"), PositionFactory(input_format)
    records = b"".join(factory.encode_board(board).record for board in boards)
    words = device.alloc(u32, 64 * len(boards) * 112)
    planes = Tensor2D(FloatBuffer(words, False), 64 * len(boards), 112)
    device.run(
        launch_expand_planes(
            device, planes, None, device.put(u32, np.frombuffer(records, np.uint32))
        )
    )
    return device.download(words).view(np.float32).reshape(-1, 8, 8, 112).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_planes_match_reference(input_format):
    for board, planes in zip(BOARDS, expand_on_device(BOARDS, input_format), strict=True):
        expected = encode_planes(board, input_format)[0].astype(np.float32)
        assert (planes == expected).all(), (board.root().fen(), board.move_stack)


def test_planes_and_policy_indices_match_lc0():
    data, boards = load_lc0_outputs()
    indices = build_classical_indices().ravel()
    for expected, board, planes in zip(
        data["positions"], boards, expand_on_device(boards, 1), strict=True
    ):
        for i, plane in enumerate(planes):
            mask, value = expected["planes"].get(str(i), ("0", 0))
            assert (plane == unpack_bitboard(int(mask, 16)) * value).all(), (expected["name"], i)
        position, mirror = PositionFactory(1).encode_board(board), 0 if board.turn else 56 << 6 | 56
        actual = {
            position.decode_move(code, False).uci(): indices[code ^ mirror]
            for code in position.move_codes
        }
        assert actual == expected["index"]


@pytest.mark.parametrize("input_format", [1, 3, 5])
def test_incremental_encoding_matches_full_encoding(input_format):
    factory = PositionFactory(input_format)
    for board in BOARDS:
        replay = board.root()
        position = factory.encode_board(replay)
        for move in board.move_stack:
            (code,) = (
                x for x in position.move_codes if position.decode_move(x, board.chess960) == move
            )
            position = factory.generate_moves(factory.apply_move(position, code))
            replay.push(move)
            moves = {position.decode_move(x, board.chess960) for x in position.move_codes}
            assert moves == set(replay.legal_moves)
        assert position.record == factory.encode_board(board).record
        assert board.is_repetition(position.repetition_count + 1)
        assert not board.is_repetition(position.repetition_count + 2)


def test_cached_move_generation_matches_legal_moves():
    rng, factory = random.Random(2), PositionFactory(1)
    for fen in START_FENS[:3] * 2 + [chess.STARTING_FEN] * 30:
        board = chess.Board(fen)
        position = factory.encode_board(board)
        while position.move_codes and len(board.move_stack) < 120:
            code = rng.choice(position.move_codes)
            board.push(position.decode_move(code, False))
            position = factory.generate_moves(factory.apply_move(position, code))
            actual = Counter(position.decode_move(code, False) for code in position.move_codes)
            assert actual == Counter(board.legal_moves), board.fen()
