"""Positions, each with the input record that a network reads. `chess` implements the rules.

A search creates a position for every node, so each is derived incrementally from its predecessor.
`syclone.chess.network.io_kernels` defines records, their transform word, and move codes.
"""

import struct
from array import array

import chess

from syclone.chess.board.legal_moves import generate_move_codes

TRANSPOSE_FLAG = 1 << 6
"""Reflects squares in the a8-h1 diagonal, after the XOR."""
BLACK_TO_MOVE_FLAG = 1 << 7

_STATE = struct.Struct("<8Q?B")
"""Bitboards of the six piece types, White and the castling rights; turn; en passant square."""
_AUXILIARY_PLANES = struct.Struct("<5QfI2Q")
_PIECE_BYTES, _SLOT_BYTES = 56, 64
_HISTORY_SLOTS = 7
_HISTORY_BYTES = _HISTORY_SLOTS * _SLOT_BYTES
_EMPTY_HISTORY = bytes(_HISTORY_BYTES)
_ALL_SQUARES = chess.BB_ALL
_REPETITION_PLANES = bytes(8), b"\xff" * 8
_NO_MOVES = array("I")
_MAX_HALFMOVE_CLOCK = 1000
"""The network's input is clamped to this. The rules end a game at 150."""


def _pack_state(board: chess.Board, castling_rights: int, en_passant: int) -> bytes:
    return _STATE.pack(
        *(board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings),
        *(board.occupied_co[chess.WHITE], castling_rights, board.turn, en_passant),
    )


_STARTING_STATE = _pack_state(chess.Board(), chess.BB_CORNERS, 0)


class Position:
    __slots__ = (
        "castling_rights",
        "en_passant",
        "halfmove_clock",
        "is_repetition",
        "move_codes",
        "previous",
        "record",
        "repetition_count",
        "state",
    )

    def __init__(self, board: chess.Board, previous: "Position | None", input_format: int) -> None:
        """Encode `board`, which is one move after `previous`, in lc0's `input_format`."""
        self.previous, self.halfmove_clock = previous, board.halfmove_clock
        self.castling_rights = board.clean_castling_rights()
        self.en_passant = legal_en_passant = board.ep_square or 0
        """As the network sees it: a pseudo-legal capture counts, as does any square in a FEN."""
        if legal_en_passant and not board.has_legal_en_passant():
            legal_en_passant = 0
            if previous and not board.has_pseudo_legal_en_passant():
                self.en_passant = 0
        self.state = _pack_state(board, self.castling_rights, legal_en_passant)
        """Equal for positions that are identical under the repetition rule."""
        self.repetition_count, self.is_repetition = 0, False
        """Earlier occurrences under the rules, and whether the network sees a repetition."""
        if self.halfmove_clock >= 4:
            self._detect_repetition()
        slot = self.state[:_PIECE_BYTES] + _REPETITION_PLANES[self.is_repetition]
        self.record: bytes = (
            slot
            + self._encode_history(slot, input_format)
            + self._encode_auxiliary_planes(board, input_format)
        )
        self.move_codes = _NO_MOVES
        """The legal moves, once `PositionFactory.generate_moves` has set them."""

    def decode_move(self, code: int, chess960: bool) -> chess.Move:
        """Convert `code`, in which a castling king captures its own rook, to a `chess.Move`."""
        origin, target = code & 63, code >> 6 & 63
        if not chess960 and 1 << target & self.castling_rights and origin // 8 == target // 8:
            kings, white = _STATE.unpack(self.state)[5:7]
            if kings >> origin & 1 and white >> origin & 1 == white >> target & 1:
                target = origin + (2 if target > origin else -2)
        return chess.Move(origin, target, code >> 12 or None)

    def _detect_repetition(self) -> None:
        earlier: Position | None = self
        for _ in range(self.halfmove_clock // 2):
            earlier = earlier and earlier.previous and earlier.previous.previous
            if earlier is None:
                return
            if earlier.state == self.state:
                self.repetition_count = earlier.repetition_count + 1
                self.is_repetition = bool(earlier.repetition_count or not earlier.en_passant)
                return

    def _encode_history(self, slot: bytes, input_format: int) -> bytes:
        """Return the seven history slots that follow this position's own `slot`."""
        previous = self.previous
        is_canonical, repetitions_only = input_format >= 3, input_format % 128 == 5
        if is_canonical and not self.halfmove_clock:
            return _EMPTY_HISTORY
        if previous:
            if is_canonical and (
                previous.en_passant or previous.castling_rights != self.castling_rights
            ):
                return _EMPTY_HISTORY
            start = _SLOT_BYTES if repetitions_only and not previous.is_repetition else 0
            return previous.record[start : start + _HISTORY_BYTES]
        if self.state == _STARTING_STATE or repetitions_only or (is_canonical and self.en_passant):
            return _EMPTY_HISTORY
        if self.en_passant:  # Undo the pawn's double push.
            pawns, *other_pieces, white, repetition = struct.unpack("<8Q", slot)
            push_mask = 1 << self.en_passant - 8 | 1 << self.en_passant + 8
            white ^= push_mask * (self.en_passant < 32)
            slot = struct.pack("<8Q", pawns ^ push_mask, *other_pieces, white, repetition)
        return slot * _HISTORY_SLOTS

    def _encode_auxiliary_planes(self, board: chess.Board, input_format: int) -> bytes:
        """Return planes 104 to 111, and the transform word."""
        is_black, rights = not board.turn, self.castling_rights
        transform, side_plane = (BLACK_TO_MOVE_FLAG | 56) * is_black, _ALL_SQUARES * is_black
        clock = min(self.halfmove_clock, _MAX_HALFMOVE_CLOCK)
        castling = [0, 0, 0, 0]
        if rights:
            for i, rank in enumerate((chess.BB_RANK_1, chess.BB_RANK_8)):
                rooks, king = rights & rank, board.kings & rank & board.occupied_co[not i]
                for is_kingside, rook in enumerate((rooks & king - 1, rooks & -king)):
                    if input_format > 1:
                        castling[is_kingside] |= rook
                    elif rook:
                        castling[2 * (i ^ is_black) + is_kingside] = _ALL_SQUARES
        if input_format < 3:
            return _AUXILIARY_PLANES.pack(*castling, side_plane, clock, transform, 0, _ALL_SQUARES)
        en_passant = self.en_passant and 1 << self.en_passant % 8 + (0 if is_black else 56)
        transform = transform if rights else _canonicalize_transform(board, transform)
        clock_value = clock / 100 if input_format > 3 else clock
        side_plane *= input_format > 128
        return _AUXILIARY_PLANES.pack(
            *castling, en_passant, clock_value, transform, side_plane, _ALL_SQUARES
        )


def _canonicalize_transform(board: chess.Board, transform: int) -> int:
    """Extend `transform` to map the mover's king to the lower right, as far as pawns permit."""
    friendly = board.occupied_co[board.turn]
    king = chess.msb(board.kings & friendly)
    if (king ^ transform) % 8 < 4:
        transform ^= 7
    if board.pawns:
        return transform
    if (king ^ transform) & 32:
        transform ^= 56
    rank, file = divmod((king ^ transform) & 63, 8)
    if rank + file != 7:
        return transform | TRANSPOSE_FLAG * (rank + file > 7)
    masks = [
        board.occupied,
        friendly,
        board.kings,
        board.queens,
        board.rooks,
        board.knights,
        board.bishops,
    ]
    for bits, flip in ((7, chess.flip_horizontal), (56, chess.flip_vertical)):
        masks = [flip(mask) if transform & bits else mask for mask in masks]
    return transform | TRANSPOSE_FLAG * ([chess.flip_anti_diagonal(mask) for mask in masks] < masks)


class PositionFactory:
    """Creates positions in one `input_format`. `board` holds the position created last."""

    def __init__(self, input_format: int) -> None:
        self._input_format = input_format
        self.board = chess.Board(None, chess960=True)

    def encode_board(self, board: chess.Board) -> Position:
        """Return the position on `board`, with its legal moves and the history that can matter."""
        recent = board.copy(stack=_HISTORY_SLOTS)
        # Whether the oldest slot is a repetition depends on that slot's own history.
        recent = board.copy(stack=_HISTORY_SLOTS + 1 + recent.root().halfmove_clock)
        replay = recent.root()
        position = Position(replay, None, self._input_format)
        for move in recent.move_stack:
            replay.push(move)
            position = Position(replay, position, self._input_format)
        self._restore_board(position)
        return self.generate_moves(position)

    def apply_move(self, position: Position, code: int) -> Position:
        """Return the position after the move `code`, without its legal moves."""
        self._restore_board(position)
        self.board.push(chess.Move(code & 63, code >> 6 & 63, code >> 12 or None))
        return Position(self.board, position, self._input_format)

    def generate_moves(self, position: Position) -> Position:
        """Set the `move_codes` of `position`, which must be the one created last."""
        position.move_codes = generate_move_codes(self.board)
        return position

    def _restore_board(self, position: Position) -> None:
        board, state = self.board, _STATE.unpack(position.state)
        *pieces, white, board.castling_rights, board.turn, en_passant = state
        board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings = pieces
        board.occupied = sum(pieces)
        board.occupied_co[chess.WHITE] = white
        board.occupied_co[chess.BLACK] = board.occupied ^ white
        board.ep_square, board.promoted = en_passant or None, 0
        board.halfmove_clock = position.halfmove_clock
        board.clear_stack()
