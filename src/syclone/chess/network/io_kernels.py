"""The first and last kernels of a network: bitboards to input planes, and heads to results.

A position is uploaded as a record of 64-bit bitboards in White's orientation, and the device
transforms it for the side to move. The record starts with 8 history slots, newest first. Each holds
the bitboards of pawns, knights, bishops, rooks, queens, kings and White's pieces, and one that is
all ones after a repetition. Planes 104 to 111 follow. Plane 109 is a single float, the fifty-move
counter, and the word after it is the board transform.

A transform holds an XOR mask for squares in its low 6 bits, then `TRANSPOSE_FLAG` and
`BLACK_TO_MOVE_FLAG`. A move is `origin | destination << 6 | promotion << 12`, where the promotion
to a knight is 2 and to a queen is 5.
"""

from dataclasses import dataclass

from syclone.chess.board.position import BLACK_TO_MOVE_FLAG, TRANSPOSE_FLAG
from syclone.devices import Device
from syclone.formats.lc0.layers import INPUT_PLANE_COUNT, PIECE_PLANE_COUNT, SQUARE_COUNT
from syclone.kernels.common import LOG2_E, dot_vectors
from syclone.kernels.elementwise.activation import apply_activation
from syclone.kernels.float_buffer import VECTOR_WORDS, FloatBuffer, Tensor2D, get_optional_buffer
from syclone.lang import (
    Buffer,
    Launch,
    barrier,
    bitcast,
    exp2,
    f32,
    group_count,
    group_id,
    group_size,
    i32,
    inline,
    kernel,
    lane_id,
    local,
    subgroup_count,
    subgroup_id,
    subgroup_size,
    subgroup_sum,
    thread_id,
    u32,
)

POSITION_RECORD_WORDS = 144
VALUE_OUTPUT_COUNT = 3
"""A position's results besides its policy logits: Q, the draw probability and the plies left."""

_SQUARE_TERM_WIDTH = 8
"""The row width of `BilinearPolicy.square_terms`."""
_HEAD_OUTPUT_WIDTH = 8
"""The padded row width of the value and moves-left heads."""
_HISTORY_LENGTH, _PLANES_PER_SLOT, _SLOT_WORDS = 8, PIECE_PLANE_COUNT + 1, 16
_HISTORY_PLANES = _HISTORY_LENGTH * _PLANES_PER_SLOT
_WHITE_WORD, _REPETITION_WORD = 12, 14
"""Offsets in a history slot."""
_CLOCK_PLANE, _CLOCK_WORD, _TRANSFORM_WORD = 109, 138, 139
_BISHOP = 3
_MAX_THREADS = 512


def _get_group_size(device: Device) -> int:
    return min(device.tuning.threads, _MAX_THREADS)


@inline
def _apply_transpose(square: i32, transform: i32) -> i32:
    return (square % 8 * 8 + square // 8) ^ 63 if (transform & TRANSPOSE_FLAG) != 0 else square


def launch_expand_planes(
    device: Device, planes: Tensor2D, piece_planes: Tensor2D | None, request: Buffer[u32]
) -> Launch:
    """Expand the position records at the start of `request` to `planes`, [board * square, plane].

    `piece_planes`, if given, receives a copy of the first 12 planes, as [board, square * plane].
    """
    launch = expand_planes.over(planes.row_count // SQUARE_COUNT, _get_group_size(device))
    return launch(planes.buffer, get_optional_buffer(piece_planes), request)


@kernel
def expand_planes(
    planes: FloatBuffer, piece_planes: FloatBuffer | None, request: Buffer[u32]
) -> None:
    """The grid is (boards,). The planes' bitboards are staged as [32-bit half, plane]."""
    record = group_id() * POSITION_RECORD_WORDS
    clock = bitcast(request[record + _CLOCK_WORD], f32)
    transform = i32(request[record + _TRANSFORM_WORD])
    bitboards = local(u32, 2 * INPUT_PLANE_COUNT)
    for item in range(thread_id(), 2 * INPUT_PLANE_COUNT, group_size()):
        plane, half = item % INPUT_PLANE_COUNT, item // INPUT_PLANE_COUNT
        slot = record + plane // _PLANES_PER_SLOT * _SLOT_WORDS + half
        slot_plane = plane % _PLANES_PER_SLOT
        if plane >= _HISTORY_PLANES:
            bitboards[item] = request[
                record + _HISTORY_LENGTH * _SLOT_WORDS + 2 * (plane - _HISTORY_PLANES) + half
            ]
        elif slot_plane == PIECE_PLANE_COUNT:
            bitboards[item] = request[slot + _REPETITION_WORD]
        else:
            # A slot's first six planes are the pieces of the side to move.
            pieces, white = request[slot + 2 * (slot_plane % 6)], request[slot + _WHITE_WORD]
            bitboards[item] = (
                pieces & white
                if slot_plane // 6 == transform // BLACK_TO_MOVE_FLAG
                else pieces ^ pieces & white
            )
    barrier()
    for item in range(
        thread_id() * VECTOR_WORDS, SQUARE_COUNT * INPUT_PLANE_COUNT, group_size() * VECTOR_WORDS
    ):
        square, plane = item // INPUT_PLANE_COUNT, item % INPUT_PLANE_COUNT
        source_square = _apply_transpose(square, transform) ^ transform & 63
        values = [
            f32(bits >> source_square % 32 & 1)
            for bits in bitboards.load(
                source_square // 32 * INPUT_PLANE_COUNT + plane, VECTOR_WORDS
            )
        ]
        if plane == _CLOCK_PLANE // VECTOR_WORDS * VECTOR_WORDS:
            values[_CLOCK_PLANE % VECTOR_WORDS] = clock
        planes.store_values(group_id() * SQUARE_COUNT * INPUT_PLANE_COUNT + item, values)
        if piece_planes is not None and plane < PIECE_PLANE_COUNT:
            piece_planes.store_values(
                (group_id() * SQUARE_COUNT + square) * PIECE_PLANE_COUNT + plane, values
            )


@dataclass(frozen=True)
class IndexedPolicy:
    """A policy head with one row of `logits` per board. `move_indices` maps moves to columns."""

    logits: FloatBuffer
    move_indices: Buffer[i32]


@dataclass(frozen=True)
class BilinearPolicy:
    """A policy head whose logit is the dot product of the origin's and the destination's rows.

    Each buffer has one row per square. `square_terms` adds column 0 of the origin and column 1 of
    the destination. The destination's columns 2 to 4 are added for promotions to a bishop, a rook
    and a queen.
    """

    origins: FloatBuffer
    destinations: FloatBuffer
    square_terms: FloatBuffer


def launch_gather_results(
    device: Device,
    results: Buffer[f32],
    request: Buffer[u32],
    policy: tuple[IndexedPolicy | BilinearPolicy, int],
    value: tuple[Tensor2D, int],
    moves_left: Tensor2D | None,
) -> Launch:
    """Gather the heads' outputs, with the policy logits of the legal moves only.

    `policy` is the head and its row width. `value` is the head's output and its unpadded width,
    which is above 1 for WDL. After its position records, `request` holds `board_count + 1` offsets
    into the move list, then the move list. `results` receives [board, VALUE_OUTPUT_COUNT] values,
    then one logit per listed move.
    """
    (policy_head, policy_width), (value_output, value_width) = policy, value
    launch = gather_results.over(value_output.row_count, _get_group_size(device))
    return launch(
        results,
        request,
        policy_head,
        policy_width,
        value_output.buffer,
        value_width > 1,
        get_optional_buffer(moves_left),
    )


@inline
def _load_element(buffer: FloatBuffer, index: i32) -> f32:
    elements = buffer.load_values(
        index - index % buffer.elements_per_word, buffer.elements_per_word
    )
    return elements[-1] if index % 2 == 1 else elements[0]


@kernel
def gather_results(
    results: Buffer[f32],
    request: Buffer[u32],
    policy: IndexedPolicy | BilinearPolicy,
    policy_width: i32,
    value: FloatBuffer,
    is_wdl: bool,
    moves_left: FloatBuffer | None,
) -> None:
    """The grid is (boards,). A move takes one thread, or one sub-group for a `BilinearPolicy`."""
    board, offsets_start = group_id(), group_count() * POSITION_RECORD_WORDS
    transform = i32(request[board * POSITION_RECORD_WORDS + _TRANSFORM_WORD])
    moves_start = offsets_start + group_count() + 1
    start, stop = (i32(request[offsets_start + board + i]) for i in (0, 1))
    is_indexed = isinstance(policy, IndexedPolicy)
    worker, stride = (
        (thread_id(), group_size()) if is_indexed else (subgroup_id(), subgroup_count())
    )
    for i in range(start + worker, stop, stride):
        move = i32(request[moves_start + i])
        origin, destination = (
            _apply_transpose((move >> shift ^ transform) & 63, transform) for shift in (0, 6)
        )
        if isinstance(policy, IndexedPolicy):
            column = policy.move_indices[move >> 12 << 12 | destination << 6 | origin]
            results[group_count() * VALUE_OUTPUT_COUNT + i] = _load_element(
                policy.logits, board * policy_width + column
            )
        else:
            rows = board * SQUARE_COUNT + origin, board * SQUARE_COUNT + destination
            logit = _compute_bilinear_logit(policy, rows[0], rows[1], move >> 12, policy_width)
            if lane_id() == 0:
                results[group_count() * VALUE_OUTPUT_COUNT + i] = logit
    if thread_id() == 0:
        outputs = value.load_values(board * _HEAD_OUTPUT_WIDTH, 4)[:3]
        q, draw = apply_activation("tanh", outputs[0]), f32(0)
        if is_wdl:
            win, draw, loss = (exp2((x - max(outputs)) * LOG2_E) for x in outputs)
            q, draw = (x / (win + draw + loss) for x in (win - loss, draw))
        plies = moves_left.load_values(board * _HEAD_OUTPUT_WIDTH, 2)[0] if moves_left else f32(0)
        for i, x in enumerate((q, draw, plies)):
            results[board * VALUE_OUTPUT_COUNT + i] = x


@inline
def _compute_bilinear_logit(
    policy: BilinearPolicy, origin_row: i32, destination_row: i32, promotion: i32, width: i32
) -> f32:
    """The logit of one move. All lanes of the sub-group must call this."""
    vector_width, partial_sum, terms = policy.origins.vector_width, f32(0), policy.square_terms
    for column in range(lane_id() * vector_width, width, subgroup_size() * vector_width):
        origin = policy.origins.load_values(origin_row * width + column, vector_width)
        partial_sum = dot_vectors(
            origin,
            policy.destinations.load_values(destination_row * width + column, vector_width),
            partial_sum,
        )
    logit = subgroup_sum(partial_sum) + _load_element(terms, origin_row * _SQUARE_TERM_WIDTH)
    logit += _load_element(terms, destination_row * _SQUARE_TERM_WIDTH + 1)
    if promotion >= _BISHOP:
        logit += _load_element(
            terms, destination_row * _SQUARE_TERM_WIDTH + 2 + promotion - _BISHOP
        )
    return logit
