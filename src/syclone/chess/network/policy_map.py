"""Maps move codes to each policy head's logit indices, with the mover playing up the board."""

from collections.abc import Iterator

import numpy as np
from chess import BISHOP, KNIGHT, QUEEN, ROOK
from numpy.typing import NDArray

from syclone.formats.lc0.layers import SQUARE_COUNT

# Displacements are (files, ranks), in the order of a convolution head's planes.
_DIRECTIONS = (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)
_QUEEN_MOVES = [(file * n, rank * n) for file, rank in _DIRECTIONS for n in range(1, 8)]
_KNIGHT_MOVES = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]
_PLANE_INDICES = {move: plane for plane, move in enumerate(_QUEEN_MOVES + _KNIGHT_MOVES)}
_SQUARE_PAIR_COUNT = SQUARE_COUNT * SQUARE_COUNT


def _enumerate_moves() -> Iterator[tuple[int, int]]:
    """Yield the code and the convolution-head plane of each of the 1858 moves, in lc0's order."""
    for origin in range(SQUARE_COUNT):
        for target in range(SQUARE_COUNT):
            displacement = target % 8 - origin % 8, target // 8 - origin // 8
            if displacement in _PLANE_INDICES:
                yield origin | target << 6, _PLANE_INDICES[displacement]
    for file in range(8):
        for target_file in range(max(0, file - 1), min(8, file + 2)):
            first_plane = len(_PLANE_INDICES) + 3 * (target_file - file + 1)
            for piece in (QUEEN, ROOK, BISHOP):
                plane = first_plane + (ROOK, BISHOP, QUEEN).index(piece)
                yield 48 + file | 56 + target_file << 6 | piece << 12, plane


def _build_lookup_table(indices_by_code: dict[int, int]) -> NDArray[np.int32]:
    """Return [promotion piece, 64 * 64]. A knight promotion uses the logit of the plain move."""
    table = np.zeros((QUEEN + 1, _SQUARE_PAIR_COUNT), np.int32)
    table.flat[list(indices_by_code)] = list(indices_by_code.values())
    table[KNIGHT] = table[0]
    return table


def build_classical_indices() -> NDArray[np.int32]:
    """Return each move code's index among the 1858 logits of a classical head."""
    return _build_lookup_table({code: i for i, (code, _) in enumerate(_enumerate_moves())})


def build_convolution_indices(plane_count: int) -> NDArray[np.int32]:
    """Return each move code's flat index into logits of shape [64, plane_count]."""
    return _build_lookup_table(
        {code: code % SQUARE_COUNT * plane_count + plane for code, plane in _enumerate_moves()}
    )


def build_position_map() -> NDArray[np.float32]:
    """Return lc0's position map [64, 64]: 1 for a queen or knight move, -1 on the diagonal."""
    features = -np.eye(SQUARE_COUNT, dtype=np.float32)
    features.flat[[code for code, _ in _enumerate_moves() if code < _SQUARE_PAIR_COUNT]] = 1
    return features
