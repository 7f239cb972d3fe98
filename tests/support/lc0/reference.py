"""A reference implementation of lc0 networks in NumPy and float64.

It reads protobuf messages as dicts keyed by the field numbers of lc0's net.proto.
"""

import itertools

import chess
import numpy as np

from support.lc0.generator import decode_tensor

ACTIVATIONS = {
    1: lambda x: x * np.tanh(np.logaddexp(0, x)),
    2: lambda x: np.maximum(x, 0),
    3: lambda x: x,
    4: np.tanh,
    5: lambda x: 1 / (1 + np.exp(-x)),
    6: lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    7: lambda x: x / (1 + np.exp(-x)),
    8: lambda x: np.maximum(x, 0) ** 2,
}
DIRECTIONS = [(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)]
KNIGHT_MOVES = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]
TARGET_MASKS = [
    chess.BB_KNIGHT_ATTACKS[a] | sum(1 << b for b in range(64) if a != b and chess.ray(a, b))
    for a in range(64)
]
"""For each square, the bitboard of its queen and knight moves on an empty board."""
MOVES = [(a, b, None) for a in range(64) for b in chess.SquareSet(TARGET_MASKS[a])] + [
    (a, b, piece)
    for a, b in itertools.product(range(48, 56), range(56, 64))
    if abs(a + 8 - b) < 2
    for piece in (chess.QUEEN, chess.ROOK, chess.BISHOP)
]


def unpack_bitboard(mask):
    return np.array([mask >> square & 1 for square in range(64)], float).reshape(8, 8)


def replay_history(board):
    """Return each position of the game, its en passant square, and whether it is a repetition."""
    replay, history, seen = board.root(), [], set()
    for i, move in enumerate([*board.move_stack, None]):
        en_passant = replay.ep_square if not i or replay.has_pseudo_legal_en_passant() else None
        key = replay.board_fen(), replay.turn, replay.castling_rights, en_passant
        history.append((replay.copy(stack=False), en_passant, key in seen))
        seen.add(key)
        if move:
            replay.push(move)
    return history


def iterate_history_slots(board, input_format):
    """Yield the board and the repetition flag of each history slot, newest first."""
    history = replay_history(board)[::-1]
    oldest, en_passant, _ = history[-1]
    if oldest.epd(en_passant="fen") != chess.Board().epd():
        filler = oldest.copy()
        if en_passant:
            step = 8 if oldest.turn else -8
            filler.set_piece_at(en_passant + step, filler.remove_piece_at(en_passant - step))
        history += [(filler, en_passant, False)] * 7
    is_canonical = input_format >= 3
    for i, (earlier, en_passant, is_repetition) in enumerate(history):
        if is_canonical and i and (en_passant or earlier.castling_rights != board.castling_rights):
            return
        if input_format not in (5, 133) or is_repetition or not i:
            yield earlier, is_repetition
        if is_canonical and earlier.halfmove_clock == 0:
            return


def encode_planes(board, input_format):
    """Return the input planes [112, 8, 8], and the board square that each plane square shows."""
    turn, planes = board.turn, np.zeros((113, 8, 8))
    slots = itertools.islice(iterate_history_slots(board, input_format), 8)
    for slot, (earlier, is_repetition) in enumerate(slots):
        for i, (color, piece) in enumerate(itertools.product((turn, not turn), chess.PIECE_TYPES)):
            planes[13 * slot + i] = unpack_bitboard(earlier.pieces_mask(piece, color))
        planes[13 * slot + 12] = is_repetition
    for rook in chess.SquareSet(board.castling_rights):
        color = board.color_at(rook)
        is_kingside = rook > board.king(color)
        if input_format == 1:
            planes[104 + 2 * (color != turn) + is_kingside] = 1
        else:
            planes[104 + is_kingside].flat[rook] = 1
    planes[112] = np.arange(64).reshape(8, 8)
    planes = planes if turn else planes[:, ::-1]
    if input_format < 3:
        planes[108] = not turn
    elif en_passant := replay_history(board)[-1][1]:
        planes[108, 7, en_passant % 8] = 1
    planes[109] = board.halfmove_clock / (100 if input_format >= 4 else 1)
    planes[110], planes[111] = input_format > 128 and not turn, 1
    if input_format >= 3 and not board.castling_rights:
        planes = planes[:, :, ::-1] if planes[5, :, :4].any() else planes
        if not board.pawns:
            planes = planes[:, ::-1] if planes[5, 4:].any() else planes
            reflected = planes[:, ::-1, ::-1].transpose(0, 2, 1)
            diagonal = np.argwhere(planes[5]).sum()
            if diagonal > 7 or (diagonal == 7 and get_sort_key(reflected) < get_sort_key(planes)):
                planes = reflected
    return planes[:112], planes[112].astype(int).ravel().tolist()


def get_sort_key(planes):
    """Return the bitboards that break ties between a position and its diagonal reflection."""
    groups = [range(12), range(6), (5, 11), (4, 10), (3, 9), (1, 7), (2, 8)]
    return [planes[list(group)].sum(0).ravel()[::-1].tolist() for group in groups]


def apply_linear(x, message, field, has_bias=True):
    y = x @ decode_tensor(message[field]).reshape(-1, x.shape[-1]).T
    return y + decode_tensor(message[field + 1]) if has_bias else y


def apply_mlp(x, message, field, activation):
    return apply_linear(activation(apply_linear(x, message, field)), message, field + 2)


def apply_layer_norm(x, message, field, epsilon):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x * decode_tensor(message[field]) + decode_tensor(message[field + 1])


def apply_convolution(x, block, kernel_size):
    """Apply a ConvBlock, with its batch normalization, to `x` [64, channels]."""
    padding = (kernel_size // 2,) * 2
    board = np.pad(x.T.reshape(-1, 8, 8), [(0, 0), padding, padding])
    windows = np.lib.stride_tricks.sliding_window_view(board, (kernel_size,) * 2, (1, 2))
    y = apply_linear(windows.transpose(1, 2, 0, 3, 4).reshape(64, -1), block, 1, 2 in block)
    if 3 in block:
        y = (y - decode_tensor(block[3])) / np.sqrt(decode_tensor(block[4]) + 1e-5)
    return y * decode_tensor(block[5]) + decode_tensor(block[6]) if 6 in block else y


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class ReferenceNetwork:
    def __init__(self, message, policy_field=3, value_field=1):
        """`policy_field` and `value_field` select the heads of a multi-head network."""
        self.weights = weights = message[10]
        self.header = header = dict(message[4].get(2, {1: 1, 4: 1, 5: 1}))
        if header.get(3) == 4 and 27 in weights and 35 in weights:
            header |= {8: 7, 9: 8}
        self.activation = ACTIVATIONS[1 if header.get(7) else 2]
        self.smolgen_activation, self.ffn_activation = (
            ACTIVATIONS.get(header.get(field), self.activation) for field in (8, 9)
        )
        legacy_fields = {1: 4, 2: 5, 3: 17, 4: 18, 5: 19, 6: 20, 7: 22, 8: 21, 9: 24, 10: 11, 11: 3}
        self.policy = {new: weights[old] for new, old in legacy_fields.items() if old in weights}
        legacy_fields = {1: 29, 2: 30, 3: 7, 4: 8, 5: 9, 6: 10, 11: 6}
        self.value = {new: weights[old] for new, old in legacy_fields.items() if old in weights}
        if 45 in weights:
            self.policy = {1: weights[45][1], 2: weights[45][2]} | weights[45][policy_field]
            self.value = weights[44][value_field]

    def __call__(self, board):
        """Return Q, the draw probability, the remaining plies, and the policy."""
        planes, squares = encode_planes(board, self.header[1])
        x = self.apply_body(planes.reshape(112, 64).T)
        value, moves_left = self.apply_dense_head(x, self.value, 11, 1, 3), 0
        if self.header.get(6):
            moves_left = max(0, self.apply_dense_head(x, self.weights, 12, 31, 13)[0])
        if len(value) == 1:
            q, draw = np.tanh(value[0]), 0
        else:
            q, draw = softmax(value) @ [[1, 0], [0, 1], [-1, 0]]
        get_logit, moves, logits = self.apply_policy_head(x), list(board.legal_moves), []
        for move in moves:
            target = move.to_square
            if board.is_castling(move) and not board.chess960:
                target += 1 if target > move.from_square else -2
            piece = None if move.promotion == chess.KNIGHT else move.promotion
            logits.append(get_logit(squares.index(move.from_square), squares.index(target), piece))
        return q, draw, moves_left, dict(zip(moves, softmax(np.array(logits or [0])), strict=False))

    def apply_body(self, x):
        weights, activation, is_dense = self.weights, self.activation, 45 in self.weights
        if 2 in weights:
            x = activation(apply_convolution(x, weights[1], 3))
            for block in weights[2]:
                y = apply_convolution(activation(apply_convolution(x, block[1], 3)), block[2], 3)
                if 3 in block:
                    gate, shift = apply_mlp(y.mean(0), block[3], 1, activation).reshape(2, -1)
                    y = ACTIVATIONS[5](gate) * y + shift
                x = activation(x + y)
        elif is_dense:
            x = np.hstack([x, apply_linear(x[:, :12].ravel(), weights, 37).reshape(64, -1)])
        else:
            targets = np.array([unpack_bitboard(mask).ravel() for mask in TARGET_MASKS])
            x = np.hstack([x, targets - np.eye(64)])
        if 27 not in weights:
            return x
        alpha, x = (2 * len(weights[27])) ** -0.25, activation(apply_linear(x, weights, 25))
        x = apply_layer_norm(x, weights, 39, 1e-3) if is_dense else x
        scale, shift = (decode_tensor(weights[field]).reshape(-1, 64).T for field in (33, 34))
        x = x * scale + shift
        if is_dense:
            update = apply_mlp(x, weights[41], 1, self.ffn_activation)
            x = apply_layer_norm(x + alpha * update, weights, 42, 1e-3)
        epsilon = 1e-3 if is_dense else 1e-6
        for layer in weights[27]:
            x = self.apply_encoder(x, layer, weights[28], alpha, epsilon, self.ffn_activation)
        return x

    def apply_encoder(self, x, layer, head_count, alpha, epsilon, ffn_activation):
        q, k, v = (
            apply_linear(x, layer[1], field).reshape(64, head_count, -1).transpose(1, 0, 2)
            for field in (1, 3, 5)
        )
        scores = q @ k.transpose(0, 2, 1) / q.shape[2] ** 0.5
        if smolgen := layer[1].get(9):
            hidden = apply_linear(x, smolgen, 1, has_bias=False).ravel()
            for field in (2, 6):
                hidden = self.smolgen_activation(apply_linear(hidden, smolgen, field))
                hidden = apply_layer_norm(hidden, smolgen, field + 2, 1e-3)
            bias = apply_linear(hidden.reshape(head_count, -1), self.weights, 35, has_bias=False)
            scores += bias.reshape(head_count, 64, 64)
        update = apply_linear(np.hstack(softmax(scores) @ v), layer[1], 7)
        x = apply_layer_norm(x + alpha * update, layer, 2, epsilon)
        update = apply_mlp(x, layer[4], 1, ffn_activation)
        return apply_layer_norm(x + alpha * update, layer, 5, epsilon)

    def apply_dense_head(self, x, message, convolution_field, linear_field, mlp_field):
        if 27 in self.weights:
            x = apply_linear(x, message, linear_field)
        else:
            x = apply_convolution(x, message[convolution_field], 1).T
        return apply_mlp(self.activation(x).ravel(), message, mlp_field, self.activation)

    def apply_policy_head(self, x):
        """Return a function from (origin, target, promotion) to the move's logit."""
        head, activation, policy_format = self.policy, self.activation, self.header[4]
        if policy_format == 1:
            logits = apply_linear(activation(apply_convolution(x, head[11], 1)).T.ravel(), head, 1)
            return lambda *move: logits[MOVES.index(move)]
        if policy_format == 2:
            planes = apply_convolution(activation(apply_convolution(x, head[10], 3)), head[11], 3)
            return lambda origin, target, piece: planes[origin, get_plane(origin, target, piece)]
        ffn_activation = self.ffn_activation
        if 27 not in self.weights:
            activation = ffn_activation = ACTIVATIONS[6]
        x = activation(apply_linear(x, head, 1))
        for layer in head.get(8, []):
            x = self.apply_encoder(x, layer, head[9], 1, 1e-6, ffn_activation)
        q, k = apply_linear(x, head, 3), apply_linear(x, head, 5)
        scores, promotions = q @ k.T / q.shape[1] ** 0.5, apply_linear(k, head, 7, has_bias=False)

        def get_logit(origin, target, piece):
            offset = promotions[target, 5 - piece] + promotions[target, 3] if piece else 0
            return scores[origin, target] + offset

        return get_logit


def get_plane(origin, target, piece):
    """Return a move's plane in a convolution policy head."""
    file, rank = target % 8 - origin % 8, target // 8 - origin // 8
    if piece:
        return 64 + 3 * (file + 1) + [chess.ROOK, chess.BISHOP, chess.QUEEN].index(piece)
    if (file, rank) in KNIGHT_MOVES:
        return 56 + KNIGHT_MOVES.index((file, rank))
    return 7 * DIRECTIONS.index((np.sign(file), np.sign(rank))) + max(abs(file), abs(rank)) - 1


def assert_evaluations_close(evaluations, expected, tolerance):
    for evaluation, (q, draw, moves_left, policy) in zip(evaluations, expected, strict=True):
        assert evaluation.policy.keys() == policy.keys()
        actual = [evaluation.q, evaluation.draw, *map(evaluation.policy.get, policy)]
        np.testing.assert_allclose(actual, [q, draw, *policy.values()], rtol=0, atol=tolerance)
        np.testing.assert_allclose(
            evaluation.moves_left, moves_left, rtol=tolerance, atol=tolerance
        )
