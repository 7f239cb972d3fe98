"""Generates the codes of a board's legal moves, which dominates the run time of a search.

The `chess` package allocates an object per move. The moves of a piece that cannot be pinned depend
on few squares, so they are cached, keyed by the contents of those squares.
"""

from array import array

import chess

_MAX_CACHE_ENTRIES = 50_000
_CACHE: dict[tuple[int, ...], bytes] = {}


def generate_move_codes(board: chess.Board) -> array[int]:
    turn, occupied = board.turn, board.occupied
    friendly, enemy = board.occupied_co[turn], board.occupied_co[not turn]
    king = chess.msb(board.kings & friendly)
    if board.ep_square or board.attackers_mask(not turn, king):
        return _generate_uncached(board, friendly)
    # With the friendly pieces removed, the king's attackers are the potential pinners.
    pin_candidates = 1 << king
    for attacker in chess.scan_reversed(board.attackers_mask(not turn, king, enemy)):
        pin_candidates |= chess.between(king, attacker) & friendly
    codes, unpinned = _generate_uncached(board, pin_candidates), friendly ^ pin_candidates

    pawns = unpinned & board.pawns
    pushes = pawns << 8 if turn else pawns >> 8
    path = pushes | (pushes << 8 & chess.BB_RANK_4 if turn else pushes >> 8 & chess.BB_RANK_5)
    key: tuple[int, ...] = turn, pawns, path & occupied, (pushes << 1 | pushes >> 1) & enemy
    codes.frombytes(_CACHE.get(key) or _generate_and_cache(key, board, pawns))
    for square in chess.scan_reversed(unpinned ^ pawns):
        if targets := board.attacks_mask(square) & ~friendly:
            key = square, targets
            codes.frombytes(_CACHE.get(key) or _generate_and_cache(key, board, 1 << square))
    return codes


def _generate_and_cache(key: tuple[int, ...], board: chess.Board, from_mask: int) -> bytes:
    if len(_CACHE) >= _MAX_CACHE_ENTRIES:
        _CACHE.clear()
    codes = _CACHE[key] = _generate_uncached(board, from_mask).tobytes()
    return codes


def _generate_uncached(board: chess.Board, from_mask: int) -> array[int]:
    moves = board.generate_legal_moves(from_mask)
    return array("I", [m.from_square | m.to_square << 6 | (m.promotion or 0) << 12 for m in moves])
